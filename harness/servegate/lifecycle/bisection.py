"""The search for the first bad image."""

from collections.abc import Sequence
from typing import Literal

from servegate.record.result import Result
from servegate.record.verdict import Verdict

State = Literal["good", "bad", "untestable"]

_BAD = {
    Verdict.REGRESSED,
    Verdict.INVALID,
    Verdict.CRASHED,
    Verdict.HUNG,
    Verdict.FLAKY,
    Verdict.KNOWN_FAILURE,
}


def state_of(result: Result) -> State | None:
    """None for a run that did not come to an end."""
    verdicts = {outcome.verdict for outcome in result.outcomes}
    if verdicts & _BAD:
        return "bad"
    if verdicts & {Verdict.NODE, Verdict.CONFIG} or verdicts == {Verdict.SKIPPED}:
        return "untestable"
    whole = result.finished and len(result.outcomes) == len(result.planned)
    return "good" if whole and verdicts <= {Verdict.PASSED, Verdict.SKIPPED} else None


def next_to_try(states: Sequence[State | None]) -> int | None:
    """The two ends first, then the middle of what lies between the last good and the first bad image."""
    testable = [index for index, state in enumerate(states) if state != "untestable"]
    if not testable or states[testable[0]] == "bad":
        return None
    for end in (testable[0], testable[-1]):
        if states[end] is None:
            return end
    good, bad = bounds(states)
    if good is None or bad is None:
        return None
    between = [index for index in testable if good < index < bad]
    return between[len(between) // 2] if between else None


def bounds(states: Sequence[State | None]) -> tuple[int | None, int | None]:
    """The first bad image, and the last good one before it."""
    bad = states.index("bad") if "bad" in states else None
    return max((index for index, state in enumerate(states[:bad]) if state == "good"), default=None), bad
