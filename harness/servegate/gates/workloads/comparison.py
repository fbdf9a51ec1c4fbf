"""How far a perf point's metrics moved between two sides, with intervals."""

import json
import math
from collections.abc import Iterator, Sequence
from pathlib import Path
from statistics import geometric_mean, stdev

import numpy as np
from numpy.typing import NDArray

from servegate.gates.base import Footnote, Runs
from servegate.gates.baseline import differences
from servegate.gates.judgement import figure
from servegate.gates.workloads.band import SMALLEST_DROP, Noise, higher_is_better, t_quantile
from servegate.gates.workloads.measurement import Perf
from servegate.gates.workloads.spec import OF_OBJECTIVE

METRICS = (
    "output_tok_s",
    "total_tok_s",
    "median_ttft_ms",
    "median_tpot_ms",
    "median_e2e_ms",
    "p99_ttft_ms",
    *OF_OBJECTIVE,
)
COLUMNS = ("input_tokens", "output_tokens", "ttft_ms", "tpot_ms", "e2e_ms")
CONFIDENCE = 0.95
ONE_RUN = Footnote(
    "With one run a side, a perf interval covers only the scatter among that run's requests. It leaves out\n"
    "how one run differs from the next, which is often more: repeat both, then give --attempts."
)
RESAMPLES = 400
FEWEST_ROWS = 4
FEWEST_ROWS_FOR_A_TAIL = {"p90": 30, "p95": 60, "p99": 300}

Rows = dict[str, NDArray[np.float64]]


def compare_points(test: str, before: Runs[Perf], after: Runs[Perf]) -> Iterator[str]:
    old, new = before.measurements, after.measurements
    differing = differences(old[0].protocol, new[0].protocol)
    # Engines differ in whether they take token ids, and the lengths are exact either way.
    if any(not difference.startswith("prompts:") for difference in differing):
        yield f"{test}: not compared: the workloads differ ({'; '.join(differing)})"
        return
    if overloaded := [
        f"{name} was overloaded" for name, side in (("A", old), ("B", new)) if side[0].overload
    ]:
        yield f"{test}: not compared: {' and '.join(overloaded)}"
        return
    old, new = ([run for run in side if not run.overload] for side in (old, new))
    if len(old) == len(new) == 1 and old[0].search:
        yield f"{test}: capacity {_bracket(old[0])} -> {_bracket(new[0])}"
        return
    if len(old) == len(new) == 1:
        lines = list(_between_requests(before, after))
        yield from (f"{test}:", *[ONE_RUN] * bool(lines))
    else:
        lines = list(_between_runs(old, new))
        yield f"{test} ({len(old)} against {len(new)} runs):"
    yield f"  {'':<16}{'A':>10}{'B':>10}{'change':>9}  {CONFIDENCE:.0%} interval"
    yield from lines
    yield from (f"  note: the same lengths were sent in another form ({each})" for each in differing)


def _bracket(perf: Perf) -> str:
    if not perf.search:
        return "unknown"
    above = perf.search.missed_at
    return f"{perf.search.capacity} ({f'{above} misses the objective' if above else 'or more'})"


def _line(
    metric: str, old: float, new: float, error: float, degrees: float, lack: str = "too few per-request rows"
) -> str:
    """`error` is the standard error of the change's logarithm."""
    change = new / old - 1
    row = f"  {metric:<16}{figure(old):>10}{figure(new):>10} {change:>+8.1%}  "
    if not degrees:
        return f"{row}none: {lack}"
    factor = math.exp(error * t_quantile(degrees, (1 + CONFIDENCE) / 2))
    low, high = new / old / factor - 1, new / old * factor - 1
    row += f"{low:+.1%} to {high:+.1%}"
    if low <= 0 <= high or abs(change) < SMALLEST_DROP:
        return row
    return f"{row}  {'better' if (low > 0) == higher_is_better(metric) else 'worse'}"


def _between_runs(*sides: Sequence[Perf]) -> Iterator[str]:
    """Student's t over whole runs. One side at least must have several."""
    for metric in ("capacity",) if sides[0][0].search else METRICS:
        old, new = ([value for run in side if (value := run.metrics.get(metric, 0)) > 0] for side in sides)
        if old and new:
            noise = Noise.pooled(
                {f"{side} {run}": value for run, value in enumerate(values)}
                for side, values in enumerate((old, new))
            )
            error = noise.sd * math.sqrt(1 / len(old) + 1 / len(new))
            yield _line(metric, geometric_mean(old), geometric_mean(new), error, noise.degrees)


def _between_requests(*sides: Runs[Perf]) -> Iterator[str]:
    """A bootstrap over each side's requests, which knows nothing of how one run differs from the next."""
    rows = [read_rows(side.folder, side.measurements[0]) for side in sides]
    for metric in METRICS:
        old, new = (side.measurements[0].metrics.get(metric, 0) for side in sides)
        if metric in OF_OBJECTIVE or (metric.endswith("tok_s") and sides[0].measurements[0].rate):
            if old > 0 and metric in sides[1].measurements[0].metrics:
                yield _line(metric, old, new, 0, 0, "it takes several runs")
        elif old > 0 and new > 0:
            errors, degrees = zip(*(log_error(metric, side) for side in rows), strict=True)
            yield _line(metric, old, new, math.hypot(*errors), min(degrees))


def read_rows(folder: Path, perf: Perf) -> Rows:
    """The requests that succeeded, by column. None at all where the file is gone or not whole."""
    try:
        with (folder / (perf.requests_file or "")).open("rb") as lines:
            rows = [json.loads(line) for line in lines if line.strip()]
        good = [row for row in rows if not row.get("error")] if len(rows) >= perf.requests else []
        return {name: np.array([row.get(name) for row in good], dtype=np.float64) for name in COLUMNS}
    except (OSError, ValueError, TypeError, AttributeError):
        return {name: np.empty(0) for name in COLUMNS}


def log_error(metric: str, rows: Rows) -> tuple[float, int]:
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
