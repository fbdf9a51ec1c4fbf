"""A cell's budget of host memory, and the ranks that share it."""

import math
from fractions import Fraction

from servegate.backends.launch import Command, Placement
from servegate.catalog.cell import Cell

GB = 10**9
GIB = 2**30
DRAM_CAP = 2_861_022 * 2**20
"""InferenceX counts at most 3 TB of a node, so that a share means the same on any large node."""


def tensor_parallel(cell: Cell) -> int:
    return cell.gpus.count if cell.gpus.tensor_parallel is None else cell.gpus.tensor_parallel


def ranks(cell: Cell) -> int:
    """The workers that each keep a pool, data-parallel ones included."""
    return max(cell.gpus.count, tensor_parallel(cell), 1)


def budget_bytes(cell: Cell, placement: Placement) -> int:
    """For the whole server. 0 where the cell gives none."""
    if cell.offload and cell.offload.gb:
        return math.floor(Fraction(str(cell.offload.gb)) * GB)
    if not cell.offload or not cell.offload.dram_share:
        return 0
    dram = min(placement.dram_bytes or DRAM_CAP, DRAM_CAP)
    count = cell.gpus.count
    of_node = Fraction(count, max(placement.node_gpus, count)) if count else 1
    return math.floor(dram * Fraction(str(cell.offload.dram_share)) * of_node / GB) * GB


def portion(command: Command, budget: int, unit: int, *, whole: bool = False) -> int | float:
    """How many units fit: whole ones, or thousandths where not one does and the engine takes fractions."""
    size = budget // unit or (0 if whole else 1000 * budget // unit / 1000)
    if not size:
        problem = f"{budget / GB:g} GB leaves a rank's pool empty" if budget else "the tier has no budget"
        command.refuse("tier_budget", ("offload",), f"{problem}; give a large enough `gb` or `dram_share`")
    return size
