"""What can be found wrong with the node before any weights load."""

import os
import time
from collections import Counter
from collections.abc import Mapping, Sequence
from pathlib import Path

from servegate.catalog.cell import Cell
from servegate.catalog.site import Site
from servegate.errors import InputError
from servegate.node import host
from servegate.node.amd import AmdGpus
from servegate.node.finding import Finding, gib
from servegate.node.gpus import GIB, Gpu, GpuSource, granted, slurm_grant
from servegate.node.host import dram_bytes
from servegate.record.result import Allocation
from servegate.record.verdict import Verdict

__all__ = ["Finding", "await_release", "candidates", "dram_bytes", "fit", "host_findings", "vram_findings"]

# The driver itself keeps a few hundred MiB of an idle GPU.
_IDLE = GIB
_DRIFT = GIB // 4
# SGLang refuses a tensor-parallel group in which one GPU has less than this share of another's free memory.
_BALANCE = 0.9
_STOP_IT = "Have its owner stop what holds the memory; `servegate clean` removes servegate's own orphans."


def candidates(cell: Cell, source: GpuSource) -> list[Gpu]:
    """The GPUs that this run may use and that suit the cell."""
    if not cell.gpus.count:
        return []
    allowed = granted(source.gpus(), os.environ)
    return [gpu for gpu in allowed if not cell.gpus.arch or gpu.arch in cell.gpus.arch]


def fit(cell: Cell, source: GpuSource, site: Site) -> Finding:
    if not cell.gpus.count:
        return Finding("gpus", True, "needs no GPU")
    node = _census(source, site)
    text = f"needs {cell.gpus.count} x {' or '.join(cell.gpus.arch) or 'GPU'}, {node.text}"
    if not node.ok:
        return Finding("gpus", False, text, node.advice, node.verdict)
    if len(candidates(cell, source)) < cell.gpus.count:
        return Finding("gpus", False, text, "Run it on a node that has them.", Verdict.SKIPPED)
    return Finding("gpus", True, text)


def host_findings(
    cell: Cell | None,
    source: GpuSource,
    site: Site,
    *,
    results: Path,
    allocation: Allocation | None,
    runtime: str | None = None,
) -> list[Finding]:
    """For one cell that fits, or for the node as such. `runtime` is the one in use, if not the cell's."""
    findings = [] if cell else [_census(source, site)]
    gpus = candidates(cell, source) if cell else source.gpus()
    if gpus:
        opened_by_us = (runtime or (cell and cell.runtime)) == "process"
        findings.append(host.devices_finding(gpus, opened_by_us=opened_by_us))
    findings += [
        host.disk_finding("results disk", results, host.DISK_FLOOR, "Make room, or move --cell-results."),
        host.disk_finding(
            "cache disk", site.cache, host.DISK_FLOOR, "Make room, or set cache in servegate.toml."
        ),
        host.dram_finding(cell, site, allocation),
        host.shm_finding(site, allocation),
    ]
    if isinstance(source, AmdGpus) and (cell is None or (allocation and allocation.pinned)):
        findings.append(host.gtt_finding(source.gtt_bytes(), allocation))
    return [*findings, host.open_files_finding(cell)]


def vram_findings(
    gpus: Sequence[Gpu], source: GpuSource, fraction: float | None, *, balanced: bool = False
) -> list[Finding]:
    """One for each GPU: it has room for `fraction` of its memory or, without a fraction, it is idle.

    `balanced` is for an engine that refuses GPUs with unequal free memory.
    """
    used = {gpu: source.reading(gpu).vram_used for gpu in gpus}
    free = [gpu.vram_bytes - size for gpu, size in used.items() if size is not None]
    least = _BALANCE * max(free, default=0) if balanced else 0
    return [_vram(gpu, source, size, fraction, least) for gpu, size in used.items()]


def await_release(
    gpus: Sequence[Gpu], source: GpuSource, before: Mapping[int, int | None], timeout: float
) -> Finding:
    """Wait until no GPU has more memory in use than it had `before` (bytes by index)."""
    deadline = time.monotonic() + timeout
    while True:
        used = {gpu: source.reading(gpu).vram_used for gpu in gpus}
        stuck = {
            gpu: size
            for gpu, size in used.items()
            if size is None or size > max(_IDLE, (before.get(gpu.index) or 0) + _DRIFT)
        }
        if not stuck:
            return Finding("vram release", True, "VRAM is free again")
        if time.monotonic() >= deadline:
            states = "; ".join(f"GPU {gpu.index}: {_use(gpu, source, size)}" for gpu, size in stuck.items())
            text = f"VRAM was not released within {timeout:g} s of the server's stop. {states}"
            advice = "Memory that no process holds needs an administrator: take the node out of service."
            return Finding("vram release", False, text, advice)
        time.sleep(0.2)


def _census(source: GpuSource, site: Site) -> Finding:
    gpus = source.gpus()
    kinds = Counter(f"{gpu.arch} ({gpu.model})" for gpu in gpus)
    text = "found " + (", ".join(f"{count} x {kind}" for kind, count in kinds.items()) or "no GPU")
    job = slurm_grant(os.environ)
    only_the_jobs = job is not None and len(job[1]) == len(gpus)
    if len(gpus) < (site.node.gpus or 0) and not only_the_jobs:
        advice = (
            "A GPU or its driver has failed: see dmesg. If the node is as it should be, correct node.gpus."
        )
        return Finding("gpus", False, f"{text}, but servegate.toml expects {site.node.gpus}", advice)
    try:
        allowed = granted(gpus, os.environ)
    except InputError as error:
        return Finding("gpus", False, f"{text}, but {error}", "Correct or unset it.", Verdict.CONFIG)
    if len(allowed) < len(gpus):
        text += f", of which Slurm and the visibility variables grant {len(allowed)}"
    return Finding("gpus", True, text)


def _vram(gpu: Gpu, source: GpuSource, used: int | None, fraction: float | None, least: float) -> Finding:
    check = f"vram {gpu.index}"
    if used is None or not gpu.vram_bytes:
        advice = "Its memory meter cannot be read, which points at the driver: see dmesg."
        return Finding(check, False, f"GPU {gpu.index}: free VRAM is unknown", advice)
    free = gpu.vram_bytes - used
    state = f"GPU {gpu.index} has {gib(free)} of {gib(gpu.vram_bytes)} VRAM free"
    use = _use(gpu, source, used)
    if fraction is not None and free < fraction * gpu.vram_bytes:
        text = f"{state}, and a memory fraction of {fraction:g} needs {gib(fraction * gpu.vram_bytes)}: {use}"
        if used <= _IDLE:
            return Finding(check, False, text, "Lower the cell's memory fraction.", Verdict.CONFIG)
        return Finding(check, False, text, _STOP_IT)
    if fraction is None and used > _IDLE:
        return Finding(check, False, f"{state} and is not idle: {use}", _STOP_IT)
    if free < least:
        return Finding(check, False, f"{state}, which leaves the group unbalanced: {use}", _STOP_IT)
    return Finding(check, True, f"{state}: {use}")


def _use(gpu: Gpu, source: GpuSource, used: int | None) -> str:
    if used is None:
        return "its use is unknown"
    if used <= _IDLE:
        return "idle"
    holders = ", ".join(map(str, source.holders(gpu)))
    return f"{gib(used)} is held by {holders or 'no process that can be seen'}"
