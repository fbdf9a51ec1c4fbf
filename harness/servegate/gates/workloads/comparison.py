"""How far a perf point's metrics moved between two sides, with intervals."""

import json
import math
from collections.abc import Sequence
from pathlib import Path
from statistics import geometric_mean, stdev
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from servegate.gates.accuracy.paired import CONFIDENCE
from servegate.gates.workloads.band import Noise, t_quantile
from servegate.gates.workloads.measurement import Perf

METRICS = ("output_tok_s", "total_tok_s", "median_ttft_ms", "median_tpot_ms", "median_e2e_ms", "p99_ttft_ms")
COLUMNS = ("input_tokens", "output_tokens", "ttft_ms", "tpot_ms", "e2e_ms")
RESAMPLES = 400
FEWEST_ROWS = 4
FEWEST_ROWS_FOR_P99 = 300

Rows = dict[str, NDArray[np.float64]]


class MetricDelta(NamedTuple):
    metric: str
    before: float
    after: float
    interval: tuple[float, float] | None
    """Of the relative change."""

    @property
    def change(self) -> float:
        return self.after / self.before - 1


def between_runs(before: Sequence[Perf], after: Sequence[Perf]) -> list[MetricDelta]:
    """Student's t over whole runs. One side at least must have several."""
    shifts = []
    for metric in METRICS:
        sides = [
            [value for run in side if (value := run.metrics.get(metric, 0)) > 0] for side in (before, after)
        ]
        if all(sides):
            noise = Noise.pooled(
                {f"{side} {run}": value for run, value in enumerate(sides[side])} for side in (0, 1)
            )
            error = noise.sd * math.sqrt(sum(1 / len(side) for side in sides))
            old, new = map(geometric_mean, sides)
            shifts.append(_shift(metric, old, new, error, noise.degrees))
    return shifts


def between_requests(before: Perf, after: Perf, rows: tuple[Rows, Rows]) -> list[MetricDelta]:
    """A bootstrap over each side's requests, which knows nothing of how one run differs from the next."""
    shifts = []
    for metric in METRICS:
        old, new = before.metrics.get(metric, 0), after.metrics.get(metric, 0)
        if old > 0 and new > 0:
            (first, first_degrees), (second, second_degrees) = (_error(metric, side) for side in rows)
            shifts.append(
                _shift(metric, old, new, math.hypot(first, second), min(first_degrees, second_degrees))
            )
    return shifts


def read_rows(folder: Path, perf: Perf) -> Rows:
    """The requests that succeeded, by column. None at all where the file is gone or not whole."""
    try:
        with (folder / (perf.requests_file or "")).open("rb") as lines:
            rows = [json.loads(line) for line in lines if line.strip()]
        good = [row for row in rows if not row.get("error")] if len(rows) >= perf.requests else []
        return {name: np.array([row.get(name) for row in good], dtype=np.float64) for name in COLUMNS}
    except (OSError, ValueError, TypeError, AttributeError):
        return {name: np.empty(0) for name in COLUMNS}


def _error(metric: str, rows: Rows) -> tuple[float, int]:
    """The standard error of a metric's logarithm and its degrees of freedom: 0 where it cannot be had."""
    statistic, _, column = metric.partition("_")
    if column == "tok_s":
        # At a fixed concurrency, throughput follows tokens over the time that their requests took.
        tokens = rows["output_tokens"] + (rows["input_tokens"] if statistic == "total" else 0)
        sample = np.stack([tokens, rows["e2e_ms"]])
    else:
        sample = rows[column][np.newaxis]
    sample = sample[:, (sample > 0).all(axis=0)]
    count = sample.shape[1]
    if count < (FEWEST_ROWS_FOR_P99 if statistic == "p99" else FEWEST_ROWS):
        return 0, 0
    rng = np.random.default_rng(0)
    logs = []
    for _ in range(RESAMPLES):
        drawn = sample[:, rng.integers(count, size=count)]
        if column == "tok_s":
            logs.append(math.log(drawn[0].sum() / drawn[1].sum()))
        else:
            logs.append(math.log(np.percentile(drawn, 99 if statistic == "p99" else 50)))
    return stdev(logs), count - 1


def _shift(metric: str, old: float, new: float, error: float, degrees: float) -> MetricDelta:
    if not degrees:
        return MetricDelta(metric, old, new, None)
    factor = math.exp(error * t_quantile(degrees, (1 + CONFIDENCE) / 2))
    return MetricDelta(metric, old, new, (new / old / factor - 1, new / old * factor - 1))
