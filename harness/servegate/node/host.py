"""Checks of the host: device nodes, disks, memory and limits."""

import os
import resource
import shutil
from collections.abc import Sequence
from pathlib import Path

from servegate.catalog.cell import Cell
from servegate.config.site import Site
from servegate.node.amd import AmdGpus
from servegate.node.gpus import Gpu, GpuSource
from servegate.node.jit_cache import check_jit
from servegate.node.preflight import (
    DISK_FLOOR,
    PreflightCheck,
    candidates,
    check_gpus,
    check_whole,
    checkable,
    gib,
)
from servegate.record.result import Allocation
from servegate.record.verdict import Verdict

_DRAM_FLOOR = 256 * 2**20
_SHM_FLOOR = 32 * 2**20
# Past this share of the free /dev/shm, LMCache leaves shared memory without a word and then crashes.
_SHM_SHARE = 0.9
_SPARE_FILES = 256
_AMPLE_FILES = 65536


def check_host(
    cell: Cell | None,
    source: GpuSource,
    site: Site,
    *,
    results: Path,
    allocation: Allocation | None,
    isolated: bool = True,
    connections: int = 0,
) -> list[PreflightCheck]:
    """For one cell that fits, or for the node as such. `isolated`: the server has rights of its own."""
    checks = [] if cell else [check_whole(source, site) or check_gpus(source, site)]
    ours = candidates(cell, source, site) if cell else checkable(source, site)
    if gpus := [gpu for gpu in ours if not gpu.partitioned]:
        checks.append(check_devices(gpus, opened_by_us=not isolated))
    checks += [
        check_disk("results disk", results, DISK_FLOOR, "Make room, or move --cell-results."),
        check_disk("cache disk", site.cache, DISK_FLOOR, "Make room, or set cache in servegate.toml."),
        check_dram(cell, site, allocation),
        check_shm(site, allocation),
    ]
    if gpus and not cell and (jit := check_jit(site)):
        checks.append(jit)
    if isinstance(source, AmdGpus) and (cell is None or (allocation and allocation.pinned)):
        checks.append(check_gtt(source.gtt_bytes(), allocation))
    return [*checks, check_open_files(connections)]


def check_devices(gpus: Sequence[Gpu], *, opened_by_us: bool) -> PreflightCheck:
    nodes = sorted({path for gpu in gpus for path in gpu.devices})
    if missing := [str(path) for path in nodes if not path.exists()]:
        advice = "Check that the GPU driver is loaded. Inside a container, pass these devices to it."
        return PreflightCheck("devices", False, f"missing device nodes: {', '.join(missing)}", advice)
    closed = ", ".join(str(path) for path in nodes if not os.access(path, os.R_OK | os.W_OK))
    if closed and opened_by_us:
        advice = "Join the group that owns them (usually render or video) and log in again, or use Docker."
        return PreflightCheck("devices", False, f"this user may not open {closed}", advice)
    caveat = "; this user can reach them through Docker only" if closed else ""
    return PreflightCheck("devices", True, f"{len(nodes)} device nodes{caveat}")


def check_disk(check: str, folder: Path, needed: float, advice: str) -> PreflightCheck:
    if not writable(folder):
        return PreflightCheck(check, False, f"cannot write to {folder}", advice)
    if (free := shutil.disk_usage(_existing(folder)).free) < needed:
        text = f"{folder} has {gib(free)} of free disk and needs {gib(needed)}"
        return PreflightCheck(check, False, text, advice)
    return PreflightCheck(check, True, f"{gib(free)} free for {folder}")


def writable(folder: Path) -> bool:
    """Whether it can be written to, or made."""
    existing = _existing(folder)
    return existing.is_dir() and os.access(existing, os.W_OK | os.X_OK)


def dram_bytes(site: Site) -> int:
    return _meminfo(site)["MemTotal"]


def check_dram(cell: Cell | None, site: Site, allocation: Allocation | None) -> PreflightCheck:
    memory = _meminfo(site)
    total, available = memory["MemTotal"], memory["MemAvailable"]
    text = f"{gib(available)} of {gib(total)} of host DRAM is available"
    needed: float = _DRAM_FLOOR
    if allocation:
        needed += allocation.allocated_gb * 1e9
        text = f"{_pool(allocation)}; {text}"
        if cell and cell.memory_gb and allocation.allocated_gb >= cell.memory_gb:
            text = f"{_pool(allocation)}, and memory_gb caps the container at {gib(cell.memory_gb * 1e9)}"
            advice = "Raise memory_gb or lower the offload budget."
            return PreflightCheck("dram", False, text, advice, Verdict.CONFIG)
        if needed > total:
            return PreflightCheck("dram", False, text, "Lower the cell's offload budget.", Verdict.CONFIG)
    if available < needed:
        return PreflightCheck("dram", False, text, "Stop what holds the memory; files in /dev/shm count too.")
    return PreflightCheck("dram", True, text)


def check_shm(site: Site, allocation: Allocation | None) -> PreflightCheck:
    folder = _under_root(site, "dev/shm")
    free = shutil.disk_usage(folder).free if folder.is_dir() else 0
    text, ok = f"/dev/shm has {gib(free)} free", free >= _SHM_FLOOR
    advice = "Remove what earlier runs left in /dev/shm, or remount it with a larger size."
    if allocation and allocation.shared_memory:
        text = f"{_pool(allocation)} and may take {_SHM_SHARE:.0%} of free shared memory; {text}"
        ok = allocation.allocated_gb * 1e9 <= _SHM_SHARE * free
        advice += " Or lower the cell's offload budget."
    return PreflightCheck("shm", ok, text, "" if ok else advice)


def check_gtt(limit: int | None, allocation: Allocation | None) -> PreflightCheck:
    if limit is None:
        return PreflightCheck("gtt", True, "not checked: the driver does not report its GTT limit")
    text = f"the GPUs can pin {gib(limit)} of host memory (GTT)"
    if allocation is None:
        return PreflightCheck("gtt", True, text)
    ok = allocation.allocated_gb * 1e9 <= limit
    advice = "Lower the cell's offload budget, or raise the kernel's ttm.pages_limit."
    return PreflightCheck("gtt", ok, f"{_pool(allocation)}; {text}", "" if ok else advice)


def check_open_files(connections: int) -> PreflightCheck:
    """Also raises this process's soft limit, which the load clients inherit."""
    needed = connections + _SPARE_FILES
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    if soft < (wanted := min(hard, max(needed, _AMPLE_FILES))):
        resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard))
        soft = wanted
    if soft >= needed:
        return PreflightCheck("open files", True, f"up to {soft} open files")
    text = f"a concurrency of {connections} needs {needed} open files, and the hard limit is {hard}"
    advice = "Raise nofile in /etc/security/limits.conf, or LimitNOFILE."
    return PreflightCheck("open files", False, text, advice)


def _pool(allocation: Allocation) -> str:
    return f"the {allocation.tier} pool needs {gib(allocation.allocated_gb * 1e9)}"


def _existing(folder: Path) -> Path:
    folder = folder.absolute()
    return next(path for path in (folder, *folder.parents) if os.access(path, os.F_OK))


def _under_root(site: Site, name: str) -> Path:
    return path if (path := site.node.root / name).exists() else Path("/", name)


def _meminfo(site: Site) -> dict[str, int]:
    rows = (line.split() for line in _under_root(site, "proc/meminfo").read_text().splitlines())
    return {row[0].rstrip(":"): int(row[1]) * 1024 for row in rows if row[2:] == ["kB"]}
