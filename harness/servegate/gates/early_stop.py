"""Decides when an evaluation has shown that the server is plainly broken."""

import math
from collections.abc import Sequence

from servegate.catalog.accuracy import AccuracyTask
from servegate.record.accuracy import Answer

FEWEST_ANSWERS = 30
NARROW_MISS = 0.05
"""A run this near its threshold finishes, so that its score is the full score."""
DOUBT = 1e-6
UNSORTED = ("gsm8k", "servegate_arithmetic")
"""Tasks whose first questions are a fair sample. Others may be sorted by subject or difficulty."""


def hopeless(spec: AccuracyTask, answers: Sequence[Answer], planned: int) -> bool:
    """Whether the threshold is lost, and it is already clear if that is `invalid` or `regressed`."""
    count = len(answers)
    if not spec.early_stop or not spec.threshold or not FEWEST_ANSWERS <= count < planned:
        return False
    bar = spec.threshold - min(NARROW_MISS, spec.threshold / 2)

    def lost(right: int) -> bool:
        if right + planned - count < bar * planned:
            return True
        if not spec.task.startswith(UNSORTED):
            return False
        # Short answers come back first, so those in flight are no fair sample: take them all as right.
        flying = min(spec.concurrency, planned - count)
        return _log_chance(right + flying, count + flying, bar) < math.log(DOUBT)

    right = sum([answer.correct for answer in answers])
    if not lost(right):
        return False
    excused = sum([answer.correct or answer.truncated or answer.empty for answer in answers])
    return excused >= spec.threshold * count or lost(excused)


def _log_chance(right: int, count: int, rate: float) -> float:
    """Chernoff's bound on so few right answers at this rate. It holds without replacement too."""
    share = right / count
    if share >= rate:
        return 0
    return right * math.log(rate / share) + (count - right) * math.log((1 - rate) / (1 - share))
