"""How far a perf metric may move from its baseline before that is more than noise."""

import math
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass
from statistics import fmean

from servegate.text import counted

FIXED_BANDS = {"output_tok_s": 0.10, "median_ttft_ms": 0.25, "median_tpot_ms": 0.10}
"""The gated metrics, each with its band where the noise is unknown. A wider band is "too noisy"."""
OBJECTIVE_BANDS = {"attainment": 0.10, "goodput_s": 0.10}
SEARCH_BANDS = {"capacity": 0.15}
"""A search's other figures are of whichever concurrency it ended on, so they do not compare."""
_BANDS = FIXED_BANDS | OBJECTIVE_BANDS | SEARCH_BANDS
SMALLEST_DROP = 0.03
SMALLEST_CAPACITY_DROP = 0.10
CELL_ALPHA = 0.008
"""Shared among a cell's points and metrics. Under 1%, which leaves room for noise that is not normal."""
QUIET = 0.015
"""With less noise than this, `SMALLEST_DROP` keeps false alarms rare however the points move together."""
FEW_DEGREES = 4
FEW_DEGREES_SPREADS = 5


def higher_is_better(metric: str) -> bool:
    return not metric.endswith("_ms")


@dataclass(frozen=True)
class Noise:
    """Run-to-run noise of a metric's logarithm, which is near enough its relative noise."""

    sd: float
    degrees: float

    @classmethod
    def pooled(cls, points: Iterable[Mapping[str, float]]) -> "Noise":
        """Each point gives its value in each run."""
        by_run: dict[str, list[float]] = {}
        degrees = repeated = 0
        for values in points:
            if len(values) > 1:
                logs = {run: math.log(value) for run, value in values.items()}
                centre = fmean(logs.values())
                for run, log in logs.items():
                    by_run.setdefault(run, []).append(log - centre)
                degrees += len(logs) - 1
                repeated += 1
        if not degrees:
            return cls(0, 0)
        runs = [(len(run), sum(run), sum(gap * gap for gap in run)) for run in by_run.values()]
        sd = math.sqrt(sum(squares for _, _, squares in runs) / degrees)
        if sd <= QUIET or repeated == 1:
            return cls(sd, degrees)
        # A slow node slows all of a run's points, so they say less of the noise than their number suggests.
        together = sum(total**2 - squares for _, total, squares in runs)
        most = sum((count - 1) * squares for count, _, squares in runs)
        correlation = max(0, together / most) if most else 0
        return cls(sd, degrees / (1 + (repeated - 1) * correlation))


@dataclass(frozen=True)
class Band:
    """The values around a baseline's mean that noise can explain."""

    reference: float
    worse: float
    """The last value that passes."""
    better: float
    """Past this, a gain is clear."""
    basis: str
    too_noisy: bool
    fixed: bool

    @property
    def width(self) -> float:
        return abs(self.worse / self.reference - 1)


def band(metric: str, values: Collection[float], noise: Noise, points: int) -> Band:
    """A prediction bound for one more run of a point whose baseline runs gave `values`."""
    sign = -1 if higher_is_better(metric) else 1
    fixed = abs(math.log1p(sign * _BANDS[metric]))
    spread = noise.sd * math.sqrt(1 + 1 / len(values))
    if noise.degrees == 0:
        reach, basis = fixed, "a fixed band, as the baseline has one run"
    else:
        reach = spread * t_quantile(noise.degrees, 1 - CELL_ALPHA / (max(1, points) * len(FIXED_BANDS)))
        basis = f"from {noise.sd:.1%} noise over {counted(len(values), 'run')}"
        # Student's t is so wide here that a second run would blind a gate that worked with one.
        if noise.degrees < FEW_DEGREES and reach > (capped := max(fixed, FEW_DEGREES_SPREADS * spread)):
            reach = capped
            if capped == fixed:
                basis = "a fixed band, as the baseline has too few runs to measure the noise"
    smallest = SMALLEST_CAPACITY_DROP if metric in SEARCH_BANDS else SMALLEST_DROP
    reach = max(reach, abs(math.log1p(sign * smallest)))
    reference = math.exp(fmean(map(math.log, values)))
    # An absurd spread must not overflow.
    factor = math.exp(sign * min(reach, 20))
    worse, better = reference * factor, reference / factor
    if metric in SEARCH_BANDS and reference > 2.5 and worse > reference - 1:
        # A server on the edge between two whole numbers gives either.
        worse, better, basis = reference - 1, reference + 1, "one stream"
    return Band(reference, worse, better, basis, too_noisy=reach > fixed, fixed=reach == fixed)


def t_quantile(degrees: float, probability: float) -> float:
    from scipy.special import stdtrit

    return float(stdtrit(degrees, probability))
