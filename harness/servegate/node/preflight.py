"""Finds the node's GPUs, and checks before a start that a cell fits them."""

import os
import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from servegate.catalog.cell import Cell
from servegate.config.site import Site
from servegate.errors import InputError
from servegate.node.amd import AmdGpus
from servegate.node.gpus import Gpu, GpuSource, NoGpus, granted, slurm_grant
from servegate.node.nvidia import NvidiaGpus
from servegate.node.pod import GRANT, pod_grant
from servegate.record.verdict import FaultError, Verdict, fault_error
from servegate.registry import backend_for
from servegate.text import counted

DISK_FLOOR = 512 * 2**20
"""With less free, a disk counts as full whatever the cell is."""

# Flags and variables by which weights may stay on the host, shrink as they load, or not be loaded.
_OTHERWISE = re.compile(
    r"offl|cpu|unified|managed|xnack|quant|torchao|int4|fp4|gguf|load|overrid|only|^-q|^--(conf|kt[-_])", re.I
)
# Unasked, they load 32-bit weights as 16-bit ones.
_SHRINK = 2
_MISSING = "A GPU or its driver has failed: see dmesg. If the node is as it should be, correct node.gpus."
_PARTITION_MODES = {
    "amd": (
        "a mode such as CPX, DPX or QPX",
        "Have an administrator set SPX: `amd-smi set --gpu all --compute-partition SPX`. "
        "The memory partition must be NPS1 for that.",
    ),
    "nvidia": ("MIG mode", "Have an administrator turn MIG off: `nvidia-smi -mig 0`."),
}


@dataclass(frozen=True)
class PreflightCheck:
    """The outcome of one check of the node. With `note`, it passed but the user should read `text`."""

    check: str
    ok: bool
    text: str
    advice: str = ""
    verdict: Verdict = Verdict.NODE
    """What a cell gets when the check fails."""
    note: bool = False

    def error(self) -> FaultError:
        return fault_error(self.verdict, self.text, advice=self.advice)


def gib(size: float) -> str:
    return f"{size / 2**30:,.1f} GiB" if size >= 2**30 else f"{size / 2**20:.0f} MiB"


def check_capacity(cell: Cell, candidates: Sequence[Gpu]) -> PreflightCheck | None:
    """None where `model.size_gb` fits, or a size is unknown. It fails only where no engine could cope."""
    sizes = sorted((gpu.vram_bytes for gpu in candidates), reverse=True)
    weights, vram = (cell.model.size_gb or 0) * 1e9, sum(sizes[: cell.gpus.count])
    if not all(sizes) or weights <= vram:
        return None
    text = f"the weights take {gib(weights)} by model.size_gb, and the cell's GPUs have {gib(vram)} of VRAM"
    resident = backend_for(cell).weights_on_gpu and not any(map(_OTHERWISE.search, [*cell.args, *cell.env]))
    if resident and weights > _SHRINK * vram:
        advice = "Raise gpus.count, name larger GPUs in gpus.arch, or correct model.size_gb."
        return PreflightCheck("gpus", False, text, advice, Verdict.CONFIG)
    text += "; they fit only if the engine offloads or shrinks them"
    return PreflightCheck("gpus", True, text, note=True)


def detect(site: Site) -> GpuSource:
    if (amd := AmdGpus(site.node.root)).gpus():
        return amd
    # NVML knows only the real machine, which another root is meant to replace.
    if site.node.root == Path("/") and (nvidia := NvidiaGpus()).gpus():
        return nvidia
    return NoGpus()


def _allowed(source: GpuSource, site: Site) -> list[Gpu]:
    return granted(source.gpus(), os.environ, pod_grant(source.gpus(), site.node.root))


def checkable(source: GpuSource, site: Site) -> list[Gpu]:
    """The GPUs that this run may use. There are none under a bad grant, which `check_gpus` reports."""
    try:
        return _allowed(source, site)
    except (InputError, FaultError):
        return []


def candidates(cell: Cell, source: GpuSource, site: Site) -> list[Gpu]:
    """The whole GPUs that this run may use and that suit the cell."""
    if not cell.gpus.count:
        return []
    allowed = [gpu for gpu in _allowed(source, site) if not gpu.partitioned]
    return [gpu for gpu in allowed if not cell.gpus.arch or gpu.arch in cell.gpus.arch]


def fit(cell: Cell, source: GpuSource, site: Site) -> PreflightCheck:
    if not cell.gpus.count:
        return PreflightCheck("gpus", True, "needs no GPU")
    node = check_gpus(source, site)
    suitable = candidates(cell, source, site) if node.ok else []
    if too_few := len(suitable) < cell.gpus.count:
        node = check_whole(source, site) or node
    text = f"needs {cell.gpus.count} x {' or '.join(cell.gpus.arch) or 'GPU'}, {node.text}"
    if not node.ok:
        return replace(node, text=text)
    if too_few:
        return PreflightCheck("gpus", False, text, "Run it on a node that has them.", Verdict.SKIPPED)
    return check_capacity(cell, suitable) or PreflightCheck("gpus", True, text)


def check_gpus(source: GpuSource, site: Site) -> PreflightCheck:
    gpus = source.gpus()
    kinds = Counter(f"{'partition of ' * gpu.partitioned}{gpu.arch} ({gpu.model})" for gpu in gpus)
    text = "found " + (", ".join(f"{count} x {kind}" for kind, count in kinds.items()) or "no GPU")
    job = slurm_grant(os.environ)
    try:
        pod = pod_grant(gpus, site.node.root)
    except FaultError as error:
        return PreflightCheck("gpus", False, f"{text}, but {error.fault.cause}", error.fault.advice)
    # A device cgroup hides the others.
    only_ours = (job and len(job[1]) == len(gpus)) or (pod and pod == gpus)
    if len(gpus) < (site.node.gpus or 0) and not only_ours:
        return PreflightCheck("gpus", False, f"{text}, but servegate.toml expects {site.node.gpus}", _MISSING)
    try:
        allowed = granted(gpus, os.environ, pod)
    except InputError as error:
        return PreflightCheck("gpus", False, f"{text}, but {error}", "Correct or unset it.", Verdict.CONFIG)
    limits = []
    if pod is not None and len(pod) < len(gpus):
        limits.append(f"{site.node.root / GRANT} grants {len(pod)}")
    if len(allowed) < len(gpus if pod is None else pod):
        limits.append(f"Slurm and the visibility variables grant {len(allowed)}")
    return PreflightCheck("gpus", True, ", of which ".join([text, *limits]))


def check_whole(source: GpuSource, site: Site) -> PreflightCheck | None:
    """None unless the node is partitioned. A pod answers only for its own GPUs."""
    try:
        pod = pod_grant(source.gpus(), site.node.root)
    except FaultError:
        return None
    return check_partition("gpus", source.gpus() if pod is None else pod)


def check_partition(check: str, gpus: Sequence[Gpu]) -> PreflightCheck | None:
    """None where all of them are whole."""
    if not (parts := [gpu for gpu in gpus if gpu.partitioned]):
        return None
    kinds = Counter(f"{gpu.arch} ({gpu.model})" for gpu in parts)
    found = ", ".join(f"{counted(count, 'partition')} of {kind}" for kind, count in kinds.items())
    if whole := len(gpus) - len(parts):
        found += f" and {counted(whole, 'whole GPU')}"
    mode, advice = _PARTITION_MODES[parts[0].vendor]
    return PreflightCheck(check, False, f"found {found}: the node is partitioned, in {mode}", advice)
