"""Prefill and decode workers and their router, less what servegate or the site decides."""

import re
from collections.abc import Mapping
from typing import Any, TypeVar

from pydantic import BaseModel, Field, JsonValue

from servegate.backends.flags import Config, decoded
from servegate.backends.tiers import EXTRA, TRANSFER
from servegate.catalog.cell import Gpus, Offload, Role, Roles, Router
from servegate.catalog.parallel import long_name
from servegate.catalog.roles import ONE_NODE, total_gpus
from servegate.errors import InputError
from servegate.importers.cells import Archs, Note, ServerFlags, Target
from servegate.importers.document import reading
from servegate.importers.joined import JOINERS, split, take_tier
from servegate.registry import backend

V = TypeVar("V")

_FABRIC = re.compile(
    r"\w+_SOCKET_IFNAME|IBDEVICES|NCCL_IB_(HCA|TC|FIFO_TC|SL)|MORI_(RDMA|IO)_(TC|SL|DEVICES)|\w+_GID_INDEX"
    r"|UCX_(NET_DEVICES|IB_TRAFFIC_CLASS|IB_SL)|MC_(TE_FILTERS|IB_TC)|--[\w-]+-ib-device"
)
_OWNED = re.compile(
    r"(SGLANG|VLLM|ATOM)_HOST_IP|VLLM_NIXL_SIDE_CHANNEL_(HOST|PORT)|VLLM_MOONCAKE_BOOTSTRAP_PORT"
    r"|ATOM_DP_(MASTER|BASE)_PORT|HF_HOME|(HF|HUGGINGFACE)_HUB_CACHE"
    r"|--(disaggregation-(mode|bootstrap-port)|nccl-port|base-gpu-id|dist-init-addr|prometheus-(host|port))"
    r"|--((vllm-)?pd-disaggregation|prefill|decode|worker-urls|backend|kv-connector|vllm-discovery-address)"
)
_OWNED_KEYS = ("kv_role", "proxy_ip", "proxy_ping_port", "http_port", "handshake_port", "notify_port")
_HIDES_FAILURE = re.compile(r"--(disable-(retries|circuit-breaker|health-check)|(health|retry|cb)-.*)")


class Node(BaseModel):
    gpus_per_node: int = Field(8, ge=1, le=1024)

    def require_room(self, gpus: int) -> None:
        if gpus > self.gpus_per_node:
            raise InputError(f"a worker has {gpus} GPUs, and a node {self.gpus_per_node}; {ONE_NODE}")


class Member(ServerFlags):
    """The workers of one role, or the router."""

    def __init__(self, target: Target, note: Note, workers: int = 1) -> None:
        super().__init__(target, note)
        self.workers = workers
        self.transport: str | None = None
        self.tier: Config | None = None

    def add_flag(self, flag: str, value: JsonValue) -> None:
        name = long_name(flag)
        if name == "--disaggregation-transfer-backend":
            self.use(str(value))
        elif name == TRANSFER:
            self._add_connector(decoded(value))
        elif _HIDES_FAILURE.fullmatch(name):
            self._note(f"{flag} is left out; a router's retries, circuit breaker and health checks are off")
        elif self._kept(name, value, "if the engine picks the wrong devices, add yours to `args`"):
            super().add_flag(flag, value)

    def add_env(self, variables: Mapping[str, str]) -> None:
        advice = "set yours under [container.env] in servegate.toml"
        super().add_env({name: value for name, value in variables.items() if self._kept(name, value, advice)})

    def use(self, connector: str) -> None:
        pairing = backend(self.engine).disaggregation
        known = pairing.transports if pairing else ()
        self.transport = connector.lower().removesuffix("connector")
        if self.transport not in known:
            raise InputError(f"its transport {connector} is none of {self.engine}'s: {', '.join(known)}")

    def take_offload(self) -> Offload | None:
        """In place of the variables that size the tier, so call it once all are added."""
        return None if self.tier is None else take_tier(self.tier, self, self._note)

    def _add_connector(self, config: JsonValue) -> None:
        if not isinstance(config, dict):
            raise InputError(f"{TRANSFER} is not a JSON object")
        self.tier = None
        if config.get("kv_connector") in JOINERS:
            config, self.tier = split(config, self.engine, self._note)
        rest = _unowned(config)
        if connector := rest.pop("kv_connector", None):
            self.use(f"{connector}_tcp" if rest.get("protocol") == "tcp" else str(connector))
        if rest:
            super().add_flag(TRANSFER, rest)

    def _kept(self, name: str, value: JsonValue, advice: str) -> bool:
        if _OWNED.fullmatch(name):
            self._note(f"{name} is left out; servegate sets modes, addresses, ports and model paths")
        elif _FABRIC.fullmatch(name) or "@fabric." in str(value):
            self._note(f"{name} is left out, as it describes a site's network; {advice}")
        else:
            return True
        return False


def pair_fields(prefill: Member, decode: Member, router: Router, arch: Archs) -> dict[str, Any]:
    """What both roles have goes to the cell."""
    if prefill.transport != decode.transport:
        first, second = (role.transport or "the default" for role in (prefill, decode))
        raise InputError(f"prefill's transport is {first}, and decode's is {second}; a cell has one")
    if decode.tier is not None:
        raise InputError("decode has an offload tier, and a cell gives one only to prefill")
    with reading("prefill"):
        offload = prefill.take_offload()
    args, env = _shared(prefill.args(), decode.args()), _shared(prefill.env, decode.env)

    def role(member: Member) -> Role:
        own = {"args": _without(member.args(), args), "env": _without(member.env, env)}
        return Role.model_validate({"gpus": member.gpus(()), "workers": member.workers, **own})

    roles = Roles(prefill=role(prefill), decode=role(decode), router=router)
    gpus = Gpus(count=total_gpus(roles), arch=arch)
    fields = {"args": args, "env": env, "gpus": gpus, "roles": roles}
    return fields | {"transport": prefill.transport, "offload": offload}


def _unowned(config: dict[str, JsonValue]) -> dict[str, JsonValue]:
    rest = {key: value for key, value in config.items() if key not in _OWNED_KEYS}
    if isinstance(extra := rest.pop(EXTRA, None), dict) and (kept := _unowned(extra)):
        rest[EXTRA] = kept
    return rest


def _shared(one: Mapping[str, V], other: Mapping[str, V]) -> dict[str, V]:
    # As text, because True equals 1.
    return {key: value for key, value in one.items() if repr(value) == repr(other.get(key))}


def _without(own: Mapping[str, V], shared: Mapping[str, V]) -> dict[str, V]:
    return {key: value for key, value in own.items() if key not in shared}
