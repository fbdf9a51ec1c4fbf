"""Ranks a sweep's tests by one metric, like with like, and says whether the winner is clear."""

import json
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from statistics import fmean, geometric_mean
from typing import Any

from servegate.analysis.comparison import MEASURED, Side
from servegate.analysis.setup import differing
from servegate.analysis.sweep import Entrant
from servegate.errors import InputError
from servegate.gates.base import Gate, Lead, Runs, Standing
from servegate.gates.judgement import figure
from servegate.record.result import Outcome
from servegate.registry import gate_of_kind
from servegate.text import counted, escaped, hint, printable, quoted

ONE_RUN = (
    "One run of a cell cannot show how its next run would differ, which is often more than the scatter\n"
    "within a run. To settle a close result, run the leaders with --cell-repeat=3."
)
MOST_TIES = 5


@dataclass(frozen=True)
class Contender:
    """One test of one cell, over its runs."""

    cell: Entrant
    outcome: Outcome
    gate: type[Gate[Any]]
    standing: Standing
    runs: Runs[Any]
    objection: str
    marks: Sequence[str]

    def __str__(self) -> str:
        return f"{self.cell.name} {self.outcome.test}"


def ranking(cells: Sequence[Entrant], metric: str, unread: Sequence[str] = ()) -> str:
    found = [each for cell in cells for test in cell.tests() if (each := _contender(cell, test, metric))]
    if not found and (known := _metrics(cells)):
        raise InputError(
            f"--best: no test in these results has the metric {quoted(metric)}{_hint(metric, known)}"
        )
    lines: list[str] = []
    once = False
    for title, group in _groups(found):
        sign = -1 if group[0].standing.higher_is_better else 1
        group.sort(key=lambda each: (bool(each.objection), sign * each.standing.value))
        lines += [f"{title}, by {metric} ({'higher' if sign < 0 else 'lower'} is better):", *_table(group)]
        leaders: dict[Entrant, Contender] = {}
        for each in (each for each in group if not each.objection):
            leaders.setdefault(each.cell, each)
        best = list(leaders.values())
        lines += [*_answer(metric, best), ""]
        once |= len(best) > 1 and any(len(each.runs.measurements) == 1 for each in best[:2])
    if not found:
        lines += ["No winner: no test has a figure to rank.", ""]
    if left := [*_unranked(cells, found, metric), *unread]:
        lines += ["Not ranked:", *(f"  {printable(line)}" for line in left), ""]
    settings = differing([cell.runs[0].result for cell in cells])
    if any(settings):
        rows = [(cell.name, ", ".join(own)) for cell, own in zip(cells, settings, strict=True)]
        lines += ["What differs:", *_aligned(rows), ""]
    elif len(cells) > 1:
        lines += ["No difference in image, argv, env, revision or hardware.", ""]
    return "\n".join([*map(escaped, lines), *[ONE_RUN] * once]).rstrip()


def _contender(cell: Entrant, test: str, metric: str) -> Contender | None:
    runs: list[tuple[Side, Outcome, Standing]] = []
    for side, outcome in cell.tests()[test]:
        gate = gate_of_kind(outcome.kind)
        if gate and (standing := gate.standing(metric, side.result, outcome)):
            runs.append((side, outcome, standing))
    runs = [run for run in runs if run[1].verdict in MEASURED] or runs
    if not runs or not (gate := gate_of_kind(runs[0][1].kind)):
        return None
    side, outcome, standing = runs[0]
    runs = [run for run in runs if run[2].workload == standing.workload]
    values = [run[2].value for run in runs]
    mean = geometric_mean(values) if len(set(values)) > 1 and min(values) > 0 else fmean(values)
    marks = [*standing.marks, *[f"{len(runs)} runs"] * (len(runs) > 1)]
    marks += ["forced acceptance"] * (side.result.used.forced_acceptance is not None)
    marks += outcome.measurement.marks(outcome, side.result.used) if outcome.measurement else ()
    measured: Runs[Any] = Runs(side.folder, [run[1].measurement for run in runs])
    objection = cell.objection(test) or next(filter(None, (run[2].objection for run in runs)), "")
    return Contender(cell, outcome, gate, standing._replace(value=mean), measured, objection, marks)


def _metrics(cells: Sequence[Entrant]) -> list[str]:
    names: dict[str, None] = {}
    for result in (side.result for cell in cells for side in cell.runs):
        for outcome in result.outcomes:
            if outcome.measurement and (gate := gate_of_kind(outcome.kind)):
                own = outcome.measurement.figures()
                names |= {name: None for name in own if gate.standing(name, result, outcome)}
    return list(names)


def _hint(metric: str, known: Sequence[str]) -> str:
    near = hint(metric, known)
    return f"{near if near.endswith('?') else '.'} They have {', '.join(known)}"


def _groups(found: Sequence[Contender]) -> Iterator[tuple[str, list[Contender]]]:
    """A workload's loads are ranked apart where the metric needs it, unless no two cells share one."""
    workloads: dict[tuple[str, str], list[Contender]] = {}
    for each in found:
        workload = json.dumps(each.standing.workload, sort_keys=True)
        workloads.setdefault((each.outcome.name or each.outcome.test, workload), []).append(each)
    for (name, _), group in workloads.items():
        own = group[0].standing.workload
        others = [each[0].standing.workload for (other, _), each in workloads.items() if other == name]
        apart = [
            f"{key} {json.dumps(own[key])}" for key in own if any(it.get(key) != own[key] for it in others)
        ]
        title = f"{name} ({', '.join(apart)})" if apart else name
        loads: dict[str, list[Contender]] = {}
        for each in sorted(group, key=lambda each: each.outcome.rate or each.outcome.concurrency or 0):
            loads.setdefault(each.standing.load, []).append(each)
        if len(loads) == len(group) and len({each.cell for each in group}) > 1:
            yield f"{title} at different loads", group
        else:
            yield from ((f"{title} at {load}" if load else title, part) for load, part in loads.items())


def _table(group: Sequence[Contender]) -> Iterator[str]:
    values = [figure(each.standing.value) for each in group]
    rows = []
    for each, value in zip(group, values, strict=True):
        place = [it.standing.value for it in group].index(each.standing.value) + 1
        remarks = [*(f"[{mark}]" for mark in each.marks), printable(each.objection, 300)]
        shown = value.rjust(max(map(len, values)))
        rank = "-" if each.objection else str(place)
        rows.append((rank, each.cell.name, each.outcome.test, shown, " ".join(remarks)))
    return _aligned(rows)


def _answer(metric: str, leaders: Sequence[Contender]) -> Iterator[str]:
    """`leaders` has each cell's best test that may win, the best first."""
    if not leaders:
        yield "No winner: each test here is ruled out, for the reason beside it."
        return
    best, *rest = leaders
    if len({each.standing.load for each in leaders}) > 1:
        yield f"No winner: {metric} depends on the load. Run the cells at the same one."
    elif best.standing.higher_is_better and best.standing.value == 0:
        yield f"No winner: no test that passed has any {metric}."
    else:
        ties, beyond = _leads(metric, best, rest)
        doubt = ", but not clearly" if ties else "" if rest else ", with no other cell to beat"
        yield f"Best: {best}, {metric} {figure(best.standing.value)}{doubt}"
        if len(ties) > MOST_TIES + 1:
            ties[MOST_TIES:] = [f"  nor from {len(ties) - MOST_TIES} more"]
        yield from (*ties, *beyond[:1])


def _leads(metric: str, best: Contender, rest: Sequence[Contender]) -> tuple[list[str], list[str]]:
    """A line for each that may be as good as the best, and lines for the others."""
    ties: list[str] = []
    beyond: list[str] = []
    for other in rest:
        single = len(best.runs.measurements) == len(other.runs.measurements) == 1
        # Further down, only noisy repeats or a search that ran out of range can hide an equal.
        if beyond and single and metric != "capacity":
            continue
        equal = other.standing.value == best.standing.value
        lead = Lead(False, "they are equal") if equal else best.gate.lead(metric, best.runs, other.runs)
        if lead is None:
            why = "one run each cannot tell" if single else "these runs cannot tell"
            beyond.append(f"  {why} whether its lead over {other} is more than noise")
        elif lead.clear:
            beyond.append(f"  ahead of {other}{' in this one run' * single}: {lead.text}")
        else:
            ties.append(f"  cannot be told apart from {other}: {lead.text}")
    return ties, beyond


def _unranked(cells: Sequence[Entrant], found: Sequence[Contender], metric: str) -> Iterator[str]:
    for cell in cells:
        ranked = {each.outcome.test for each in found if each.cell is cell}
        why = {
            test: cell.objection(test)
            for test, runs in cell.tests().items()
            if test not in ranked and any(outcome.verdict not in MEASURED for _, outcome in runs)
        }
        why |= dict.fromkeys(cell.unfinished(), "cancelled: the run ended before it had a result")
        for reason in dict.fromkeys(why.values()):
            tests = [test for test in why if why[test] == reason]
            named = ", ".join(tests) if len(tests) < 4 else counted(len(tests), "test")
            yield f"{cell.name} {named}: {reason}"
        if not (ranked or why):
            yield f"{cell.name}: no test of it has {metric}"


def _aligned(rows: Sequence[Sequence[str]]) -> Iterator[str]:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return ("  ".join(["", *map(str.ljust, row, widths)]).rstrip() for row in rows)
