"""A first-in, first-out queue of processes. Each entry is a held lock file, so a dead process drops out."""

import getpass
import os
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from servegate.node.locks import Lock, LockInfo, Waiting, take_first_free
from servegate.record.verdict import Verdict, fault_error

# A waiter that has been suspended for this many seconds may be overtaken.
_STALE_SECONDS = 60


class QueueEntry(LockInfo):
    """One process in a queue, as its lock file describes it."""

    wants: list[str]
    number: int = 0
    admitted: bool = False
    seen: float = 0

    def is_ahead_of(self, number: float) -> bool:
        return self.admitted or (self.number < number and time.time() - self.seen < _STALE_SECONDS)


def describe_holder(label: str, pid: int | None = None) -> str:
    try:
        user = getpass.getuser()
    except (KeyError, OSError):
        user = str(os.getuid())
    return f"{label} (user {user}, pid {pid or os.getpid()})"


@contextmanager
def read_queue(queue: Path, timeout: float) -> Iterator[list[QueueEntry]]:
    """The entries in order of arrival. No other process reads or changes the queue until the block ends."""
    with Lock(queue.with_suffix(".lock")) as mutex:
        deadline = time.monotonic() + max(timeout, _STALE_SECONDS)
        while not mutex.take():
            if time.monotonic() > deadline:
                cause = f"another run does not let go of {mutex.path}"
                raise fault_error(Verdict.NODE, cause, advice="It may be suspended: `lslocks` names it.")
            time.sleep(0.005)
        entries = []
        for path in queue.parent.glob(f"{queue.name}-*.lock"):
            with Lock(path) as lock:
                if not lock.take() and (entry := QueueEntry.of(lock)):
                    entries.append(entry)
        yield sorted(entries, key=lambda entry: entry.number)


@contextmanager
def wait_in_queue(
    queue: Path, entry: QueueEntry, waiting: Waiting, attempt: Callable[[list[QueueEntry]], str | None]
) -> Iterator[None]:
    """Call `attempt` with the entries ahead until it names nothing to wait for. The block stays queued."""
    with ExitStack() as stack:
        lock = None
        while True:
            with read_queue(queue, waiting.timeout) as entries:
                if lock is None:
                    entry.number = max((other.number for other in entries), default=0) + 1
                    lock = take_first_free(queue.parent, f"{queue.name}-", stack)
                entry.seen = time.time()
                blocker = attempt([other for other in entries if other.is_ahead_of(entry.number)])
                lock.write(entry)
            if blocker is None:
                break
            waiting.pause(blocker)
        yield
