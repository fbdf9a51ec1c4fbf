"""What a backend is told about the node, and the processes that it answers with."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from pydantic import JsonValue

from servegate.backends.flags import Config, Flags, decoded, leaves, merged, same, words
from servegate.catalog.cell import Cell
from servegate.catalog.roles import DECODE, PREFILL
from servegate.record.result import Allocation
from servegate.record.verdict import Verdict, fault_error

HOST = "127.0.0.1"
PORTS = 4
"""Ports leased for each server: HTTP first, then the engine's own and its sidecar's."""


def port_count(cell: Cell) -> int:
    """A worker has two more for each rank. They are in a row, as connectors add the rank to a first one."""
    worker = cell.role in (PREFILL, DECODE)
    return PORTS + 2 * worker * max(cell.gpus.count, cell.gpus.tensor_parallel or 1)


@dataclass(frozen=True)
class Checkpoint:
    repo: str
    revision: str | None = None


@dataclass(frozen=True)
class Address:
    """Where one process of a cell listens."""

    role: str | None
    host: str
    ports: tuple[int, ...]

    @property
    def url(self) -> str:
        return f"http://{self.host}:{self.ports[0]}"


@dataclass(frozen=True)
class Placement:
    """What the node gives a server."""

    ports: tuple[int, ...]
    weights: Mapping[str, str] = field(default_factory=dict)
    """Repo to the folder in which the server sees it, for the model and its drafts."""
    dram_bytes: int = 0
    """The node's host memory. 0, for a plan made elsewhere, stands for a full-sized node."""
    node_gpus: int = 8
    profile_dir: str | None = None
    """Where the server writes kernel traces, if they are wanted."""
    host: str = HOST
    """Another address only where the cell spans nodes."""
    peers: tuple[Address, ...] = ()
    """Every process of a cell with roles, from the moment that all have their ports."""

    def path(self, repo: str) -> str:
        return self.weights.get(repo, repo)


@dataclass(frozen=True)
class ProcessSpec:
    """One process that a cell needs."""

    name: str
    """Its role, which also names its log."""
    argv: tuple[str, ...]
    env: Mapping[str, str]
    ready_url: str = ""
    """What must answer with 200 before the next process starts. The last one is asked for a token instead."""
    start_timeout: float = 0


@dataclass(frozen=True)
class Launch:
    """All that serves a cell."""

    processes: tuple[ProcessSpec, ...]
    """They start in this order and stop in its reverse. The last takes requests."""
    offload: Allocation | None = None
    forced_acceptance: float | None = None

    @property
    def argv(self) -> tuple[str, ...]:
        return self.processes[-1].argv

    @property
    def env(self) -> Mapping[str, str]:
        return self.processes[-1].env

    @property
    def sidecars(self) -> tuple[ProcessSpec, ...]:
        return self.processes[:-1]


@dataclass(frozen=True)
class FieldProblem:
    """A rule that a cell breaks."""

    rule: str
    field: tuple[str, ...]
    """The path within the cell, such as `("args", "--port")`."""
    message: str


@dataclass(frozen=True)
class ForcedAcceptance:
    """Where a command fakes the acceptance of draft tokens."""

    field: tuple[str, ...]
    length: float | None
    """None where the flags do not give it."""


@dataclass
class Command:
    """A launch while it is put together, and what in the cell stands against it."""

    head: tuple[str, ...]
    """The entry point, and the flags that the harness owns."""
    flags: Flags
    env: dict[str, str]
    sidecars: tuple[ProcessSpec, ...] = ()
    offload: Allocation | None = None
    forced_acceptance: float | None = None
    problems: list[FieldProblem] = field(default_factory=list)
    """Why the cell cannot be launched as it is written. These cannot be waived."""

    def refuse(self, rule: str, path: tuple[str, ...], message: str) -> None:
        self.problems.append(FieldProblem(rule, path, message))

    def fix_flag(self, rule: str, name: str, value: JsonValue) -> None:
        """Set a flag that follows from another of the cell's fields, and refuse any other value for it."""
        if name in self.flags and not same(self.flags.get(name), value):
            self._contradicted(rule, self.flags.field(name), name, value)
        self.flags.set(name, value)

    def fix_config(self, rule: str, name: str, fixed: Config, defaults: Config | None = None) -> None:
        """The same for some fields of a JSON-valued flag. The cell's other fields win over `defaults`."""
        given = self.flags.config(name)
        if name in self.flags and not given and decoded(self.flags.get(name)) != {}:
            self.refuse(rule, self.flags.field(name), "this is not a JSON object; write it as a YAML map")
        values = dict(leaves(given))
        for path, value in leaves(fixed):
            if path in values and not same(values[path], value):
                self._contradicted(rule, self.flags.field(name), path[-1], value)
        self.flags.set(name, merged(merged(merged(fixed, defaults or {}), given), fixed))

    def fix_env(self, rule: str, name: str, value: str) -> None:
        if not same(self.env.get(name, value), value):
            self._contradicted(rule, ("env", name), name, value)
        self.env[name] = value

    def default_env(self, **values: str) -> None:
        self.env |= {name: value for name, value in values.items() if name not in self.env}

    def launch(self) -> Launch:
        if self.problems:
            first = self.problems[0]
            raise fault_error(Verdict.CONFIG, f"{'.'.join(first.field)}: {first.message}")
        server = ProcessSpec("server", (*self.head, *self.flags.argv()), self.env)
        return Launch((*self.sidecars, server), self.offload, self.forced_acceptance)

    def _contradicted(self, rule: str, path: tuple[str, ...], name: str, value: JsonValue) -> None:
        origin = {"forced_curve": "speculation.forced", "roles": "roles"}.get(rule, "offload")
        # Ports are leased for each run.
        made = "" if rule == "roles" else f", which makes it {' '.join(words(value)) or 'true'}"
        self.refuse(rule, path, f"{name} follows from `{origin}`{made}; remove it")
