"""Reads a sweep's results: each cell with its repeats, and each test with what keeps it from winning."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from servegate.analysis.comparison import MEASURED, Side
from servegate.analysis.setup import config_diff
from servegate.analysis.topology import defined
from servegate.errors import InputError
from servegate.record.result import Outcome
from servegate.record.store import find_results, read_result
from servegate.record.verdict import Verdict
from servegate.registry import gate_of_kind
from servegate.text import naturally


@dataclass(eq=False)
class Entrant:
    """A cell that was set up in one way."""

    name: str
    runs: list[Side] = field(default_factory=list)
    """The latest first."""

    def tests(self) -> dict[str, list[tuple[Side, Outcome]]]:
        """A skip is no run of a test that ran elsewhere."""
        found: dict[str, list[tuple[Side, Outcome]]] = {}
        for side in self.runs:
            for outcome in side.result.outcomes:
                found.setdefault(outcome.test, []).append((side, outcome))
        return {
            test: [run for run in runs if run[1].verdict is not Verdict.SKIPPED] or runs
            for test, runs in found.items()
        }

    def unfinished(self) -> list[str]:
        latest = self.runs[0].result
        return [test for test in latest.planned if all(each.test != test for each in latest.outcomes)]

    def objection(self, test: str) -> str:
        """Why the test cannot win, if it cannot. Speed is worth nothing from a cell that answers wrongly."""
        tests = self.tests()
        if own := _failure([outcome for _, outcome in tests[test]]):
            return own
        if any(outcome.measurement and outcome.measurement.partial for _, outcome in tests[test]):
            return "it stopped early or was overloaded, so its figures do not compare"
        for other, runs in tests.items():
            gate, outcomes = gate_of_kind(runs[0][1].kind), [outcome for _, outcome in runs]
            excused = (gate and gate.timed) or outcomes[0].verdict is Verdict.SKIPPED
            if not excused and (why := _failure([each for each in outcomes if not each.lacks_gate])):
                return f"its cell's {other} is {why}"
        # A test with no result has only its name to tell its kind by.
        for other in self.unfinished():
            workload = other.rpartition("-")[0]
            timed = workload == tests[test][0][1].name or defined(self.runs[0].result, "perf", workload)
            if other not in tests and not timed:
                return f"its cell's {other} has no result"
        stop = next(filter(None, (side.result.shutdown for side in self.runs)), None)
        return f"its cell's shutdown is {stop.verdict}: {stop.cause}" if stop else ""


def _failure(outcomes: Sequence[Outcome]) -> str:
    if not (bad := [outcome for outcome in outcomes if outcome.verdict is not Verdict.PASSED]):
        return ""
    share = f" in {len(bad)} of {len(outcomes)} runs" * (len(outcomes) > 1)
    return ": ".join(filter(None, (f"{bad[0].verdict}{share}", bad[0].cause)))


def entrants(paths: Sequence[Path], *, attempts: bool) -> tuple[list[Entrant], list[str]]:
    """With what could not be read. The runs of one `--cell-repeat` count together, `attempts` or not."""
    sides, unread = [], []
    for folder in find_results(paths):
        try:
            sides.append(Side(folder, read_result(folder)))
        except InputError as error:
            unread.append(str(error))
    if not sides:
        raise InputError(unread[0])
    found: list[Entrant] = []
    for side in sorted(sides, key=lambda side: side.result.started.timestamp(), reverse=True):
        namesakes = [each for each in found if each.runs[0].result.cell == side.result.cell]
        entrant = next((each for each in namesakes if _alike(each.runs[0], side)), None)
        if entrant is None:
            found.append(entrant := Entrant(side.result.cell))
        for run in (side, *_earlier(side, attempts=attempts)):
            if all(run.result != known.result for known in entrant.runs):
                entrant.runs.append(run)
    cells = [each.name for each in found]
    for each in found:
        each.name += f" ({each.runs[0].folder})" * (cells.count(each.name) > 1)
    return sorted(found, key=lambda each: naturally(each.name)), unread


def _earlier(last: Side, *, attempts: bool) -> Iterator[Side]:
    for folder in find_results([last.folder], attempts=True) if attempts or last.result.series else ():
        try:
            side = Side(folder, read_result(folder))
        except InputError:
            continue
        repeat = last.result.series and side.result.series == last.result.series
        measured = all(outcome.verdict in MEASURED for outcome in side.result.outcomes)
        if repeat or (attempts and measured and _alike(side, last)):
            yield side


def _alike(one: Side, other: Side) -> bool:
    first, second = one.result, other.result
    same = first.definition == second.definition and first.used.url == second.used.url
    return same and not config_diff(first, second)
