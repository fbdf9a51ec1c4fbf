"""Finds lasting steps in a series of measurements."""

from collections.abc import Sequence
from itertools import pairwise
from typing import NamedTuple

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray
from scipy.special import stdtr

LASTING = 5
"""The fewest runs on each side of a step."""
SMALLEST = 0.005
_SMALLEST_IN_DEVIATIONS = 1.4
_SIGNIFICANCE = 0.006
_SETTLED = 12
"""A level of fewer runs must be clearer. These three are set by benchmarks/history.py."""
_PENALTY = 12
"""In variances, for each further level. It is lenient, because every step is tested afterwards."""

Series = NDArray[np.float64]


class Step(NamedTuple):
    start: int
    """The first value at the new level."""
    before: float
    after: float


def lasting_steps(values: Sequence[float]) -> list[Step]:
    """Those that have not been undone since, oldest first. The values are positive."""
    if len(values) < 2 * LASTING:
        return []
    series = _without_outliers(np.log(values))
    levels = [
        (start, series[start:end]) for start, end in pairwise(_bounds(series)) if end - start >= LASTING
    ]
    steps = []
    for (_, old), (start, new) in pairwise(levels):
        change, left = new.mean() - old.mean(), levels[-1][1].mean() - old.mean()
        if abs(change) >= SMALLEST and left / change > 0.5 and _differ(old, new, len(series)):
            steps.append(Step(start, float(np.exp(old.mean())), float(np.exp(new.mean()))))
    return steps


def _without_outliers(series: Series) -> Series:
    """Hampel's filter. One bad night would otherwise pass for noise, and hide a step."""
    medians = np.sort(sliding_window_view(np.pad(series, 2, mode="reflect"), 5))[:, 2]
    # Four in five differences of normal noise are within 1.81 deviations.
    deviation = np.sort(np.abs(np.diff(series)))[int(0.8 * (len(series) - 1))] / 1.81
    return np.where(np.abs(series - medians) > 4 * deviation, medians, series)


def _bounds(series: Series) -> list[int]:
    """Optimal partitioning: the levels with the least squared error, after a penalty for each."""
    penalty = _PENALTY * np.mean(np.diff(series) ** 2) / 2 + SMALLEST**2
    sums = np.concatenate(([0], np.cumsum(series - series.mean())))
    places = np.arange(len(sums))
    gains = np.subtract.outer(sums, sums) ** 2 / np.maximum(np.subtract.outer(places, places), 1) - penalty
    best, previous = np.zeros(len(sums)), [0]
    for end in range(1, len(sums)):
        totals = best[:end] + gains[end, :end]
        previous.append(int(totals.argmax()))
        best[end] = totals[previous[end]]
    bounds = [len(series)]
    while bounds[-1]:
        bounds.append(previous[bounds[-1]])
    return bounds[::-1]


def _differ(old: Series, new: Series, places: int) -> bool:
    """Student's t test, allowing for all the places at which a step could have been."""
    freedom, change = len(old) + len(new) - 2, abs(new.mean() - old.mean())
    deviation = np.sqrt((old.var() * len(old) + new.var() * len(new)) / freedom) + 1e-12
    p = 2 * stdtr(freedom, -change / deviation / np.sqrt(1 / len(old) + 1 / len(new)))
    # Each night brings a new short level, and so a new chance of a false step.
    nightly = max(1, _SETTLED / min(len(old), len(new))) ** 8
    return bool(change > _SMALLEST_IN_DEVIATIONS * deviation and p * places * nightly < _SIGNIFICANCE)
