"""The worker processes of one point, seen from the parent."""

import math
import os
import resource
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path
from time import monotonic

from servegate.client.endpoint import Watch
from servegate.loadgen.messages import CONNECT, STOP, Batch, BatchResult, Go, Report, RequestRow
from servegate.loadgen.prompts import RequestSpec, Target
from servegate.loadgen.worker import generate_load
from servegate.record.verdict import Verdict, fault_error
from servegate.worker import Worker

_STREAMS_PER_PROCESS = 128
_MOST_PROCESSES = 16
_SPARE_FILES = 64
_POLL_SECONDS = 0.1
_QUIET_SECONDS = 1
_SILENT_SECONDS = 120
# Time for every worker to hear of the start before its first request is due.
_NOTICE_SECONDS = 0.02

Enough = Callable[[Sequence[RequestRow]], bool]


def usable_cores(quota_file: Path = Path("/sys/fs/cgroup/cpu.max")) -> int:
    cores = len(os.sched_getaffinity(0))
    with suppress(OSError, ValueError):
        quota, period = map(int, quota_file.read_text().split())
        return max(1, min(cores, quota // period))
    return cores


def processes_for(concurrency: int, cores: int) -> int:
    """Half of the cores stay with the engine."""
    return max(1, min(math.ceil(concurrency / _STREAMS_PER_PROCESS), cores // 2, _MOST_PROCESSES))


class WorkerPool:
    """The processes that together hold one concurrency."""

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
        self._workers = [Worker("the load client", generate_load) for _ in range(processes)]

    def load(
        self,
        target: Target,
        specs: Sequence[RequestSpec],
        watch: Watch,
        *,
        concurrency: int | None = None,
        due: Sequence[float] | None = None,
    ) -> None:
        """Split the requests and the concurrency, which is at most the pool's, among the workers.

        `due` has, for each request, the seconds after the start at which it is sent, whatever the server
        does. The concurrency is then a cap, and a worker that would exceed its share of it ends the batch.
        """
        concurrency, count = concurrency or self._concurrency, len(self._workers)
        assert concurrency <= self._concurrency
        assert due is None or len(due) == len(specs)
        order = sorted(range(len(specs)), key=due.__getitem__) if due else range(len(specs))
        shares: list[list[int]] = [[] for _ in self._workers]
        for turn, number in enumerate(order):
            shares[turn % concurrency % count].append(number)
        self._planned = len(specs)
        batches = [
            Batch(
                target,
                [specs[number] for number in share],
                len(range(worker, concurrency, count)),
                [due[number] for number in share] if due else None,
            )
            for worker, share in enumerate(shares)
        ]
        self._execute(batches, watch)

    def run(
        self, watch: Watch, noun: str, *, enough: Enough | None = None, patience: float = 0
    ) -> BatchResult:
        """Send what was loaded. Connections are opened only now, so that none sits idle for long.

        `enough` is shown the rows so far, several times a second. Once it is true, nothing more is sent,
        and what is in flight is abandoned. For the first `patience` seconds, silence is not a stall.
        """
        self._execute([CONNECT] * len(self._workers), watch)
        go = Go(monotonic() + _NOTICE_SECONDS)
        return self._execute([go] * len(self._workers), watch, noun, enough, monotonic() + patience)

    def close(self) -> None:
        while self._workers:
            self._workers.pop().close()

    def _execute(
        self,
        commands: Sequence[Batch | Go | str],
        watch: Watch,
        noun: str | None = None,
        enough: Enough | None = None,
        excused_until: float = 0,
    ) -> BatchResult:
        """Wait until every worker has done its command. With a `noun`, requests are in flight."""
        result, busy, shown, checked, stopped = BatchResult(), set(self._workers), -1, 0.0, False
        for worker, command in zip(self._workers, commands, strict=True):
            worker.send(command)
        heard = dict.fromkeys(self._workers, monotonic())
        while busy:
            alive = noun is None or monotonic() < excused_until
            Worker.wait(self._workers, _POLL_SECONDS)
            for worker in self._workers:
                report: Report | None
                while report := worker.receive(0):
                    heard[worker] = monotonic()
                    result.rows += report.rows
                    result.gaps_ms += report.gaps_ms
                    result.load_stats += report.load_stats
                    result.overloaded |= report.overloaded
                    alive |= report.alive
                    if report.done:
                        busy.discard(worker)
            if (silence := monotonic() - min(heard.values())) > _SILENT_SECONDS:
                raise fault_error(
                    Verdict.INVALID,
                    f"the load client stood still for {silence:.0f} s",
                    advice="Check whether the node is swapping or the job was suspended.",
                )
            # While a worker is held up, the lack of tokens says nothing about the engine.
            if silence > _QUIET_SECONDS or alive:
                watch.beat()
            if monotonic() - checked >= _POLL_SECONDS:
                checked = monotonic()
                watch.check()
                if not stopped and (result.overloaded or (enough and enough(result.rows))):
                    stopped = True
                    for worker in busy:
                        worker.send(STOP)
            if noun and shown != len(result.rows):
                shown = len(result.rows)
                watch.progress(f"{shown}/{self._planned} {noun}")
        result.rows.sort(key=lambda row: row.index)
        return result
