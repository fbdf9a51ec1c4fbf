"""Prefill and decode workers behind an engine's router, as one backend."""

from abc import abstractmethod
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import ClassVar

from servegate.backends.base import Backend, Fetch, Requested
from servegate.backends.engine import ManagedFlag, manage, managed_host, managed_port
from servegate.backends.flags import Config, Flags
from servegate.backends.launch import HOST, PORTS, Address, Checkpoint, Command, Placement
from servegate.backends.metrics import document
from servegate.backends.tiers import TRANSFER
from servegate.catalog.cell import Cell
from servegate.catalog.parallel import DATA_PARALLEL
from servegate.catalog.roles import DECODE, ONE_NODE, PREFILL, worker_cell
from servegate.record.activity import Counters
from servegate.text import hint, quoted

KV_ROLES = {PREFILL: "kv_producer", DECODE: "kv_consumer"}

_LIBRARIES = {
    **dict.fromkeys(("mooncake", "mooncake_tcp"), "mooncake.engine"),
    **dict.fromkeys(("mori", "moriio"), "mori.io"),
}
_OF_PREFILL = ("prompt_tokens", "prefix_hits", "prefix_queries", "offload_hits")
_OF_DECODE = ("output_tokens", "spec_steps", "spec_drafted", "spec_accepted")
_OF_BOTH = ("running", "computed_tokens", "preemptions")


@dataclass(frozen=True)
class KvCounters:
    """What one worker tells of the prompts that it has served. None is "unavailable"."""

    prompt_tokens: float | None = None
    computed_tokens: float | None = None
    """Those of them that it prefilled itself."""
    moved: float | None = None
    """The KV that it sent or received, in `Disaggregation.moved_unit`. Only one side counts it."""


class Disaggregation(Backend):
    """Its own command is the router's. A worker's is its engine's, with what `pair` adds."""

    program: ClassVar[tuple[str, ...]]
    """The router's, up to and with the flags that make it split prefill from decode."""
    transports: ClassVar[tuple[str, ...]]
    """The first is the default."""
    host_env: ClassVar[str]
    """The variable with the address that a worker gives its peers."""
    tiers: ClassVar[tuple[str, ...]]
    """The offload tiers that a prefill worker can have beside its transport."""
    moved_unit: ClassVar[str] = "tokens"
    help_flag: ClassVar[str | None] = None
    """For a router that is not written in Python: the flag at which it stops, once it has read the others."""
    no_eviction: ClassVar[Mapping[str, bool | int]] = {"--disable-health-check": True}
    """Keeps a router from dropping a worker, which would hide a dead one and fail a busy one."""

    def __init__(self, engine: Backend) -> None:
        self.engine = engine
        # Routers take only text, and list models by rules of their own.
        self.dialect = replace(engine.dialect, token_ids=False, lists_model=False)
        self.balances_vram, self.admin_key_env = engine.balances_vram, engine.admin_key_env

    @abstractmethod
    def connect(self, cell: Cell, placement: Placement, command: Command, transport: str) -> None:
        """Give a worker's command its mode, its transport and the ports for that."""

    @abstractmethod
    def kv_counters(self, cell: Cell, fetch: Fetch, log: str) -> KvCounters:
        """Of one worker. `log` is what it has written since the first of two readings."""

    def transport(self, cell: Cell) -> str:
        """Of a worker, or of a whole cell. vLLM's name for one is that of a class."""
        worker = worker_cell(cell, DECODE) if cell.roles else cell
        named = cell.transport or self.named_transport(Flags(worker.args)) or self.transports[0]
        return named.lower().removesuffix("connector")

    def named_transport(self, flags: Flags) -> str | None:
        """Where a worker's own flags choose it."""
        return str(flags.config(TRANSFER).get("kv_connector") or "")

    def library(self, cell: Cell) -> str | None:
        """The module that a worker imports for its transport, where that is known."""
        return _LIBRARIES.get(self.transport(cell))

    def alone(self, cell: Cell) -> Config | None:
        """The body fields with which a prefill worker answers by itself. None where it must not be asked."""
        return None if self.transport(cell) == "moriio" else {}

    def joined(self, transport: Config, tier: Config) -> Config:
        """The connector that runs both of these, where a tier is a KV connector as the transport is."""
        return transport

    def bootstrap_port(self, cell: Cell, prefill: Address) -> int | None:
        """The port that the router is told beside a prefill worker's URL."""
        return None

    def router_first(self, cell: Cell) -> bool:
        """Whether the workers report to the router, which must then be up before them."""
        return False

    def worker_flags(self, cell: Cell, placement: Placement) -> Iterable[str]:
        """The words that tell the router where its workers are."""
        # A rehearsal has no peers yet.
        unplaced = (Address(role, placement.host, placement.ports * 2) for role in KV_ROLES)
        for peer in placement.peers or unplaced:
            if peer.role in KV_ROLES:
                yield from (f"--{peer.role}", peer.url)
            if peer.role == PREFILL and (port := self.bootstrap_port(cell, peer)):
                yield str(port)

    def known_workers(self, fetch: Fetch) -> int | None:
        """How many the router sends requests to, where it tells."""
        count = document(fetch, "/readiness").get("healthy_workers")
        return count if isinstance(count, int) else None

    def pair(self, cell: Cell, placement: Placement, command: Command, add_tier: Callable[[], None]) -> None:
        flags, transport = command.flags, self.transport(cell)
        if transport not in self.transports:
            message = f"{cell.backend} has no transport {quoted(transport)}{hint(transport, self.transports)}"
            command.refuse("roles", ("transport",), message)
            transport = self.transports[0]
        local = f"{DATA_PARALLEL}-local"
        if (flags.integer("--nnodes") or 1) > 1:
            command.refuse("roles", flags.field("--nnodes"), f"{ONE_NODE}; use more workers instead")
        elif local in flags and flags.integer(local) != flags.integer(DATA_PARALLEL):
            command.refuse("roles", flags.field(local), f"{ONE_NODE}; use more workers instead")
        self.own_address(command, self.host_env, placement)
        self.connect(cell, placement, command, transport)
        if cell.offload and cell.offloads and cell.offload.tier not in self.tiers:
            message = f"with roles, {cell.backend} has only these tiers: {', '.join(('none', *self.tiers))}"
            command.refuse("tier_backend", ("offload", "tier"), message)
            return
        own = flags.config(TRANSFER)
        flags.remove(TRANSFER)
        add_tier()
        if own:
            flags.set(TRANSFER, self.joined(own, flags.config(TRANSFER)) if TRANSFER in flags else own)

    def own_address(self, command: Command, variable: str, placement: Placement) -> None:
        """A cell may name loopback, as one does that it extends."""
        command.fix_env("roles", variable, HOST)
        command.env[variable] = placement.host

    def command(self, cell: Cell, placement: Placement) -> Command:
        given = "it follows from `roles`, so remove it"
        hidden = "the router would otherwise hide a failed worker, so remove it"
        managed = {
            **{name: ManagedFlag(None, given, True) for name in self.program if name.startswith("--")},
            **dict.fromkeys(("--prefill", "--decode", "--worker-urls"), ManagedFlag(None, given)),
            "--host": managed_host(placement.host),
            "--port": managed_port(placement.ports[0]),
            "--prometheus-host": managed_host(),
            "--prometheus-port": managed_port(placement.ports[1]),
            "--disable-retries": ManagedFlag(True, hidden, True),
            "--disable-circuit-breaker": ManagedFlag(True, hidden, True),
            **{name: ManagedFlag(value, hidden, value) for name, value in self.no_eviction.items()},
            **self.managed_flags(cell, placement),
        }
        command = Command(self.program, Flags(cell.args), dict(cell.env))
        manage(command, managed)
        # A router retitles its process, which would wipe the variables by which a kept one is found.
        command.default_env(SPT_NOENV="1")
        command.head += tuple(self.worker_flags(cell, placement))
        return command

    def managed_flags(self, cell: Cell, placement: Placement) -> dict[str, ManagedFlag]:
        """More of the router's."""
        return {}

    def stops_at_parser(self, cell: Cell) -> bool:
        return True

    def served_name(self, cell: Cell, placement: Placement) -> str:
        return self.engine.served_name(cell, placement)

    def checkpoints(self, cell: Cell) -> tuple[Checkpoint, ...]:
        if cell.role:
            return super().checkpoints(cell)
        workers = (worker_cell(cell, role) for role in KV_ROLES)
        return tuple(dict.fromkeys(each for worker in workers for each in self.engine.checkpoints(worker)))

    def requested(self, cell: Cell) -> Requested:
        """Decode writes the replies, and prefill keeps the prefix cache."""
        prefill, decode = (self.engine.requested(worker_cell(cell, role)) for role in KV_ROLES)
        fractions = (prefill.memory_fraction, decode.memory_fraction)
        return replace(
            decode,
            memory_fraction=max(filter(None, fractions)) if all(fractions) else None,
            context_length=min(filter(None, (prefill.context_length, decode.context_length)), default=None),
            prefix_caching=prefill.prefix_caching,
        )

    def admin_key(self, cell: Cell) -> str | None:
        return self.engine.admin_key(worker_cell(cell, DECODE))

    def overshoot(self, cell: Cell) -> int:
        return self.engine.overshoot(worker_cell(cell, DECODE))


def side_port(ports: Sequence[int], second: bool = False) -> int:
    """The first port of one of a worker's two rows, which have a port for each rank."""
    return ports[PORTS + second * (len(ports) - PORTS) // 2]


def combined(prefill: Sequence[Counters], decode: Sequence[Counters]) -> Counters:
    """Each request passes both roles, so each counter is taken from the one that does that work."""
    both = [*prefill, *decode]
    # A sum over some of the workers would pass for a sum over all.
    if Counters() in both:
        return Counters()

    def values(name: str, workers: Sequence[Counters]) -> list[float]:
        return [value for each in workers if (value := getattr(each, name)) is not None]

    sources = ((_OF_PREFILL, prefill), (_OF_DECODE, decode), (_OF_BOTH, both))
    sums = {name: sum(found) for names, of in sources for name in names if (found := values(name, of))}
    # A request waits on decode while prefill has it.
    waiting = [sum(found) for of in (prefill, decode) if (found := values("waiting", of))]
    return Counters(
        **sums, waiting=max(waiting, default=None), kv_use=max(values("kv_use", both), default=None)
    )
