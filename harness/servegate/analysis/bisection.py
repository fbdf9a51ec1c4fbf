"""The search for the first image that fails as the newest one does."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Literal

from servegate.analysis.causes import QUOTED, RAISED, gist
from servegate.record.result import Outcome, Result
from servegate.record.verdict import OWN_TEST, Fault, Verdict

State = Literal["good", "bad", "skipped", "untestable"]
"""A skipped image fails in another way. An untestable one shows nothing, as after a fault of the node."""

_NAMED_IN_EVIDENCE = ("missing_module", "unknown_flag", "bad_flag")


@dataclass(frozen=True)
class Failure:
    """How a test failed. Two are equal where they fail in the same way."""

    verdict: Verdict
    test: str
    identity: str | None
    """The exception where the signature leaves it open, else the signature."""
    measuring: bool
    """A start that fails is put on the first test too, and is not that test's failure."""
    cause: str = field(compare=False)
    role: str | None = field(default=None, compare=False)
    """Workers load side by side, so which of them meets a fault first is chance."""

    def __str__(self) -> str:
        return f"{self.test}: {self.verdict}{f' ({self.role})' if self.role else ''}: {self.cause}"


@dataclass
class Bisection:
    """The results so far for a list of images, oldest first, and which one to try next."""

    images: Sequence[str]
    results: dict[int, Result] = field(default_factory=dict)
    """By the image's place."""

    @property
    def sought(self) -> Failure | None:
        """The first failure of the newest image that could be tested."""
        for index in reversed(range(len(self.images))):
            if (result := self.results.get(index)) is None or _sound(result):
                break
            if found := failures(result):
                return found[0]
        return None

    @property
    def states(self) -> list[State | None]:
        """None for an image that has not been tried."""
        sought, results = self.sought, self.results
        return [_state(results[at], sought) if at in results else None for at in range(len(self.images))]

    def next_to_try(self) -> int | None:
        """The two ends first, then the middle of what lies between the last good and the first bad image."""
        states = self.states
        if states[0] is None:
            return 0
        if all(map(_refused, self.results[0].outcomes)):
            return None
        good, bad = self._bounds()
        if bad is None:
            newest = max((at for at, state in enumerate(states) if state != "untestable"), default=0)
            return newest if states[newest] is None else None
        between = [at for at in range(good or 0, bad) if states[at] is None]
        return between[len(between) // 2] if between else None

    @property
    def found(self) -> bool:
        return None not in self._bounds()

    def conclusion(self) -> str:
        images, states, (good, bad) = self.images, self.states, self._bounds()
        if good is None:
            if bad is None:
                return "no image could be tested"
            older = "the oldest image" if bad == 0 else "no older image is good, and"
            return f"{older} {images[bad]} is already bad; add older ones"
        if bad is None:
            if untested := images[good + 1 :]:
                return f"{images[good]} is good, and what is newer could not be tested: {', '.join(untested)}"
            if "skipped" in states:
                return f"the newest image, {images[good]}, is good, so there is no failure to follow"
            return "neither end fails, but not every test was gated" if self.ungated else "no image is bad"
        if bad - good > 1:
            return (
                f"the first bad image is one of {', '.join(images[good + 1 : bad + 1])}; all but the last "
                f"fail in another way or could not be tested, and the last good one is {images[good]}"
            )
        return f"the first bad image is {images[bad]}, and the last good one {images[good]}"

    @property
    def ungated(self) -> list[str]:
        """The tests that a worse figure might not have failed, on some image."""
        outcomes = (each for result in self.results.values() for each in result.outcomes)
        return list(dict.fromkeys(each.test for each in outcomes if each.lacks_gate or _unjudged(each)))

    def _bounds(self) -> tuple[int | None, int | None]:
        """The last good image before the first bad one, and that one."""
        states = self.states
        bad = states.index("bad") if "bad" in states else None
        return max((at for at, state in enumerate(states[:bad]) if state == "good"), default=None), bad


def ended(result: Result) -> bool:
    verdicts = {outcome.verdict for outcome in result.outcomes}
    if not result.finished or not verdicts or verdicts & {Verdict.CANCELLED, Verdict.INTERNAL}:
        return False
    # With -x, a failure ends the run.
    return len(result.outcomes) >= len(result.planned) or any(verdict.red for verdict in verdicts)


def lasting(result: Result) -> bool:
    """Whether a later search may use it. A node may have been mended since, or a missing image pushed."""
    node_fault = any(each.verdict is Verdict.NODE for each in result.outcomes)
    return ended(result) and not node_fault and _state(result, None) != "untestable"


def failures(result: Result) -> list[Failure]:
    """Those that the image may have caused. A fault that ends several tests counts for the first."""
    found = []
    for at, outcome in enumerate(result.outcomes):
        fault, verdict = outcome.fault, outcome.verdict
        if verdict is Verdict.KNOWN_FAILURE and (own := fault or outcome.judgement):
            verdict = own.verdict
        elif verdict is Verdict.FLAKY:
            tries = (each.fault.verdict for each in result.attempts if each.test == outcome.test)
            verdict = next((each for each in tries if each is not Verdict.NODE), verdict)
        if not verdict.red or verdict is Verdict.NODE or outcome.lacks_gate:
            continue
        # Without a digest the image was never had, so it refused nothing.
        if verdict is Verdict.CONFIG and not result.used.image_digest:
            continue
        if not (fault and any(earlier.fault == fault for earlier in result.outcomes[:at])):
            identity = (_exception(fault) or fault.signature) if fault else None
            measuring = outcome.kind in result.phases
            role = own.role if (own := fault or outcome.judgement) else None
            found.append(Failure(verdict, outcome.test, identity, measuring, outcome.cause, role))
    return found


def _exception(fault: Fault) -> str:
    """Its name and the words of its message. A cause quotes it unless the signature says as much."""
    if fault.verdict not in (Verdict.CRASHED, Verdict.HUNG, Verdict.CONFIG) or fault.signature == OWN_TEST:
        return ""
    in_evidence = fault.signature in _NAMED_IN_EVIDENCE
    found = QUOTED.findall(fault.evidence) if in_evidence else RAISED.findall(fault.cause)
    return gist("".join(found))


def _state(result: Result, sought: Failure | None) -> State:
    found = failures(result)
    if sought is None:
        good = _sound(result)
    elif sought in found:
        return "bad"
    else:
        good = any(each.test == sought.test and each.verdict is Verdict.PASSED for each in result.outcomes)
    return "good" if good else "skipped" if found else "untestable"


def _sound(result: Result) -> bool:
    verdicts = {each.verdict for each in result.outcomes if not _refused(each)}
    return verdicts - {Verdict.SKIPPED} == {Verdict.PASSED}


def _refused(outcome: Outcome) -> bool:
    """For want of a gate, and so on every image."""
    return outcome.lacks_gate and outcome.judgement is None


def _unjudged(outcome: Outcome) -> bool:
    return outcome.verdict is Verdict.PASSED and outcome.gate in ("none", "inconclusive")
