"""LMCache: a sidecar for vLLM, and part of each worker for ATOM."""

from servegate.backends.flags import Config, Flags
from servegate.backends.launch import HOST, Command, Placement, ProcessSpec
from servegate.backends.tiers.budget import GB, GIB, budget_bytes, portion, ranks
from servegate.backends.tiers.connectors import EXTRA, TRANSFER, with_host_tier
from servegate.catalog.cell import Cell
from servegate.record.result import Allocation

CHUNK = "LMCACHE_CHUNK_SIZE"
DEFAULT_CHUNK = "256"
NO_HYBRID_MANAGER = "--disable-hybrid-kv-cache-manager"

_FIRST_GB = 20
_START_SECONDS = 600
_SECONDS_PER_GB = 0.5
"""On ROCm the whole pool is allocated before the sidecar answers: 512 GB has taken 40 s."""


def sidecar(cell: Cell, placement: Placement, command: Command) -> None:
    """GiB in one pool for the whole server, never divided by its ranks."""
    budget = budget_bytes(cell, placement)
    size = portion(command, budget, GIB)  # LMCache's "GB" is 2**30 bytes
    port, http_port = placement.ports[2:4]
    with_host_tier(cell, placement, command, hash_seed="0")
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
    flags = Flags(
        {
            "--host": HOST,
            "--port": port,
            "--http-host": HOST,
            "--http-port": http_port,
            "--l1-size-gb": size,
            "--l1-init-size-gb": min(_FIRST_GB, max(int(size), 1)),
            "--l1-read-ttl-seconds": 7200,
            "--chunk-size": command.env.get(CHUNK, DEFAULT_CHUNK),
            "--max-workers": ranks(cell),
            "--eviction-policy": "LRU",
            "--supported-transfer-mode": "lmcache_driven",
        }
    )
    command.sidecars = (
        ProcessSpec(
            name="lmcache",
            argv=("lmcache", "server", *flags.argv()),
            env=dict(command.env),
            ready_url=f"http://{HOST}:{http_port}/healthcheck",
            start_timeout=_START_SECONDS + _SECONDS_PER_GB * size,
        ),
    )
    command.offload = Allocation(
        tier="lmcache",
        budget_gb=budget / GB,
        allocated_gb=size * GIB / GB,
        setting=f"--l1-size-gb {size}",
        shared_memory=True,
    )


def in_process(cell: Cell, placement: Placement, command: Command) -> None:
    """GiB for each rank."""
    budget = budget_bytes(cell, placement)
    size = portion(command, budget, GIB * ranks(cell))
    command.fix_config("tier_setting", TRANSFER, {"kv_connector": "lmcache_offload", "kv_role": "offload"})
    command.fix_env("tier_setting", "LMCACHE_LOCAL_CPU", "True")
    command.fix_env("tier_setting", "LMCACHE_MAX_LOCAL_CPU_SIZE", str(size))
    command.default_env(PYTHONHASHSEED="0", **{CHUNK: DEFAULT_CHUNK})
    command.offload = Allocation(
        tier="lmcache",
        budget_gb=budget / GB,
        allocated_gb=size * ranks(cell) * GIB / GB,
        setting=f"LMCACHE_MAX_LOCAL_CPU_SIZE={size}",
    )
