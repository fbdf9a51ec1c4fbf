"""The worker processes of one point, seen from the parent."""

import math
import os
import resource
import selectors
import socket
import subprocess
import tempfile
from array import array
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from time import monotonic

from servegate import worker
from servegate.client.endpoint import Watch
from servegate.loadgen.messages import CONNECT, GO, Batch, ClientLoadStats, Report, Target, pack, unpack
from servegate.loadgen.prompts import RequestSpec
from servegate.loadgen.row import RequestRow
from servegate.record.verdict import FaultError, Verdict, fault_error

_STREAMS_PER_PROCESS = 128
_MOST_PROCESSES = 16
_SPARE_FILES = 64
_POLL_SECONDS = 0.1
_QUIET_SECONDS = 1
_SILENT_SECONDS = 120


def usable_cores(quota_file: Path = Path("/sys/fs/cgroup/cpu.max")) -> int:
    cores = len(os.sched_getaffinity(0))
    with suppress(OSError, ValueError):
        quota, period = map(int, quota_file.read_text().split())
        return max(1, min(cores, quota // period))
    return cores


def processes_for(concurrency: int, cores: int) -> int:
    """Half of the cores stay with the engine."""
    return max(1, min(math.ceil(concurrency / _STREAMS_PER_PROCESS), cores // 2, _MOST_PROCESSES))


@dataclass
class BatchResult:
    """What came of one batch."""

    rows: list[RequestRow] = field(default_factory=list)
    gaps_ms: "array[float]" = field(default_factory=lambda: array("f"))
    strains: list[ClientLoadStats] = field(default_factory=list)


class _Child:
    def __init__(self) -> None:
        self.socket, theirs = socket.socketpair()
        self.socket.setblocking(False)
        self.inbox, self.outbox = bytearray(), bytearray()
        self.heard = monotonic()
        self._errors = tempfile.TemporaryFile()  # noqa: SIM115
        with theirs:
            self._process = subprocess.Popen(
                [*worker.argv("servegate.loadgen.worker"), str(theirs.fileno())],
                pass_fds=[theirs.fileno()],
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                stderr=self._errors,
                env=worker.environment(),
            )

    def flush(self) -> None:
        # A worker that has died is found out by reading.
        with suppress(BlockingIOError, ConnectionError):
            del self.outbox[: self.socket.send(self.outbox, socket.MSG_NOSIGNAL)]

    def reports(self) -> list[Report]:
        data = b""
        with suppress(ConnectionError):
            data = self.socket.recv(1 << 20)
        if not data:
            raise FaultError(worker.death(self._process, "the load client", self._said))
        self.heard = monotonic()
        self.inbox += data
        return [message for message in unpack(self.inbox) if isinstance(message, Report)]

    def close(self) -> None:
        self._process.kill()
        self.socket.close()
        self._errors.close()
        with suppress(subprocess.TimeoutExpired):
            self._process.wait(worker.EXIT_SECONDS)

    def _said(self) -> bytes:
        self._errors.seek(0)
        return self._errors.read()


class WorkerPool:
    def __init__(self, concurrency: int, processes: int) -> None:
        _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
        if 0 <= most_files < (needed := 2 * math.ceil(concurrency / processes) + _SPARE_FILES):
            raise fault_error(
                Verdict.NODE,
                f"concurrency {concurrency} needs {needed} open files, and the limit is {most_files}",
                advice="Raise the hard limit (`ulimit -Hn`).",
            )
        self._concurrency = concurrency
        self._planned = 0
        self._children = [_Child() for _ in range(processes)]

    def load(self, target: Target, asks: Sequence[RequestSpec], watch: Watch) -> None:
        """Deal the requests out to the lanes and the lanes to the workers, which encode them."""
        count = len(self._children)
        shares: list[list[RequestSpec]] = [[] for _ in self._children]
        for number, ask in enumerate(asks):
            shares[number % self._concurrency % count].append(ask)
        self._planned = len(asks)
        lanes = [len(range(number, self._concurrency, count)) for number in range(count)]
        self._order([Batch(target, *share) for share in zip(shares, lanes, strict=True)], watch)

    def run(self, watch: Watch, noun: str) -> BatchResult:
        """Send what was loaded. Connections are opened only now, so that none sits idle for long."""
        self._order([CONNECT] * len(self._children), watch)
        return self._order([GO] * len(self._children), watch, noun)

    def close(self) -> None:
        while self._children:
            self._children.pop().close()

    def _order(self, orders: Sequence[Batch | str], watch: Watch, noun: str | None = None) -> BatchResult:
        """Wait until every worker has carried out its order. With a `noun`, requests are under way."""
        harvest, busy, shown, checked = BatchResult(), set(self._children), -1, 0.0
        with selectors.DefaultSelector() as selector:
            for child, order in zip(self._children, orders, strict=True):
                child.outbox += pack(order)
                child.heard = monotonic()
                selector.register(child.socket, selectors.EVENT_READ | selectors.EVENT_WRITE, child)
            while busy:
                alive = noun is None
                for key, events in selector.select(_POLL_SECONDS):
                    child = key.data
                    if events & selectors.EVENT_WRITE:
                        child.flush()
                        if not child.outbox:
                            selector.modify(child.socket, selectors.EVENT_READ, child)
                    for report in child.reports() if events & selectors.EVENT_READ else ():
                        harvest.rows += report.rows
                        harvest.gaps_ms += report.gaps_ms
                        harvest.strains += [report.strain] if report.strain else []
                        alive |= report.tokens_arrived
                        if report.done:
                            busy.discard(child)
                # While a worker is held up, the lack of tokens says nothing about the engine.
                if self._longest_silence() > _QUIET_SECONDS or alive:
                    watch.beat()
                if monotonic() - checked >= _POLL_SECONDS:
                    checked = monotonic()
                    watch.check()
                if noun and shown != len(harvest.rows):
                    shown = len(harvest.rows)
                    watch.progress(f"{shown}/{self._planned} {noun}")
        harvest.rows.sort(key=lambda row: row.index)
        return harvest

    def _longest_silence(self) -> float:
        silence = monotonic() - min(child.heard for child in self._children)
        if silence > _SILENT_SECONDS:
            raise fault_error(
                Verdict.INVALID,
                f"the load client stood still for {silence:.0f} s",
                advice="Check whether the node is swapping or the job was suspended.",
            )
        return silence
