"""vLLM's own offload connectors."""

from servegate.backends.flags import Config, leaves
from servegate.backends.launch import Command, Placement
from servegate.backends.tiers.budget import GB, GIB, budget_bytes, portion, ranks, tensor_parallel
from servegate.catalog.cell import Cell
from servegate.record.result import Allocation

TRANSFER = "--kv-transfer-config"
EXTRA = "kv_connector_extra_config"


def gpu_only(cell: Cell, placement: Placement, command: Command) -> None:
    # vLLM leaves it off for hybrid models, and a cell without a tier must compare with one that has it.
    command.flags.default("--enable-prefix-caching")


def with_host_tier(cell: Cell, placement: Placement, command: Command, *, hash_seed: str) -> None:
    gpu_only(cell, placement, command)
    # Processes must hash blocks alike, and the offload proof's flush route exists only in dev mode.
    command.default_env(PYTHONHASHSEED=hash_seed, VLLM_SERVER_DEV_MODE="1")


def simple(cell: Cell, placement: Placement, command: Command) -> None:
    """Bytes for each rank."""
    budget = budget_bytes(cell, placement)
    size = portion(command, budget, ranks(cell), whole=True)
    with_host_tier(cell, placement, command, hash_seed="42")
    fixed: Config = {
        "kv_connector": "SimpleCPUOffloadConnector",
        "kv_role": "kv_both",
        EXTRA: {"cpu_bytes_to_use_per_rank": size},
    }
    command.fix_config("tier_setting", TRANSFER, fixed, {EXTRA: {"lazy_offload": False}})
    if (EXTRA, "cpu_bytes_to_use") in dict(leaves(command.flags.config(TRANSFER))):
        message = "the size follows from `offload`; remove cpu_bytes_to_use"
        command.refuse("tier_setting", command.flags.field(TRANSFER), message)
    command.offload = Allocation(
        tier="vllm-simple",
        budget_gb=budget / GB,
        allocated_gb=size * ranks(cell) / GB,
        setting=f"cpu_bytes_to_use_per_rank={size}",
    )


def native(cell: Cell, placement: Placement, command: Command) -> None:
    """GiB for all the tensor-parallel ranks together."""
    budget = budget_bytes(cell, placement)
    engines = ranks(cell) // max(tensor_parallel(cell), 1)
    size = portion(command, budget, GIB * engines)
    with_host_tier(cell, placement, command, hash_seed="42")
    command.fix_flag("tier_setting", "--kv-offloading-backend", "native")
    command.fix_flag("tier_setting", "--kv-offloading-size", size)
    command.offload = Allocation(
        tier="vllm-native",
        budget_gb=budget / GB,
        allocated_gb=size * engines * GIB / GB,
        setting=f"--kv-offloading-size {size}",
    )
