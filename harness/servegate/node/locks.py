"""Lock files that several users can share, each of which says who holds it, and queues made of them.

A queue is first in, first out. Each entry is a held lock file, so a dead process drops out.
"""

import getpass
import itertools
import os
import stat
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from pathlib import Path
from typing import TypeVar

from filelock import lock_descriptor, unlock_descriptor
from pydantic import BaseModel, ValidationError

from servegate.config.site import Site
from servegate.record.verdict import Verdict, fault_error

Progress = Callable[[str], None]

_POLL_SECONDS = 0.1
_REPEAT_SECONDS = 60
_FLAGS = os.O_RDWR | os.O_NOFOLLOW | os.O_NONBLOCK | os.O_CLOEXEC
_open: set["Lock"] = set()

# A waiter that has been suspended for this many seconds may be overtaken.
_STALE_SECONDS = 60


class LockInfo(BaseModel):
    """What the holder of a lock writes into its file. Other releases read it, so its keys are fixed."""

    who: str


_Info = TypeVar("_Info", bound=LockInfo)


class Lock:
    """An open lock file. The kernel frees the lock when its holder dies, so the file is never deleted."""

    def __init__(self, path: Path) -> None:
        self.path = path
        with disk_faults(self.path):
            self._fd = _open_shared(path)
        _open.add(self)

    def take(self) -> bool:
        with disk_faults(self.path):
            return lock_descriptor(self._fd, blocking=False)

    def read(self, kind: type[_Info]) -> _Info | None:
        with disk_faults(self.path), suppress(ValidationError):
            return kind.model_validate_json(os.pread(self._fd, 65536, 0))
        return None

    def write(self, info: LockInfo) -> None:
        with disk_faults(self.path):
            os.ftruncate(self._fd, os.pwrite(self._fd, info.model_dump_json(by_alias=True).encode(), 0))

    def fileno(self) -> int:
        return self._fd

    def close(self, *, unlock: bool = True) -> None:
        """Without `unlock`, a child that has inherited the descriptor goes on holding it."""
        if self in _open:
            _open.remove(self)
            # Closing alone would leave it locked while a child that is being started has a copy.
            if unlock:
                with suppress(OSError):
                    unlock_descriptor(self._fd)
            os.close(self._fd)


class _Waiting:
    """One wait for another run: says what for, without repeating itself, and gives up in the end."""

    def __init__(self, site: Site, progress: Progress) -> None:
        self._timeout = site.node.lease_wait
        self._progress = progress
        self._start = self._reported_at = time.monotonic()
        self._reported = ""

    def pause(self, what: str) -> None:
        now = time.monotonic()
        if now - self._start > self._timeout:
            cause = f"gave up after {self._timeout:g} s of waiting for {what}"
            advice = "Let that run end, or raise node.lease_wait in servegate.toml."
            raise fault_error(Verdict.NODE, cause, advice=advice)
        if what != self._reported or now - self._reported_at > _REPEAT_SECONDS:
            self._reported, self._reported_at = what, now
            self._progress(f"waiting for {what}")
        time.sleep(_POLL_SECONDS)


@contextmanager
def disk_faults(path: Path) -> Iterator[None]:
    """Turns an OSError in the work on `path` into a fault of the node."""
    try:
        yield
    except OSError as error:
        advice = "Check the free space and the permissions there. A folder that users share needs mode 1777."
        cause = f"cannot use {path}: {error.strerror or error}"
        raise fault_error(Verdict.NODE, cause, advice=advice) from None


def locks_folder(site: Site) -> Path:
    """The node-wide folder, made so that every user can add to it and none can remove another's file."""
    folder = site.node.locks
    with disk_faults(folder):
        for path in (*reversed(folder.parents), folder):
            if not path.is_dir():
                with suppress(FileExistsError):
                    path.mkdir()
                    path.chmod(0o1777 if path == folder else 0o755)
        if folder.is_symlink() and folder.lstat().st_uid not in (0, os.geteuid()):
            raise OSError("it is a link that another user made")
    return folder


@contextmanager
def locked(path: Path, what: str, site: Site, progress: Progress) -> Iterator[None]:
    """Holds one lock file. `what` says what a wait for it is for."""
    with closing(Lock(path)) as lock:
        waiting = _Waiting(site, progress)
        while not lock.take():
            waiting.pause(what)
        yield


def take_first_free(folder: Path, prefix: str, stack: ExitStack) -> Lock:
    """The first of `<prefix>0.lock`, `<prefix>1.lock` and so on that nobody holds, until `stack` closes."""
    locks = (stack.enter_context(closing(Lock(folder / f"{prefix}{n}.lock"))) for n in itertools.count())
    return next(lock for lock in locks if lock.take())


class QueueEntry(LockInfo):
    """One process in a queue, as its lock file describes it."""

    wants: list[str]
    number: int = 0
    admitted: bool = False
    seen: float = 0

    def is_ahead_of(self, number: float) -> bool:
        return self.admitted or (self.number < number and time.time() - self.seen < _STALE_SECONDS)


_Attempt = Callable[[list[QueueEntry]], str | None]


def describe_holder(label: str, pid: int | None = None) -> str:
    try:
        user = getpass.getuser()
    except (KeyError, OSError):
        user = str(os.getuid())
    return f"{label} (user {user}, pid {pid or os.getpid()})"


@contextmanager
def read_queue(queue: Path, site: Site) -> Iterator[list[QueueEntry]]:
    """The entries in order of arrival. No other process reads or changes the queue until the block ends."""
    with closing(Lock(queue.with_suffix(".lock"))) as mutex:
        deadline = time.monotonic() + max(site.node.lease_wait, _STALE_SECONDS)
        while not mutex.take():
            if time.monotonic() > deadline:
                cause = f"another run does not let go of {mutex.path}"
                raise fault_error(Verdict.NODE, cause, advice="It may be suspended: `lslocks` names it.")
            time.sleep(0.005)
        entries = []
        for path in queue.parent.glob(f"{queue.name}-*.lock"):
            with closing(Lock(path)) as lock:
                if not lock.take() and (entry := lock.read(QueueEntry)):
                    entries.append(entry)
        yield sorted(entries, key=lambda entry: entry.number)


@contextmanager
def wait_in_queue(
    queue: Path, entry: QueueEntry, site: Site, progress: Progress, attempt: _Attempt
) -> Iterator[None]:
    """Call `attempt` with the entries ahead until it names nothing to wait for. The block stays queued."""
    with ExitStack() as stack:
        lock, waiting = None, _Waiting(site, progress)
        while True:
            with read_queue(queue, site) as entries:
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


def _open_shared(path: Path) -> int:
    # Whoever made the file or its folder a moment ago may not have opened it to others yet.
    for _ in range(20):
        with suppress(PermissionError, FileExistsError):
            return _open_once(path)
        time.sleep(0.05)
    return _open_once(path)


def _open_once(path: Path) -> int:
    try:
        # Without O_CREAT, which fs.protected_regular refuses on another user's file in a sticky folder.
        fd = os.open(path, _FLAGS)
    except FileNotFoundError:
        fd = os.open(path, _FLAGS | os.O_CREAT | os.O_EXCL, 0o666)
        with suppress(OSError):
            os.fchmod(fd, 0o666)
    status = os.fstat(fd)
    # It is written to, so it must not be another name of somebody's file.
    if not stat.S_ISREG(status.st_mode) or status.st_nlink > 1:
        os.close(fd)
        raise OSError("not a plain lock file")
    return fd


def _forget_in_child() -> None:
    """A fork would otherwise keep its parent's locks held after the parent has died."""
    while _open:
        os.close(_open.pop()._fd)


os.register_at_fork(after_in_child=_forget_in_child)
