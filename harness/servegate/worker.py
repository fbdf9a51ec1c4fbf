"""Child processes that cannot outlive this one, and the messages that a Python child exchanges with it."""

import fcntl
import logging
import os
import pickle
import select
import signal
import socket
import struct
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from time import monotonic
from typing import Any, NoReturn

_EXIT_SECONDS = 5
_LAST_LINES = 12
_LENGTH = struct.Struct("!Q")
_log = logging.getLogger(__name__)


@contextmanager
def child(
    name: str, argv: Sequence[str], *, pass_fds: Sequence[int] = (), **options: Any
) -> Iterator[subprocess.Popen[Any]]:
    """A `Popen` whose whole process group is killed when the block ends, or this process does."""
    # The kernel signals the owner of an O_ASYNC pipe when its writing end closes. Unlike PR_SET_PDEATHSIG,
    # that reaches the whole group, and does not fire when the thread that started the child ends.
    read_fd, write_fd = os.pipe()
    with os.fdopen(read_fd, "rb") as theirs, os.fdopen(write_fd, "wb"):
        process = subprocess.Popen(argv, pass_fds=[read_fd, *pass_fds], start_new_session=True, **options)
        try:
            fcntl.fcntl(theirs, fcntl.F_SETOWN, -process.pid)
            fcntl.fcntl(theirs, fcntl.F_SETSIG, signal.SIGKILL)
            fcntl.fcntl(theirs, fcntl.F_SETFL, os.O_ASYNC)
            _log.debug("started %s, pid %d", name, process.pid)
            yield process
        finally:
            if process.poll() is None:
                with suppress(ProcessLookupError, subprocess.TimeoutExpired):
                    os.killpg(process.pid, signal.SIGKILL)
                    process.wait(_EXIT_SECONDS)
                _log.debug("killed %s, pid %d", name, process.pid)
            else:
                _log.debug("%s, pid %d, ended with status %d", name, process.pid, process.returncode)


class Channel:
    """One end of a socket pair that carries pickled messages.

    `multiprocessing.connection` would block on a peer that is stopped halfway through a message.
    """

    def __init__(self, end: socket.socket) -> None:
        self.socket = end
        self._inbox, self._outbox = bytearray(), bytearray()

    def send(self, message: object) -> None:
        """On a non-blocking socket, what does not fit now is left for `flush` or `receive`."""
        data = pickle.dumps(message)
        self._outbox += _LENGTH.pack(len(data)) + data
        self.flush()

    def flush(self) -> None:
        while self._outbox:
            try:
                del self._outbox[: self.socket.send(self._outbox, socket.MSG_NOSIGNAL)]
            except OSError:
                return  # The socket is full, or the peer is gone, which `receive` reports.

    def receive(self, timeout: float | None = None) -> Any:
        """The next message, or None if no whole one comes in time."""
        deadline = monotonic() + (timeout or 0)
        while (message := self._take()) is None:
            self.flush()
            try:
                data = self.socket.recv(1 << 20, socket.MSG_DONTWAIT)
            except BlockingIOError:
                if timeout is not None and monotonic() >= deadline:
                    return None
                Channel.wait([self], None if timeout is None else deadline - monotonic())
                continue
            except OSError:
                data = b""
            if not data:
                self._peer_gone()
            self._inbox += data
        return message

    @staticmethod
    def wait(channels: Iterable["Channel"], timeout: float | None) -> None:
        """Until a `receive` that gave None is worth repeating on one of them."""
        poll = select.poll()
        for channel in channels:
            poll.register(channel.socket, select.POLLIN | (select.POLLOUT if channel._outbox else 0))
        poll.poll(None if timeout is None else max(0, timeout) * 1000)

    def _take(self) -> Any:
        if len(self._inbox) < _LENGTH.size:
            return None
        if len(self._inbox) < (end := _LENGTH.size + _LENGTH.unpack_from(self._inbox)[0]):
            return None
        data = self._inbox[_LENGTH.size : end]
        del self._inbox[:end]
        return pickle.loads(data)

    def _peer_gone(self) -> NoReturn:
        raise EOFError


class Worker(Channel):
    """The parent's end of a function that runs in a fresh interpreter.

    The function is called with the other `Channel`, whose socket blocks, and with `args`. These travel
    through the socket, so they may hold secrets. `send` never blocks here, and `receive` raises `FaultError`
    once the worker has ended and its messages are read.
    """

    def __init__(
        self,
        name: str,
        function: Callable[..., None],
        *args: object,
        log: Path | None = None,
        env: Mapping[str, str] | None = None,
    ) -> None:
        self._name = name
        # The package may be on this process's path through pytest's `pythonpath` alone.
        path = [str(Path(__file__).parents[1]), *filter(None, [os.environ.get("PYTHONPATH")])]
        ours, theirs = socket.socketpair()
        with theirs, ExitStack() as stack:
            super().__init__(stack.enter_context(ours))
            ours.setblocking(False)
            self._output = (
                stack.enter_context(log.open("w+b")) if log else stack.enter_context(tempfile.TemporaryFile())
            )
            # `-P` keeps a file in the user's folder from standing in for a library. The module is for `ps`.
            argv = [sys.executable, "-P", "-m", __name__, str(theirs.fileno()), function.__module__]
            self._process = stack.enter_context(
                child(
                    name,
                    argv,
                    pass_fds=[theirs.fileno()],
                    stdin=subprocess.DEVNULL,
                    stdout=self._output,
                    stderr=subprocess.STDOUT,
                    env={**os.environ, **(env or {}), "PYTHONPATH": os.pathsep.join(path)},
                )
            )
            self.send((function, args))
            self._cleanup = stack.pop_all()

    def close(self) -> None:
        """Kills the worker and all that it started."""
        self._cleanup.close()

    def _peer_gone(self) -> NoReturn:
        # Only here, to keep pydantic out of the load workers.
        from servegate.record.verdict import Verdict, fault_error

        with suppress(subprocess.TimeoutExpired):
            self._process.wait(_EXIT_SECONDS)
        status = self._process.returncode
        if status in (-signal.SIGKILL, -signal.SIGTERM):
            cause = f"{self._name} was killed by {signal.Signals(-status).name}"
            raise fault_error(Verdict.NODE, cause, advice="The node may be out of memory: see dmesg.")
        self._output.seek(0)
        lines = self._output.read().decode(errors="replace").strip().splitlines()
        cause = f"{self._name} ended with status {status}"
        raise fault_error(Verdict.INTERNAL, cause, evidence="\n".join(lines[-_LAST_LINES:]))


if __name__ == "__main__":
    parent = Channel(socket.socket(fileno=int(sys.argv[1])))
    parent.socket.setblocking(True)
    parent.socket.set_inheritable(False)
    main, arguments = parent.receive()
    main(parent, *arguments)
