"""The offload tiers: each gives an engine one budget of host memory, in its own unit."""

import math
from fractions import Fraction

from servegate.backends.flags import Config, Flags, leaves
from servegate.backends.launch import HOST, Command, Placement, ProcessSpec
from servegate.catalog.cell import Cell, Tier
from servegate.record.result import Allocation

GB = 10**9
GIB = 2**30
DRAM_CAP = 2_861_022 * 2**20
"""InferenceX counts at most 3 TB of a node, so that a share means the same on any large node."""
KEPT_BY_SIDECAR = 0.8 * 0.8
"""LMCache's server drops a fifth of what it holds once it is 80% full."""

TRANSFER = "--kv-transfer-config"
EXTRA = "kv_connector_extra_config"
CHUNK = "LMCACHE_CHUNK_SIZE"
DEFAULT_CHUNK = "256"
NO_HYBRID_MANAGER = "--disable-hybrid-kv-cache-manager"
HICACHE = "--enable-hierarchical-cache"

_PREFIX_CACHING = "--enable-prefix-caching"
_SIDECAR_FIRST_GB = 20
_SIDECAR_START_SECONDS = 600
_SIDECAR_SECONDS_PER_GB = 0.5
"""On ROCm the whole pool is allocated before the sidecar answers: 512 GB has taken 40 s."""


def tensor_parallel(cell: Cell) -> int:
    return cell.gpus.count if cell.gpus.tensor_parallel is None else cell.gpus.tensor_parallel


def ranks(cell: Cell) -> int:
    """The workers that each keep a pool, data-parallel ones included."""
    return max(cell.gpus.count, tensor_parallel(cell), 1)


def _budget_bytes(cell: Cell, placement: Placement) -> int:
    """For the whole server. 0 where the cell gives none."""
    if cell.offload and cell.offload.gb:
        return math.floor(Fraction(str(cell.offload.gb)) * GB)
    if not cell.offload or not cell.offload.dram_share:
        return 0
    dram = min(placement.dram_bytes or DRAM_CAP, DRAM_CAP)
    count = cell.gpus.count
    of_node = Fraction(count, max(placement.node_gpus, count)) if count else 1
    return math.floor(dram * Fraction(str(cell.offload.dram_share)) * of_node / GB) * GB


def _portion(command: Command, budget: int, unit: int, *, whole: bool = False) -> int | float:
    """How many units fit: whole ones, or thousandths where not one does and the engine takes fractions."""
    size = budget // unit or (0 if whole else 1000 * budget // unit / 1000)
    if not size:
        problem = f"{budget / GB:g} GB leaves a rank's pool empty" if budget else "the tier has no budget"
        command.refuse("tier_budget", ("offload",), f"{problem}; give a large enough `gb` or `dram_share`")
    return size


def _allocation(tier: Tier, budget: int, allocated: float, setting: str, **kind: bool) -> Allocation:
    """From bytes."""
    return Allocation(tier=tier, budget_gb=budget / GB, allocated_gb=allocated / GB, setting=setting, **kind)


def vllm_gpu_only(cell: Cell, placement: Placement, command: Command) -> None:
    # vLLM leaves it off for hybrid models, and a cell without a tier must compare with one that has it.
    command.flags.default(_PREFIX_CACHING)


def _with_host_tier(command: Command, *, hash_seed: str) -> None:
    command.flags.default(_PREFIX_CACHING)
    # Processes must hash blocks alike, and the offload proof's flush route exists only in dev mode.
    command.default_env(PYTHONHASHSEED=hash_seed, VLLM_SERVER_DEV_MODE="1")


def vllm_simple(cell: Cell, placement: Placement, command: Command) -> None:
    """Bytes for each rank."""
    budget = _budget_bytes(cell, placement)
    size = _portion(command, budget, ranks(cell), whole=True)
    _with_host_tier(command, hash_seed="42")
    fixed: Config = {
        "kv_connector": "SimpleCPUOffloadConnector",
        "kv_role": "kv_both",
        EXTRA: {"cpu_bytes_to_use_per_rank": size},
    }
    command.fix_config("tier_setting", TRANSFER, fixed, {EXTRA: {"lazy_offload": False}})
    if (EXTRA, "cpu_bytes_to_use") in dict(leaves(command.flags.config(TRANSFER))):
        message = "the size follows from `offload`; remove cpu_bytes_to_use"
        command.refuse("tier_setting", command.flags.field(TRANSFER), message)
    setting = f"cpu_bytes_to_use_per_rank={size}"
    command.offload = _allocation("vllm-simple", budget, size * ranks(cell), setting)


def vllm_native(cell: Cell, placement: Placement, command: Command) -> None:
    """GiB for all the tensor-parallel ranks together."""
    budget = _budget_bytes(cell, placement)
    engines = ranks(cell) // max(tensor_parallel(cell), 1)
    size = _portion(command, budget, GIB * engines)
    _with_host_tier(command, hash_seed="42")
    command.fix_flag("tier_setting", "--kv-offloading-backend", "native")
    command.fix_flag("tier_setting", "--kv-offloading-size", size)
    command.offload = _allocation("vllm-native", budget, size * engines * GIB, f"--kv-offloading-size {size}")


def lmcache_sidecar(cell: Cell, placement: Placement, command: Command) -> None:
    """GiB in one pool for the whole server, never divided by its ranks."""
    budget = _budget_bytes(cell, placement)
    size = _portion(command, budget, GIB)  # LMCache's "GB" is 2**30 bytes
    port, http_port = placement.ports[2:4]
    _with_host_tier(command, hash_seed="0")
    command.default_env(LMCACHE_BLOCKING_TIMEOUT_SECS="1200")
    if not cell.model.hybrid:
        command.flags.default(NO_HYBRID_MANAGER)
    fixed: Config = {
        "kv_connector": "LMCacheMPConnector",
        "kv_role": "kv_both",
        EXTRA: {"lmcache.mp.host": f"tcp://{HOST}", "lmcache.mp.port": port},
    }
    defaults: Config = {
        "kv_connector_module_path": "lmcache.integration.vllm.lmcache_mp_connector",
        EXTRA: {"lmcache.mp.mq_timeout": 6000.0},
    }
    command.fix_config("tier_setting", TRANSFER, fixed, defaults)
    args: Config = {
        "--host": HOST,
        "--port": port,
        "--http-host": HOST,
        "--http-port": http_port,
        "--l1-size-gb": size,
        "--l1-init-size-gb": min(_SIDECAR_FIRST_GB, max(int(size), 1)),
        "--l1-read-ttl-seconds": 7200,
        "--chunk-size": command.env.get(CHUNK, DEFAULT_CHUNK),
        "--max-workers": ranks(cell),
        "--eviction-policy": "LRU",
        "--supported-transfer-mode": "lmcache_driven",
    }
    argv = ("lmcache", "server", *Flags(args).argv())
    ready_url = f"http://{HOST}:{http_port}/healthcheck"
    timeout = _SIDECAR_START_SECONDS + _SIDECAR_SECONDS_PER_GB * size
    command.sidecars = (ProcessSpec("lmcache", argv, dict(command.env), ready_url, timeout),)
    command.offload = _allocation("lmcache", budget, size * GIB, f"--l1-size-gb {size}", shared_memory=True)


def lmcache_in_process(cell: Cell, placement: Placement, command: Command) -> None:
    """GiB for each rank."""
    budget = _budget_bytes(cell, placement)
    size = _portion(command, budget, GIB * ranks(cell))
    command.fix_config("tier_setting", TRANSFER, {"kv_connector": "lmcache_offload", "kv_role": "offload"})
    command.fix_env("tier_setting", "LMCACHE_LOCAL_CPU", "True")
    command.fix_env("tier_setting", "LMCACHE_MAX_LOCAL_CPU_SIZE", str(size))
    command.default_env(PYTHONHASHSEED="0", **{CHUNK: DEFAULT_CHUNK})
    setting = f"LMCACHE_MAX_LOCAL_CPU_SIZE={size}"
    command.offload = _allocation("lmcache", budget, size * ranks(cell) * GIB, setting)


def hicache(cell: Cell, placement: Placement, command: Command) -> None:
    """GB for each rank and pool, unless the cell sizes the pools by its own ratio."""
    flags, budget = command.flags, _budget_bytes(cell, placement)
    flags.default(HICACHE)
    if "--hicache-ratio" in flags:
        if flags.number("--hicache-size"):
            fix = "remove it, and size the pool by the ratio or the budget"
            message = f"it would override --hicache-ratio; {fix}"
            command.refuse("tier_setting", flags.field("--hicache-size"), message)
        # The real size follows the GPU's pool, unknown before the start. The budget stands in for it.
        allocated: float = budget
        setting = f"--hicache-ratio {flags.text('--hicache-ratio')} (the budget is not enforced)"
    else:
        # A hybrid model keeps its recurrent state in a second pool of the same size.
        pools = ranks(cell) * (2 if cell.model.hybrid else 1)
        size = _portion(command, budget, GB * pools, whole=True)
        command.fix_flag("tier_setting", "--hicache-size", size)
        allocated, setting = size * pools * GB, f"--hicache-size {size}"
    command.offload = _allocation("hicache", budget, allocated, setting, pinned=True)
