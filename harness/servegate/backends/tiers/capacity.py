"""How many tokens a running host tier is sure to hold."""

import re

from servegate.backends.flags import Flags
from servegate.backends.metrics import Metrics
from servegate.backends.tiers.budget import GB, GIB, ranks
from servegate.catalog.cell import Cell
from servegate.record.result import Allocation

_GPU_POOL = {
    "vllm": re.compile(r"Available KV cache memory: (\d+(?:\.\d+)?) GiB"),
    "atom": re.compile(r"\bavailable_for_kv=(\d+(?:\.\d+)?)GB"),
}
"""One rank's, in GiB."""
_KEPT_BY_SIDECAR = 0.8 * 0.8
"""LMCache's server drops a fifth of what it holds once it is 80% full."""


def tier_tokens(
    cell: Cell, host: Allocation | None, *, pool: int | None, vram_bytes: int, log: str, metrics: str | None
) -> int:
    """A lower bound, so 0 where nothing is known. `pool` is the tokens that the GPUs' cache holds."""
    told = [sample.value for sample in Metrics(metrics).samples("sglang:hicache_host_total_tokens")]
    if any(told):
        return int(min(filter(None, told)))
    if not pool or not host:
        return 0
    host_bytes = host.allocated_gb * GB
    if host.tier == "hicache":
        if ratio := Flags(cell.args).number("--hicache-ratio"):
            return int(pool * ratio)
        host_bytes /= 2 if cell.model.hybrid else 1
    elif host.shared_memory:
        host_bytes *= _KEPT_BY_SIDECAR
    gpu_bytes = _gpu_pool_bytes(cell, log) or vram_bytes
    return int(pool * host_bytes / gpu_bytes) if gpu_bytes else 0


def _gpu_pool_bytes(cell: Cell, log: str) -> float:
    sizes = _GPU_POOL[cell.backend].findall(log) if cell.backend in _GPU_POOL else []
    return max(map(float, sizes), default=0) * GIB * ranks(cell)
