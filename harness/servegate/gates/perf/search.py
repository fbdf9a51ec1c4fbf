"""Finds the highest concurrency that meets an objective. It sends nothing itself."""

import math
from collections.abc import Callable, Collection, Sequence

from servegate.gates.workloads.measurement import Bracket, Step
from servegate.gates.workloads.objective import meets
from servegate.gates.workloads.spec import Objective
from servegate.loadgen.messages import RequestRow

RESOLUTION = 1.04
_ROUNDS = 10
_FEWEST_MISSES, _MOST_FOR_MISSES = 5, 500
_FEWEST_FOR_A_LOOK = 8


def full_count(concurrency: int, share: float, requests: int | None) -> int:
    """The requests that decide a step. By default, enough for its share to allow a few misses."""
    if requests:
        return max(requests, concurrency)
    return max(_ROUNDS * concurrency, round(_FEWEST_MISSES / max(1 - share, _FEWEST_MISSES / _MOST_FOR_MISSES)))


class Trial:
    """Decides one step while its rows come in. Only one that is not `full` may pass early.

    Each stream's first request is not counted: those arrive all at once, and behind whatever an earlier
    step left in the server. Nor are the last ones, which hold the load up until the counted ones end.
    """

    def __init__(self, concurrency: int, objective: Objective, requests: int | None, *, full: bool) -> None:
        self.concurrency, self._objective, self._full = concurrency, objective, full
        self.count = full_count(concurrency, objective.share, requests)
        self.planned = self.count + 3 * concurrency
        self._allowed = math.floor((1 - objective.share) * self.count + 1e-9)
        self._met: dict[int, bool] = {}
        self._read = self._misses = self._unbroken = 0
        self._passed: bool | None = None

    def counts(self, row: RequestRow) -> bool:
        return 0 <= row.index - self.concurrency < self.count and not row.abandoned

    def enough(self, rows: Sequence[RequestRow]) -> bool:
        """`rows` may only grow, at its end."""
        for row in filter(self.counts, rows[self._read :]):
            self._take(row)
        self._read = len(rows)
        return self._passed is not None

    def step(self, rows: Sequence[RequestRow]) -> Step:
        """From all rows, in any order. It is a miss where the client gave up before it was decided."""
        for row in filter(self.counts, rows):
            self._take(row)
        return Step(
            concurrency=self.concurrency,
            passed=bool(self._passed),
            full=self._unbroken == self.count,
            sent=len(rows),
            counted=len(self._met),
            missed=self._misses,
            failed=sum(row.error is not None and not row.abandoned for row in rows),
        )

    def _take(self, row: RequestRow) -> None:
        if (number := row.index - self.concurrency) in self._met:
            return
        self._met[number] = meets(row, self._objective)
        self._misses += not self._met[number]
        # Fast requests end first, so a pass rests only on an unbroken run of those that were sent.
        while self._unbroken in self._met:
            self._unbroken += 1
        looked = not self._full and self._unbroken >= max(self.concurrency, _FEWEST_FOR_A_LOOK)
        plain = looked and self._misses <= (1 - self._objective.share) / 2 * self._unbroken
        if self._misses > self._allowed:
            self._passed = False
        elif plain or self._unbroken == self.count:
            self._passed = True


def search(low: int, high: int, run: Callable[[int, bool], Step], limits: Collection[int] = ()) -> Bracket:
    """`run` takes a concurrency, and whether to count in full. None of `limits` is left inside the bracket."""
    steps: list[Step] = []
    while True:
        latest = {step.concurrency: step for step in steps}
        above = min((level for level, step in latest.items() if not step.passed), default=None)
        below = max((level for level in latest if above is None or level < above), default=0)
        if level := _between(below, above, low, high, limits):
            steps.append(run(level, False))
        elif below and not latest[below].full:
            steps.append(run(below, True))
        elif above and sum(step.concurrency == above and not step.passed for step in steps) == 1:
            # One stall fails a step, and would hide everything above it.
            steps.append(run(above, True))
        else:
            return Bracket(capacity=below, missed_at=above, steps=steps)


def _between(below: int, above: int | None, low: int, high: int, limits: Collection[int]) -> int | None:
    """Bisects ratios. The range's ends are slow or hard on the server, so they are tried only from nearby."""
    if below == high or above == low:
        return None
    if above is None:
        return high if high <= 2 * max(below, low) else round(math.sqrt(max(below, low) * high))
    if not below:
        return low if above <= 2 * low else round(math.sqrt(low * above))
    if above > max(below + 1, below * RESOLUTION):
        return max(below + 1, round(math.sqrt(below * above)))
    return next((limit for limit in limits if below < limit < above), None)
