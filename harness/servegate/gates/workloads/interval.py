"""How sure it is that a perf metric differs between two sides: from whole runs, or from single requests."""

import json
import math
from collections.abc import Sequence
from pathlib import Path
from statistics import geometric_mean, stdev
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from servegate.gates.workloads.band import Noise, t_quantile
from servegate.gates.workloads.measurement import Perf

CONFIDENCE = 0.95
COLUMNS = ("input_tokens", "output_tokens", "ttft_ms", "tpot_ms", "e2e_ms")
RESAMPLES = 400
FEWEST_ROWS = 4
FEWEST_ROWS_FOR_A_TAIL = {"p90": 30, "p95": 60, "p99": 300}

Rows = dict[str, NDArray[np.float64]]
LogError = tuple[float, float]
"""The standard error of a figure's logarithm, and its degrees of freedom: 0 where there is no estimate."""


class Interval(NamedTuple):
    """Of a relative change, at `CONFIDENCE`."""

    low: float
    high: float

    @property
    def holds_zero(self) -> bool:
        return self.low <= 0 <= self.high

    def __str__(self) -> str:
        return f"{self.low:+.1%} to {self.high:+.1%}"


def between_runs(old: Sequence[float], new: Sequence[float]) -> Interval | None:
    """Student's t on the change of the geometric mean. None unless a side has several values, all above 0."""
    if min(*old, *new) <= 0:
        return None
    noise = Noise.pooled(
        {f"{side} {run}": value for run, value in enumerate(values)} for side, values in enumerate((old, new))
    )
    error = noise.sd * math.sqrt(1 / len(old) + 1 / len(new))
    return _interval(geometric_mean(new) / geometric_mean(old), error, noise.degrees)


def between_requests(ratio: float, *sides: LogError) -> Interval | None:
    """For one run a side. It knows nothing of how one run differs from the next."""
    errors, degrees = zip(*sides, strict=True)
    return _interval(ratio, math.hypot(*errors), min(degrees))


def _interval(ratio: float, error: float, degrees: float) -> Interval | None:
    if not degrees:
        return None
    # An absurd spread must not overflow.
    factor = math.exp(min(20, error * t_quantile(degrees, (1 + CONFIDENCE) / 2)))
    return Interval(ratio / factor - 1, ratio * factor - 1)


def read_rows(folder: Path, perf: Perf) -> Rows:
    """The requests that succeeded, by column. None at all where the file is gone or not whole."""
    try:
        with (folder / (perf.requests_file or "")).open("rb") as lines:
            rows = [json.loads(line) for line in lines if line.strip()]
        good = [row for row in rows if not row.get("error")] if len(rows) >= perf.requests else []
        return {name: np.array([row.get(name) for row in good], dtype=np.float64) for name in COLUMNS}
    except (OSError, ValueError, TypeError, AttributeError):
        return {name: np.empty(0) for name in COLUMNS}


def log_error(metric: str, rows: Rows) -> LogError:
    """By a bootstrap over one run's requests."""
    statistic, _, column = metric.partition("_")
    if column == "tok_s":
        # At a fixed concurrency, throughput follows tokens over the time that their requests took.
        tokens = rows["output_tokens"] + (rows["input_tokens"] if statistic == "total" else 0)
        sample = np.stack([tokens, rows["e2e_ms"]])
    else:
        sample = rows[column][np.newaxis]
    sample = sample[:, (sample > 0).all(axis=0)]
    count = sample.shape[1]
    if count < FEWEST_ROWS_FOR_A_TAIL.get(statistic, FEWEST_ROWS):
        return 0, 0
    rng = np.random.default_rng(0)
    logs = []
    for _ in range(RESAMPLES):
        drawn = sample[:, rng.integers(count, size=count)]
        if column == "tok_s":
            logs.append(math.log(drawn[0].sum() / drawn[1].sum()))
        elif statistic == "mean":
            logs.append(math.log(drawn.mean()))
        else:
            logs.append(math.log(np.percentile(drawn, 50 if statistic == "median" else int(statistic[1:]))))
    return stdev(logs), count - 1
