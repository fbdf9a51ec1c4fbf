"""How far a perf metric may move from its baseline before that is more than noise."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from statistics import fmean

FIXED_BANDS = {"output_tok_s": 0.10, "median_ttft_ms": 0.25, "median_tpot_ms": 0.10}
"""The gated metrics, each with its band where the noise is unknown. A wider band is "too noisy"."""
SMALLEST_DROP = 0.03
CELL_ALPHA = 0.008
"""Shared among a cell's points and metrics. Under 1%, which leaves room for noise that is not normal."""
FEW_DEGREES = 4
FEW_DEGREES_SPREADS = 5


def higher_is_better(metric: str) -> bool:
    return not metric.endswith("_ms")


@dataclass(frozen=True)
class Noise:
    """Run-to-run noise of a metric's logarithm, which is near enough its relative noise."""

    sd: float
    degrees: int

    @classmethod
    def pooled(cls, groups: Iterable[Sequence[float]]) -> "Noise":
        """Each group is the runs of one point."""
        squares, degrees = 0.0, 0
        for values in filter(None, groups):
            logs = [math.log(value) for value in values]
            centre = fmean(logs)
            squares += sum((log - centre) ** 2 for log in logs)
            degrees += len(logs) - 1
        return cls(math.sqrt(squares / degrees) if degrees else 0, degrees)


@dataclass(frozen=True)
class Band:
    reference: float
    worse: float
    """The last value that passes."""
    better: float
    """Past this, a gain is clear."""
    basis: str
    too_noisy: bool

    @property
    def width(self) -> float:
        return abs(self.worse / self.reference - 1)


def band(metric: str, values: Sequence[float], noise: Noise, points: int) -> Band:
    """A prediction bound for one more run of a point whose baseline runs gave `values`."""
    sign = -1 if higher_is_better(metric) else 1
    fixed = abs(math.log1p(sign * FIXED_BANDS[metric]))
    spread = noise.sd * math.sqrt(1 + 1 / len(values))
    if noise.degrees == 0:
        reach, basis = fixed, "a fixed band, as the baseline has one run"
    else:
        reach = spread * t_quantile(noise.degrees, 1 - CELL_ALPHA / (max(1, points) * len(FIXED_BANDS)))
        basis = f"from {noise.sd:.1%} noise over {len(values)} run{'s' * (len(values) > 1)}"
        # Student's t is so wide here that a second run would blind a gate that worked with one.
        if noise.degrees < FEW_DEGREES and reach > (capped := max(fixed, FEW_DEGREES_SPREADS * spread)):
            reach = capped
            if capped == fixed:
                basis = "a fixed band, as the baseline has too few runs to measure the noise"
    reach = max(reach, abs(math.log1p(sign * SMALLEST_DROP)))
    reference = math.exp(fmean(map(math.log, values)))
    # An absurd spread must not overflow.
    factor = math.exp(sign * min(reach, 20))
    return Band(reference, reference * factor, reference / factor, basis, too_noisy=reach > fixed)


def t_quantile(degrees: float, probability: float) -> float:
    from scipy.special import stdtrit

    return float(stdtrit(degrees, probability))
