"""Adds results to baselines. This is the only way that a baseline moves."""

import fcntl
import os
import shlex
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path

from servegate.analysis.setup import role_settings
from servegate.errors import InputError
from servegate.gates.baseline import (
    ROLES,
    Baseline,
    BaselineEntry,
    BaselineRun,
    differences,
    hardware,
    load_baseline,
    save_baseline,
)
from servegate.record.masking import Masker
from servegate.record.result import OWN, Measurement, Outcome, Result
from servegate.record.store import read_result
from servegate.record.verdict import Verdict
from servegate.registry import gate_of_kind

_NO_BASELINE = "this kind of test has no baseline"


@dataclass
class BaselineUpdate:
    """What an addition did, a line for each test."""

    added: list[str] = field(default_factory=list)
    left_out: list[str] = field(default_factory=list)
    written: list[Path] = field(default_factory=list)


@dataclass(frozen=True)
class _Candidate:
    """A measurement that is fit for a baseline."""

    folder: Path
    result: Result
    outcome: Outcome
    measured: Measurement
    entry_type: type[BaselineEntry]
    masker: Masker

    @property
    def run(self) -> str:
        return f"{self.result.started.isoformat()} {self.result.used.host}".strip()

    @property
    def label(self) -> str:
        return f"{self.result.cell} {self.outcome.test} ({self.folder})"


def add_results(
    folders: Sequence[Path], to: Path, *, replace: bool, allow_regressed: bool, secrets: Sequence[str]
) -> BaselineUpdate:
    """Nothing is written until every result has been read and found to fit.

    `replace` drops the stored runs of each test that is added. `secrets` are for results and baselines that
    were stored with one unmasked.
    """
    update = BaselineUpdate()
    cells: dict[str, list[_Candidate]] = {}
    for folder in folders:
        for candidate in _candidates(folder, update, allow_regressed, secrets):
            cells.setdefault(candidate.result.cell, []).append(candidate)
    if not cells:
        return update
    try:
        with _locked(to):
            changed = []
            for cell, candidates in cells.items():
                baseline = load_baseline(to, cell) or Baseline(cell=cell)
                baseline.cell = cell
                if _merge(baseline, candidates, update, replace):
                    changed.append(baseline)
                for entry in baseline.all_entries():
                    entry.redact(Masker(secrets))
            update.written = [save_baseline(to, baseline) for baseline in changed]
    except OSError as error:
        raise InputError(f"{to}: {error.strerror}; give --to a folder that you can write to") from None
    return update


def _candidates(
    folder: Path, update: BaselineUpdate, allow_regressed: bool, secrets: Sequence[str]
) -> Iterator[_Candidate]:
    result = read_result(folder)
    masker = Masker(secrets, result)
    result = masker.record(result)
    if not result.outcomes:
        update.left_out.append(f"{result.cell} ({folder}): no test ended")
    # Tests that share a measurement may each require other checks.
    red = {each.name: each for each in result.outcomes if each.kind == OWN and each.verdict.red}
    for outcome in result.outcomes:
        gate, measured = gate_of_kind(outcome.kind), outcome.measurement
        if (other := red.get(outcome.test)) and outcome.verdict is Verdict.PASSED:
            outcome.verdict, outcome.judgement = other.verdict, other.judgement
        if not (why := _unfit(outcome, allow_regressed)) and gate and gate.baseline_type and measured:
            yield _Candidate(folder, result, outcome, measured, gate.baseline_type, masker)
        else:
            update.left_out.append(f"{result.cell} {outcome.test} ({folder}): {why or _NO_BASELINE}")


def _unfit(outcome: Outcome, allow_regressed: bool) -> str | None:
    only_ungated = outcome.lacks_gate and outcome.judgement
    if outcome.verdict not in (Verdict.PASSED, Verdict.REGRESSED) and not only_ungated:
        return f"its verdict is {outcome.verdict}, so it has no measurement to trust"
    if not (gate := gate_of_kind(outcome.kind)) and outcome.kind != OWN:
        return f"its kind, {outcome.kind}, is unknown to this servegate"
    if not (gate and gate.baseline_type) or (outcome.measurement and not outcome.measurement.has_baseline):
        return _NO_BASELINE
    if outcome.measurement and outcome.measurement.partial:
        return "it stopped early or was overloaded, so its figures are partial"
    if (judgement := outcome.judgement) and not judgement.verdict.known:
        return f"it was judged {judgement.verdict}, so it has no measurement to trust"
    for check in judgement.checks if judgement else ():
        if check.verdict is Verdict.INVALID or not check.verdict.known:
            return f"one of its checks is {check.verdict}: {check.text}"
    if outcome.verdict is Verdict.REGRESSED and not allow_regressed:
        return "it regressed; give --allow-regressed to accept that as normal"
    return None


def _merge(
    baseline: Baseline, candidates: Sequence[_Candidate], update: BaselineUpdate, replace: bool
) -> bool:
    for each in candidates if replace else ():
        baseline.entries(each.outcome.kind).pop(each.outcome.test, None)
    stored_before, count = baseline.all_entries(), len(update.added)
    for each in sorted(candidates, key=lambda each: each.run):
        conditions = each.measured.conditions(each.result.used)
        entries = baseline.entries(each.outcome.kind)
        entry = entries.setdefault(each.outcome.test, each.entry_type(protocol=conditions))
        unlike = _unlike(baseline, entry, each.result)
        if differing := "; ".join(differences(entry.protocol, conditions)):
            other, fix = "another run given here", "add only runs with the same settings"
            if any(entry is stored for stored in stored_before):
                other, fix = "the stored baseline", "give --replace to drop the stored runs"
            raise InputError(
                f"{each.label}: it was measured with other settings than {other} ({differing}){unlike}; "
                f"nothing was added; {fix}"
            )
        if each.run in entry.runs:
            update.left_out.append(f"{each.label}: it is in the baseline already")
            continue
        entry.take(each.run, each.measured, each.folder, each.masker)
        baseline.runs.setdefault(each.run, _provenance(each.result))
        update.added.append(f"{each.label}: run {len(entry.runs)} of its baseline{unlike}")
    # A later release, or a gate that is not installed, names runs in its sections too.
    named = repr(baseline.model_extra)
    baseline.runs = {run: origin for run, origin in baseline.runs.items() if repr(run)[1:-1] in named}
    return len(update.added) > count


def _unlike(baseline: Baseline, entry: BaselineEntry, result: Result) -> str:
    """How the roles differ from those of the entry's latest run, as the end of a line."""
    if not (latest := baseline.runs.get(max(entry.runs, default=""))):
        return ""
    before, now = latest.role_settings, role_settings(result)
    if not (before and now):
        return f"; unlike the latest run, it has {'roles' if now else 'no roles'}" if before or now else ""
    changes = "; ".join(differences(before, now))
    return f"; its roles differ from the latest run's ({changes})" if changes else ""


def _provenance(result: Result) -> BaselineRun:
    used, roles = result.used, role_settings(result)
    run = BaselineRun(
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
    return run.model_copy(update={ROLES: roles}) if roles else run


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
