"""How far a perf point's metrics moved between two sides, with intervals."""

import json
import math
from collections.abc import Iterator, Sequence
from pathlib import Path
from statistics import geometric_mean, stdev
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from servegate.gates.base import Footnote, Runs
from servegate.gates.baseline import differences
from servegate.gates.judgement import figure
from servegate.gates.workloads.band import SMALLEST_DROP, Noise, higher_is_better, t_quantile
from servegate.gates.workloads.measurement import Perf

METRICS = ("output_tok_s", "total_tok_s", "median_ttft_ms", "median_tpot_ms", "median_e2e_ms", "p99_ttft_ms")
COLUMNS = ("input_tokens", "output_tokens", "ttft_ms", "tpot_ms", "e2e_ms")
CONFIDENCE = 0.95
ONE_RUN = Footnote(
    "With one run a side, a perf interval covers only the scatter among that run's requests. It leaves out\n"
    "how one run differs from the next, which is often more: repeat both, then give --attempts."
)
RESAMPLES = 400
FEWEST_ROWS = 4
FEWEST_ROWS_FOR_P99 = 300

Rows = dict[str, NDArray[np.float64]]


class MetricDelta(NamedTuple):
    """One metric on both sides."""

    metric: str
    before: float
    after: float
    interval: tuple[float, float] | None
    """Of the relative change."""

    @property
    def change(self) -> float:
        return self.after / self.before - 1


def compare_points(test: str, before: Runs[Perf], after: Runs[Perf]) -> Iterator[str]:
    old, new = before.measurements, after.measurements
    differing = differences(old[0].protocol, new[0].protocol)
    # Engines differ in whether they take token ids, and the lengths are exact either way.
    if any(not difference.startswith("prompts:") for difference in differing):
        yield f"{test}: not compared: the workloads differ ({'; '.join(differing)})"
        return
    if len(old) == len(new) == 1:
        deltas = between_requests(
            old[0], new[0], (read_rows(before.folder, old[0]), read_rows(after.folder, new[0]))
        )
        yield from (f"{test}:", *[ONE_RUN] * bool(deltas))
    else:
        deltas = between_runs(old, new)
        yield f"{test} ({len(old)} against {len(new)} runs):"
    yield f"  {'':<16}{'A':>10}{'B':>10}{'change':>9}  {CONFIDENCE:.0%} interval"
    yield from map(_line, deltas)
    yield from (f"  note: the same lengths were sent in another form ({each})" for each in differing)


def _line(delta: MetricDelta) -> str:
    row = f"  {delta.metric:<16}{figure(delta.before):>10}{figure(delta.after):>10} {delta.change:>+8.1%}  "
    if delta.interval is None:
        return f"{row}none: too few per-request rows"
    low, high = delta.interval
    row += f"{low:+.1%} to {high:+.1%}"
    if low <= 0 <= high or abs(delta.change) < SMALLEST_DROP:
        return row
    return f"{row}  {'better' if (low > 0) == higher_is_better(delta.metric) else 'worse'}"


def between_runs(before: Sequence[Perf], after: Sequence[Perf]) -> list[MetricDelta]:
    """Student's t over whole runs. One side at least must have several."""
    deltas = []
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
            deltas.append(_delta(metric, old, new, error, noise.degrees))
    return deltas


def between_requests(before: Perf, after: Perf, rows: tuple[Rows, Rows]) -> list[MetricDelta]:
    """A bootstrap over each side's requests, which knows nothing of how one run differs from the next."""
    deltas = []
    for metric in METRICS:
        old, new = before.metrics.get(metric, 0), after.metrics.get(metric, 0)
        if old > 0 and new > 0:
            (first, first_degrees), (second, second_degrees) = (_error(metric, side) for side in rows)
            deltas.append(
                _delta(metric, old, new, math.hypot(first, second), min(first_degrees, second_degrees))
            )
    return deltas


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


def _delta(metric: str, old: float, new: float, error: float, degrees: float) -> MetricDelta:
    if not degrees:
        return MetricDelta(metric, old, new, None)
    factor = math.exp(error * t_quantile(degrees, (1 + CONFIDENCE) / 2))
    return MetricDelta(metric, old, new, (new / old / factor - 1, new / old * factor - 1))
