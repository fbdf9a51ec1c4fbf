"""Takes a cell's gates through their steps, without knowing which they are."""

import shutil
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import Any, TypeVar

from pydantic import BaseModel, ValidationError

from servegate.catalog.cell import Cell
from servegate.client.reply import RequestError
from servegate.context import Context
from servegate.gates.base import Case, Gate, all_cases
from servegate.gates.baseline import Baseline, baseline_path, load_baseline
from servegate.record.judgement import Judgement
from servegate.record.result import Outcome
from servegate.record.store import BASELINE
from servegate.record.verdict import Fault, FaultError, Verdict, fault_error
from servegate.runner import faults
from servegate.runner.deployment import Deployment
from servegate.runner.node_deployment import PROFILES

R = TypeVar("R", bound=BaseModel)


class GateRunner:
    """`expected` has the checks that a case's tests are known to require, where those are not all."""

    def __init__(
        self, cell: Cell, cases: Sequence[Case], context: Context, expected: Mapping[Case, Collection[str]]
    ) -> None:
        self.left_out: dict[Case, Fault] = {}
        """Cases that are not measured, with the reason, while the others go on."""
        unselected = [case for case in all_cases(cell) if case not in cases and any(it.gate for it in cases)]
        self.at_start = [
            case
            for case in all_cases(cell)
            if case.gate and (case.gate.at_start or (case.gate.precondition and case in unselected))
        ]
        self._context = context
        baseline = self._baseline(cell, cases)
        self._gates: dict[Case, Gate[Any]] = {
            case: case.gate(cell, case, context, baseline, expected.get(case, case.gate.checks))
            for case in (*self.at_start, *cases)
            if case.gate
        }
        self._pending = dict(self._gates)
        self._measured: dict[Case, Any] = {}
        self._profiled: set[str] = set()

    def preflight(self) -> None:
        """Data sets, task names, trace files and the like: all before anything large is fetched."""
        for case, gate in self._gates.items():
            if self._context.options.require_gate and not gate.stored and (key := gate.lacking_limit()):
                self.left_out[case] = faults.ungated(
                    "it has neither a threshold nor a baseline, so it was not measured",
                    f"Set {key}, or run it once without the flag "
                    "and store that with `servegate baseline add`.",
                )
                self.done(case)
                continue
            try:
                gate.preflight()
            except FaultError as error:
                self._skip(case, error)

    def warm_up(self, weights: Path | None) -> None:
        """Start the workers that the server's start will hide."""
        warmed = set()
        for gate in self._pending.values():
            gate.weights = weights
            # The next points' load clients would sit on the node while the first is timed.
            if not (gate.timed and gate.name in warmed):
                gate.warm_up()
                warmed.add(gate.name)

    def poll(self) -> None:
        for gate in self._pending.values():
            gate.poll()

    def measure(self, case: Case, deployment: Deployment, outcome: Outcome) -> None:
        """Fills `outcome` as it goes, so that a crash keeps the timeline that led up to it."""
        gate = self._gates[case]
        with deployment.service(telemetry=gate.timed) as service:
            try:
                self._measured[case] = measured = gate.measure(service)
            except RequestError as error:
                service.watch.check()
                evidence = service.endpoint.excerpt(error.evidence)
                raise fault_error(Verdict.INVALID, f"a request failed: {error}", evidence=evidence) from None
            finally:
                outcome.activity = None if gate.at_start else service.watch.activity()
                if so_far := gate.so_far():
                    setattr(outcome, gate.kind, so_far)
                gate.close()
        if gate.measurement_type:
            setattr(outcome, gate.kind, _returned(gate, "measure", measured, gate.measurement_type))
        outcome.judgement = _judged(gate, measured, gate.checks)
        outcome.verdict = outcome.judgement.verdict

    def measure_at_start(self, case: Case, deployment: Deployment) -> Outcome | None:
        """Raises unless it passes, or cannot tell."""
        outcome = case.outcome(Verdict.PASSED)
        try:
            self.measure(case, deployment, outcome)
        except FaultError as error:
            self._skip(case, error)
            return None
        if outcome.verdict.red:
            role = outcome.judgement.role if outcome.judgement else None
            raise FaultError(
                Fault(verdict=outcome.verdict, cause=outcome.cause, advice=outcome.advice, role=role)
            )
        return outcome

    def judge(self, case: Case, checks: Collection[str]) -> Judgement:
        """Once more, by only some of the gate's checks."""
        gate = self._gates[case]
        judgement = _judged(gate, self._measured[case], checks)
        dropped = ", ".join(check for check in gate.checks if check not in checks)
        judgement.notes = [*judgement.notes, f"The test does not require these checks: {dropped}."]
        return judgement

    def profile(self, case: Case, deployment: Deployment) -> str | None:
        """Gives the folder of the kernel trace, within the cell's."""
        gate, root, folder = self._gates[case], self._context.folder / PROFILES, None
        try:
            with deployment.service() as service:
                if not gate.profile(service):
                    return None
        finally:
            gate.close()
        deployment.reclaim_profiles()
        # Files only: ATOM makes a folder for each rank as it starts, and writes the next trace there too.
        names = [path.relative_to(root) for path in root.rglob("*") if path.is_file()]
        try:
            for name in (name for name in names if name.parts[0] not in self._profiled):
                (root / case.test / name).parent.mkdir(parents=True, exist_ok=True)
                (root / name).rename(root / case.test / name)
                folder = f"{PROFILES}/{case.test}"
        except OSError as error:
            self._context.note(f"The traces of {case.test} stay in {PROFILES}/: {error}.")
        self._profiled.add(case.test)
        return folder

    def done(self, case: Case) -> None:
        if gate := self._pending.pop(case, None):
            gate.close()

    def close(self) -> None:
        for gate in self._gates.values():
            gate.close()

    def _skip(self, case: Case, error: FaultError) -> None:
        if error.fault.verdict is not Verdict.SKIPPED:
            raise error
        self.left_out[case] = error.fault
        self.done(case)

    def _baseline(self, cell: Cell, cases: Sequence[Case]) -> Baseline | None:
        options, kept = self._context.options, self._context.folder / BASELINE
        if options.baselines and (baseline := load_baseline(options.baselines, cell.id)):
            kept.mkdir(exist_ok=True)
            shutil.copy(baseline_path(options.baselines, cell.id), kept)
            return baseline
        if options.no_baseline and any(case.gate and case.gate.baseline_type for case in cases):
            self._context.note(options.no_baseline)
        return None


class _Required(tuple[str, ...]):
    """The checks that `judge` is to make. One that the gate does not list would never be made."""

    listed: Collection[str]

    def __contains__(self, check: object) -> bool:
        if check not in self.listed:
            raise LookupError(f"`judge` asks about the check {check!r}; add it to the gate's `checks`")
        return super().__contains__(check)


def _judged(gate: Gate[Any], measured: object, checks: Collection[str]) -> Judgement:
    """Where the baseline fails the test, this says what the baseline ran."""
    required = _Required(checks)
    required.listed = gate.checks
    judgement = _returned(gate, "judge", gate.judge(measured, required), Judgement)
    failed = any(check.verdict.red and check.gate == "baseline" for check in judgement.checks)
    if failed and gate.baseline and gate.stored and (origin := gate.baseline.origin(gate.stored.runs)):
        judgement.evidence = [*judgement.evidence, f"the baseline has {origin}"]
    return judgement


def _returned(gate: Gate[Any], method: str, value: object, expected: type[R]) -> R:
    """Anything that cannot be read back, such as a NaN, would cost the cell its whole result."""
    why = f"it is a {type(value).__name__}"
    if isinstance(value, expected):
        try:
            expected.model_validate_json(value.model_dump_json())
            return value
        except ValidationError as error:
            first = error.errors()[0]
            why = ": ".join(map(str, [*first["loc"][:1], first["msg"]]))
    cause = f"{gate.name}: `{method}` gave no {expected.__name__} that can be stored ({why})"
    raise FaultError(faults.bug(cause, gate.__module__, gate=gate.name))
