"""A row's figures in words, shared by the terminal and the summary."""

import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator

from servegate import registry
from servegate.gates.base import Summary
from servegate.record.verdict import Verdict
from servegate.reports.failure import WHOSE, with_role
from servegate.reports.rows import FOREIGN, Row
from servegate.reports.status import by_cell
from servegate.text import number

_FIELD = re.compile(r"\{(\w+)\}")


def shown(row: Row, name: str) -> str:
    """With as many digits as it takes to tell a figure from its limit."""
    value, metric = row.figure(name), name.removesuffix("_limit")
    if value is None:
        return "n/a"
    own, limit = row.figure(metric), row.figure(f"{metric}_limit")
    digits = 4
    if own is not None and limit is not None:
        digits = next((at for at in range(4, 11) if number(own, at) != number(limit, at)), 4)
    text = number(value, digits)
    # A bare 0 or 1 looks like an index.
    return f"{text}.0" if metric.removesuffix("_baseline") == "score" and text in ("0", "1") else text


def summary_of(row: Row) -> Summary | None:
    """How to show a row that has a measurement. One from a bare junit file tells its gate by its figures."""
    return next((summary for summary in _summaries(row) if row[summary.figure]), None)


def _summaries(row: Row) -> list[Summary]:
    return [gate.summary for gate in registry.gates().values() if row["kind"] in (gate.kind, "")]


def filled(template: str, row: Row, escape: Callable[[str], str] = str) -> str:
    """`escape` is for the fields that are text, and no figures."""

    def fill(name: str) -> str:
        return escape(row[name]) if row[name] and row.figure(name) is None else shown(row, name)

    return _FIELD.sub(lambda field: fill(field[1]), template)


def measurements(row: Row) -> Iterator[str]:
    """Without the parts whose first figure is missing."""
    if summary := summary_of(row):
        for line in summary.lines or [[f"{heading} {text}" for heading, text in summary.columns.items()]]:
            if parts := [part for part in line if all(row[name] for name in _FIELD.findall(part)[:1])]:
                yield filled(", ".join(parts), row)


def details(row: Row) -> list[str]:
    found = []
    if row["acceptance_length"] and not (row["acceptance_length_limit"] and summary_of(row)):
        found.append(f"acceptance length {shown(row, 'acceptance_length')}")
    figures = {name: value for name in row.facts if (value := row.figure(name)) is not None}
    found += [text for summary in _summaries(row) for text in summary.details(figures)]
    return list(dict.fromkeys(found))


def gates(row: Row) -> list[str]:
    """What the figures were held against. A junit file may give only the kind."""
    main = summary.figure if (summary := summary_of(row)) else ""
    names = [name.removesuffix("_limit") for name in row.facts if name.isidentifier()]
    others = [name for name in dict.fromkeys(names) if name != main]
    found = [f"threshold {shown(row, f'{main}_limit')}"] if row[f"{main}_limit"] else []
    found += [f"baseline {shown(row, f'{main}_baseline')}"] if row[f"{main}_baseline"] else []
    drop, low, high = (row.figure(name) for name in ("drop", "drop_low", "drop_high"))
    if drop is not None and low is not None and high is not None:
        change = f"change {_points(drop)} points ({_points(high)} to {_points(low)})"
        found.append(f"{change}, {shown(row, 'lost')} lost, {shown(row, 'gained')} gained")
    for name in others:
        if row[f"{name}_limit"]:
            found.append(f"{name} {shown(row, name)} (limit {shown(row, f'{name}_limit')})")
    changes = [
        f"{name} {value / reference - 1:+.1%}"
        for name in others
        if (reference := row.figure(f"{name}_baseline")) and (value := row.figure(name)) is not None
    ]
    if changes and not row[f"{main}_baseline"]:
        found.append(f"against the baseline {', '.join(changes)}")
    if found or row["gate"] not in ("threshold", "baseline"):
        return found
    # A probe has no limit to show, and its cause says what it was held against.
    return [row["cause"] if row["cause"] and row.verdict is Verdict.PASSED else row["gate"]]


def _points(drop: float) -> str:
    """An interval that only just leaves out zero must not seem to touch it."""
    change = 0 - 100 * drop
    return f"{change:+.1g}" if 0 < abs(change) < 0.05 else f"{change:+.1f}"


def whose(row: Row) -> str:
    """Nothing is known of why a test that is not a cell's failed, or of a later release's verdict."""
    if row["kind"] == FOREIGN or row["verdict"] != row.verdict:
        return ""
    return with_role(row["whose"] or WHOSE.get(row.verdict, ""), row["role"])


def place(row: Row, *, role: bool = False) -> str:
    parts = (("role", row["role"] if role else ""), ("node", row["node"]), ("Slurm job", row["slurm_job"]))
    return ", ".join(f"{label} {text}" for label, text in parts if text)


def history(row: Row) -> str:
    return f"known since {row['since']}" if row["history"] == "known" and row["since"] else row["history"]


def shared_remarks(rows: Iterable[Row]) -> dict[str, list[str]]:
    """Each remark on a whole cell, with the cells that have it."""
    cells = defaultdict(list)
    for cell, own in by_cell(rows).items():
        for text in cell_remarks(own):
            cells[text].append(cell)
    return cells


def cell_remarks(rows: list[Row]) -> list[str]:
    """Once each, though every test of the cell carries them."""
    changed = [f"the engine changed {text}" for row in rows for text in row.items("changed_settings")]
    return list(dict.fromkeys([*changed, *(text for row in rows for text in row.items("cell_notes"))]))


def own_remarks(row: Row) -> list[str]:
    return [*(f"earlier try {text}" for text in row.items("attempts")), *row.items("notes")]
