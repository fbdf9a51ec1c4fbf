"""A first come, first served line of processes, kept in lock files so that the dead drop out."""

import getpass
import itertools
import os
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Self

from pydantic import BaseModel, ValidationError

from servegate.node.locks import Lock
from servegate.record.verdict import Verdict, fault_error

# A waiter that has been suspended for this many seconds may be overtaken.
_SILENT = 60


class Note(BaseModel):
    """What the holder of a lock tells the others."""

    who: str

    @classmethod
    def of(cls, lock: Lock) -> Self | None:
        try:
            return cls.model_validate_json(lock.read())
        except ValidationError:
            return None


class QueueEntry(Note):
    wants: list[str]
    number: int = 0
    admitted: bool = False
    seen: float = 0


def describe_holder(label: str, pid: int | None = None) -> str:
    try:
        user = getpass.getuser()
    except (KeyError, OSError):
        user = str(os.getuid())
    return f"{label} (user {user}, pid {pid or os.getpid()})"


class QueueSlot:
    """One place in a line. It is taken at the first `turn`, and kept until the block ends."""

    def __init__(self, folder: Path, line: str, ticket: QueueEntry, timeout: float) -> None:
        self._folder = folder
        self._line = line
        self._ticket = ticket
        self._timeout = timeout
        self._slot: Lock | None = None
        self._stack = ExitStack()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._stack.close()

    @contextmanager
    def turn(self) -> Iterator[list[QueueEntry]]:
        """Hold the whole line still, and give the tickets that come before this one."""
        with Lock(self._folder / f"{self._line}.lock") as gate:
            self._enter(gate)
            others = self._others()
            if self._slot is None:
                self._ticket.number = max((other.number for other in others), default=0) + 1
                self._slot = self._free_slot()
            now = self._ticket.seen = time.time()
            yield [
                other
                for other in others
                if other.admitted or (other.number < self._ticket.number and now - other.seen < _SILENT)
            ]
            self._slot.write(self._ticket.model_dump_json())

    def _enter(self, gate: Lock) -> None:
        deadline = time.monotonic() + max(self._timeout, _SILENT)
        while not gate.take():
            if time.monotonic() > deadline:
                raise fault_error(
                    Verdict.NODE,
                    f"another run does not let go of {gate.path}",
                    advice="It may be suspended: `lslocks` names it.",
                )
            time.sleep(0.005)

    def _others(self) -> list[QueueEntry]:
        tickets = []
        for path in self._folder.glob(f"{self._line}-*.lock"):
            if self._slot is None or path != self._slot.path:
                with Lock(path) as slot:
                    if not slot.take() and (ticket := QueueEntry.of(slot)):
                        tickets.append(ticket)
        return sorted(tickets, key=lambda ticket: ticket.number)

    def _free_slot(self) -> Lock:
        numbers = itertools.count()
        while True:
            slot = self._stack.enter_context(Lock(self._folder / f"{self._line}-{next(numbers)}.lock"))
            if slot.take():
                return slot
            slot.close()
