"""The worker processes of one point, seen from the parent."""

import math
import os
import resource
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from time import monotonic

from servegate.client.endpoint import Watch
from servegate.loadgen.messages import CONNECT, GO, Batch, BatchResult, Report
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

    def load(self, target: Target, specs: Sequence[RequestSpec], watch: Watch) -> None:
        """Split the requests and the concurrency among the workers, which encode the requests."""
        count = len(self._workers)
        shares: list[list[RequestSpec]] = [[] for _ in self._workers]
        for number, spec in enumerate(specs):
            shares[number % self._concurrency % count].append(spec)
        self._planned = len(specs)
        slots = [len(range(number, self._concurrency, count)) for number in range(count)]
        self._execute([Batch(target, *share) for share in zip(shares, slots, strict=True)], watch)

    def run(self, watch: Watch, noun: str) -> BatchResult:
        """Send what was loaded. Connections are opened only now, so that none sits idle for long."""
        self._execute([CONNECT] * len(self._workers), watch)
        return self._execute([GO] * len(self._workers), watch, noun)

    def close(self) -> None:
        while self._workers:
            self._workers.pop().close()

    def _execute(self, commands: Sequence[Batch | str], watch: Watch, noun: str | None = None) -> BatchResult:
        """Wait until every worker has done its command. With a `noun`, requests are in flight."""
        result, busy, shown, checked = BatchResult(), set(self._workers), -1, 0.0
        for worker, command in zip(self._workers, commands, strict=True):
            worker.send(command)
        heard = dict.fromkeys(self._workers, monotonic())
        while busy:
            alive = noun is None
            Worker.wait(self._workers, _POLL_SECONDS)
            for worker in self._workers:
                report: Report | None
                while report := worker.receive(0):
                    heard[worker] = monotonic()
                    result.rows += report.rows
                    result.gaps_ms += report.gaps_ms
                    result.load_stats += report.load_stats
                    alive |= report.tokens_arrived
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
            if noun and shown != len(result.rows):
                shown = len(result.rows)
                watch.progress(f"{shown}/{self._planned} {noun}")
        result.rows.sort(key=lambda row: row.index)
        return result
