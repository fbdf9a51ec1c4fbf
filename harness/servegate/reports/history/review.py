"""Holds a report's rows against the earlier runs, and gives them the properties that say what was found."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from servegate import registry
from servegate.analysis.steps import lasting_steps
from servegate.record.verdict import Verdict
from servegate.reports.history.changes import Changes
from servegate.reports.history.marks import mark
from servegate.reports.history.nodes import bad_nodes
from servegate.reports.history.runs import (
    SILENT,
    Source,
    Test,
    TestRun,
    of_row,
    read_history,
    source_at,
    trends,
)
from servegate.reports.inputs import Inputs
from servegate.reports.rows import SHUTDOWN, Row
from servegate.text import number

_PROPERTIES = ("history", "since", "last_green", "changed", "bisect", "steps", "step_changed")
_TREND_RUNS = 120


def with_history(inputs: Inputs, paths: Sequence[Path]) -> Inputs:
    """The history may hold this run, and later ones: only other runs that started before count."""
    problems = list(inputs.problems)
    history = read_history(paths, inputs, problems.append)
    folders = {(run.result.cell, run.result.started.isoformat()): run.folder for run in inputs.runs}
    sources = [source_at(row["started"], "", folders.get((row.cell, row["started"]))) for row in inputs.rows]
    undated = Source(max((each.order for each in sources if each), default=math.inf), "", "", None)
    runs = [
        of_row(row, source or _as_its_file(row) or undated)
        for row, source in zip(inputs.rows, sources, strict=True)
    ]
    reported = {(row.cell, run.source.order) for row, run in zip(inputs.rows, runs, strict=True)}
    changes, rows = Changes(), []
    whole: dict[Test, dict[tuple[float, str], TestRun]] = {}
    for row, now in zip(inputs.rows, runs, strict=True):
        earlier = [run for run in _runs_of(row, history) if run.source.order < now.source.order]
        earlier = [run for run in earlier if (row.cell, run.source.order) not in reported]
        kept = {name: text for name, text in row.facts.items() if name not in _PROPERTIES}
        found = _marked(row, now, earlier, changes) | _steps(now, earlier, changes)
        rows.append(replace(row, facts=kept | {name: text for name, text in found.items() if text}))
        known = (run for run in (*earlier, now) if run.verdict not in SILENT)
        whole.setdefault((row.cell, row.test), {}).update(
            {(run.source.order, run.node): run for run in known}
        )
    latest = max((run.source.order for run in runs), default=math.inf)
    if not any(run.source.order < latest for own in history.values() for run in own):
        problems.append(f"{', '.join(map(str, paths))}: holds no earlier run, so every failure is new")
    nodes = bad_nodes({test: [own[key] for key in sorted(own)] for test, own in whole.items()})
    return replace(inputs, rows=rows, bad_nodes=nodes, problems=problems)


def _as_its_file(row: Row) -> Source | None:
    """The earliest of its times, so that no copy of this run in the history can seem to be older."""
    return min(filter(None, map(source_at, row.file_times)), key=lambda each: each.order, default=None)


def _runs_of(row: Row, history: Mapping[Test, Sequence[TestRun]]) -> Sequence[TestRun]:
    if not row.test:
        # It stands for a file or a cell of which nothing could be read, and so may hide any failure.
        return []
    own = history.get((row.cell, row.test), [])
    if row.verdict is Verdict.CONFIG and row.test in registry.gates():
        # A broken cell's tests are named after the gates, and are gone while it is mended.
        sound = (run for run in history.get((row.cell, SHUTDOWN), []) if not run.verdict.red)
        by_order = {run.source.order: run for run in (*sound, *own)}
        return [by_order[order] for order in sorted(by_order)]
    return own


def _marked(row: Row, now: TestRun, earlier: Sequence[TestRun], changes: Changes) -> dict[str, str]:
    state, since = mark(now, earlier)
    facts = {"history": state, "since": str(since.source) if since else ""}
    greens = [at for at, run in enumerate(earlier) if run.verdict is Verdict.PASSED]
    if row.red and greens:
        green = earlier[greens[-1]]
        facts["last_green"] = str(green.source)
        if state == "new" and row.verdict is not Verdict.CANCELLED:
            facts["changed"] = "\n".join(changes.between(green, now) or [_nothing(green, now)])
            facts["bisect"] = changes.bisect(row, [*earlier[greens[-1] :], now])
    return facts


def _nothing(green: TestRun, now: TestRun) -> str:
    if green.source.folder and now.source.folder:
        return "nothing that the two runs recorded"
    return "neither the image nor the node, which is all that junit records"


def _steps(now: TestRun, earlier: Sequence[TestRun], changes: Changes) -> dict[str, str]:
    if now.verdict is Verdict.REGRESSED or not any(now.figures):
        return {}
    found = sorted(_each_step([run for run in (*earlier, now) if run.conditions == now.conditions]))
    if not found:
        return {}
    *_, last_before, first_after = found[0]
    lines = {
        "steps": [text for _, text, _, _ in found],
        "step_changed": changes.between(last_before, first_after),
    }
    return {name: "\n".join(texts) for name, texts in lines.items()}


def _each_step(runs: Sequence[TestRun]) -> Iterator[tuple[float, str, TestRun, TestRun]]:
    """With a key that sorts the latest first, and the runs on both sides."""
    for at, (name, higher_is_better) in enumerate(trends().items()):
        measured = [(run, value) for run in runs if (value := run.figures[at]) and value > 0][-_TREND_RUNS:]
        for start, before, after in lasting_steps([value for _, value in measured]):
            first = measured[start][0]
            how = "better" if (after > before) == higher_is_better else "worse"
            text = f"{how}: {name} {after / before - 1:+.1%}, from {number(before)} to {number(after)}"
            yield -first.source.order, f"{text}, since {first.source}", measured[start - 1][0], first
