"""What a run's rows add up to."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence

from servegate.record.verdict import Verdict
from servegate.reports.rows import UNSERVED, Row
from servegate.text import counted, listed, percent

MOST_NAMES = 6


def exit_status(rows: Sequence[Row], *, only_new: bool = False) -> int:
    """0 when something was measured and nothing is red, or with `only_new` nothing that is new."""
    failing = (row.red and not (only_new and row["history"] in ("known", "flaky")) for row in rows)
    return 0 if measured_any(rows, (Verdict.SKIPPED, Verdict.NODE)) and not any(failing) else 1


def measured_any(rows: Sequence[Row], unrun: Sequence[Verdict] = (Verdict.SKIPPED,)) -> bool:
    ran = [row for row in rows if row.verdict not in unrun]
    # Tests that only read a cell's definition do not make up for those that were skipped.
    return any(len(ran) == len(rows) or UNSERVED not in row.facts.items() for row in ran)


def headline(rows: Sequence[Row]) -> str:
    cells = counted(len(by_cell(rows)), "cell")
    if red := {row.cell for row in rows if row.red}:
        return f"{len(red)} of {cells} red"
    return "nothing was measured" if exit_status(rows) else f"{cells}, none red"


def unjudged(rows: Sequence[Row]) -> str:
    """The end of a headline: `; 2 tests ungated, 1 inconclusive`, or nothing."""
    text = ""
    for mark in ("ungated", "inconclusive"):
        if count := sum(mark in row.items("marks") for row in rows):
            text += f", {count} {mark}" if text else f"; {counted(count, 'test')} {mark}"
    return text


def tally(verdicts: Iterable[Verdict]) -> str:
    """`1 crashed, 4 passed`, red first."""
    counts = Counter(verdicts)
    order = sorted(dict.fromkeys([*Verdict, *counts]), key=lambda verdict: not verdict.red)
    return ", ".join(f"{counts[verdict]} {verdict}" for verdict in order if counts[verdict])


def failure_rates(rows: Sequence[Row]) -> dict[tuple[str, str], str]:
    """For each cell and test that ran more than once. Tests that share a measurement are one run of it."""
    runs: dict[tuple[str, str], dict[object, bool]] = defaultdict(dict)
    for number, row in enumerate(rows):
        if row.verdict not in (Verdict.SKIPPED, Verdict.CANCELLED):
            reds = runs[row.cell, row.test]
            run = (row["node"], row["started"] or number)
            reds[run] = reds.get(run, False) or row.verdict.red
    counts = {key: (sum(reds.values()), len(reds)) for key, reds in runs.items() if len(reds) > 1}
    return {key: f"failed {red} of {ran} runs ({percent(red / ran)})" for key, (red, ran) in counts.items()}


def by_cell(rows: Iterable[Row]) -> dict[str, list[Row]]:
    cells = defaultdict(list)
    for row in rows:
        cells[row.cell].append(row)
    return cells


def incidents(rows: Iterable[Row]) -> list[list[Row]]:
    """The rows that share one cause, as the tests of a crashed server do."""
    groups = defaultdict(list)
    for row in rows:
        groups[row.cell, row.verdict, row["cause"], row["role"], row["node"], row["slurm_job"]].append(row)
    return list(groups.values())


def names_of(rows: Sequence[Row]) -> str:
    return listed((row.test for row in rows if row.test), MOST_NAMES)
