"""Finds the nodes that fail cells which pass elsewhere."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from itertools import chain, groupby
from math import comb

from servegate.record.verdict import Verdict
from servegate.reports.causes import BadNode
from servegate.reports.history.runs import Test, TestRun
from servegate.text import naturally

RECENT = 12
"""The runs of each test that count."""
_LATEST = 2
"""A node that has only just broken would be lost among its earlier runs."""
_ON_ANY_NODE = (Verdict.CONFIG, Verdict.INTERNAL)

Trial = tuple[float, str] | str
"""A cell's run, by its time. Or an image that only one node ran, whose failures may all have one reason."""
Trials = dict[tuple[float, str], Trial]
"""For each run of a cell on a node."""


def bad_nodes(history: Mapping[Test, Sequence[TestRun]]) -> list[BadNode]:
    """The history ends with the present run. A cell's run counts once, however many tests it has."""
    found = {node.name: node for last in (_LATEST, RECENT) for node in _bad_in(history, last)}
    return sorted(found.values(), key=lambda each: (-each.failed, each.name))


def _bad_in(history: Mapping[Test, Sequence[TestRun]], last: int) -> Iterator[BadNode]:
    recent = {
        test: [run for run in runs[-last:] if run.node and run.verdict not in _ON_ANY_NODE]
        for test, runs in history.items()
    }
    ran_on: dict[str, set[str]] = defaultdict(set)
    passed_on: dict[str, set[str]] = defaultdict(set)
    for run in chain(*recent.values()):
        ran_on[run.image].add(run.node)
        passed_on[run.image].update([] if run.verdict.red else [run.node])

    def trial(cell: str, run: TestRun) -> Trial:
        alone = len(ran_on[run.image]) == 1 and run.verdict is not Verdict.NODE
        return run.image if alone else (run.source.order, cell)

    ran: dict[str, Trials] = defaultdict(dict)
    # Each cause counts by itself too, or a bad image's failures on the other nodes would hide a bad node.
    by_cause: dict[tuple[str, ...] | None, list[tuple[str, Trials]]] = defaultdict(list)
    for (cell, _), runs in recent.items():
        for run in runs:
            ran[run.node][run.source.order, cell] = trial(cell, run)
        for streak in _failing_on_one_node(runs, passed_on):
            own = {(run.source.order, cell): trial(cell, run) for run in streak}
            for causes in (streak[0].causes, None):
                by_cause[causes].append((streak[0].node, own))
    # The count of all causes comes last, and so is the one that is shown.
    for causes in sorted(by_cause, key=lambda causes: causes is None):
        yield from _beyond_chance(by_cause[causes], ran, lenient=last == RECENT and causes is None)


def _beyond_chance(
    streaks: Sequence[tuple[str, Trials]], ran: Mapping[str, Trials], *, lenient: bool
) -> Iterator[BadNode]:
    failed: dict[str, Trials] = defaultdict(dict)
    occasions: dict[str, set[Trial]] = defaultdict(set)
    for node, own in streaks:
        failed[node] |= own
        occasions[node].add(next(iter(own.values())))
    trials = {node: len({*own.values(), *failed.get(node, {}).values()}) for node, own in ran.items()}
    failures = {node: len(set(own.values())) for node, own in failed.items()}
    for node, own in failed.items():
        latest = sorted(ran[node])[2 * len(ran[node]) // 3 :]
        chance = _as_many(failures[node], trials[node], sum(failures.values()), sum(trials.values()))
        # Among many runs, a few flaky ones will gather on some node.
        limit = 0.05 if lenient and 2 * failures[node] >= trials[node] else 0.002
        if len(occasions[node]) > 1 and own.keys() & latest and len(ran) * chance < limit:
            cells = sorted({cell for _, cell in own}, key=naturally)
            yield BadNode(node, cells, len(own), len(ran[node]))


def _failing_on_one_node(
    runs: Sequence[TestRun], passed_on: Mapping[str, set[str]]
) -> Iterator[list[TestRun]]:
    """Each stretch of red runs on one node that has green ones around it, and ended on another node."""
    stretches = [list(own) for _, own in groupby(runs, lambda run: run.node if run.verdict.red else None)]
    for at, stretch in enumerate(stretches):
        red = stretch[-1]
        before = stretches[at - 1][-1] if at else None
        after = stretches[at + 1][0] if at + 1 < len(stretches) else None
        if not red.verdict.red or any(run and run.verdict.red for run in (before, after)):
            continue
        # Until it has passed again, an image that no other node has passed may as well be the cause.
        cleared = after or red.verdict is Verdict.NODE or passed_on[red.image] - {red.node}
        if cleared and (green := after or before) and green.node != red.node:
            yield stretch


def _as_many(failed: int, runs: int, all_failed: int, all_runs: int) -> float:
    """Fisher's exact test: the chance of this many failures or more on a node like any other."""
    counts = range(failed, min(runs, all_failed) + 1)
    ways = sum(comb(runs, count) * comb(all_runs - runs, all_failed - count) for count in counts)
    return ways / comb(all_runs, all_failed)
