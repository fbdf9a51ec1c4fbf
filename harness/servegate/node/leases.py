"""GPUs and ports, leased all or nothing among every run and user of the node."""

import os
import random
import socket
import time
from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
from pathlib import Path

from servegate.backends.launch import HOST
from servegate.config.site import Site
from servegate.node.gpus import Gpu
from servegate.node.locks import Lock, Waiting, unusable
from servegate.node.owner import Owner
from servegate.node.queue import Note, QueueEntry, QueueSlot, describe_holder
from servegate.record.verdict import Verdict, fault_error


class _Claim(Note):
    heir: Owner | None = None
    until: float = 0
    """When to stop believing in an heir that cannot be seen from here, such as one in another container."""

    def outlives_lock(self) -> bool:
        if self.heir is None:
            return False
        return self.heir.alive() if self.heir.visible else time.time() < self.until


class Lease:
    """Held until `release`, or until this process ends."""

    def __init__(self, site: Site, label: str) -> None:
        self.gpus: tuple[Gpu, ...] = ()
        self.ports: tuple[int, ...] = ()
        self._site = site
        self._label = label
        self._folder = locks_folder(site)
        self._locks: list[Lock] = []

    def release(self) -> None:
        while self._locks:
            self._locks.pop().close()

    def hand_over(self, owner: Owner) -> None:
        """From now on the lease lasts as long as `owner` lives, and `release` does nothing."""
        who = describe_holder(f"the kept server of {self._label}", owner.pid)
        claim = _Claim(who=who, heir=owner, until=time.time() + self._site.node.keep)
        for lock in self._locks:
            lock.write(claim.model_dump_json())
        self.release()

    def _take_gpus(
        self,
        candidates: Sequence[Gpu],
        count: int,
        ahead: Sequence[QueueEntry],
        usable: Callable[[Gpu], bool],
    ) -> str | None:
        """None once they are taken, else who is in the way."""
        promised = {uuid for ticket in ahead for uuid in ticket.wants}
        with ExitStack() as probes:
            locks = {gpu: probes.enter_context(self._lock(f"gpu-{gpu.uuid}")) for gpu in candidates}
            holders = {gpu: who for gpu, lock in locks.items() if (who := _try(lock))}
            free = [gpu for gpu in candidates if gpu not in holders and gpu.uuid not in promised]
            clean = [gpu for gpu in free if usable(gpu)]
            might_come = len(candidates) - len(free)
            # Dirty ones go out only when waiting cannot help, so that preflight reports them.
            if len(clean) < count and (len(free) < count or len(clean) + might_come >= count):
                rivals = [ticket for ticket in ahead if any(gpu.uuid in ticket.wants for gpu in candidates)]
                return _in_the_way(holders, rivals)
            chosen = [*clean, *(gpu for gpu in free if gpu not in clean)][:count]
            self.gpus = tuple(sorted(chosen, key=lambda gpu: gpu.index))
            for gpu, lock in locks.items():
                if gpu in chosen:
                    self._keep(lock)
                else:
                    lock.close()
            probes.pop_all()
        return None

    def _take_ports(self, count: int) -> None:
        first, last = self._site.node.ports
        ports = range(first, min(last, 65535) + 1)
        # At random, so that a port is not reused just after its last server has stopped.
        for port in random.SystemRandom().sample(ports, len(ports)):
            if len(self.ports) == count:
                return
            with ExitStack() as probe:
                lock = probe.enter_context(self._lock(f"port-{port}"))
                if _try(lock) is None and _bindable(port):
                    self._keep(lock)
                    self.ports += (port,)
                    probe.pop_all()
        if len(self.ports) < count:
            raise fault_error(
                Verdict.NODE,
                f"needs {count} free ports from {first} to {last}, found {len(self.ports)}",
                advice="Widen node.ports in servegate.toml.",
            )

    def _lock(self, name: str) -> Lock:
        return Lock(self._folder / f"{name}.lock")

    def _keep(self, lock: Lock) -> None:
        self._locks.append(lock)
        lock.write(_Claim(who=describe_holder(self._label)).model_dump_json())


def acquire(
    site: Site,
    *,
    label: str,
    candidates: Sequence[Gpu],
    count: int,
    ports: int,
    progress: Callable[[str], None],
    usable: Callable[[Gpu], bool] | None = None,
    wait: bool = True,
) -> Lease:
    """Wait for `count` of the candidates. Nobody overtakes an earlier run that wants the same GPUs.

    Nothing is held while waiting, so the caller must hold no other lease on GPUs either.
    """
    if count > len(candidates):
        raise fault_error(Verdict.NODE, f"needs {count} GPUs, and this run may use {len(candidates)}")
    lease = Lease(site, label)
    try:
        if count:
            ticket = QueueEntry(who=describe_holder(label), wants=[gpu.uuid for gpu in candidates])
            waiting = Waiting(site.node.lease_wait, progress)
            with QueueSlot(locks_folder(site), "lease", ticket, site.node.lease_wait) as place:
                while True:
                    with place.turn() as ahead:
                        obstacle = lease._take_gpus(candidates, count, ahead, usable or (lambda _: True))
                    if obstacle is None:
                        break
                    if not wait:
                        raise fault_error(Verdict.NODE, f"its GPUs are in use: {obstacle}")
                    waiting.pause(f"{count} GPU{'s' * (count > 1)}: {obstacle}")
        lease._take_ports(ports)
    except BaseException:
        lease.release()
        raise
    return lease


def locks_folder(site: Site) -> Path:
    """The node-wide folder, made so that every user can add to it and none can remove another's file."""
    folder = site.node.locks
    try:
        for path in (*reversed(folder.parents), folder):
            if not path.is_dir():
                with suppress(FileExistsError):
                    path.mkdir()
                    path.chmod(0o1777 if path == folder else 0o755)
        if folder.is_symlink() and folder.lstat().st_uid not in (0, os.geteuid()):
            raise OSError("it is a link that another user made")
    except OSError as error:
        raise unusable(folder, error) from None
    return folder


def _try(lock: Lock) -> str | None:
    """Take the lock, or say who has it."""
    taken = lock.take()
    claim = _Claim.of(lock)
    if taken and not (claim and claim.outlives_lock()):
        return None
    return claim.who if claim else "another run"


def _in_the_way(holders: dict[Gpu, str], rivals: Sequence[QueueEntry]) -> str:
    indices: dict[str, list[str]] = {}
    for gpu, who in holders.items():
        indices.setdefault(who, []).append(str(gpu.index))
    parts = [f"{who} holds GPU {','.join(held)}" for who, held in indices.items()]
    return "; ".join([*parts, *(f"{ticket.who} is ahead in line" for ticket in rivals)])


def _bindable(port: int) -> bool:
    with socket.socket() as probe:
        try:
            probe.bind((HOST, port))
        except OSError:
            return False
    return True
