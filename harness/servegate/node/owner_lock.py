"""The lock by which an owner shows that it lives, even to a run in another pid namespace or container."""

import fcntl
import os
import uuid
from contextlib import ExitStack, suppress
from dataclasses import replace
from pathlib import Path

from pydantic import ValidationError

from servegate.config.site import Site
from servegate.node.locks import LockInfo, describe_holder, disk_faults, locks_folder, take_first_free
from servegate.node.owner import Owner


class _OwnerInfo(LockInfo):
    """The files are used again and again, so each says whose it is now."""

    token: str
    kept_by: int | None = None
    """The user whose keep-alive process has it."""


class OwnerLock:
    """Held until `stack` closes, or by the process to which it is handed over."""

    def __init__(self, site: Site, label: str, stack: ExitStack) -> None:
        self._lock = lock = take_first_free(locks_folder(site), "owner-", stack)
        self._info = _OwnerInfo(who=describe_holder(label), token=uuid.uuid4().hex)
        lock.write(self._info)
        with disk_faults(lock.path):
            name = f"{lock.path.name},{_identity(lock.fileno())},{self._info.token}"
        self.owner = replace(Owner.me(), lock=name)

    def fileno(self) -> int:
        return self._lock.fileno()

    def hand_over(self, heir: Owner) -> Owner:
        """To a process that has inherited `fileno`. Gives it as the lock's owner."""
        self._lock.write(self._info.model_copy(update={"kept_by": os.getuid()}))
        self._lock.close(unlock=False)
        return replace(heir, lock=self.owner.lock)


def alive(owner: Owner, site: Site) -> bool | None:
    """None where neither its lock nor its pid can be seen from here."""
    held, _ = _inspect(owner, site)
    return held if held or not owner.visible else owner.alive()


def kept_by_me(owner: Owner, site: Site) -> bool:
    """Whether it has handed its lock to a keep-alive process of this user, which still runs."""
    held, info = _inspect(owner, site)
    return bool(held and info and info.kept_by == os.getuid())


def _inspect(owner: Owner, site: Site) -> tuple[bool | None, _OwnerInfo | None]:
    """Whether it holds its lock, with None unless this is the very file that it locked, and what it wrote."""
    try:
        name, identity, token = owner.lock.split(",")
        fd = os.open(site.node.locks / Path(name).name, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK)
    except (OSError, ValueError):
        return None, None
    try:
        if _identity(fd) != identity:
            return None, None
        # Shared, so that two who ask at once do not take each other for the owner.
        with suppress(BlockingIOError):
            fcntl.flock(fd, fcntl.LOCK_SH | fcntl.LOCK_NB)
            return False, None
        info = _OwnerInfo.model_validate_json(os.pread(fd, 65536, 0))
    except (OSError, ValidationError):
        return None, None
    finally:
        os.close(fd)
    return info.token == token, info


def _identity(fd: int) -> str:
    """While a file is open, its kernel gives no other these numbers, even after it has been deleted."""
    status = os.fstat(fd)
    return f"{Path('/proc/sys/kernel/random/boot_id').read_text().strip()}.{status.st_dev}.{status.st_ino}"
