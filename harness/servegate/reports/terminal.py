"""The table that ends a run in the terminal."""

import io
from collections.abc import Iterator, Sequence

from rich.console import Console
from rich.padding import Padding
from rich.table import Table
from rich.text import Text

from servegate import registry
from servegate.record.verdict import Verdict
from servegate.reports import phrases
from servegate.reports.rows import Row, complete
from servegate.reports.status import by_cell, failure_rates, tally, unjudged
from servegate.text import counted, inert, listed, printable


def table(rows: Sequence[Row], width: int = 80) -> str:
    rows = complete(rows)
    output = io.StringIO()
    console = Console(file=output, width=max(width, 40), color_system=None, force_jupyter=False)
    tests = max((len(row.test) for row in rows if len(row.test) <= console.width // 3), default=0)
    verdicts = max((len(row.verdict) for row in rows), default=0)
    at_start = {gate.kind for gate in registry.gates().values() if gate.at_start}
    cells, remarks = by_cell(rows), phrases.shared_remarks(rows)
    for cell, own in cells.items():
        console.print(Text(cell), soft_wrap=True)
        for before, row in zip([None, *own], own, strict=False):
            # A name that is cut cannot be searched for or pasted, so a long one gets a line of its own.
            if long := len(row.test) > tests:
                console.print(Text(f"  {row.test}"), soft_wrap=True)
            grid = Table.grid(padding=(0, 2), expand=True)
            grid.add_column(min_width=tests, max_width=max(tests, 1), overflow="fold")
            grid.add_column(min_width=verdicts, no_wrap=True)
            grid.add_column(overflow="fold", ratio=1)
            lines = "\n".join(_row_lines(row, before))
            grid.add_row(Text("" if long else row.test), Text(row.verdict.value), Text(lines))
            console.print(Padding(grid, (0, 0, 0, 2)))
        if any(row["quick_check"] and row["kind"] not in at_start for row in own):
            console.print(Text("  quick check: passed"))
        for (_, test), rate in failure_rates(own).items():
            console.print(Text(f"  {test}: {rate}"), soft_wrap=True)
        for remark in (text for text, having in remarks.items() if having == [cell]):
            console.print(Padding(Text(f"note: {remark}"), (0, 0, 0, 2)))
    for remark, having in remarks.items():
        if having[1:]:
            console.print(
                Text(f"note on {'every cell' if len(having) == len(cells) else listed(having)}: {remark}")
            )
    total = f"{counted(len(cells), 'cell')}: {tally(row.verdict for row in rows) or 'no test'}"
    console.print(Text(total + unjudged(rows)), soft_wrap=True)
    return inert("\n".join(line.rstrip() for line in output.getvalue().splitlines()))


def _row_lines(row: Row, before: Row | None) -> Iterator[str]:
    measured = phrases.summary_of(row)
    if row["cause"] and (row.verdict is not Verdict.PASSED or not measured):
        repeated = before and all(before[name] == row[name] for name in ("cause", "role"))
        yield "as above" if repeated else printable(row["cause"], 300)
        if row["role"] and not repeated:
            yield printable(phrases.place(row, role=True), 300)
    yield from phrases.measurements(row)
    # A red test's cause has given its gate.
    gates = phrases.gates(row) if measured and row.verdict is Verdict.PASSED else []
    if details := [*gates, *phrases.details(row)]:
        yield "; ".join(details)
    if row["marks"]:
        yield " ".join(f"[{mark}]" for mark in row.items("marks"))
    yield from phrases.own_remarks(row)
