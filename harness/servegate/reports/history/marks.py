"""Tells a new failure from a known one, and a mended test from a flaky one."""

from collections.abc import Sequence
from itertools import pairwise, takewhile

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
        return ("known", streak[0]) if streak and not _collapsed(now, streak[-1]) else ("new", None)
    if now.verdict is Verdict.PASSED:
        if len(_recoveries(recent)) >= 2:
            return "flaky", None
        if runs and runs[-1].verdict.red:
            return "fixed", _streak(runs[-1], runs)[0]
    return "steady", None


def _streak(red: TestRun, runs: Sequence[TestRun]) -> list[TestRun]:
    """The last runs, as far back as they failed in this way."""
    return list(takewhile(lambda run: run.cause == red.cause, reversed(runs)))[::-1]


def _recoveries(runs: Sequence[TestRun]) -> list[int]:
    """The places of the red runs that a green one follows."""
    return [at for at, (run, then) in enumerate(pairwise(runs)) if run.verdict.red and not then.verdict.red]


def _came_and_went(now: TestRun, runs: Sequence[TestRun]) -> bool:
    """Twice; or once, for a single run, on the image that now fails again. A relapse after a fix is new."""
    own = [at for at in _recoveries(runs) if runs[at].cause == now.cause]
    return len(own) >= 2 or any(
        at and not runs[at - 1].verdict.red and runs[at].image == runs[at + 1].image == now.image
        for at in own
    )


def _collapsed(now: TestRun, last: TestRun) -> bool:
    """A known miss of a limit must not hide a figure that has since become twice as bad."""
    return any(
        new is not None and old is not None and (old > 2 * new if higher_is_better else new > 2 * old)
        for new, old, higher_is_better in zip(now.figures, last.figures, trends().values(), strict=True)
    )
