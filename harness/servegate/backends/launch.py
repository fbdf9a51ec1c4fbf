"""What a backend is told about the node, and the commands that it answers with."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from servegate.record.result import Allocation

HOST = "127.0.0.1"
PORTS = 4
"""Ports leased for each server: HTTP first, then the engine's own and its sidecar's."""


@dataclass(frozen=True)
class Checkpoint:
    repo: str
    revision: str | None = None


@dataclass(frozen=True)
class Placement:
    ports: tuple[int, ...]
    weights: Mapping[str, str] = field(default_factory=dict)
    """Repo to the folder in which the server sees it, for the model and its drafts."""
    dram_bytes: int = 0
    """The node's host memory. 0, for a plan made elsewhere, stands for a full-sized node."""
    node_gpus: int = 8
    profile_dir: str | None = None
    """Where the server writes kernel traces, if they are wanted."""

    def path(self, repo: str) -> str:
        return self.weights.get(repo, repo)


@dataclass(frozen=True)
class Sidecar:
    """A helper that starts before the engine and stops after it, from the same image."""

    name: str
    argv: tuple[str, ...]
    env: Mapping[str, str]
    ready_url: str
    start_timeout: float


@dataclass(frozen=True)
class Launch:
    argv: tuple[str, ...]
    env: Mapping[str, str]
    sidecars: tuple[Sidecar, ...] = ()
    offload: Allocation | None = None
    forced_acceptance: float | None = None
