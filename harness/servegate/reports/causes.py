"""A run's failures by cause, and what its history says, in words that the summary and the page share."""

import json
import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from servegate.analysis.causes import identity
from servegate.record.verdict import Verdict
from servegate.reports.failure import explained
from servegate.reports.rows import Row
from servegate.reports.status import MOST_NAMES, by_cell, names_of
from servegate.text import counted, listed, naturally

MARKS = ("new", "flaky", "known", "fixed", "steady")
"""The values of `history`, the most pressing first."""
_MOST_CHANGES = 10
_DIGEST = re.compile(r"\b([0-9a-f]{12})[0-9a-f]{28,}\b")


class BadNode(NamedTuple):
    """A node, and the grounds for taking it out."""

    name: str
    cells: list[str]
    failed: int
    runs: int

    def __str__(self) -> str:
        cells = "cells that pass" if self.cells[1:] else "a cell that passes"
        grounds = f"failed {self.failed} of its last {self.runs} runs, with {cells} elsewhere"
        return f"{self.name} {grounds}: {listed(self.cells, MOST_NAMES)}"


@dataclass(frozen=True)
class Cause:
    """The red tests that failed in one way. The first speaks for them, and is new if any is."""

    rows: Sequence[Row]

    @property
    def first(self) -> Row:
        return self.rows[0]

    @property
    def cells(self) -> list[str]:
        return list(by_cell(self.rows))

    def hit(self) -> Iterator[tuple[str, list[str]]]:
        """The cells, under their mark if they have one. A cell's most pressing test decides."""
        marked = defaultdict(list)
        for cell, (row, *_) in by_cell(self.rows).items():
            marked[row["history"]].append((cell, row["since"]))
        for mark, own in marked.items():
            since = sorted({since for _, since in own}, key=naturally)
            label = f"{mark} since {since[0]}{' or later' if since[1:] else ''}" if since[0] else mark
            yield label, [cell for cell, _ in own]

    def remarks(self) -> Iterator[tuple[str, str]]:
        """Labels and texts: what else the first test missed, and what changed before a new failure."""
        if others := explained(self.first.detail, "also"):
            yield "Also", "; ".join(others)
        new = [own[0] for own in by_cell(row for row in self.rows if row["changed"]).values()]
        if not new:
            if self.first["history"] == "new" and not self.first["last_green"]:
                yield "Last green", "none in the history"
            return
        yield "Last green", new[0]["last_green"]
        yield "Changed since", changed(new[0].items("changed"))
        names = Counter(
            line.partition(": ")[0] for row in new for line in row.items("changed") if " -> " in line
        )
        if new[1:] and (
            shared := [name for name, count in names.items() if count >= len(new) and name != "node"]
        ):
            yield f"Changed in all {len(new)}", listed(shared, _MOST_CHANGES)


def identity_of(row: Row) -> str:
    return identity(row.verdict, row["cause"], row["evidence"], row.cell, row["node"], test=row.test)


def causes(rows: Iterable[Row]) -> list[Cause]:
    """Those with a new failure first. What was cancelled follows from the others, and so comes after them."""
    groups = defaultdict(list)
    for row in sorted((row for row in rows if row.red), key=urgency):
        groups[identity_of(row)].append(row)
    return [Cause(own) for own in groups.values()]


def urgency(row: Row) -> tuple[int, bool, bool]:
    """A key to sort by. Rows with no history keep their order."""
    if row["history"] not in MARKS:
        return 0, False, False
    return MARKS.index(row["history"]), row.verdict is Verdict.CANCELLED, not row["changed"]


def tally(rows: Sequence[Row]) -> str:
    """`2 new, 1 known, 40 steady`, or nothing without a history."""
    counts = Counter(row["history"] for row in rows)
    return ", ".join(f"{counts[mark]} {mark}" for mark in MARKS if counts[mark])


def news(rows: Sequence[Row]) -> str:
    """The end of a headline, for a red run that has a history."""
    if not any(row.red and row["history"] in MARKS for row in rows):
        return ""
    new = sum(cause.first["history"] == "new" for cause in causes(rows))
    return f", {counted(new, 'new cause')}" if new else ", nothing new"


def green_marks(rows: Sequence[Row]) -> Iterator[tuple[str, list[str]]]:
    """The tests that pass, and did not always."""
    for mark, label in (("fixed", "Fixed"), ("flaky", "Flaky, but passed this time")):
        if own := by_cell(row for row in rows if row["history"] == mark and not row.red):
            yield label, [f"{cell} ({names_of(tests)})" for cell, tests in own.items()]


def stepped(rows: Sequence[Row]) -> list[Row]:
    """Those with a step for the worse first."""
    return sorted((row for row in rows if row["steps"]), key=lambda row: "worse: " not in row["steps"])


def main_step(row: Row) -> str:
    """The latest for the worse, or else the latest."""
    return min(row.items("steps"), key=lambda step: not step.startswith("worse: "))


def changed(lines: Sequence[str]) -> str:
    return listed([_DIGEST.sub(r"\1…", line) for line in lines], _MOST_CHANGES, "; ")


def exclusion(nodes: Sequence[BadNode]) -> str:
    """The line for `[slurm]` in servegate.toml."""
    return f"exclude = {json.dumps(','.join(node.name for node in nodes), ensure_ascii=False)}"
