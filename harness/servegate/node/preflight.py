"""What can be found wrong with the node before any weights load."""

import os
from collections import Counter
from pathlib import Path

from servegate.catalog.cell import Cell
from servegate.catalog.site import Site
from servegate.errors import InputError
from servegate.node import host
from servegate.node.amd import AmdGpus
from servegate.node.capacity import capacity_finding
from servegate.node.finding import Finding
from servegate.node.gpus import Gpu, GpuSource, granted, slurm_grant
from servegate.node.host import dram_bytes
from servegate.node.jit_cache import jit_finding
from servegate.node.partitions import partition_finding
from servegate.node.vram import await_idle, await_release, vram_findings
from servegate.record.result import Allocation
from servegate.record.verdict import Verdict

__all__ = [
    "Finding",
    "await_idle",
    "await_release",
    "candidates",
    "dram_bytes",
    "fit",
    "host_findings",
    "vram_findings",
]


def candidates(cell: Cell, source: GpuSource) -> list[Gpu]:
    """The whole GPUs that this run may use and that suit the cell."""
    if not cell.gpus.count:
        return []
    allowed = [gpu for gpu in granted(source.gpus(), os.environ) if not gpu.partitioned]
    return [gpu for gpu in allowed if not cell.gpus.arch or gpu.arch in cell.gpus.arch]


def fit(cell: Cell, source: GpuSource, site: Site) -> Finding:
    if not cell.gpus.count:
        return Finding("gpus", True, "needs no GPU")
    node = _census(source, site)
    suitable = candidates(cell, source) if node.ok else []
    too_few = len(suitable) < cell.gpus.count
    if too_few:
        node = partition_finding("gpus", source.gpus()) or node
    text = f"needs {cell.gpus.count} x {' or '.join(cell.gpus.arch) or 'GPU'}, {node.text}"
    if not node.ok:
        return Finding("gpus", False, text, node.advice, node.verdict)
    if too_few:
        return Finding("gpus", False, text, "Run it on a node that has them.", Verdict.SKIPPED)
    return capacity_finding(cell, suitable) or Finding("gpus", True, text)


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
    findings = [] if cell else [partition_finding("gpus", source.gpus()) or _census(source, site)]
    gpus = candidates(cell, source) if cell else [gpu for gpu in source.gpus() if not gpu.partitioned]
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
    if gpus and not cell and (jit := jit_finding(site)):
        findings.append(jit)
    if isinstance(source, AmdGpus) and (cell is None or (allocation and allocation.pinned)):
        findings.append(host.gtt_finding(source.gtt_bytes(), allocation))
    return [*findings, host.open_files_finding(cell)]


def _census(source: GpuSource, site: Site) -> Finding:
    gpus = source.gpus()
    kinds = Counter(f"{'partition of ' * gpu.partitioned}{gpu.arch} ({gpu.model})" for gpu in gpus)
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
