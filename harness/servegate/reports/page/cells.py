"""Groups a report's inputs by cell and by node, for the page."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from datetime import UTC, datetime

from servegate.analysis.topology import hosts
from servegate.record.result import Outcome, Result
from servegate.record.verdict import Verdict
from servegate.reports.causes import urgency
from servegate.reports.inputs import Inputs, Run
from servegate.reports.rows import Row, outcomes_of
from servegate.reports.status import tally
from servegate.text import naturally, printable

_GLYPHS = {Verdict.PASSED: "✓", Verdict.SKIPPED: "○", Verdict.KNOWN_FAILURE: "△"}


@dataclass
class CellView:
    """One cell's rows and runs, and which of them are the latest."""

    id: str
    rows: list[Row] = field(default_factory=list)
    """Of each test's latest run, and of runs that only junit tells of."""
    replaced: list[Row] = field(default_factory=list)
    """A later run has taken their place, and the trends show them."""
    runs: list[Run] = field(default_factory=list)
    """Oldest first."""
    latest: dict[str, Run] = field(default_factory=dict)
    """By test, oldest first: jobs may share out a cell's tests."""

    @property
    def model(self) -> str:
        return self._fact("model") or self.id.partition("-")[0][:60]

    @property
    def backend(self) -> str:
        return self._fact("backend") or "unknown"

    @property
    def key(self) -> str:
        return self.id.removeprefix(f"{self.model}-")

    @property
    def verdict(self) -> Verdict:
        return worst([row.verdict for row in self.rows])

    @property
    def marks(self) -> list[str]:
        return list(dict.fromkeys(mark for row in self.rows for mark in row.items("marks")))

    @property
    def history(self) -> str:
        """The mark of its most pressing test."""
        return min(self.rows, key=lambda row: (not row.red, urgency(row)))["history"]

    @property
    def red_runs(self) -> int:
        return sum(verdict_of(run.result).red for run in self.runs)

    @property
    def results(self) -> list[Result]:
        """Those that some test still comes from, oldest first."""
        return list({id(run): run.result for run in self.latest.values()}.values())

    @property
    def outcomes(self) -> list[tuple[Result, Outcome]]:
        return [
            (result, outcome)
            for result in self.results
            for outcome in result.outcomes
            if self.latest[printable(outcome.test, 1000)].result is result
        ]

    def take(self, run: Run) -> None:
        """The run is later than those taken before. A skip replaces nothing, and a changed cell all."""
        if verdict_of(run.result) is not Verdict.SKIPPED:
            own = run.result.definition
            self.latest = {test: each for test, each in self.latest.items() if each.result.definition == own}
        for outcome in outcomes_of(run.result):
            test = printable(outcome.test, 1000)
            if outcome.verdict is not Verdict.SKIPPED or test not in self.latest:
                self.latest.pop(test, None)
                self.latest[test] = run

    def add(self, row: Row) -> None:
        standing = [self.latest[row.test].result] if row.test in self.latest else self.results
        known = any(row["started"] == run.result.started.isoformat() for run in self.runs)
        stands = any(row["started"] == result.started.isoformat() for result in standing)
        (self.replaced if known and standing and not stands else self.rows).append(row)

    def _fact(self, name: str) -> str:
        return next((row[name] for row in self.rows if row[name]), "")


@dataclass(frozen=True)
class Node:
    """A host, and how the cells that ran on it ended."""

    name: str
    runs: int
    red: int
    tally: str


def cells_of(inputs: Inputs) -> list[CellView]:
    runs = sorted([*inputs.earlier, *inputs.runs], key=lambda run: began(run.result))
    names = {row.cell for row in inputs.rows} | {printable(run.result.cell) for run in runs}
    cells = {name: CellView(name) for name in sorted(names, key=naturally)}
    for run in runs:
        cells[printable(run.result.cell)].runs.append(run)
    for run in sorted(inputs.runs, key=lambda run: began(run.result)):
        cells[printable(run.result.cell)].take(run)
    for row in inputs.rows:
        cells[row.cell].add(row)
    return [cell for cell in cells.values() if cell.rows]


def nodes_of(cells: Iterable[CellView]) -> list[Node]:
    """The reddest first. A skipped cell says nothing of its node."""
    ran: dict[str, list[Verdict]] = defaultdict(list)
    for cell in cells:
        for run in cell.runs:
            if (verdict := verdict_of(run.result)) is not Verdict.SKIPPED:
                for host in answerable(run.result):
                    ran[printable(host, 100) or "unknown"].append(verdict)
    nodes = [Node(name, len(own), sum(each.red for each in own), tally(own)) for name, own in ran.items()]
    return sorted(nodes, key=lambda node: (-node.red / node.runs, -node.red, node.name))


def answerable(result: Result) -> list[str]:
    """The nodes that a run's verdict counts for: those that its faults name, or else all of its own."""
    faults = [*(each.fault for each in result.outcomes if each.verdict.red), result.shutdown]
    return list(dict.fromkeys(each.host for each in faults if each and each.host)) or hosts(result)


def verdict_of(result: Result) -> Verdict:
    shutdown = [result.shutdown.verdict] if result.shutdown else []
    return worst([*(outcome.verdict for outcome in outcomes_of(result)), *shutdown])


def worst(verdicts: Sequence[Verdict]) -> Verdict:
    """The commonest red verdict; `cancelled` only follows from another, where there is one."""
    counts = Counter(verdict for verdict in verdicts if verdict.red and verdict is not Verdict.CANCELLED)
    if counts:
        return counts.most_common(1)[0][0]
    order = (Verdict.CANCELLED, Verdict.KNOWN_FAILURE, Verdict.PASSED)
    return next((verdict for verdict in order if verdict in verdicts), Verdict.SKIPPED)


def with_glyph(verdict: Verdict) -> str:
    return f"{_GLYPHS.get(verdict, '✕')} {verdict}"


def began(result: Result) -> datetime:
    started = result.started
    return started.astimezone(UTC) if started.tzinfo else started.replace(tzinfo=UTC)
