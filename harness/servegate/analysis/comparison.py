"""Sets two results side by side: how they were set up, and what each test measured."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from servegate.analysis.setup import COMPONENT, Change, config_diff, moved, unknown
from servegate.errors import InputError
from servegate.gates.base import Footnote, Runs
from servegate.record.result import Outcome, Result
from servegate.record.store import find_results, read_result
from servegate.record.verdict import Verdict
from servegate.registry import gate_of_kind
from servegate.text import escaped

MEASURED = (Verdict.PASSED, Verdict.REGRESSED)


class Side(NamedTuple):
    """One of the two results, and where it lies."""

    folder: Path
    result: Result

    def __str__(self) -> str:
        details = (f"{self.result.started:%Y-%m-%d %H:%M}", self.result.used.host, self.result.used.image)
        return f"{self.result.cell} in {self.folder} ({', '.join(filter(None, details))})"


def pair_up(before: Path, after: Path) -> tuple[list[tuple[Side, Side]], list[Side]]:
    """The cells to compare, and those that only one side has. One cell a side pairs whatever its id."""
    old, new = cells_in(before), cells_in(after)
    if len(old) == len(new) == 1:
        return list(zip(old.values(), new.values(), strict=True)), []
    pairs = [(side, new[cell]) for cell, side in old.items() if cell in new]
    if not pairs:
        raise InputError(f"{before} and {after} have no cell in common; give one cell's folder from each")
    return pairs, [side for cell, side in (old | new).items() if (cell in old) != (cell in new)]


def cells_in(path: Path) -> dict[str, Side]:
    cells: dict[str, Side] = {}
    for folder in find_results([path]):
        side = Side(folder, read_result(folder))
        if (other := cells.setdefault(side.result.cell, side)) is not side:
            raise InputError(f"{path}: holds {side.result.cell} twice; give {other.folder} or {folder}")
    return cells


def compare(before: Side, after: Side, *, attempts: bool = False) -> str:
    """With `attempts`, a timed gate also draws on each side's earlier runs that were set up the same."""
    earlier = [reruns(side, other) if attempts else [] for side, other in ((before, after), (after, before))]
    old, new = ({outcome.test: outcome for outcome in side.result.outcomes} for side in (before, after))
    lines = list(map(escaped, _header(before, after)))
    footnotes: dict[str, None] = {}
    for test in old | new:
        first, second = old.get(test), new.get(test)
        if first and second:
            runs = runs_of(before, first, earlier[0]), runs_of(after, second, earlier[1])
            found = list(_test(first, second, *runs))
        else:
            found = [f"{test}: not compared: only {'A' if first else 'B'} has it"]
        lines += ["", *(escaped(line) for line in found if not isinstance(line, Footnote))]
        footnotes |= {f"\n{line}": None for line in found if isinstance(line, Footnote)}
    return "\n".join([*lines, *footnotes])


def _test(first: Outcome, second: Outcome, before: Runs[Any], after: Runs[Any]) -> Iterator[str]:
    gate = gate_of_kind(first.kind) if first.kind == second.kind else None
    unreliable = {name: each for name, each in (("A", first), ("B", second)) if each.verdict not in MEASURED}
    if not (gate and first.measurement and second.measurement) or (gate.timed and unreliable):
        yield f"{first.test}: not compared: A is {first.verdict} and B is {second.verdict}"
        return
    yield from gate.compare(first.test, before, after)
    for name, outcome in unreliable.items():
        figure = gate.summary.figure or "figures"
        yield f"  note: {name} is {outcome.verdict}, so do not rely on its {figure}: {outcome.cause}"


def runs_of(side: Side, latest: Outcome, others: Sequence[Result]) -> Runs[Any]:
    own = latest.measurement
    earlier = [
        outcome.measurement
        for result in others
        for outcome in result.outcomes
        if outcome.test == latest.test and outcome.verdict in MEASURED
        if own and outcome.measurement and outcome.measurement.protocol == own.protocol
    ]
    return Runs(side.folder, [own, *earlier])


def _header(before: Side, after: Side) -> Iterator[str]:
    yield from (f"A: {before}", f"B: {after}", "")
    old, new = unknown(before.result), unknown(after.result)
    for name, side, own, other in (("A", before, old, new), ("B", after, new, old)):
        if kinds := ", ".join(kind for kind in own if kind != COMPONENT):
            why = "ran on a server that was already up" if side.result.used.url else "started no server"
            yield f"{name} {why}, so these are unknown and may differ: {kinds}."
        elif own and not other:
            yield f"{name} was not rehearsed, so the versions of its packages are unknown."
    yield from what_differs(config_diff(before.result, after.result), whole={*old, *new} <= {COMPONENT})


def what_differs(changes: Sequence[Change], *, whole: bool) -> Iterator[str]:
    """`whole`: both sides recorded their whole set-up."""
    if not changes:
        yield f"No difference in {'image, argv, env, revision or hardware' if whole else 'what is known'}."
        return
    yield "What differs, A -> B:"
    yield from (f"  {change}" for change in changes)
    if len(own := moved(changes)) > 1:
        kinds = ", ".join(dict.fromkeys(own))
        yield f"Warning: more than one thing moved ({kinds}), so any of them may explain a change below."


def reruns(side: Side, *others: Side) -> list[Result]:
    """The earlier runs in its folder that were set up the same, but for the `others`."""
    results = map(read_result, find_results([side.folder], attempts=True))
    taken = [each.result.started for each in (side, *others)]
    # What is unknown of one run may differ, except for the packages of one image.
    hidden = {COMPONENT, *unknown(side.result)}
    return [
        result
        for result in results
        if result.started not in taken and not config_diff(result, side.result)
        if result.used.url == side.result.used.url and hidden.issuperset(unknown(result))
    ]
