"""A row's figures in words, shared by the terminal and the summary."""

from collections.abc import Iterator

from servegate.catalog.perf import METRICS
from servegate.reports.rows import Row
from servegate.reports.text import number

_PERF = (
    {"total_tok_s": "{} total tok/s", "output_tok_s": "{} output tok/s"},
    {"mean_ttft_ms": "mean TTFT {} ms", "mean_tpot_ms": "mean TPOT {} ms"},
)
_EXTRAS = (
    ("acceptance_length", "acceptance length {:.2f}"),
    ("theoretical_hit_rate", "theoretical hit rate {:.1%}"),
    ("joules_per_token", "{:.3g} J/token"),
    ("host_hits", "{:,.0f} host hits"),
)


def shown(row: Row, name: str) -> str:
    value = row.figure(name)
    return "n/a" if value is None else number(value)


def extent(row: Row) -> str:
    """What a score rests on."""
    return ", ".join(f"{shown(row, name)} {name}" for name in ("questions", "truncated", "empty"))


def measurements(row: Row) -> Iterator[str]:
    if row["score"]:
        yield f"score {shown(row, 'score')}: {extent(row)}"
    for line in _PERF:
        if figures := [form.format(shown(row, name)) for name, form in line.items() if row[name]]:
            yield ", ".join(figures)


def score_gates(row: Row) -> list[str]:
    gates = [f"threshold {shown(row, 'score_limit')}"] if row["score_limit"] else []
    if row["score_baseline"]:
        gates.append(f"baseline {shown(row, 'score_baseline')}")
    drop, low, high = (row.figure(name) for name in ("drop", "drop_low", "drop_high"))
    if drop is not None and low is not None and high is not None:
        change = f"change {0 - 100 * drop:+.1f} points ({0 - 100 * high:+.1f} to {0 - 100 * low:+.1f})"
        gates.append(f"{change}, {shown(row, 'lost')} lost, {shown(row, 'gained')} gained")
    return gates


def perf_gates(row: Row) -> list[str]:
    gates = [
        f"{metric} {shown(row, metric)} (limit {shown(row, f'{metric}_limit')})"
        for metric in METRICS
        if row[f"{metric}_limit"]
    ]
    changes = [
        f"{metric} {value / reference - 1:+.1%}"
        for metric in METRICS
        if (reference := row.figure(f"{metric}_baseline")) and (value := row.figure(metric)) is not None
    ]
    return [*gates, f"against the baseline {', '.join(changes)}"] if changes else gates


def extras(row: Row) -> list[str]:
    found = [form.format(value) for name, form in _EXTRAS if (value := row.figure(name)) is not None]
    if (
        (hits := row.figure("hit_rate")) is not None
        and row["requests"]
        and (hits or row["theoretical_hit_rate"])
    ):
        found.append(f"hit rate {hits:.1%}")
    if row.figure("failed_requests"):
        found.append(f"{shown(row, 'failed_requests')} of {shown(row, 'requests')} requests failed")
    return found


def place(row: Row) -> str:
    parts = (("node", row["node"]), ("Slurm job", row["slurm_job"]))
    return ", ".join(f"{label} {text}" for label, text in parts if text)


def cell_remarks(rows: list[Row]) -> list[str]:
    """Once each, though every test of the cell carries them."""
    changed = [f"the engine changed {text}" for row in rows for text in row.items("changed_settings")]
    return list(dict.fromkeys([*changed, *(text for row in rows for text in row.items("cell_notes"))]))


def own_remarks(row: Row) -> list[str]:
    return [*(f"earlier try {text}" for text in row.items("attempts")), *row.items("notes")]
