"""The one interface that every runtime is behind: where a backend's processes run."""

from __future__ import annotations

import re
import shlex
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import ClassVar, Protocol, Self

from servegate import clock, registry
from servegate.assets.weights import Weights
from servegate.backends.launch import HOST, Address, Launch, Placement, ProcessSpec
from servegate.catalog.cell import Cell
from servegate.client.endpoint import Endpoint
from servegate.config.site import Site
from servegate.context import Context
from servegate.node.gpus import Gpu
from servegate.node.host import dram_bytes
from servegate.node.jit_cache import cache_env
from servegate.registry import backend_for

ROOT_SQUASH = (
    "NFS usually treats a container's root as nobody (root_squash): point `cache` and `weights` in "
    "servegate.toml, and --cell-results, at a local disk, or open the folder to everyone."
)

Download = Callable[[Callable[[str], None]], object]
"""It is given a function for progress, and can be pickled."""


class Bash(str):
    """A word of a command that is written in bash already, and is not to be quoted."""

    __slots__ = ()


@dataclass(frozen=True)
class Exit:
    code: int | None
    """As a shell gives it: 128 + N after signal N. None where it cannot be told."""
    oom_killed: bool = False
    lost: str | None = None
    """The node's failing, where that is what ended it: a daemon that went away, a full disk."""
    at: float = field(default_factory=lambda: clock.monotonic(), compare=False)
    """When it ended, by which the first of several failures is told."""


class Instance(Protocol):
    """A process that was started, as the watchdog sees it."""

    name: str
    """`server`, a sidecar's name, or that of a worker or a router."""
    log: Path
    """Raw bytes, complete once `exit` has given a value."""

    def exit(self) -> Exit | None:
        """None while it runs. Never blocks."""

    def oom_killed(self) -> bool:
        """Whether the kernel killed any of its processes for memory."""

    def run(self, argv: Sequence[str], timeout: float) -> str | None:
        """The output of a command run beside the server, or None where that failed."""

    def pids(self) -> list[int]:
        """Its processes, numbered as `run` sees them."""

    def stop(self, grace: float) -> bool:
        """Stop it and all that it started. False if it had to be killed."""


_GRACE_SECONDS = 60
_FIELDS = ("server", "cell", "owner", "grace")


@dataclass(frozen=True)
class Tag:
    """What marks a server as ours: labels on a container, or variables of a process."""

    server: str
    """Unique to one start, and shared by an engine and its sidecars."""
    cell: str
    owner: str
    grace: str = ""
    """The cell's `timeouts.stop`, which a server of an earlier release does not carry."""

    @classmethod
    def from_labels(cls, labels: Mapping[str, str]) -> Self:
        return cls(*(labels.get(f"servegate.{key}", "") for key in _FIELDS))

    @classmethod
    def from_env(cls, env: Mapping[str, str]) -> Self:
        return cls(*(env.get(f"SERVEGATE_{key.upper()}", "") for key in _FIELDS))

    @property
    def labels(self) -> dict[str, str]:
        return {f"servegate.{key}": value for key in _FIELDS if (value := getattr(self, key))}

    @property
    def env(self) -> dict[str, str]:
        return {f"SERVEGATE_{key.upper()}": value for key in _FIELDS if (value := getattr(self, key))}

    @property
    def grace_seconds(self) -> float:
        return float(self.grace) if re.fullmatch(r"[0-9]+(\.[0-9]+)?", self.grace) else _GRACE_SECONDS


@dataclass(frozen=True)
class Found:
    """A part of some run's server."""

    tag: Tag
    what: str
    stop: Callable[[float], bool]
    running: bool = True


@dataclass(frozen=True)
class LaunchConfig:
    """What this node gives one start of a cell's server."""

    cell: Cell
    site: Site
    ports: Sequence[int]
    weights: Sequence[Weights]
    node_gpus: int
    gpus: Sequence[Gpu] = ()
    jit_cache: Path | None = None
    profile_dir: Path | None = None
    tag: Tag | None = None
    """None in a plan."""
    host: str = HOST
    peers: Sequence[Address] = ()

    @property
    def address(self) -> Address:
        return Address(self.cell.role, self.host, tuple(self.ports))

    @property
    def placement(self) -> Placement:
        return Placement(
            ports=tuple(self.ports),
            weights={each.repo: str(each.path) for each in self.weights},
            dram_bytes=dram_bytes(self.site),
            node_gpus=self.node_gpus or 8,
            profile_dir=str(self.profile_dir) if self.profile_dir else None,
            host=self.host,
            peers=tuple(self.peers),
        )

    def env(self, process: ProcessSpec) -> dict[str, str]:
        return {**(cache_env(self.jit_cache) if self.jit_cache else {}), **process.env}


class Runtime(ABC):
    """An instance serves one cell. Only `name`, `start`, `command` and `servers` are required.

    For a cell with roles, `config.cell` is that of one worker or of the router.
    """

    name: ClassVar[str]
    launches: ClassVar[bool] = True
    """False where the server is up already, and needs nothing of this node."""
    isolated: ClassVar[bool] = False
    """The server runs in the cell's image."""

    def __init__(self, cell: Cell) -> None:
        self.cell = cell
        self.site = Site()
        """The run's, from the moment that the runtime has been made."""
        self.image_id: str | None = None
        """Once prepared. It names the JIT cache."""
        self.image_env: dict[str, str] = {}
        self.has_packages = self.isolated
        """It brings software of its own, so there is something to rehearse even for a custom command."""

    @abstractmethod
    def start(
        self, config: LaunchConfig, process: ProcessSpec, log: Path, secrets: Sequence[str]
    ) -> Instance:
        """Marked with `config.tag`, and with its output in `log`, without the `secrets`."""

    @abstractmethod
    def command(self, config: LaunchConfig, process: ProcessSpec) -> list[list[str]]:
        """The same start for a shell, in groups of words that each read well on one line."""

    @classmethod
    @abstractmethod
    def servers(cls) -> list[Found]:
        """All that any run has started on this node, and that is still there."""

    def prepare(self, context: Context) -> Runtime:
        """Pull, build or install. Gives the runtime that is then to be used."""
        return self

    def find(self, context: Context) -> Runtime | None:
        """What `prepare` would give, if that takes no pull, build or install."""
        return self

    def planned(self) -> Runtime:
        """What `prepare` is likely to give, told without a daemon or the network."""
        return self

    def download(self) -> Download | None:
        """What is missing here, if anything is, for a child process to fetch while an earlier cell runs."""
        return None

    def launch(self, config: LaunchConfig) -> Launch:
        return backend_for(config.cell).launch(config.cell, config.placement)

    def endpoint(self, context: Context, config: LaunchConfig) -> Endpoint:
        backend = backend_for(config.cell)
        name = backend.served_name(config.cell, config.placement)
        return Endpoint(config.address.url, name, backend.dialect)

    def python(self, config: LaunchConfig) -> str:
        """The interpreter that the engine's command is most likely to use."""
        return "python3"

    def reclaim(self, config: LaunchConfig, folder: Path) -> None:
        """Make this user the owner of what the server has written there."""

    def setup_commands(self) -> list[str]:
        """Lines of bash that make, on another machine, what `prepare` has made here."""
        return []

    def check_files(self) -> None:
        """For `servegate check`: raise what `prepare` would on any node."""

    def warnings(self) -> list[str]:
        """For `servegate check`: what is allowed, but seldom meant."""
        return []

    def check_node(self) -> None:
        """Raise what keeps the cell from running on this node, of all that is found in a moment."""

    def host_files(self) -> dict[str, tuple[str, str]]:
        """Paths that the cell names and only the host may have, each with the cause and advice for that."""
        return {}

    @classmethod
    def opens_gpus_as_user(cls) -> bool:
        return not cls.isolated

    def check_image(self) -> str | None:
        """For `servegate doctor`: say that the cell's image can be had, or raise."""
        return None

    @classmethod
    def check_daemon(cls) -> str | None:
        """For `servegate doctor`: name the runtime's program and its version, or raise."""
        return None

    def shell(self, config: LaunchConfig) -> str:
        """The whole launch, for bash."""
        lines = [line for each in config.weights if each.view for line in each.view.shell()]
        for process in self.launch(config).processes:
            lines.append(" \\\n  ".join(map(_joined, filter(None, self.command(config, process)))))
            if url := process.ready_url:
                lines[-1] += f" &\nuntil curl -sf -o /dev/null {shlex.quote(url)}; do sleep 1; done"
        return "\n".join(lines)


def _joined(words: Sequence[str]) -> str:
    return " ".join(word if isinstance(word, Bash) else shlex.quote(word) for word in words)


def runtime_for(cell: Cell, forced: str | None, site: Site) -> Runtime:
    """The command line's choice, which is `forced`, comes before the cell's, and that before the site's."""
    chosen = cell.runtime if "runtime" in cell.model_fields_set else site.runtime
    runtime = registry.runtime(forced or chosen)(cell)
    runtime.site = site
    return runtime


def device_paths(gpus: Sequence[Gpu]) -> dict[Path, str]:
    """The host's device nodes, each with its path in a container."""
    nodes = {node for gpu in gpus if gpu.vendor == "amd" for node in gpu.devices}
    return {node: "/dev/" + str(node).rpartition("/dev/")[2] for node in sorted(nodes, reverse=True)}
