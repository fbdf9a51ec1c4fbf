"""Where a perf point stands in a sweep, and whether its lead over another is more than noise."""

import math
from statistics import geometric_mean

from servegate.gates.base import Lead, Runs, Standing
from servegate.gates.judgement import figure
from servegate.gates.workloads.band import SMALLEST_CAPACITY_DROP, SMALLEST_DROP, higher_is_better
from servegate.gates.workloads.interval import (
    CONFIDENCE,
    LogError,
    between_requests,
    between_runs,
    log_error,
    read_rows,
)
from servegate.gates.workloads.measurement import Perf
from servegate.gates.workloads.spec import METRICS, OF_OBJECTIVE, THROUGHPUTS
from servegate.record.result import Outcome, Result

_OF_THE_RUN = ("prompts", "requests", "warmup", "search")
"""These follow from the engine or the load, and do not make another workload."""
_OVER_LOADS = (*THROUGHPUTS, "goodput_s", "capacity", "joules_per_token")
"""The lightest load would win on any other."""
_COSTS = ("error_rate", "joules_per_token")


def standing(metric: str, result: Result, outcome: Outcome) -> Standing | None:
    perf = outcome.perf
    if not perf or metric not in METRICS or not math.isfinite(value := perf.figures().get(metric, math.nan)):
        return None
    ignored = _OF_THE_RUN if perf.search or metric in OF_OBJECTIVE else (*_OF_THE_RUN, "objective")
    workload = {name: each for name, each in perf.protocol.items() if name not in ignored}
    workload["forced_acceptance"] = result.used.forced_acceptance
    load = f"rate {perf.rate:g}" if perf.rate else f"concurrency {perf.concurrency}"
    marks = ["at the top of its search range"] if perf.search and not perf.search.missed_at else []
    # An objective gates nothing by itself, so the fastest may well miss it.
    if not perf.search and metric != "attainment" and (met := perf.metrics.get("attainment", 1)) < 1:
        marks.append(f"attainment {figure(met)}")
    return Standing(
        value,
        higher_is_better(metric) and metric not in _COSTS,
        workload,
        "" if metric in _OVER_LOADS else load,
        "no concurrency met the objective" if perf.search and not perf.search.capacity else "",
        marks,
    )


def lead(metric: str, *sides: Runs[Perf]) -> Lead | None:
    runs = [[run.figures()[metric] for run in side.measurements] for side in sides]
    if min(map(min, runs)) <= 0:
        return None
    first, second = map(geometric_mean, runs)
    ratio, bracket = first / second, sides[1].measurements[0].search if metric == "capacity" else None
    smallest = SMALLEST_CAPACITY_DROP if bracket else SMALLEST_DROP
    noise_like = f"{ratio - 1:+.1%}, and under {smallest:.0%} counts as noise" * (abs(ratio - 1) < smallest)
    if bracket and bracket.missed_at is None:
        return Lead(False, "that search ended at the top of its range; widen it")
    if any(len(values) > 1 for values in runs):
        interval, basis = between_runs(runs[1], runs[0]), f"from {len(runs[0])} and {len(runs[1])} runs"
    elif bracket and bracket.missed_at:
        clear = first >= bracket.missed_at and first - second > 1 and not noise_like
        return Lead(
            clear,
            noise_like or f"{ratio - 1:+.1%}, and the other missed the objective at {bracket.missed_at}",
        )
    else:
        interval = between_requests(ratio, *(_error(metric, side) for side in sides))
        basis = "from the scatter among requests"
    if interval is None:
        return Lead(False, noise_like) if noise_like else None
    text = f"{ratio - 1:+.1%}, {CONFIDENCE:.0%} interval {interval} {basis}"
    return Lead(False, text) if interval.holds_zero else Lead(not noise_like, noise_like or text)


def _error(metric: str, side: Runs[Perf]) -> LogError:
    """As `log_error`, for any metric."""
    perf = side.measurements[0]
    if metric in OF_OBJECTIVE:
        # Agresti and Coull's share, which has an error where every request met the objective too.
        count = perf.requests + 4
        share = (perf.metrics.get("attainment", 0) * perf.requests + 2) / count
        pace = 0 if metric == "attainment" else _error("output_tok_s", side)[0]
        return math.hypot(math.sqrt((1 - share) / (share * count)), pace), max(0, perf.requests - 1)
    if metric in THROUGHPUTS and perf.rate:
        # It follows the arrivals, of which the rows' scatter says nothing.
        return 0, 0
    alike = {"request_s": "output_tok_s", "user_tok_s": "mean_tpot_ms"}.get(
        metric, metric.removesuffix("_gpu")
    )
    rows = read_rows(side.folder, perf)
    return log_error(alike, rows) if alike.partition("_")[2] in ("tok_s", *rows) else (0, 0)
