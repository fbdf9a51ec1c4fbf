"""A row's figures in words, shared by the terminal and the summary."""

from collections.abc import Iterator

from servegate.gates.workloads.spec import METRICS
from servegate.reports.failure import WHOSE
from servegate.reports.rows import FOREIGN, Row
from servegate.text import number, percent

_PERF = (
    {"total_tok_s": "{} total tok/s", "output_tok_s": "{} output tok/s"},
    {"mean_ttft_ms": "mean TTFT {} ms", "mean_tpot_ms": "mean TPOT {} ms"},
)
_EXTRAS = {
    "acceptance_length": "acceptance length {}",
    "joules_per_token": "{} J/token",
    "host_hits": "{} host hits",
}
_UNNAMED_GATES = ("threshold", "baseline", "inconclusive")


def shown(row: Row, name: str) -> str:
    """With as many digits as it takes to tell a figure from its limit."""
    value, metric = row.figure(name), name.removesuffix("_limit")
    if value is None:
        return "n/a"
    own, limit = row.figure(metric), row.figure(f"{metric}_limit")
    if own is None or limit is None:
        return number(value)
    return number(value, next((at for at in range(4, 11) if number(own, at) != number(limit, at)), 4))


def extent(row: Row) -> str:
    """What a score rests on."""
    return ", ".join(f"{shown(row, name)} {name}" for name in ("questions", "truncated", "empty"))


def measurements(row: Row) -> Iterator[str]:
    if row["score"]:
        yield f"score {shown(row, 'score')}: {extent(row)}"
    for line in _PERF:
        if figures := [form.format(shown(row, name)) for name, form in line.items() if row[name]]:
            yield ", ".join(figures)


def gates(row: Row) -> list[str]:
    """What the figures were held against. A junit file may give only the kind."""
    limits = [
        f"{metric} {shown(row, metric)} (limit {shown(row, f'{metric}_limit')})"
        for metric in (*METRICS, "acceptance_length", "acceptance_rate")
        if row[f"{metric}_limit"]
    ]
    found = [*_score_gates(row), *limits, *_changes(row)]
    return found or [kind for kind in _UNNAMED_GATES if kind == row["gate"]]


def _score_gates(row: Row) -> Iterator[str]:
    if row["score_limit"]:
        yield f"threshold {shown(row, 'score_limit')}"
    if row["score_baseline"]:
        yield f"baseline {shown(row, 'score_baseline')}"
    drop, low, high = (row.figure(name) for name in ("drop", "drop_low", "drop_high"))
    if drop is not None and low is not None and high is not None:
        change = f"change {_points(drop)} points ({_points(high)} to {_points(low)})"
        yield f"{change}, {shown(row, 'lost')} lost, {shown(row, 'gained')} gained"


def _points(drop: float) -> str:
    """An interval that only just leaves out zero must not seem to touch it."""
    change = 0 - 100 * drop
    return f"{change:+.1g}" if 0 < abs(change) < 0.05 else f"{change:+.1f}"


def _changes(row: Row) -> list[str]:
    changes = [
        f"{metric} {value / reference - 1:+.1%}"
        for metric in METRICS
        if (reference := row.figure(f"{metric}_baseline")) and (value := row.figure(metric)) is not None
    ]
    return [f"against the baseline {', '.join(changes)}"] if changes else []


def extras(row: Row) -> list[str]:
    found = [
        form.format(shown(row, name))
        for name, form in _EXTRAS.items()
        if row[name] and not (row[f"{name}_limit"] and measured(row))
    ]
    ideal, hits = row.figure("theoretical_hit_rate"), row.figure("hit_rate")
    if ideal is not None:
        found.append(f"theoretical hit rate {percent(ideal, 1)}")
    if hits is not None and row["requests"] and (hits or ideal is not None):
        found.append(f"hit rate {percent(hits, 1)}")
    if row.figure("failed_requests"):
        found.append(f"{shown(row, 'failed_requests')} of {shown(row, 'requests')} requests failed")
    return found


def measured(row: Row) -> bool:
    return bool(row["score"] or row["requests"])


def whose(row: Row) -> str:
    """Nothing is known of why a test that is not a cell's failed, or of a later release's verdict."""
    if row["kind"] == FOREIGN or row["verdict"] != row.verdict:
        return ""
    return row["whose"] or WHOSE.get(row.verdict, "")


def place(row: Row) -> str:
    parts = (("node", row["node"]), ("Slurm job", row["slurm_job"]))
    return ", ".join(f"{label} {text}" for label, text in parts if text)


def cell_remarks(rows: list[Row]) -> list[str]:
    """Once each, though every test of the cell carries them."""
    changed = [f"the engine changed {text}" for row in rows for text in row.items("changed_settings")]
    return list(dict.fromkeys([*changed, *(text for row in rows for text in row.items("cell_notes"))]))


def own_remarks(row: Row) -> list[str]:
    return [*(f"earlier try {text}" for text in row.items("attempts")), *row.items("notes")]
