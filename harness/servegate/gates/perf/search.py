"""Finds the highest concurrency that meets an objective. It sends nothing itself."""

import math
from collections.abc import Callable, Collection, Sequence

from servegate.gates.workloads.measurement import Bracket, Step
from servegate.gates.workloads.objective import meets
from servegate.gates.workloads.spec import Objective
from servegate.loadgen.messages import RequestRow

RESOLUTION = 1.04
_FEWEST_ROUNDS, _MOST_ROUNDS = 3, 10
_AMPLE = 400
_FEWEST_MISSES = 5
_FEWEST_FOR_A_LOOK = 8
_SIGMAS = 2.5
_GRADUAL = 3


def full_count(concurrency: int, share: float, requests: int | None) -> int:
    """The most requests that a step counts. By default, enough for its share to allow a few misses."""
    if requests:
        return max(requests, concurrency)
    for_misses = round(_FEWEST_MISSES / max(1 - share, _FEWEST_MISSES / _AMPLE))
    return max(for_misses, _FEWEST_ROUNDS * concurrency, min(_MOST_ROUNDS * concurrency, _AMPLE))


class Trial:
    """Decides one step while its rows come in. Only one that is not `full` may pass early.

    Each stream's first request is not counted: those arrive all at once, and behind whatever an earlier
    step left in the server. Nor are those that queue behind that burst, nor the last ones, which hold the
    load up until the counted ones end.
    """

    def __init__(self, concurrency: int, objective: Objective, requests: int | None, *, full: bool) -> None:
        self.concurrency, self._objective, self._full = concurrency, objective, full
        self.count = full_count(concurrency, objective.share, requests)
        self.planned = self.count + 4 * concurrency
        self._first: int | None = None
        """The index of the first that counts, once the burst is over."""
        self._met: dict[int, bool] = {}
        self._read = self._misses = self._unbroken = 0

    def counts(self, row: RequestRow) -> bool:
        return self._first is not None and 0 <= row.index - self._first < self.count and not row.abandoned

    def enough(self, rows: Sequence[RequestRow]) -> bool:
        """`rows` may only grow, at its end."""
        self._take(rows)
        return self._verdict() is not None

    def step(self, rows: Sequence[RequestRow]) -> Step:
        """From all rows, in any order."""
        self._read = 0
        self._take(rows)
        passed = self._verdict()
        if passed is None:
            # The rows that came in while it was being stopped undid its verdict, or the client gave up.
            passed = self._unbroken >= self._round and self._misses <= self._allowed(len(self._met))
        return Step(
            concurrency=self.concurrency,
            passed=passed and not (self._full and self._unbroken < self.count),
            full=self._unbroken == self.count,
            sent=len(rows),
            counted=len(self._met),
            missed=self._misses,
            failed=sum(row.failed for row in rows),
        )

    @property
    def _round(self) -> int:
        return max(self.concurrency, _FEWEST_FOR_A_LOOK)

    def _allowed(self, count: int) -> float:
        return (1 - self._objective.share) * count + 1e-9

    def _after_the_burst(self, rows: Sequence[RequestRow]) -> int | None:
        if len(burst := [row for row in rows if row.index < self.concurrency]) < self.concurrency:
            refused = sum(row.error is not None and row.index >= self.concurrency for row in rows)
            return self.concurrency if refused > self._allowed(self.count) else None
        served = max(row.started + (row.ttft_ms or 0) / 1000 for row in burst)
        # In a closed loop, each request that had ended by then has sent another.
        behind = sum(row.error is None and row.ended < served for row in rows)
        return self.concurrency + min(self.concurrency, behind)

    def _take(self, rows: Sequence[RequestRow]) -> None:
        self._first = self._first or self._after_the_burst(rows)
        if self._first is None:
            return
        new, self._read = rows[self._read :], len(rows)
        for row in filter(self.counts, new):
            if (number := row.index - self._first) not in self._met:
                self._met[number] = meets(row, self._objective)
                self._misses += not self._met[number]
        while self._unbroken in self._met:
            self._unbroken += 1

    def _verdict(self) -> bool | None:
        if self._misses > self._allowed(self.count):
            return False
        if self._unbroken == self.count:
            return True
        # Fast requests end first, so only an unbroken run of those that were sent is a fair sample.
        fair = self._unbroken >= self._round
        # Less evidence will do to steer the search, as both ends of its bracket are checked.
        may_fail, sigmas = (fair, _SIGMAS) if self._full else (self._unbroken >= _FEWEST_FOR_A_LOOK, 1)
        allowed = self._allowed(len(self._met))
        if may_fail and self._misses > allowed + sigmas * math.sqrt(allowed) + 1:
            return False
        allowed = self._allowed(self._unbroken)
        plain = self._misses <= max(0, allowed - math.sqrt(allowed))
        return True if fair and plain and not self._full else None


def search(low: int, high: int, run: Callable[[int, bool], Step], limits: Collection[int] = ()) -> Bracket:
    """`run` takes a concurrency, and whether to count in full. No limit is left inside the bracket."""
    steps: list[Step] = []
    while True:
        latest = {step.concurrency: step for step in steps}
        above = min((level for level, step in latest.items() if not step.passed), default=None)
        below = max((level for level in latest if above is None or level < above), default=0)
        misses = sum(step.concurrency == above and not step.passed for step in steps)
        if level := _between(below, above, low, high, limits):
            # One that would be the answer if it passed is counted in full at once.
            steps.append(run(level, not _between(level, above, low, high, limits)))
        elif below and not latest[below].full:
            steps.append(run(below, True))
        elif above and misses == 1 and not (below and _borne_out(latest[above], latest[below])):
            # One stall fails a step, and would hide all above it.
            steps.append(run(above, True))
        else:
            return Bracket(capacity=below, missed_at=above, steps=steps)


def _borne_out(failed: Step, below: Step) -> bool:
    """Whether the misses rise gradually between them, as they do at a real edge."""
    return 0 < failed.missed * below.counted <= _GRADUAL * below.missed * failed.counted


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
