"""Holds conditions against their controls, and asks more only where the answers so far leave a doubt."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from enum import Enum, auto
from functools import cache
from math import comb

from servegate.client.client import Body
from servegate.client.reply import RequestError
from servegate.gates.probes.measurement import Step
from servegate.text import printable

ALPHA = 0.0002
"""For each comparison. benchmarks/probes.py shows what it adds up to over a run."""
_CONTROL_HOLDS = 0.8
_SUSPECT = 0.1
"""A condition with no more than this share wrong is asked no further."""
_PROMISING = 0.02
"""But among many answers a smaller share can tell, so a chance that may fall this low is followed up."""
_DOUBTFUL_SHARE, _DOUBTFUL_CHANCE = 0.15, 0.001
"""A condition that ends beyond either, and is not proven worse, is no pass."""


class Grade(Enum):
    RIGHT = auto()
    WRONG = auto()
    WEAK = auto()
    """Wrong in a way that a model may be on a sound server. It counts only beside the same question."""
    VOID = auto()
    """It shows nothing, as when a reasoning model ran out of tokens."""
    CORRUPT = auto()
    """Wrong in a way that no weak model is, as when it is only `!`. Two of them are no chance."""
    LEAK = auto()
    """It holds another request's text, which no chance explains."""


@dataclass(frozen=True)
class Trial:
    """One question, graded."""

    grade: Grade
    request: Body
    said: str
    remark: str = ""
    """What was expected, or what is wrong."""
    error: RequestError | None = None
    earlier: Body | None = None
    """What has to be sent first."""


@dataclass(eq=False)
class Condition:
    """A way to ask. Each call of `ask` gives a batch of new trials, up to `batches` times."""

    label: str
    ask: Callable[[], Sequence[Trial]]
    batches: int
    lenient: bool = False
    """Its control is an easier question, so `WEAK` does not count against it."""
    optional: bool = False
    """The server may refuse it."""
    spare: int = 0
    """Batches beyond `batches`, to spend in search of a second corrupt reply."""
    trials: list[Trial] = field(default_factory=list)
    asked: int = 0
    """Batches so far."""
    held: bool | None = None

    def graded(self, *grades: Grade) -> list[Trial]:
        return [trial for trial in self.trials if trial.grade in grades]

    def counts(self, *, lenient: bool = False) -> tuple[int, int]:
        """How many were wrong, and of how many."""
        wrong = len(self.graded(Grade.WRONG, Grade.CORRUPT, Grade.LEAK, *[Grade.WEAK] * (not lenient)))
        return wrong, wrong + len(self.graded(Grade.RIGHT))

    @property
    def refused(self) -> bool:
        return all(trial.error and trial.grade in (Grade.VOID, Grade.WEAK) for trial in self.trials)

    def example(self) -> str:
        """The end of a sentence."""
        bad = next((trial for trial in self.trials if trial.grade is not Grade.RIGHT), None)
        return f', as with "{printable(bad.said, 200 if bad.error else 60)}" ({bad.remark})' if bad else ""

    def step(self) -> Step:
        state = "untold" if self.held is None else "held" if self.held else "failed"
        wrong, asked = self.counts()
        return Step(label=self.label, right=asked - wrong, asked=asked, state=state)


@dataclass
class Failure:
    condition: Condition
    control: Condition
    trigger: str


@cache
def chance(condition: tuple[int, int], control: tuple[int, int]) -> float:
    """Fisher's exact test, one-sided: that the condition gets so many of the wrong answers by luck."""
    (wrong, asked), (others, rest) = condition, control
    ways = (comb(asked, n) * comb(rest, wrong + others - n) for n in range(wrong, wrong + others + 1))
    return sum(ways) / comb(asked + rest, wrong + others)


@dataclass
class Ladder:
    """One probe's conditions in the order in which they were asked, and what became of them."""

    progress: Callable[[str], None] = lambda _: None
    conditions: list[Condition] = field(default_factory=list)
    failures: list[Failure] = field(default_factory=list)
    """The first is the one that is reported."""
    notes: list[str] = field(default_factory=list)
    untold: str | None = None
    current: Condition | None = None

    def holds(self, control: Condition) -> bool:
        """Whether the model can do this at all. A near miss gets a second batch."""
        if not control.asked:
            self._take(control)
        wrong, asked = control.counts()
        if 1 - _CONTROL_HOLDS < wrong / max(asked, 1) <= 0.5 and control.asked < min(control.batches, 2):
            self._take(control)
            wrong, asked = control.counts()
        if control.graded(Grade.LEAK):
            self._fail(control, control, control.label)
            return False
        holds = 2 * asked >= len(control.trials) and asked - wrong >= _CONTROL_HOLDS * asked > 0
        if control.held is not False:
            control.held = holds or None
        return holds

    def require(self, control: Condition) -> bool:
        """As `holds`, for a control without which the probe can tell nothing."""
        if self.holds(control):
            return True
        if all(errors := [trial.error for trial in control.trials]) and errors[0]:
            raise errors[0]
        self.cannot_tell(control)
        return False

    def cannot_tell(self, control: Condition) -> None:
        right = f"{control.step().right} of {len(control.trials)} right{control.example()}"
        self.untold = self.untold or f"the model fails even the control ({control.label}): {right}"

    def fails(self, condition: Condition, control: Condition, trigger: str | None = None) -> bool:
        """Whether the condition does worse than the control, by more than chance allows."""
        if not condition.asked:
            self._take(condition)
        while not condition.graded(Grade.LEAK):
            own = condition.counts(lenient=condition.lenient)
            if own[0] and not control.asked:
                self.holds(control)
            wrong, asked = control.counts()
            if chance(own, (wrong, asked)) < ALPHA or (corrupt := self._corrupt(condition)) > 1:
                break
            at_best = asked + (control.batches - control.asked) * len(control.trials) // max(control.asked, 1)
            least = chance(own, (wrong, at_best))
            if least < ALPHA or (least < _PROMISING and asked < min(own[1], at_best)):
                if self._breaks(control):
                    break
            elif condition.asked < condition.batches + corrupt * condition.spare and (
                corrupt or own[0] > _SUSPECT * own[1] or least < _PROMISING
            ):
                self._take(condition)
            else:
                self._pass(condition, control)
                return False
        self._fail(condition, control, trigger or condition.label)
        return True

    def narrow(
        self, good: int, bad: int, rung: Callable[[int], Condition], control: Condition, rounds: int
    ) -> None:
        """Halve the gap between a size that holds and one that fails. The least that fails is reported."""
        for _ in range(rounds):
            if (middle := (good + bad) // 2) == good:
                return
            if self.fails(rung(middle), control):
                bad, self.failures[:] = middle, self.failures[-1:]
            else:
                good = middle

    def close(self) -> None:
        """Corrupt replies that the control has too name no trigger, and are no pass either."""
        if len(corrupt := [trial for each in self.conditions for trial in each.graded(Grade.CORRUPT)]) > 1:
            said = printable(corrupt[0].said, 60)
            self.untold = (
                self.untold or f'{len(corrupt)} replies were corrupt, in the control too, as with "{said}"'
            )

    def _corrupt(self, condition: Condition) -> int:
        """The probe's corrupt replies, if the condition has one and the first control has none."""
        first, *others = (each.graded(Grade.CORRUPT) for each in self.conditions)
        return sum(map(len, others)) if condition.graded(Grade.CORRUPT) and not first else 0

    def _take(self, condition: Condition) -> None:
        if condition not in self.conditions:
            self.conditions.append(condition)
        self.current = condition
        self.progress(condition.label)
        condition.trials += condition.ask()
        condition.asked += 1

    def _breaks(self, control: Condition) -> bool:
        """Ask the control again. A server that the condition has broken must not excuse that condition."""
        size, (wrong, asked) = len(control.trials), control.counts()
        self._take(control)
        now_wrong, now_asked = control.counts()
        if broken := chance((now_wrong - wrong, now_asked - asked), (wrong, asked)) < ALPHA:
            del control.trials[size:]
        return broken

    def _pass(self, condition: Condition, control: Condition) -> None:
        wrong, asked = own = condition.counts(lenient=condition.lenient)
        doubt = None
        if wrong > max(_DOUBTFUL_SHARE * asked, 2) or chance(own, control.counts()) < _DOUBTFUL_CHANCE:
            doubt = f"{wrong} of {asked} were wrong at {condition.label}, but that may be chance"
        elif 2 * asked >= len(condition.trials) > 0:
            condition.held = True
            return
        elif not (condition.lenient or (condition.optional and condition.refused)):
            doubt = f"too few replies at {condition.label} came to an answer{condition.example()}"
        condition.held, self.untold = None, self.untold or doubt

    def _fail(self, condition: Condition, control: Condition, trigger: str) -> None:
        if condition.held is not False:
            self.failures.append(Failure(condition, control, trigger))
        condition.held = False
