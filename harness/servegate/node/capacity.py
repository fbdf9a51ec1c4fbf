"""Whether a cell's weights can fit its GPUs at all."""

import re
from collections.abc import Sequence

from servegate.catalog.cell import Cell
from servegate.node.finding import Finding, gib
from servegate.node.gpus import Gpu
from servegate.record.verdict import Verdict

# The engines that keep all of the weights on the GPUs unless they are told otherwise.
_RESIDENT = ("vllm", "sglang", "atom")
# Flags and variables by which weights may stay on the host, shrink as they load, or not be loaded.
_OTHERWISE = re.compile(
    r"offl|cpu|unified|managed|xnack|quant|torchao|int4|fp4|gguf|load|overrid|only|^-q|^--(conf|kt[-_])", re.I
)
# Unasked, they load 32-bit weights as 16-bit ones.
_SHRINK = 2


def capacity_finding(cell: Cell, candidates: Sequence[Gpu]) -> Finding | None:
    """None where `model.size_gb` fits, or a size is unknown. It fails only where no engine could cope."""
    sizes = sorted((gpu.vram_bytes for gpu in candidates), reverse=True)
    weights, vram = (cell.model.size_gb or 0) * 1e9, sum(sizes[: cell.gpus.count])
    if not all(sizes) or weights <= vram:
        return None
    text = f"the weights take {gib(weights)} by model.size_gb, and the cell's GPUs have {gib(vram)} of VRAM"
    resident = cell.backend in _RESIDENT and not any(map(_OTHERWISE.search, [*cell.args, *cell.env]))
    if resident and weights > _SHRINK * vram:
        advice = "Raise gpus.count, name larger GPUs in gpus.arch, or correct model.size_gb."
        return Finding("gpus", False, text, advice, Verdict.CONFIG)
    return Finding("gpus", True, f"{text}; they fit only if the engine offloads or shrinks them", note=True)
