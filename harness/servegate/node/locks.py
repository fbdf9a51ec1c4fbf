"""Lock files that several users can share, each of which says who holds it."""

import itertools
import os
import stat
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Self

from filelock import lock_descriptor, unlock_descriptor
from pydantic import BaseModel, ValidationError

from servegate.record.verdict import FaultError, Verdict, fault_error

_POLL_SECONDS = 0.1
_REPEAT_SECONDS = 60
_FLAGS = os.O_RDWR | os.O_NOFOLLOW | os.O_NONBLOCK | os.O_CLOEXEC
_open: set["Lock"] = set()


class LockInfo(BaseModel):
    """What the holder of a lock writes into its file. Other releases read it, so its keys are fixed."""

    who: str

    @classmethod
    def of(cls, lock: "Lock") -> Self | None:
        try:
            return cls.model_validate_json(lock.read())
        except ValidationError:
            return None


class Lock:
    """An open lock file. The kernel frees the lock when its holder dies, so the file is never deleted."""

    def __init__(self, path: Path) -> None:
        self.path = path
        with self._faults():
            self._fd = _open_shared(path)
        _open.add(self)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def take(self) -> bool:
        with self._faults():
            return lock_descriptor(self._fd, blocking=False)

    def wait(self, what: str, timeout: float, progress: Callable[[str], None]) -> None:
        waiting = Waiting(timeout, progress)
        while not self.take():
            waiting.pause(what)

    def read(self) -> bytes:
        with self._faults():
            return os.pread(self._fd, 65536, 0)

    def write(self, info: LockInfo) -> None:
        with self._faults():
            os.ftruncate(self._fd, os.pwrite(self._fd, info.model_dump_json(by_alias=True).encode(), 0))

    def close(self) -> None:
        if self in _open:
            _open.remove(self)
            # Closing alone would leave it locked while a child that is being started has a copy.
            with suppress(OSError):
                unlock_descriptor(self._fd)
            os.close(self._fd)

    @contextmanager
    def _faults(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise unusable(self.path, error) from None


class Waiting:
    """One wait for another run: says what for, without repeating itself, and gives up in the end."""

    def __init__(self, timeout: float, progress: Callable[[str], None]) -> None:
        self.timeout = timeout
        self._progress = progress
        self._start = self._reported_at = time.monotonic()
        self._reported = ""

    def pause(self, what: str) -> None:
        now = time.monotonic()
        if now - self._start > self.timeout:
            raise fault_error(
                Verdict.NODE,
                f"gave up after {self.timeout:g} s of waiting for {what}",
                advice="Let that run end, or raise node.lease_wait in servegate.toml.",
            )
        if what != self._reported or now - self._reported_at > _REPEAT_SECONDS:
            self._reported, self._reported_at = what, now
            self._progress(f"waiting for {what}")
        time.sleep(_POLL_SECONDS)


def take_first_free(folder: Path, prefix: str, stack: ExitStack) -> Lock:
    """The first of `<prefix>0.lock`, `<prefix>1.lock` and so on that nobody holds, until `stack` closes."""
    locks = (stack.enter_context(Lock(folder / f"{prefix}{number}.lock")) for number in itertools.count())
    return next(lock for lock in locks if lock.take())


def unusable(path: Path, error: OSError) -> FaultError:
    return fault_error(
        Verdict.NODE,
        f"cannot use {path}: {error.strerror or error}",
        advice="Check the free space and the permissions there. A folder that users share needs mode 1777.",
    )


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
