"""How far a perf point's metrics moved between two sides, for `servegate compare`."""

from collections.abc import Iterator, Mapping, Sequence
from statistics import fmean, geometric_mean

from servegate.gates.base import Footnote, Runs
from servegate.gates.baseline import differences
from servegate.gates.judgement import figure
from servegate.gates.workloads.band import SMALLEST_DROP, higher_is_better
from servegate.gates.workloads.interval import (
    CONFIDENCE,
    Interval,
    between_requests,
    between_runs,
    log_error,
    read_rows,
)
from servegate.gates.workloads.measurement import Perf, PointBaseline
from servegate.gates.workloads.spec import OF_OBJECTIVE
from servegate.text import counted

METRICS = (
    "output_tok_s",
    "total_tok_s",
    "median_ttft_ms",
    "median_tpot_ms",
    "median_e2e_ms",
    "p99_ttft_ms",
    *OF_OBJECTIVE,
)
ONE_RUN = Footnote(
    "With one run a side, a perf interval covers only the scatter among that run's requests. It leaves out\n"
    "how one run differs from the next, which is often more: use --cell-repeat, then give --attempts."
)
_HEADING = f"  {'':<16}{'A':>10}{'B':>10}{'change':>9}  {CONFIDENCE:.0%} interval"
_NEEDS_RUNS = "it takes several runs"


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
        lines = list(_of_requests(before, after))
        yield from (f"{test}:", *[ONE_RUN] * bool(lines), _HEADING, *lines)
    else:
        yield from _of_runs(test, [run.metrics for run in old], new)
    yield from (f"  note: the same lengths were sent in another form ({each})" for each in differing)


def compare_with_baseline(test: str, stored: PointBaseline, after: Runs[Perf]) -> Iterator[str]:
    if after.measurements[0].overload:
        yield f"{test}: not compared: B was overloaded"
    else:
        runs = [run for run in after.measurements if not run.overload]
        yield from _of_runs(test, list(stored.runs.values()), runs)


def _bracket(perf: Perf) -> str:
    if not perf.search:
        return "unknown"
    above = perf.search.missed_at
    return f"{perf.search.capacity} ({f'{above} misses the objective' if above else 'or more'})"


def _line(metric: str, old: float, new: float, interval: Interval | None, lack: str) -> str:
    """`lack` says why there is no interval."""
    change = new / old - 1 if old else None
    row = (
        f"  {metric:<16}{figure(old):>10}{figure(new):>10} {'' if change is None else f'{change:+z.1%}':>8}  "
    )
    if change is None or interval is None:
        return f"{row}none: {lack}"
    if interval.holds_zero or abs(change) < SMALLEST_DROP:
        return f"{row}{interval}"
    return f"{row}{interval}  {'better' if (change > 0) == higher_is_better(metric) else 'worse'}"


def _of_runs(test: str, before: Sequence[Mapping[str, float]], after: Sequence[Perf]) -> Iterator[str]:
    yield from (f"{test} ({len(before)} against {counted(len(after), 'run')}):", _HEADING)
    sides = before, [run.metrics for run in after]
    for metric in ("capacity",) if after[0].search else METRICS:
        old, new = ([run[metric] for run in side if metric in run] for side in sides)
        if old and new:
            # A zero has no logarithm, and is the figure that must least be left out.
            mean, lack = (geometric_mean, _NEEDS_RUNS) if min(*old, *new) > 0 else (fmean, "a run measured 0")
            yield _line(metric, mean(old), mean(new), between_runs(old, new), lack)


def _of_requests(*sides: Runs[Perf]) -> Iterator[str]:
    points = [side.measurements[0] for side in sides]
    rows = [read_rows(side.folder, side.measurements[0]) for side in sides]
    for metric in (name for name in METRICS if all(name in point.metrics for point in points)):
        old, new = (point.metrics[metric] for point in points)
        if metric in OF_OBJECTIVE or (metric.endswith("tok_s") and points[0].rate):
            yield _line(metric, old, new, None, _NEEDS_RUNS)
        elif old > 0 and new > 0:
            interval = between_requests(new / old, *(log_error(metric, side) for side in rows))
            yield _line(metric, old, new, interval, "too few requests are recorded")
