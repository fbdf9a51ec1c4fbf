"""Sets two results side by side."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from servegate.analysis.config_diff import COMPONENT, ConfigChange, config_diff, unknown
from servegate.errors import InputError
from servegate.gates.accuracy.measurement import Accuracy, whole_answers
from servegate.gates.accuracy.paired import Truncation, compare_answers, compare_truncation
from servegate.gates.baseline import TaskBaseline, differences, ending
from servegate.gates.workloads.comparison import MetricDelta, between_requests, between_runs, read_rows
from servegate.gates.workloads.measurement import Perf
from servegate.record.judgement import Paired
from servegate.record.result import Outcome, Result
from servegate.record.store import find_results, read_result
from servegate.record.verdict import Verdict

MEASURED = (Verdict.PASSED, Verdict.REGRESSED)


class Side(NamedTuple):
    folder: Path
    result: Result


@dataclass
class Contrast:
    """One test, on both sides."""

    test: str
    refusal: str = ""
    """Why it was not compared."""
    paired: Paired | None = None
    truncation: Truncation | None = None
    shifts: list[MetricDelta] = field(default_factory=list)
    runs: tuple[int, int] = (1, 1)
    notes: list[str] = field(default_factory=list)


@dataclass
class Comparison:
    before: Side
    after: Side
    moves: list[ConfigChange]
    contrasts: list[Contrast]


def pair_up(before: Path, after: Path) -> tuple[list[tuple[Side, Side]], list[Side]]:
    """The cells to compare, and those that only one side has. One cell a side pairs whatever its id."""
    old, new = _cells(before), _cells(after)
    if len(old) == len(new) == 1:
        return list(zip(old.values(), new.values(), strict=True)), []
    pairs = [(side, new[cell]) for cell, side in old.items() if cell in new]
    if not pairs:
        raise InputError(f"{before} and {after} have no cell in common; give one cell's folder from each")
    return pairs, [side for cell, side in (old | new).items() if (cell in old) != (cell in new)]


def _cells(path: Path) -> dict[str, Side]:
    cells: dict[str, Side] = {}
    for folder in find_results([path]):
        side = Side(folder, read_result(folder))
        if (other := cells.setdefault(side.result.cell, side)) is not side:
            raise InputError(f"{path}: holds {side.result.cell} twice; give {other.folder} or {folder}")
    return cells


def compare(before: Side, after: Side, *, attempts: bool = False) -> Comparison:
    """With `attempts`, perf also draws on each side's earlier runs that were set up the same."""
    reruns = [_reruns(side, other) if attempts else [] for side, other in ((before, after), (after, before))]
    old, new = ({outcome.test: outcome for outcome in side.result.outcomes} for side in (before, after))
    contrasts = []
    for test in old | new:
        contrast = Contrast(test)
        first, second = old.get(test), new.get(test)
        if first is None or second is None:
            contrast.refusal = f"only {'A' if first else 'B'} has it"
        elif first.accuracy and second.accuracy:
            _accuracy(contrast, before.folder, first.accuracy, after.folder, second.accuracy)
            contrast.notes += [
                f"{name} is {outcome.verdict}, so do not rely on its score: {outcome.cause}"
                for name, outcome in (("A", first), ("B", second))
                if outcome.verdict not in MEASURED
            ]
        elif first.perf and second.perf and first.verdict in MEASURED and second.verdict in MEASURED:
            runs = [first.perf, *_repeats(first, reruns[0])], [second.perf, *_repeats(second, reruns[1])]
            _perf(contrast, before.folder, after.folder, *runs)
        else:
            contrast.refusal = f"A is {first.verdict} and B is {second.verdict}"
        contrasts.append(contrast)
    return Comparison(before, after, config_diff(before.result, after.result), contrasts)


def _reruns(side: Side, other: Side) -> list[Result]:
    results = map(read_result, find_results([side.folder], attempts=True))
    taken = (side.result.started, other.result.started)
    # What is unknown of one run may differ, except for the packages of one image.
    hidden = {COMPONENT, *unknown(side.result)}
    return [
        result
        for result in results
        if result.started not in taken and not config_diff(result, side.result)
        if result.used.url == side.result.used.url and hidden.issuperset(unknown(result))
    ]


def _repeats(latest: Outcome, reruns: Sequence[Result]) -> list[Perf]:
    return [
        outcome.perf
        for result in reruns
        for outcome in result.outcomes
        if outcome.test == latest.test and outcome.verdict in MEASURED
        if outcome.perf and latest.perf and outcome.perf.protocol == latest.perf.protocol
    ]


def _accuracy(contrast: Contrast, old_folder: Path, old: Accuracy, new_folder: Path, new: Accuracy) -> None:
    if differing := differences(old.protocol, new.protocol):
        contrast.refusal = f"the protocols differ ({'; '.join(differing)})"
        return
    earlier, answers = whole_answers(old_folder, old), whole_answers(new_folder, new)
    task = TaskBaseline(protocol=old.protocol)
    if earlier:
        task.add("A", earlier)
    # A baseline keeps less of each answer than a result does.
    task.right = task.wrong = {answer.index: ending(answer) for answer in earlier}
    contrast.paired = compare_answers(task, answers)
    contrast.truncation = compare_truncation(task, answers)
    if contrast.paired is None:
        contrast.refusal = "no question is shared"


def _perf(contrast: Contrast, old_folder: Path, new_folder: Path, old: list[Perf], new: list[Perf]) -> None:
    differing = differences(old[0].protocol, new[0].protocol)
    # Engines differ in whether they take token ids, and the lengths are exact either way.
    if any(not difference.startswith("prompts:") for difference in differing):
        contrast.refusal = f"the workloads differ ({'; '.join(differing)})"
        return
    contrast.notes += [
        f"the same lengths were sent in another form ({difference})" for difference in differing
    ]
    contrast.runs = len(old), len(new)
    if contrast.runs == (1, 1):
        rows = read_rows(old_folder, old[0]), read_rows(new_folder, new[0])
        contrast.shifts = between_requests(old[0], new[0], rows)
    else:
        contrast.shifts = between_runs(old, new)
