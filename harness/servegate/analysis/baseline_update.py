"""Adds results to baselines. This is the only way that a baseline moves."""

import fcntl
import math
import os
import shlex
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path

from pydantic import JsonValue

from servegate.errors import InputError
from servegate.gates.accuracy.measurement import Answer, whole_answers
from servegate.gates.baseline import (
    Baseline,
    BaselineRun,
    PointBaseline,
    TaskBaseline,
    differences,
    hardware,
    load_baseline,
    point_conditions,
    save_baseline,
)
from servegate.record.masking import Masker
from servegate.record.result import KINDS, Outcome, Result
from servegate.record.store import read_result
from servegate.record.verdict import Verdict


@dataclass
class BaselineUpdate:
    """What an addition did, a line for each test."""

    added: list[str] = field(default_factory=list)
    left_out: list[str] = field(default_factory=list)
    written: list[Path] = field(default_factory=list)


@dataclass(frozen=True)
class _Candidate:
    folder: Path
    result: Result
    outcome: Outcome
    run: str
    protocol: dict[str, JsonValue]
    answers: list[Answer]

    @property
    def label(self) -> str:
        return f"{self.result.cell} {self.outcome.test} ({self.folder})"


def add_results(
    folders: Sequence[Path],
    to: Path,
    *,
    replace: bool = False,
    allow_regressed: bool = False,
    secrets: Sequence[str] = (),
) -> BaselineUpdate:
    """Nothing is written until every result has been read and found to fit.

    `replace` drops the stored runs of each test that is added. `secrets` are for results and baselines that
    were stored with one unmasked.
    """
    update = BaselineUpdate()
    cells: dict[str, list[_Candidate]] = {}
    for folder in folders:
        for measured in _measurements(folder, update, allow_regressed, secrets):
            cells.setdefault(measured.result.cell, []).append(measured)
    if not cells:
        return update
    try:
        with _locked(to):
            changed = []
            for cell, measurements in cells.items():
                baseline = load_baseline(to, cell) or Baseline(cell=cell)
                baseline.cell = cell
                if _merge(baseline, measurements, update, replace):
                    changed.append(baseline)
                for task in baseline.accuracy.values():
                    task.right, task.wrong = Masker(secrets).record((task.right, task.wrong))
            update.written = [save_baseline(to, baseline) for baseline in changed]
    except OSError as error:
        raise InputError(f"{to}: {error.strerror}; give --to a folder that you can write to") from None
    return update


def _measurements(
    folder: Path, update: BaselineUpdate, allow_regressed: bool, secrets: Sequence[str]
) -> Iterator[_Candidate]:
    result = read_result(folder)
    masker = Masker(secrets, result)
    result = masker.record(result)
    if not result.outcomes:
        update.left_out.append(f"{result.cell} ({folder}): no test ended")
    run = f"{result.started.isoformat()} {result.used.host}".strip()
    for outcome in result.outcomes:
        if why := _unfit(outcome, allow_regressed):
            update.left_out.append(f"{result.cell} {outcome.test} ({folder}): {why}")
        elif outcome.accuracy:
            answers = masker.record(whole_answers(folder, outcome.accuracy))
            yield _Candidate(folder, result, outcome, run, outcome.accuracy.protocol, answers)
        elif outcome.perf:
            yield _Candidate(folder, result, outcome, run, point_conditions(outcome.perf, result.used), [])


def _unfit(outcome: Outcome, allow_regressed: bool) -> str | None:
    if outcome.verdict not in (Verdict.PASSED, Verdict.REGRESSED) and not (
        outcome.lacks_gate and outcome.judgement
    ):
        return f"it is {outcome.verdict}, so it has no measurement to trust"
    if outcome.kind not in KINDS:
        return f"its kind, {outcome.kind}, is unknown to this servegate"
    if not outcome.accuracy and not outcome.perf:
        return "only accuracy tasks and perf points have baselines"
    if outcome.accuracy and outcome.accuracy.questions < max(1, outcome.accuracy.planned):
        return "it stopped early"
    if (judgement := outcome.judgement) and not judgement.verdict.known:
        return f"it was judged {judgement.verdict}, so it has no measurement to trust"
    for check in judgement.checks if judgement else ():
        if check.verdict is Verdict.INVALID or not check.verdict.known:
            return f"part of it is {check.verdict}: {check.text}"
    if outcome.verdict is Verdict.REGRESSED and not allow_regressed:
        return "it regressed; give --allow-regressed to accept that as normal"
    return None


def _merge(
    baseline: Baseline, measurements: Sequence[_Candidate], update: BaselineUpdate, replace: bool
) -> bool:
    if replace:
        for measured in measurements:
            tests = baseline.accuracy if measured.outcome.accuracy else baseline.perf
            tests.pop(measured.outcome.test, None)
    stored_before = {*baseline.accuracy, *baseline.perf}
    count = len(update.added)
    for measured in sorted(measurements, key=lambda measured: measured.run):
        outcome, test = measured.outcome, measured.outcome.test
        entry: TaskBaseline | PointBaseline
        if outcome.accuracy:
            entry = baseline.accuracy.setdefault(test, TaskBaseline(protocol=measured.protocol))
        else:
            entry = baseline.perf.setdefault(test, PointBaseline(protocol=measured.protocol))
        if differing := "; ".join(differences(entry.protocol, measured.protocol)):
            other, fix = "another run given here", "add only runs of one protocol"
            if test in stored_before:
                other, fix = "the stored baseline", "give --replace to drop the stored runs"
            raise InputError(
                f"{measured.label}: its protocol differs from {other} ({differing}); nothing was added; {fix}"
            )
        if measured.run in entry.runs:
            update.left_out.append(f"{measured.label}: it is in the baseline already")
            continue
        if isinstance(entry, TaskBaseline):
            entry.add(measured.run, measured.answers)
        elif outcome.perf:
            metrics = outcome.perf.metrics.items()
            entry.runs[measured.run] = {name: value for name, value in metrics if math.isfinite(value)}
        baseline.runs.setdefault(measured.run, _provenance(measured.result))
        update.added.append(f"{measured.label}: run {len(entry.runs)} of its baseline")
    entries: list[TaskBaseline | PointBaseline] = [*baseline.accuracy.values(), *baseline.perf.values()]
    used = {run for entry in entries for run in entry.runs}
    # A later release's sections name runs too.
    unknown = repr([each.model_extra for each in (baseline, *entries)])
    baseline.runs = {run: origin for run, origin in baseline.runs.items() if run in used or run in unknown}
    return len(update.added) > count


def _provenance(result: Result) -> BaselineRun:
    used = result.used
    return BaselineRun(
        started=result.started,
        servegate=result.servegate,
        host=used.host,
        image=used.image,
        image_digest=used.image_digest,
        overlay=used.overlay.tag if used.overlay else None,
        revision=used.revision,
        gpus=hardware(used),
        driver=used.driver,
        command=shlex.join(used.argv),
        env=used.env,
    )


@contextmanager
def _locked(folder: Path) -> Iterator[None]:
    """Locks the folder itself, as a lock file would end up in git."""
    folder.mkdir(parents=True, exist_ok=True)
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        # NFS cannot lock a folder. Each file is still written whole.
        with suppress(OSError):
            fcntl.flock(descriptor, fcntl.LOCK_EX)
        yield
    finally:
        os.close(descriptor)
