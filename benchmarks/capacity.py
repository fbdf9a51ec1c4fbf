"""The search for capacity against simulated servers, beside a plain doubling and bisection.

`python benchmarks/capacity.py`. Time is simulated, so the figures are the same on any machine.
"""

import argparse
import math
import sys
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from random import Random
from statistics import fmean

from servegate.gates.perf.search import RESOLUTION, Trial, search
from servegate.gates.workloads.measurement import Step
from servegate.gates.workloads.objective import meets
from servegate.gates.workloads.spec import Objective
from servegate.loadgen.messages import RequestRow

LOW, HIGH = 1, 512
OBJECTIVE = Objective(ttft_ms=2000, tpot_ms=50)
ERROR, TIME = 0.05, 0.5
TRUTH_ROUNDS, TRUTH_REQUESTS = 60, 6000


@dataclass(frozen=True)
class Shape:
    """Continuous batching: a turn prefills one waiting request, and gives each running one a token."""

    base_ms: float = 10
    stream_ms: float = 0.3
    prefill_ms: float = 30
    slots: int = 1024
    output: tuple[int, int] = (128, 128)
    jitter: float = 0.05
    """Of a turn's time."""
    scatter: float = 0
    """Of each request's latencies."""
    cancels: bool = True
    """Whether it drops the requests of a client that hung up."""
    rejects: bool = False
    """Whether it fails what finds no slot."""


SHAPES = {
    "decode slows with the batch": Shape(),
    "small capacity": Shape(base_ms=20, stream_ms=2.4),
    "large capacity": Shape(stream_ms=0.07, prefill_ms=5),
    "queue behind 96 slots": Shape(stream_ms=0.1, slots=96, output=(64, 192)),
    "slow prefill": Shape(stream_ms=0.1, prefill_ms=120),
    "lengths from 32 to 224": Shape(output=(32, 224)),
    "latencies scatter by 15%": Shape(scatter=0.15),
    "ignores hang-ups": Shape(stream_ms=0.1, slots=96, output=(64, 192), cancels=False),
    "rejects over 48": Shape(slots=48, rejects=True),
}


@dataclass
class Request:
    row: RequestRow
    batch: int


class Server:
    def __init__(self, shape: Shape, seed: int) -> None:
        self.shape, self.random = shape, Random(seed)
        self.seconds = 0.0
        self._turn = self._batch = self._running = 0
        self._waiting: deque[Request] = deque()
        self._ending: dict[int, list[Request]] = {}

    def loop(
        self,
        streams: int,
        count: int,
        enough: Callable[[Sequence[RequestRow]], bool] = lambda _: False,
        output: int = 0,
    ) -> list[RequestRow]:
        """A closed loop of `count` requests."""
        self._batch += 1
        rows: list[RequestRow] = []
        sent = 0
        while len(rows) < count and not enough(rows):
            while sent < min(count, len(rows) + streams):
                row = RequestRow(
                    self.seconds,
                    0,
                    index=sent,
                    output_tokens=output or self.random.randint(*self.shape.output),
                )
                self._waiting.append(Request(row, self._batch))
                sent += 1
            rows += [request.row for request in self._advance() if request.batch == self._batch]
        if self.shape.cancels:
            self._waiting, self._ending, self._running = deque(), {}, 0
        return rows

    def _advance(self) -> list[Request]:
        shape, ended = self.shape, []
        while shape.rejects and self._running + len(self._waiting) > shape.slots:
            ended.append(self._waiting.pop())
            ended[-1].row.error = "HTTP 429"
        new = self._waiting.popleft() if self._waiting and self._running < shape.slots else None
        turn_ms = shape.base_ms + shape.stream_ms * self._running + shape.prefill_ms * bool(new)
        self.seconds += turn_ms * self.random.lognormvariate(0, shape.jitter) / 1000
        self._turn += 1
        if new:
            new.row.ttft_ms = 1000 * (self.seconds - new.row.started)
            self._ending.setdefault(self._turn + new.row.output_tokens - 1, []).append(new)
            self._running += 1
        for request in self._ending.pop(self._turn, ()):
            row, luck = request.row, self.random.lognormvariate(0, shape.scatter)
            row.ttft_ms, row.e2e_ms = luck * (row.ttft_ms or 0), luck * 1000 * (self.seconds - row.started)
            self._running -= 1
            ended.append(request)
        return ended


def holds(server: Server, streams: int, skipped: int, count: int, trailing: int = 0) -> bool:
    rows = server.loop(streams, skipped + count + trailing)
    inside = sum(meets(row, OBJECTIVE) for row in rows if 0 <= row.index - skipped < count)
    return inside >= OBJECTIVE.share * count


def doubled_and_bisected(passes: Callable[[int], bool], resolution: float) -> int:
    below, above = 0, LOW
    while passes(above):
        if above == HIGH:
            return HIGH
        below, above = above, min(HIGH, 2 * above)
    while above > max(below + 1, below * resolution):
        middle = (below + above) // 2
        below, above = (middle, above) if passes(middle) else (below, middle)
    return below


def truth(shape: Shape) -> int:
    """To the stream, from long steady runs on fresh servers."""

    def passes(streams: int) -> bool:
        count = max(TRUTH_ROUNDS * streams, min(TRUTH_REQUESTS, 10 * TRUTH_ROUNDS * streams))
        return holds(Server(replace(shape, cancels=True), -1), streams, 3 * streams, count, 2 * streams)

    return doubled_and_bisected(passes, 1)


def plain(server: Server) -> int:
    """Each step is one uncounted round and ten counted ones."""
    return doubled_and_bisected(lambda streams: holds(server, streams, streams, 10 * streams), RESOLUTION)


def ours(server: Server) -> int:
    def run(streams: int, full: bool) -> Step:
        trial = Trial(streams, OBJECTIVE, None, full=full)
        rows = server.loop(streams, trial.planned, trial.enough)
        server.loop(1, 1, output=1)
        return trial.step(rows)

    server.loop(LOW, LOW)
    found = search(LOW, HIGH, run)
    server.loop(1, 1)
    return found.capacity


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=20)
    parser.add_argument("--first-seed", type=int, default=0)
    options = parser.parse_args()
    seeds, met = range(options.first_seed, options.first_seed + options.seeds), True
    print("| server | capacity | found | worst error | plain's | seconds | plain's | ratio | worst ratio |")
    print("|---" * 9 + "|")
    for name, shape in SHAPES.items():
        known = truth(shape)
        mine, theirs = (
            [(how(s := Server(shape, seed)), s.seconds) for seed in seeds] for how in (ours, plain)
        )
        error, plain_error = (max(abs(found / known - 1) for found, _ in runs) for runs in (mine, theirs))
        time, plain_time = (fmean(seconds for _, seconds in runs) for runs in (mine, theirs))
        worst = max(a[1] / b[1] for a, b in zip(mine, theirs, strict=True))
        met &= error <= ERROR and time <= TIME * plain_time
        print(
            f"| {name} | {known} | {min(mine)[0]} to {max(mine)[0]} | {error:.1%} | {plain_error:.1%} "
            f"| {math.ceil(time)} | {math.ceil(plain_time)} | {time / plain_time:.2f} | {worst:.2f} |",
            flush=True,
        )
    return 0 if met else 1


if __name__ == "__main__":
    sys.exit(main())
