"""The process that something belongs to, named so that a reused pid is not mistaken for it."""

import os
import socket
from dataclasses import dataclass
from pathlib import Path
from typing import Self


@dataclass(frozen=True)
class Owner:
    """A process, as labels and lock files record it."""

    host: str
    pid: int
    start: int
    """Clock ticks from boot to the process's start, which setting the clock does not change."""
    namespace: int
    """The pid namespace in which `pid` has its meaning."""
    lock: str = ""
    """Names the `OwnerLock` that it holds. An owner of the first release has none."""

    @classmethod
    def me(cls) -> Self:
        return cls.of(os.getpid())

    @classmethod
    def of(cls, pid: int) -> Self:
        """Raises ProcessLookupError if there is no such process."""
        try:
            _, start = _stat(pid)
        except FileNotFoundError:
            raise ProcessLookupError(pid) from None
        return cls(socket.gethostname(), pid, start, _namespace())

    @classmethod
    def parse(cls, text: str) -> Self:
        """The inverse of `str`. Raises ValueError."""
        host, pid, start, rest = text.rsplit(":", 3)
        namespace, _, lock = rest.partition("@")
        if not 0 < int(pid) < 2**31:
            raise ValueError(f"not a pid: {pid}")
        return cls(host, int(pid), int(start), int(namespace), lock)

    def __str__(self) -> str:
        # With a lock, the first release cannot parse it, and so leaves its server alone. It must, as it
        # does not know our keep-alive processes.
        return f"{self.host}:{self.pid}:{self.start}:{self.namespace}{self.lock and '@'}{self.lock}"

    @property
    def visible(self) -> bool:
        """Whether this process could see it: same host, same pid namespace."""
        return (self.host, self.namespace) == (socket.gethostname(), _namespace())

    def alive(self) -> bool:
        """By its pid alone. False only when it has certainly ended."""
        if not self.visible:
            return True
        try:
            state, start = _stat(self.pid)
        except OSError:
            return exists(self.pid)
        return start == self.start and state not in "ZX"


def _stat(pid: int) -> tuple[str, int]:
    # The name comes first, in brackets, and may hold brackets and spaces of its own.
    fields = Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")[2].split()
    if not fields:
        raise ProcessLookupError(pid)
    return fields[0].decode(), int(fields[19])


def exists(pid: int) -> bool:
    """With `hidepid`, /proc leaves out the processes of other users."""
    try:
        os.kill(pid, 0)
    except OSError as error:
        return not isinstance(error, ProcessLookupError)
    return True


def _namespace() -> int:
    try:
        return Path("/proc/self/ns/pid").stat().st_ino
    except OSError:
        return 0
