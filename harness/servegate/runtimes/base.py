"""A server that was started, as the watchdog sees it."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol


@dataclass(frozen=True)
class Exit:
    code: int | None
    """As a shell gives it: 128 + N after signal N. None where it cannot be told."""
    oom_killed: bool = False
    lost: str | None = None
    """The node's failing, where that is what ended it: a daemon that went away, a full disk."""


class Instance(Protocol):
    name: str
    """`server`, or a sidecar's name."""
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
