"""Whether right answers miss a threshold, and when that is so plain that the evaluation can stop."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from servegate.gates.accuracy.baseline import ALPHA, TaskBaseline
from servegate.gates.accuracy.data import ARITHMETIC, GSM8K
from servegate.gates.accuracy.measurement import Answer
from servegate.gates.accuracy.spec import AccuracyTask
from servegate.gates.accuracy.symptoms import DEGENERATE, NOT_THE_ENGINES, symptom_of
from servegate.gates.judgement import EPSILON

FEWEST_ANSWERS = 30
NARROW_MISS = 0.05
"""A run this near its threshold finishes, so that its score is the full score."""
FALSE_STOP_CHANCE = 1e-6
UNSORTED = (GSM8K, ARITHMETIC)
"""Tasks whose first questions are a fair sample. Others may be sorted by subject or difficulty."""


@dataclass(frozen=True)
class Threshold:
    """The lowest score that passes, and how much a shortened run is forgiven."""

    score: float
    shortened: bool = False
    usual: float | None = None
    """The baseline's score on the very questions of a shortened run, which may be hard ones."""

    def met(self, right: float, count: int) -> bool:
        return right >= (self.score - EPSILON) * count

    def missed(self, right: int, count: int) -> bool:
        """A shortened run misses only by more than chance explains."""
        if self.met(right, count):
            return False
        rate = self.score if self.usual is None else min(self.score, self.usual)
        return not self.shortened or at_most(right, count, rate) <= ALPHA


def at_most(hits: int, count: int, rate: float) -> float:
    """The binomial chance of so few hits."""
    from scipy.special import bdtr

    return float(bdtr(min(hits, count), count, rate))


def should_stop_early(
    spec: AccuracyTask,
    answers: Sequence[Answer],
    planned: int,
    *,
    shortened: bool = False,
    baseline: TaskBaseline | None = None,
) -> bool:
    """Whether the threshold is lost, and it is already clear if that is `invalid` or `regressed`."""
    count = len(answers)
    if not spec.early_stop or not spec.threshold or not FEWEST_ANSWERS <= count < planned:
        return False
    bar = spec.threshold - min(NARROW_MISS, spec.threshold / 2)
    threshold = Threshold(spec.threshold, shortened)

    def lost(right: int) -> bool:
        best = right + planned - count
        if best < bar * planned and threshold.missed(best, planned):
            return True
        if not spec.task.startswith(UNSORTED):
            return False
        # Short answers come back first, so those in flight are no fair sample: take them all as right.
        in_flight = min(spec.concurrency, planned - count)
        return _log_chance(right + in_flight, count + in_flight, bar) < math.log(FALSE_STOP_CHANCE)

    right = sum([answer.correct for answer in answers])
    if not lost(right):
        return False
    if shortened and baseline:
        # These questions may be hard ones, which the baseline missed too.
        usual = Threshold(spec.threshold, shortened, baseline.usual_score(answers))
        if not usual.missed(right, count):
            return False
    symptoms = [symptom_of(answer, spec) for answer in answers]
    excused = sum(
        symptom in NOT_THE_ENGINES or (answer.correct and symptom not in DEGENERATE)
        for answer, symptom in zip(answers, symptoms, strict=True)
    )
    return threshold.met(excused, count) or lost(excused)


def _log_chance(right: int, count: int, rate: float) -> float:
    """Chernoff's bound on so few right answers at this rate. It holds without replacement too."""
    share = right / count
    if share >= rate:
        return 0
    return right * math.log(rate / share) + (count - right) * math.log((1 - rate) / (1 - share))
