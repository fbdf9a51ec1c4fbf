"""A KV connector that joins an offload tier to a prefill worker's transport."""

import math

from pydantic import JsonValue

from servegate.backends.flags import Config, Flags, number
from servegate.backends.tiers import EXTRA, GB, GIB
from servegate.catalog.cell import Offload
from servegate.catalog.parallel import DATA_PARALLEL, PARALLEL_ALIASES
from servegate.errors import InputError
from servegate.importers.cells import Note, ServerFlags

JOINERS = ("multi", "MultiConnector")
_STORES = {"atom": "lmcache_offload", "vllm": "SimpleCPUOffloadConnector"}
_VARIABLES = {
    "max_pending_saves": "OFFLOAD_MAX_PENDING_SAVES",
    "slot_sidecar_staging_slots": "OFFLOAD_SLOT_STAGING_SLOTS",
}
"""ATOM reads these where its connector lacks the key."""
_ONLY_HOST = "but a cell can offload only to host memory"


def split(config: Config, engine: str, note: Note) -> tuple[Config, Config]:
    """The transport's connector, and the tier's settings."""
    outer, store = _settings(config), _STORES.get(engine, "a tier")
    listed = outer.pop("connectors", None)
    parts = [each for each in listed if isinstance(each, dict)] if isinstance(listed, list) else []
    names = [str(each.get("kv_connector")) for each in parts]
    if len(names) != 2 or names.count(store) != 1 or {"None", *JOINERS} & set(names):
        joins = f"its KV connector {config['kv_connector']} joins {' and '.join(names) or 'nothing'}"
        raise InputError(f"{joins}; a cell can join only a transport and {store}")
    for key in outer:
        note(f"{key} of {config['kv_connector']} is left out; servegate writes that connector")
    tier = parts.pop(names.index(store))
    return parts[0], _settings(tier)


def take_tier(settings: Config, worker: ServerFlags, note: Note) -> Offload:
    """With the budget from which the backend works out the source's own size."""
    rest, ranks = dict(settings), worker.gpus(()).count
    if worker.engine == "atom":
        offload = Offload(tier="lmcache", gb=math.ceil(_lmcache_gib(rest, worker, note) * GIB) * ranks / GB)
    else:
        offload = Offload(tier="vllm-simple", gb=_simple_bytes(rest, worker) * ranks / GB)
    for key in rest:
        note(f"{key} of {_STORES[worker.engine]} is left out; `offload` writes that connector")
    return offload


def _lmcache_gib(rest: Config, worker: ServerFlags, note: Note) -> float:
    """For each rank. The connector's settings become variables, over which they win in ATOM."""
    for key in list(rest):
        name = key.replace(".", "_").upper() if key.startswith("lmcache.") else _VARIABLES.get(key)
        if name:
            value = rest.pop(key)
            worker.env.pop(name, None)
            if value is not None and value != []:
                worker.add_env({name: ",".join(map(str, value)) if isinstance(value, list) else str(value)})
    for name in ("LMCACHE_LOCAL_DISK", "LMCACHE_REMOTE_URL"):
        if worker.env.get(name):
            raise InputError(f"its LMCache has another store, {name}, {_ONLY_HOST}")
    if worker.env.pop("LMCACHE_LOCAL_CPU", "true").lower() not in ("true", "1"):
        raise InputError(f"its LMCache has LMCACHE_LOCAL_CPU off, {_ONLY_HOST}")
    name = "LMCACHE_MAX_LOCAL_CPU_SIZE"
    size = _size(name, worker.env.pop(name, None))
    if size > 1 and size % 1:
        note(f"{name} is rounded down to whole GiB")
    return size


def _simple_bytes(rest: Config, worker: ServerFlags) -> int:
    """For each rank. The ranks of one data-parallel engine share `cpu_bytes_to_use`."""
    if (store := rest.pop("kv_offload_backend", "cpu")) != "cpu":
        raise InputError(f"its kv_offload_backend is {store}, {_ONLY_HOST}")
    if not rest.get("lazy_offload"):
        rest.pop("lazy_offload", None)
    whole, name = rest.pop("cpu_bytes_to_use", None), "cpu_bytes_to_use_per_rank"
    if name in rest or whole is None:
        return int(_size(name, rest.pop(name, None)))
    engines = Flags(worker.args(), PARALLEL_ALIASES).integer(DATA_PARALLEL) or 1
    return int(_size("cpu_bytes_to_use", whole)) * engines // worker.gpus(()).count


def _size(name: str, value: JsonValue) -> float:
    if not 0 < (size := number(value) or 0) < 2**63:
        raise InputError(f"its offload tier needs a size above 0 in {name}, and has {value}")
    return size


def _settings(connector: Config) -> Config:
    extra = connector.get(EXTRA)
    own = {key: value for key, value in connector.items() if key not in ("kv_connector", "kv_role", EXTRA)}
    return own | (extra if isinstance(extra, dict) else {})
