"""Sets a result beside a baseline, which in CI may be all that is left of the good runs."""

import shlex
from collections.abc import Iterator, Sequence
from pathlib import Path

from servegate.analysis.comparison import MEASURED, Side, cells_in, reruns, runs_of, what_differs
from servegate.analysis.setup import COMPONENT, Change, config_diff, role_settings, unknown
from servegate.errors import InputError
from servegate.gates.baseline import (
    Baseline,
    BaselineRun,
    baseline_path,
    differences,
    hardware,
    read_baseline,
)
from servegate.record.result import Outcome, Result
from servegate.record.store import BASELINE
from servegate.registry import gate_of_kind
from servegate.text import escaped


def with_file(file: Path, results: Path) -> list[tuple[Path, Side]]:
    """The baseline's own cell among the results, or the only cell there."""
    baseline, cells = _read(file), cells_in(results)
    if len(cells) > 1 and baseline.cell not in cells:
        raise InputError(f"{results}: holds no {baseline.cell}, which {file} is for; give one cell's folder")
    return [(file, cells.get(baseline.cell) or next(iter(cells.values())))]


def with_kept_copies(results: Path) -> list[tuple[Path, Side]]:
    """Each cell that had a baseline when it ran, with the copy in its folder."""
    pairs = ((baseline_path(side.folder / BASELINE, cell), side) for cell, side in cells_in(results).items())
    return [(file, side) for file, side in pairs if file.is_file()]


def compare_with_baseline(file: Path, after: Side, *, attempts: bool = False) -> str:
    baseline, earlier = _read(file), reruns(after) if attempts else []
    lines = [f"A: the baseline in {file} ({baseline.origin(baseline.runs) or 'no runs'})", f"B: {after}"]
    if baseline.runs:
        lines += ["", *_set_up(baseline.runs[max(baseline.runs)], after.result)]
    for outcome in after.result.outcomes:
        lines += ["", *_test(baseline, after, outcome, earlier)]
    return "\n".join(map(escaped, lines))


def _read(file: Path) -> Baseline:
    if (baseline := read_baseline(file)) is None:
        raise InputError(f"{file}: no such file")
    return baseline


def _set_up(run: BaselineRun, after: Result) -> Iterator[str]:
    used, roles = after.used, role_settings(after)
    try:
        argv = shlex.split(run.command)
    except ValueError:
        argv = run.command.split()
    # What a baseline does not keep is taken from the result, and so is no difference.
    kept = run.model_dump(include={"image", "image_digest", "revision", "driver", "env"}) | {"argv": argv}
    before = after.model_copy(update={"used": used.model_copy(update=kept | {"url": None})})
    changes = config_diff(before, after) if argv else []
    if whole := bool(argv) and {*unknown(after)} <= {COMPONENT}:
        changes += [Change("hardware", "GPUs", run.gpus, hardware(used))] * (run.gpus != hardware(used))
        for name in run.role_settings | roles:
            if (was := run.role_settings.get(name)) != roles.get(name):
                changes.append(Change(name, "", None if was is None else str(was), roles.get(name)))
    else:
        yield f"{'B' if argv else 'A'} started no server, so its set-up is unknown and may differ."
    yield from what_differs(changes, whole=whole)


def _test(baseline: Baseline, after: Side, outcome: Outcome, earlier: Sequence[Result]) -> Iterator[str]:
    gate, measured = gate_of_kind(outcome.kind), outcome.measurement
    stored = baseline.entries(outcome.kind).get(outcome.test)
    if not (gate and stored and stored.runs):
        why = "only B has it"
    elif not measured or (gate.timed and outcome.verdict not in MEASURED):
        why = f"B is {outcome.verdict}"
    elif differing := differences(stored.protocol, measured.conditions(after.result.used)):
        why = f"they were measured with other settings ({'; '.join(differing)})"
    else:
        yield from gate.compare_with_baseline(outcome.test, stored, runs_of(after, outcome, earlier))
        if outcome.verdict not in MEASURED:
            yield f"  note: B is {outcome.verdict}, so do not rely on its figures: {outcome.cause}"
        return
    yield f"{outcome.test}: not compared: {why}"
