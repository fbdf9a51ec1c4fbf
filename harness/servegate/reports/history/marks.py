"""Tells a new failure from a known one, and a mended test from a flaky one."""

from collections.abc import Sequence
from itertools import combinations, pairwise, takewhile

from servegate.analysis.causes import gist
from servegate.record.verdict import Verdict
from servegate.reports.history.runs import TestRun, trends

RECENT = 20
"""The runs in which a test's coming and going is looked for."""
_FOR_GOOD = 3
"""After this many reds in a row, a test is no longer flaky."""


def mark(now: TestRun, earlier: Sequence[TestRun]) -> tuple[str, TestRun | None]:
    """With the first red run of a `known` failure, or of the one that is `fixed`."""
    if now.verdict is Verdict.CANCELLED:
        # It did not run, and so may hide any failure.
        return "new", None
    if now.verdict is Verdict.NODE:
        # The machine's fault, so only that machine's runs tell.
        streak = _streak(now, [run for run in earlier if run.node == now.node])
        return ("known", streak[0]) if streak else ("new", None)
    runs = [run for run in earlier if run.verdict is not Verdict.NODE]
    recent = [*runs[1 - RECENT :], now]
    if now.verdict.red:
        streak = _streak(now, runs)
        if len(streak) + 1 < _FOR_GOOD and _came_and_went(now, recent):
            return "flaky", None
        return ("known", streak[0]) if streak and not _is_worse(now, streak) else ("new", None)
    if now.verdict is Verdict.PASSED:
        lapses = [recent[at] for at in _lapses(recent)]
        lasting = runs and runs[-1].verdict.red and runs[-1] not in lapses
        if not lasting and any(_alike(*pair) for pair in combinations(lapses, 2)):
            return "flaky", None
        if runs and runs[-1].verdict.red:
            return "fixed", _streak(runs[-1], runs)[0]
    return "steady", None


def _alike(one: TestRun, other: TestRun) -> bool:
    """Of several limits that are missed, noise decides which is the cause."""
    return any(cause in other.causes for cause in one.causes)


def _streak(red: TestRun, runs: Sequence[TestRun]) -> list[TestRun]:
    """The last runs, as far back as they failed in this way."""
    return list(takewhile(lambda run: _alike(run, red), reversed(runs)))[::-1]


def _lapses(runs: Sequence[TestRun]) -> list[int]:
    """The places of the red runs that a green one soon followed. A refused cell is refused every time."""
    found, reds = [], 0
    for at, (run, then) in enumerate(pairwise(runs)):
        reds = reds + 1 if run.verdict.red else 0
        if 0 < reds < _FOR_GOOD and not then.verdict.red and run.verdict is not Verdict.CONFIG:
            found.append(at)
    return found


def _came_and_went(now: TestRun, runs: Sequence[TestRun]) -> bool:
    """Twice; or once, for a single run, on the image that now fails again. A relapse after a fix is new."""
    own = [at for at in _lapses(runs) if _alike(runs[at], now)]
    if not own or _is_worse(now, [run for run in runs[:-1] if _alike(run, now)]):
        return False
    return len(own) >= 2 or any(
        at and not runs[at - 1].verdict.red and runs[at].image == runs[at + 1].image == now.image
        for at in own
    )


def _is_worse(now: TestRun, earlier: Sequence[TestRun]) -> bool:
    """A known miss of a limit must hide no other miss, nor that its figure has become twice as bad."""
    if set(now.causes).difference(*(run.causes for run in earlier)):
        return True
    for at, (name, higher_is_better) in enumerate(trends().items()):
        new, old = now.figures[at], [value for run in earlier if (value := run.figures[at]) is not None]
        missed = any(gist(name.removeprefix("mean_")) in cause for cause in now.causes)
        if not (missed and old) or new is None:
            continue
        if min(old) > 2 * new if higher_is_better else new > 2 * max(old):
            return True
    return False
