"""One cell's run: one server, shared by all its tests."""

import time
from collections.abc import Sequence
from contextlib import ExitStack, suppress

from servegate.backends.registry import backend_for
from servegate.catalog.cell import Cell
from servegate.catalog.load import Entry
from servegate.config.options import Options
from servegate.gates import judgement as required
from servegate.gates.accuracy.task_files import FOLDER as TASKS
from servegate.gates.base import Case
from servegate.gates.quick_check.questions import quick_check
from servegate.node import node_lock
from servegate.node.gpu_fit import detect, fit
from servegate.node.gpus import GpuSource, NoGpus
from servegate.node.host import check_host
from servegate.node.preflight import PreflightCheck
from servegate.progress import Display, Status
from servegate.record.judgement import Judgement
from servegate.record.result import Outcome
from servegate.record.verdict import Fault, FaultError, Verdict, fault_error
from servegate.runner import faults
from servegate.runner.bench import Bench
from servegate.runner.deployment import Deployment
from servegate.runner.interrupts import Interrupts
from servegate.runner.prefetch import Prefetch
from servegate.runner.preflight import require, require_sound
from servegate.runner.recorder import Recorder
from servegate.runner.repro import BASELINE, SCRIPT, command
from servegate.runner.supplies import Supplier, Supplies
from servegate.runtimes.docker.overlay import FOLDER as OVERLAY
from servegate.serving.supervisor import Supervisor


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
    ) -> None:
        self.entry = entry
        self.recorder = Recorder(entry, options, list(dict.fromkeys(case.test for case in cases)))
        self.fault: Fault | None = None
        """What ended the cell. Its remaining tests end at once with the same cause."""
        self.kept = False
        """Whether `close` left the server up."""
        self._cases = cases
        self._options = options
        self._interrupts = interrupts
        self._status = Status(entry.id, display, self.recorder.result.phases)
        self._prefetch = Prefetch(following, options)
        self._known = entry.cell.known_failure if entry.cell else None
        self._measured: dict[Case, Outcome] = {}
        self._retries = options.retries
        self._first_crash: Fault | None = None
        self._source: GpuSource = NoGpus()
        self._bench: Bench | None = None
        self._supplies: Supplies | None = None
        self._deployment: Deployment | None = None
        self._supervisor: Supervisor | None = None

    def open(self) -> None:
        """Take the cell's folder for a test that needs no server."""
        with suppress(FaultError):
            self.recorder.open(self._status.progress)

    def measure(self, case: Case) -> Outcome:
        """Once, however many tests ask for it."""
        if case not in self._measured:
            began = time.monotonic()
            outcome = self._with_retries(case)
            outcome.seconds = round(time.monotonic() - began, 3)
            if self._bench:
                self._bench.done(case)
            self._measured[case] = self.record(outcome)
        return self._measured[case]

    def serve(self, case: Case, loan: ExitStack | None = None) -> Supervisor | Outcome:
        """The live server, or the recorded reason why there is none. A test has it until `loan` ends."""
        outcome = self._with_retries(case, loan)
        return self._supervisor if self._supervisor and not outcome.fault else self.record(outcome)

    def server_fault(self, *, suspect: bool) -> Fault | None:
        """`suspect`: requests have failed, so wait a moment to learn whether the server is dying."""
        if self._supervisor and not self.fault:
            self.fault = self._supervisor.settle() if suspect else self._supervisor.fault()
        return self.fault

    def record(self, outcome: Outcome) -> Outcome:
        if outcome.verdict is Verdict.PASSED and self._first_crash:
            outcome.verdict, outcome.fault = Verdict.FLAKY, faults.flaky(self._first_crash)
        elif faults.is_known(outcome, self._known):
            outcome.verdict = Verdict.KNOWN_FAILURE
        elif outcome.verdict is Verdict.SKIPPED and outcome.fault and self._options.strict:
            outcome.verdict = Verdict.NODE
            outcome.fault = outcome.fault.model_copy(update={"verdict": Verdict.NODE})
        elif self._options.require_gate and outcome.verdict is Verdict.PASSED and outcome.judgement:
            outcome.fault = required.found(outcome.judgement)
            outcome.verdict = outcome.fault.verdict if outcome.fault else outcome.verdict
        self._first_crash = None
        outcome.repro = outcome.repro or command(self.recorder, outcome)
        return self.recorder.add(outcome)

    def close(self) -> None:
        result, known = self.recorder.result, self._known
        try:
            self._stop(keep=not self._interrupts.signal)
        finally:
            if known and result.outcomes and all(o.verdict is Verdict.PASSED for o in result.outcomes):
                text = f"The known failure ({known.verdict}: {known.signature}) no longer occurs."
                self._status.say(text)
                self.recorder.note(text)
            self.recorder.close()

    def _with_retries(self, case: Case, loan: ExitStack | None = None) -> Outcome:
        while self._retry(outcome := self._attempt(case, loan)):
            pass
        return outcome

    def _attempt(self, case: Case, loan: ExitStack | None) -> Outcome:
        outcome = case.outcome(Verdict.PASSED)
        starting = True
        try:
            with self._interrupts.allowed(self.fault is None):
                with self._status.phase("wait"):
                    self.recorder.open(self._status.progress)
                if fault := self.server_fault(suspect=False):
                    raise FaultError(fault)
                bench = self._checked()
                if left_out := bench.left_out.get(case):
                    return case.outcome(left_out.verdict, left_out)
                supervisor = self._supervisor or self._start(bench)
                starting = False
                if case.kind == "quick_check":
                    outcome.judgement = self._quick_check_judgement()
                elif case.kind != "custom":
                    self._take(bench, case, supervisor, outcome)
                elif loan and self._deployment:
                    loan.enter_context(self._deployment.lent())
            fault = self.server_fault(suspect=True) if outcome.verdict is Verdict.INVALID else None
        except (Exception, KeyboardInterrupt) as error:  # noqa: BLE001 - our own bugs get a verdict too
            fault = faults.fault_of(error, self.recorder)
            if starting or fault.verdict in (Verdict.CRASHED, Verdict.HUNG, Verdict.CANCELLED):
                self.fault = fault
            else:
                fault = self.server_fault(suspect=fault.verdict is Verdict.INVALID) or fault
        if fault:
            outcome.verdict, outcome.fault = fault.verdict, fault
            outcome.judgement = outcome.perf = None
        return outcome

    def _checked(self) -> Bench:
        """The checks that take seconds."""
        if self._bench:
            return self._bench
        cell, options = require_sound(self.entry), self._options
        bench = Bench(cell, self._cases, options, self.recorder, self._status)
        try:
            with self._status.phase("preflight"):
                if not options.url:
                    self._source = detect(options.site)
                    require([fit(cell, self._source, options.site)], self.recorder.note)
                    require(self._host_findings(cell), self.recorder.note)
                bench.check_inputs()
        except BaseException:
            bench.close()
            raise
        self._bench = bench
        return bench

    def _host_findings(self, cell: Cell) -> list[PreflightCheck]:
        site, runtime = self._options.site, self._options.runtime or cell.runtime
        return check_host(
            cell, self._source, site, results=self.recorder.folder, allocation=None, runtime=runtime
        )

    def _start(self, bench: Bench) -> Supervisor:
        cell, options = self.entry.cell, self._options
        assert cell
        self.recorder.result.quick_check_passed = False
        self._deployment = Deployment(
            cell, options, self.recorder, self._status, self._source, self._interrupts
        )
        if options.url:
            bench.get_ready([])
            supervisor = self._deployment.attach(options.url, bench.check)
        else:
            self._supplies = self._supplies or self._supply(cell, self._deployment)
            bench.get_ready(self._supplies.weights)

            def meanwhile() -> None:
                bench.check()
                self._prefetch.start()

            supervisor = self._deployment.start(self._supplies, meanwhile)
        # Under a forced acceptance length the answers mean nothing.
        if cell.quick_check and not self.recorder.result.used.forced_acceptance:
            with self._status.phase("check"), supervisor.watch(self._status.progress) as watch:
                try:
                    for note in quick_check(supervisor.endpoint, backend_for(cell).requested(cell), watch):
                        self.recorder.note(note)
                except FaultError as error:
                    raise FaultError(supervisor.settle() or error.fault) from None
            self.recorder.result.quick_check_passed = True
        self._supervisor = supervisor
        return supervisor

    def _quick_check_judgement(self) -> Judgement:
        """It ran as the server started, and a failure would have ended that."""
        if not self.recorder.result.quick_check_passed:
            raise fault_error(Verdict.SKIPPED, "under a forced acceptance length no answer can be checked")
        return Judgement(verdict=Verdict.PASSED, gate="threshold", reason="the server started and answered")

    def _supply(self, cell: Cell, deployment: Deployment) -> Supplies:
        supplier = Supplier(cell, self._options, self.recorder, self._status)
        with self._status.phase("preflight"):
            supplier.check_weights()
        supplies = supplier.fetch_engine()
        require_sound(self.entry, supplies.image.env if supplies.image else {})
        if supplies.can_rehearse(cell):
            supplies.weights = supplier.fetch_weights(small=True)
            rehearsal = deployment.rehearse(supplies)
            self.recorder.result.used.components = rehearsal.components
            for note in rehearsal.notes:
                self.recorder.note(note)
            if rehearsal.fault:
                raise FaultError(rehearsal.fault)
        if not (supplies.weights and all(each.whole for each in supplies.weights)):
            supplies.weights = supplier.fetch_weights()
        return supplies

    def _take(self, bench: Bench, case: Case, supervisor: Supervisor, outcome: Outcome) -> None:
        site, progress = self._options.site, self._status.progress
        timed = case.kind == "perf"
        if timed:
            self._prefetch.stop()
        with (
            self._status.phase(case.kind, case.test),
            (node_lock.exclusive if timed else node_lock.shared)(site, progress),
        ):
            bench.measure(case, supervisor, outcome)
        if timed and self._options.profile and outcome.verdict is not Verdict.INVALID:
            with self._status.phase("profile", case.test), node_lock.shared(site, progress):
                assert self._deployment
                bench.profile(case, supervisor, outcome, self._deployment.reclaim_profiles)

    def _retry(self, outcome: Outcome) -> bool:
        if not self._retries or not faults.worth_retrying(outcome) or faults.is_known(outcome, self._known):
            return False
        assert outcome.fault
        self._retries -= 1
        self._status.say(f"{outcome.verdict}: {outcome.cause}; trying again")
        self._stop(keep=False)
        try:
            self.recorder.retry(outcome, needs=(BASELINE, OVERLAY, SCRIPT, TASKS))
        except FaultError:
            return False
        if outcome.verdict is not Verdict.NODE:
            self._first_crash = self._first_crash or outcome.fault
        self.fault = None
        return True

    def _stop(self, *, keep: bool) -> None:
        deployment, self._deployment, self._supervisor = self._deployment, None, None
        try:
            self._prefetch.stop()
            if self._bench:
                self._bench.close()
        finally:
            if deployment:
                try:
                    fault = deployment.stop(keep=self._options.keep if keep else None)
                except (Exception, KeyboardInterrupt) as error:  # noqa: BLE001 - a teardown error would double a test
                    fault = faults.fault_of(error, self.recorder)
                self.kept = deployment.kept
                self.recorder.result.shutdown = fault or self.recorder.result.shutdown
