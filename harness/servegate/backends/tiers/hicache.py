"""SGLang's hierarchical cache."""

from servegate.backends.launch import Command, Placement
from servegate.backends.tiers.budget import GB, budget_bytes, portion, ranks
from servegate.catalog.cell import Cell
from servegate.record.result import Allocation

ENABLE = "--enable-hierarchical-cache"


def hicache(cell: Cell, placement: Placement, command: Command) -> None:
    """GB for each rank and pool, unless the cell sizes the pools by its own ratio."""
    flags, budget = command.flags, budget_bytes(cell, placement)
    flags.default(ENABLE)
    if "--hicache-ratio" in flags:
        if flags.number("--hicache-size"):
            message = (
                "it would override --hicache-ratio; remove it, and size the pool by the ratio or the budget"
            )
            command.refuse("tier_setting", flags.field("--hicache-size"), message)
        # The real size follows the GPU's pool, unknown before the start. The budget stands in for it.
        allocated = budget / GB
        setting = f"--hicache-ratio {flags.text('--hicache-ratio')} (the budget is not enforced)"
    else:
        # A hybrid model keeps its recurrent state in a second pool of the same size.
        pools = ranks(cell) * (2 if cell.model.hybrid else 1)
        size = portion(command, budget, GB * pools, whole=True)
        command.fix_flag("tier_setting", "--hicache-size", size)
        allocated, setting = size * pools, f"--hicache-size {size}"
    command.offload = Allocation(
        tier="hicache", budget_gb=budget / GB, allocated_gb=allocated, setting=setting, pinned=True
    )
