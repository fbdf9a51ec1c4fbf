"""Whether so many right answers miss a threshold, which may have been set for more questions."""

import math
from dataclasses import dataclass

from servegate.gates.paired import ALPHA
from servegate.gates.ruling import EPSILON


@dataclass(frozen=True)
class Threshold:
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
    if hits >= count or rate <= 0:
        return 1
    if rate >= 1:
        return 0
    ways = math.lgamma(count + 1)
    return math.fsum(
        math.exp(
            ways
            - math.lgamma(some + 1)
            - math.lgamma(count - some + 1)
            + some * math.log(rate)
            + (count - some) * math.log1p(-rate)
        )
        for some in range(hits + 1)
    )
