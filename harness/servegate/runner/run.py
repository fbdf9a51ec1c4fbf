"""One cell's run: one server, shared by all its tests."""

import time
from collections.abc import Collection, Mapping, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass

from servegate.catalog.cell import Cell
from servegate.catalog.load import Entry
from servegate.config.options import Options
from servegate.gates.base import Case
from servegate.node import node_lock
from servegate.progress import Display, Status
from servegate.record.result import Outcome
from servegate.record.store import KEPT_INPUTS
from servegate.record.verdict import NOT_APPLICABLE, OWN_TEST, Fault, FaultError, Verdict
from servegate.runner import faults
from servegate.runner.deployment import Deployment
from servegate.runner.gate_runner import GateRunner
from servegate.runner.interrupts import Interrupts
from servegate.runner.prefetch import Prefetch
from servegate.runner.preflight import require_sound
from servegate.runner.recorder import Recorder
from servegate.runner.repro import SCRIPT, command
from servegate.serving.supervisor import Supervisor


@dataclass
class _Measured:
    """A case, for the tests that share it."""

    judged: Outcome
    """By all of its gate's checks."""
    recorded: Outcome
    """As it stands in the result."""
    first_crash: Fault | None
    concluded: bool = False
    """One of those tests has ended."""


class CellRun:
    """Nothing here raises: whatever goes wrong becomes a test's outcome."""

    def __init__(
        self,
        entry: Entry,
        cases: Sequence[Case],
        options: Options,
        *,
        display: Display,
        interrupts: Interrupts,
        following: Cell | None = None,
        expected: Mapping[Case, Collection[str]] | None = None,
    ) -> None:
        self.entry = entry
        self.recorder = Recorder(entry, options, list(dict.fromkeys(case.test for case in cases)))
        self.fault: Fault | None = None
        """What ended the cell. Its remaining tests end at once with the same cause."""
        self.kept = False
        """Whether `close` left the server up."""
        self._cases = cases
        self._expected = expected or {}
        self._options = options
        self._interrupts = interrupts
        self._status = Status(entry.id, display, self.recorder.result.phases)
        self._context = self.recorder.context(self._status)
        self._prefetch = Prefetch(following, options)
        self._known = entry.cell.known_failure if entry.cell else None
        self._measured: dict[Case, _Measured] = {}
        self._at_start: dict[Case, Outcome] = {}
        self._retries = options.retries
        self._first_crash: Fault | None = None
        self._gates: GateRunner | None = None
        self._deployment: Deployment | None = None
        self._supervisor: Supervisor | None = None

    def open(self) -> None:
        """Take the cell's folder for a test that needs no server."""
        with suppress(FaultError):
            self.recorder.open(self._status.progress)

    def measure(self, case: Case, checks: Collection[str] | None = None) -> Outcome:
        """Measured and recorded once, however many tests ask. It is judged by `checks`, or else by all."""
        if case not in self._measured:
            began = time.monotonic()
            outcome = self._with_retries(case)
            outcome.seconds = round(time.monotonic() - began, 3)
            if self._gates:
                self._gates.done(case)
            crash = self._first_crash
            recorded = self.record(outcome)
            self._measured[case] = _Measured(recorded, recorded, crash)
        measured = self._measured[case]
        fewer = checks is not None and case.gate and not set(case.gate.checks) <= set(checks)
        if not (fewer and checks and self._gates and measured.judged.judgement):
            return measured.judged
        try:
            judgement = self._gates.judge(case, checks)
            changes = {"verdict": judgement.verdict, "judgement": judgement, "fault": None}
        except Exception as error:  # noqa: BLE001 - a gate's bug gets a verdict too
            fault = faults.fault_of(error, self.recorder)
            changes = {"verdict": fault.verdict, "fault": fault}
        outcome = measured.judged.model_copy(update=changes)
        return self.recorder.masker.record(self._classified(outcome, measured.first_crash))

    def conclude(self, case: Case, outcome: Outcome, own: Outcome, *, decides: bool) -> Outcome:
        """Record how a test that took a measurement has ended, where the result does not show that yet.

        The first such test, if it `decides` by checks of its own choice, gives the measurement its verdict.
        Any other is recorded beside it, as `own`.
        """
        measured = self._measured[case]
        first, measured.concluded = not measured.concluded, True
        recorded, fault = measured.recorded, outcome.fault
        alike = (outcome.verdict, fault) == (recorded.verdict, recorded.fault)
        if alike and (outcome.judgement == recorded.judgement or not first):
            return outcome
        own_fault = fault and fault.signature == OWN_TEST
        if first and decides and (own_fault or outcome.judgement != recorded.judgement):
            outcome.repro = command(self.recorder, own) if own_fault else outcome.repro
            measured.recorded = self.recorder.add(self._classified(outcome, None), replacing=recorded)
            return measured.recorded
        own.verdict, own.fault, own.judgement = outcome.verdict, fault, None if fault else outcome.judgement
        own.name = case.test if own.judgement else own.name
        own = self.record(own)
        return outcome.model_copy(update={"verdict": own.verdict, "fault": own.fault, "repro": own.repro})

    def serve(self, case: Case, user_test: ExitStack | None = None) -> Supervisor | Outcome:
        """The live server, or the recorded reason why there is none. It is watched until `user_test` ends."""
        outcome = self._with_retries(case, user_test)
        return self._supervisor if self._supervisor and not outcome.fault else self.record(outcome)

    def server_fault(self, *, suspect: bool) -> Fault | None:
        """`suspect`: requests have failed, so wait a moment to learn whether the server is dying."""
        if self._supervisor and not self.fault:
            self.fault = self._supervisor.settle() if suspect else self._supervisor.fault()
        return self.fault

    def await_health(self) -> None:
        """After a user's test, so that `server_fault` knows of a process that the test did not need."""
        with suppress(FaultError, KeyboardInterrupt), self._interrupts.allowed():
            if self._supervisor:
                self._supervisor.require_all()

    def record(self, outcome: Outcome) -> Outcome:
        crash, self._first_crash = self._first_crash, None
        outcome.repro = outcome.repro or command(self.recorder, outcome)
        return self.recorder.add(self._classified(outcome, crash))

    def close(self) -> None:
        result, known = self.recorder.result, self._known
        try:
            self._stop(keep=not self._interrupts.signal)
        finally:
            outcomes = [*result.outcomes, *(each.judged for each in self._measured.values())]
            if known and outcomes and all(outcome.verdict is Verdict.PASSED for outcome in outcomes):
                text = (
                    f"The known failure ({known.verdict}: {known.signature}) no longer occurs; "
                    "remove known_failure from the cell."
                )
                self._status.say(text)
                self.recorder.note(text)
            self.recorder.close()

    def _classified(self, outcome: Outcome, first_crash: Fault | None) -> Outcome:
        """With the verdict that a retry, `known_failure` and the run's flags make of it."""
        if outcome.verdict is Verdict.PASSED and first_crash:
            outcome.verdict, outcome.fault = Verdict.FLAKY, faults.flaky(first_crash)
        elif faults.is_known(outcome, self._known):
            outcome.verdict = Verdict.KNOWN_FAILURE
        elif outcome.verdict is Verdict.SKIPPED and outcome.fault and self._options.strict:
            if outcome.fault.signature != NOT_APPLICABLE:
                outcome.verdict = Verdict.NODE
                outcome.fault = outcome.fault.model_copy(update={"verdict": Verdict.NODE})
        elif self._options.require_gate and outcome.verdict is Verdict.PASSED and outcome.judgement:
            outcome.fault = faults.unjudged(outcome.judgement)
            outcome.verdict = outcome.fault.verdict if outcome.fault else outcome.verdict
        return outcome

    def _with_retries(self, case: Case, user_test: ExitStack | None = None) -> Outcome:
        while self._retry(outcome := self._attempt(case, user_test)):
            pass
        return outcome

    def _attempt(self, case: Case, user_test: ExitStack | None) -> Outcome:
        outcome = case.outcome(Verdict.PASSED)
        starting = True
        try:
            with self._interrupts.allowed(self.fault is None):
                with self._status.phase("wait"):
                    self.recorder.open(self._status.progress)
                if fault := self.server_fault(suspect=False):
                    raise FaultError(fault)
                gates = self._gates or self._preflight()
                if case not in gates.left_out and not self._supervisor:
                    self._start(gates)
                starting = False
                if left_out := gates.left_out.get(case):
                    return case.outcome(left_out.verdict, left_out)
                assert self._deployment
                if case in self._at_start:
                    outcome = self._at_start[case]
                elif case.gate:
                    self._take(gates, case, self._deployment, outcome)
                elif user_test:
                    user_test.enter_context(self._deployment.watch_user_test())
            fault = self.server_fault(suspect=True) if outcome.verdict is Verdict.INVALID else None
        except (Exception, KeyboardInterrupt) as error:  # noqa: BLE001 - our own bugs get a verdict too
            fault = faults.fault_of(error, self.recorder)
            if starting or fault.verdict in (Verdict.CRASHED, Verdict.HUNG, Verdict.CANCELLED):
                self.fault = fault
            else:
                fault = self.server_fault(suspect=fault.verdict is Verdict.INVALID) or fault
        if fault:
            outcome.verdict, outcome.fault, outcome.judgement = fault.verdict, fault, None
            if case.gate and case.gate.timed:
                setattr(outcome, case.kind, None)
        return outcome

    def _preflight(self) -> GateRunner:
        """The checks that take seconds."""
        cell = require_sound(self.entry)
        with self._status.phase("preflight"):
            self._deployment = Deployment(self.entry, self._context, self._interrupts)
            self._deployment.check()
            gates = GateRunner(cell, self._cases, self._context, self._expected)
            try:
                gates.preflight()
            except BaseException:
                gates.close()
                raise
        self._gates = gates
        return gates

    def _start(self, gates: GateRunner) -> None:
        self.recorder.result.quick_check_passed = False
        deployment = self._deployment
        assert deployment
        deployment.prepare()
        gates.warm_up(deployment.weights)

        def meanwhile() -> None:
            gates.poll()
            self._prefetch.start()

        supervisor = deployment.start(meanwhile)
        for case in gates.at_start:
            with self._status.phase("check"):
                try:
                    if outcome := gates.measure_at_start(case, deployment):
                        self._at_start[case] = outcome
                except FaultError as error:
                    raise FaultError(supervisor.settle() or error.fault) from None
        self.recorder.result.quick_check_passed = any(
            case.gate and case.gate.at_start for case in self._at_start
        )
        self._supervisor = supervisor

    def _take(self, gates: GateRunner, case: Case, deployment: Deployment, outcome: Outcome) -> None:
        timed = bool(case.gate and case.gate.timed)
        if timed:
            self._prefetch.stop()
        lock = node_lock.exclusive if timed else node_lock.shared
        site, progress = self._options.site, self._status.progress
        with self._status.phase(case.kind, case.test), lock(site, self.entry.id, progress):
            gates.measure(case, deployment, outcome)
        if timed and self._options.profile and outcome.verdict is not Verdict.INVALID:
            with self._context.working("profile", case.test):
                outcome.profile = gates.profile(case, deployment)

    def _retry(self, outcome: Outcome) -> bool:
        if not self._retries or not faults.worth_retrying(outcome) or faults.is_known(outcome, self._known):
            return False
        assert outcome.fault
        self._retries -= 1
        self._status.say(f"{outcome.verdict}: {outcome.cause}; trying again")
        self._stop(keep=False)
        try:
            self.recorder.retry(outcome, needs=(*KEPT_INPUTS, SCRIPT))
        except FaultError:
            return False
        if outcome.verdict is not Verdict.NODE:
            self._first_crash = self._first_crash or outcome.fault
        self.fault = None
        return True

    def _stop(self, *, keep: bool) -> None:
        deployment, self._supervisor = self._deployment, None
        try:
            self._prefetch.stop()
            if self._gates:
                self._gates.close()
        finally:
            if deployment:
                try:
                    fault = deployment.stop(keep=self._options.keep if keep else None)
                except (Exception, KeyboardInterrupt) as error:  # noqa: BLE001 - a teardown error would double a test
                    fault = faults.fault_of(error, self.recorder)
                self.kept = deployment.kept
                self.recorder.result.shutdown = fault or self.recorder.result.shutdown
