"""GPUs and ports, leased all or nothing among every run and user of the node."""

import logging
import random
import socket
import time
from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress

from pydantic import Field

from servegate.backends.launch import HOST
from servegate.config.site import Site
from servegate.node.gpus import Gpu
from servegate.node.locks import Lock, LockInfo, QueueEntry, describe_holder, locks_folder, wait_in_queue
from servegate.node.owner import Owner
from servegate.node.owner_lock import OwnerLock, alive
from servegate.record.verdict import Verdict, fault_error
from servegate.text import counted

logger = logging.getLogger(__name__)


class _LeaseInfo(LockInfo, populate_by_name=True):
    """Who has a GPU or a port. After a handover the file is unlocked, and this alone keeps the lease."""

    new_owner: Owner | None = Field(None, alias="heir")
    until: float = 0
    """When the lease ends if neither the new owner nor its lock can be seen from here."""

    def outlives_lock(self, site: Site) -> bool:
        if self.new_owner is None:
            return False
        lives = alive(self.new_owner, site)
        return time.time() < self.until if lives is None else lives


class Lease:
    """The GPUs and ports of one server, held until `release` or until this process ends."""

    owner_lock: OwnerLock
    """Shows that the server which runs on this lease is no orphan."""

    def __init__(self, site: Site, label: str) -> None:
        self.gpus: tuple[Gpu, ...] = ()
        self.ports: tuple[int, ...] = ()
        self._site = site
        self._label = label
        self._folder = locks_folder(site)
        self._locks: dict[Gpu | int, Lock] = {}
        self._stack = ExitStack()

    def release(self) -> None:
        if self._locks:
            logger.debug("releasing the lease of %s", self._label)
        self._stack.close()
        self._unlock(*self._locks)

    def hand_over(self, owner: Owner) -> None:
        """From now on the lease lasts as long as `owner` lives, which has inherited `owner_lock`."""
        logger.debug("handing the lease of %s over to pid %d", self._label, owner.pid)
        who = describe_holder(f"the kept server of {self._label}", owner.pid)
        owner = self.owner_lock.hand_over(owner)
        self._write(_LeaseInfo(who=who, new_owner=owner, until=time.time() + self._site.node.keep))
        self._unlock(*self._locks)

    def _take_gpus(
        self, candidates: Sequence[Gpu], count: int, ahead: list[QueueEntry], usable: Callable[[Gpu], bool]
    ) -> str | None:
        """None once they are taken, else who holds them or waits for them."""
        reserved = {uuid for entry in ahead for uuid in entry.wants}
        holders = {gpu: who for gpu in candidates if (who := self._try_lock(gpu))}
        free = [gpu for gpu in candidates if gpu not in holders and gpu.uuid not in reserved]
        clean = [gpu for gpu in free if usable(gpu)]
        busy = len(candidates) - len(free)
        # Unusable ones are leased only when waiting cannot help, so that preflight reports them.
        if len(clean) < count and (len(free) < count or len(clean) + busy >= count):
            self._unlock(*self._locks)
            waiters = [entry for entry in ahead if any(gpu.uuid in entry.wants for gpu in candidates)]
            return _describe_blockers(holders, waiters)
        chosen = [*clean, *(gpu for gpu in free if gpu not in clean)][:count]
        self.gpus = tuple(sorted(chosen, key=lambda gpu: gpu.index))
        self._unlock(*self._locks.keys() - chosen)
        self._write(_LeaseInfo(who=describe_holder(self._label)))
        return None

    def _take_ports(self, count: int, row: int, host: str) -> None:
        """In rows of this length."""
        first, last = self._site.node.ports
        starts = range(first, min(last, 65535) + 2 - row)
        # At random, so that a port is not reused just after its last server has stopped.
        for start in random.SystemRandom().sample(starts, len(starts)):
            if len(self.ports) >= count:
                break
            wanted = range(start, start + row)
            if all(self._try_lock(port) is None and _bindable(host, port) for port in wanted):
                self.ports += tuple(wanted)
            else:
                self._unlock(*self._locks.keys() & wanted)
        if len(self.ports) < count:
            kind = "free ports in a row" if row > 1 else "free ports"
            cause = f"needs {count} {kind} from {first} to {last}, found {len(self.ports)}"
            raise fault_error(Verdict.NODE, cause, advice="Widen node.ports in servegate.toml.")
        self._write(_LeaseInfo(who=describe_holder(self._label)))

    def _try_lock(self, item: Gpu | int) -> str | None:
        """Lock a GPU or a port, or say who has it."""
        name = f"gpu-{item.uuid}" if isinstance(item, Gpu) else f"port-{item}"
        lock = self._locks[item] = Lock(self._folder / f"{name}.lock")
        taken, info = lock.take(), lock.read(_LeaseInfo)
        if taken and not (info and info.outlives_lock(self._site)):
            return None
        self._unlock(item)
        return info.who if info else "another run"

    def _unlock(self, *items: Gpu | int) -> None:
        for item in items:
            self._locks.pop(item).close()

    def _write(self, info: _LeaseInfo) -> None:
        for lock in self._locks.values():
            lock.write(info)


def acquire(
    site: Site,
    *,
    label: str,
    candidates: Sequence[Gpu],
    count: int,
    ports: int,
    progress: Callable[[str], None],
    usable: Callable[[Gpu], bool] = lambda _: True,
    wait: bool = True,
    in_a_row: bool = False,
    host: str = HOST,
) -> Lease:
    """Wait for `count` of the candidates. Nobody overtakes an earlier run that wants the same GPUs.

    Nothing is held while waiting, so the caller must hold no other lease on GPUs either.
    """
    if count > len(candidates):
        raise fault_error(Verdict.NODE, f"needs {count} GPUs, and this run may use {len(candidates)}")
    lease = Lease(site, label)

    def attempt(ahead: list[QueueEntry]) -> str | None:
        blockers = lease._take_gpus(candidates, count, ahead, usable)
        if blockers and not wait:
            raise fault_error(Verdict.NODE, f"its GPUs are in use: {blockers}")
        return blockers and f"{counted(count, 'GPU')}: {blockers}"

    logger.debug("asking for a lease of %d GPUs and %d ports for %s", count, ports, label)
    try:
        if count:
            entry = QueueEntry(who=describe_holder(label), wants=[gpu.uuid for gpu in candidates])
            with wait_in_queue(locks_folder(site) / "lease", entry, site, progress, attempt):
                pass
        lease._take_ports(ports, ports if in_a_row else 1, host)
        lease.owner_lock = OwnerLock(site, label, lease._stack)
    except BaseException:
        lease.release()
        raise
    logger.debug("got GPUs %s and ports %s for %s", [gpu.index for gpu in lease.gpus], lease.ports, label)
    return lease


def _describe_blockers(holders: dict[Gpu, str], waiters: Sequence[QueueEntry]) -> str:
    indices: dict[str, list[str]] = {}
    for gpu, who in holders.items():
        indices.setdefault(who, []).append(str(gpu.index))
    parts = [f"{who} holds GPU {','.join(held)}" for who, held in indices.items()]
    return "; ".join([*parts, *(f"{entry.who} is ahead in line" for entry in waiters)])


def _bindable(host: str, port: int) -> bool:
    with socket.socket() as probe, suppress(OSError):
        probe.bind((host, port))
        return True
    return False
