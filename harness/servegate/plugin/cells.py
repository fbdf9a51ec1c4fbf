"""Runs the named cells' tests, with one live server at a time in each process."""

import os
import re
from collections.abc import Generator, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from itertools import pairwise
from typing import Any, NoReturn, TextIO

import pytest

from servegate import registry
from servegate.catalog.cell import Cell
from servegate.catalog.load import Catalog, Entry
from servegate.config.options import Options
from servegate.gates.base import ANY_GATE
from servegate.plugin import blame, collection, own_tests, workers
from servegate.plugin.collection import Planned, case_of, nodeids, own_case, param_of, written_checks
from servegate.plugin.live_server import Server
from servegate.progress import Display
from servegate.record.judgement import Judgement
from servegate.record.result import OWN, Outcome
from servegate.record.verdict import OWN_TEST, Fault, Verdict
from servegate.reports.failure import explain
from servegate.reports.properties import properties
from servegate.reports.rows import UNSERVED
from servegate.runner.faults import INTERRUPTED
from servegate.runner.interrupts import Interrupts
from servegate.runner.recorder import Recorder
from servegate.runner.run import CellRun
from servegate.secrets import redact
from servegate.text import hint

_OUTCOME = pytest.StashKey[Outcome]()
_REQUIRED = pytest.StashKey[set[str]]()
"""The checks that a test with a measurement has required so far."""
_SERVED = pytest.StashKey[str]()
"""The address of the server that the test was given."""
_WIDER_SCOPE = re.compile(r"ScopeMismatch: .* function scoped fixture (\w+) with a (\w+) scoped")


class CellsPlugin:
    """Takes each named cell through its tests, and makes pytest's reports say their verdicts."""

    def __init__(
        self, config: pytest.Config, catalog: Catalog, entries: Sequence[Entry], options: Options
    ) -> None:
        self.entries = entries
        self.interrupts = Interrupts(on_first=lambda: workers.interrupt(config))
        self.plan: list[Planned] | None = None
        """The selected tests, once collection has come to its end."""
        self._config = config
        self._filtered = False
        self._options = options
        self._markers = {marker for entry in catalog.entries.values() for marker in entry.markers}
        self._runs: collection.Runs = {}
        self._following: dict[tuple[str, int], pytest.Item] = {}
        self._live: CellRun | None = None
        self._canary_pending: bool = config.option.cell_canary
        self._called_off: Fault | None = None
        # pytest is about to capture these descriptors. A worker's standard output is its line to xdist.
        worker = workers.is_worker(config)
        stream = os.fdopen(os.dup(2 if worker else 1), "w", errors="replace")
        self._display = Display(stream, live=False if worker else None)
        config.add_cleanup(lambda: _close_quietly(stream))

    def parameters(self, metafunc: pytest.Metafunc) -> list[Any]:
        return list(collection.parameters(self.entries, metafunc, self._markers))

    def live_recorder(self) -> Recorder | None:
        return self._live.recorder if self._live else None

    def cell(self, item: pytest.Item) -> Cell:
        run = self._run(item)
        if run.entry.cell is None:
            outcome = run.serve(case_of(item))
            assert isinstance(outcome, Outcome)
            self._end(item, outcome)
        return run.entry.cell

    @contextmanager
    def server(self, item: pytest.Item) -> Iterator[Server]:
        # First, as a measurement waits for the node to be quiet, and may restart the server.
        if case_of(item).gate and (measured := self.measure(item)).fault:
            self._end(item, measured)
        run = self._run(item)
        with ExitStack() as user_test:
            served = run.serve(own_case(item), user_test)
            if isinstance(served, Outcome):
                self._end(item, served)
            item.stash[_SERVED] = served.endpoint.url
            endpoint = served.endpoint
            yield Server(served.cell, endpoint.url, endpoint.model, run.recorder.folder, endpoint.headers)

    def measure(self, item: pytest.Item) -> Outcome:
        case = case_of(item)
        fixtures = dict.fromkeys((*(gate.fixture for gate in registry.gates().values()), ANY_GATE))
        if not (gate := case.gate) or len(fixtures.keys() & getattr(item, "fixturenames", ())) > 1:
            raise pytest.UsageError(
                f"a test takes one of {', '.join(fixtures)}: only one, and as an argument"
            )

        def known(check: str) -> str:
            __tracebackhide__ = True
            if check not in gate.checks:
                raise ValueError(f"{gate.name} has no check {check!r}{hint(str(check), gate.checks)}")
            return check

        # A mistyped name is found before the model loads.
        written = {known(check) for check in written_checks(item)}
        required = item.stash.setdefault(_REQUIRED, set())
        item.stash[_OUTCOME] = outcome = self._run(item).measure(case, written or None)
        if outcome.verdict not in (Verdict.PASSED, Verdict.REGRESSED):
            self._end(item, outcome)
        given = outcome.model_copy()
        given._require = lambda check: required.add(known(check))
        return given

    @pytest.hookimpl(wrapper=True)
    def pytest_sessionstart(self) -> Generator[None, None, None]:
        try:
            return (yield)
        except Exception:
            # The signal has ended a worker that xdist was still starting.
            if self.interrupts.signal:
                raise KeyboardInterrupt from None
            raise

    @pytest.hookimpl(wrapper=True, trylast=True)
    def pytest_collection(self) -> Generator[None, object, object]:
        with self.interrupts.allowed():
            return (yield)

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_collection_modifyitems(self, items: list[pytest.Item]) -> Generator[None, None, None]:
        own_tests.narrow(self._config, items)
        yield
        self._filtered = True

    @pytest.hookimpl(tryfirst=True)
    def pytest_collection_finish(self, session: pytest.Session) -> None:
        option = self._config.option
        first = getattr(option, "failedfirst", False)
        self._runs = collection.group(
            session.items, self.entries, canary=option.cell_canary, failed_first=first
        )
        self._following = {run: self._runs[after][0] for run, after in pairwise(self._runs)}
        # pytest also comes here from a collection that was cut short.
        if self._filtered:
            runs = self._runs.items()
            self.plan = [Planned(i.nodeid, cell, case_of(i)) for (cell, _), items in runs for i in items]
            workers.send_plan(self._config, self.plan)

    @pytest.hookimpl(wrapper=True)
    def pytest_runtestloop(self, session: pytest.Session) -> Generator[None, object, object]:
        try:
            return (yield)
        finally:
            self._close()

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_protocol(self, item: pytest.Item) -> Generator[None, object, object]:
        with self.interrupts.allowed(param_of(item) is None):
            return (yield)

    @pytest.hookimpl(trylast=True)
    def pytest_runtest_logstart(self) -> None:
        if not workers.is_worker(self._config):
            self._display.yield_line()

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_call(self, item: pytest.Item) -> Generator[None, None, None]:
        if param_of(item) is None or (_OUTCOME in item.stash and _SERVED not in item.stash):
            return (yield)
        try:
            with self.interrupts.allowed():
                return (yield)
        except KeyboardInterrupt:
            self._run(item).fault = INTERRUPTED
            pytest.fail("interrupted", pytrace=False)

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_runtest_makereport(
        self, item: pytest.Item, call: pytest.CallInfo[None]
    ) -> Generator[None, pytest.TestReport, pytest.TestReport]:
        report = yield
        if param_of(item) is None or report.when == "teardown" or (report.when == "setup" and report.passed):
            return report
        run = self._run(item)
        item.stash[_OUTCOME] = outcome = _outcome(
            item, report, run, call.excinfo.value if call.excinfo else None
        )
        # A subtest's own skip has no fault, and must not skip the test that goes on after it.
        ours = outcome.fault or outcome.verdict is Verdict.KNOWN_FAILURE
        if outcome.verdict.junit == "skipped" and ours and not report.skipped:
            report.outcome, report.longrepr = "skipped", (str(item.path), 0, _reason(run, outcome))
        elif outcome.verdict.red:
            report.outcome = "failed"
            if report.longrepr is None or not (outcome.fault and outcome.fault.signature == OWN_TEST):
                report.longrepr = explain(run.recorder.result, outcome, run.recorder.folder)
            # `xfail` must not swallow a dirty GPU.
            vars(report).pop("wasxfail", None)
            # Unofficial, and pinned by a test: junit calls a failed set-up an error.
            report.when = "call" if outcome.verdict.junit == "failure" else "setup"
        return report

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_teardown(
        self, item: pytest.Item, nextitem: pytest.Item | None
    ) -> Generator[None, None, None]:
        try:
            return (yield)
        except (Exception, pytest.fail.Exception, BaseExceptionGroup) as error:
            if self._live and _OUTCOME in item.stash:
                item.stash[_OUTCOME] = _after_teardown(item, self._live, error)
            raise
        finally:
            param, following, run = param_of(item), param_of(nextitem), self._live
            if param and run:
                last = following is None or following.run != param.run
                if last:
                    self._close()
                if outcome := item.stash.get(_OUTCOME, None):
                    result = run.recorder.result
                    result = result if last else result.model_copy(update={"shutdown": None})
                    item.user_properties += properties(result, outcome, run.recorder.folder)
                    if outcome.kind == OWN and _SERVED not in item.stash:
                        item.user_properties.append(UNSERVED)

    def _run(self, item: pytest.Item) -> CellRun:
        if self._live is None:
            param = param_of(item)
            assert param
            after = param_of(self._following.get(param.run))
            self._live = CellRun(
                param.entry,
                [case_of(each) for each in self._runs[param.run]],
                self._options,
                display=self._display,
                interrupts=self.interrupts,
                expected=collection.expected_checks(self._runs[param.run]),
                following=after.entry.cell if after and not workers.is_worker(self._config) else None,
            )
            self._live.recorder.result.nodeids = nodeids(self._runs[param.run])
            self._live.fault = INTERRUPTED if self.interrupts.signal else self._called_off
        return self._live

    def _close(self) -> None:
        run, self._live = self._live, None
        if run is None:
            return
        run.close()
        verdicts = [outcome.verdict for outcome in run.recorder.result.outcomes]
        if self._canary_pending and set(verdicts) != {Verdict.SKIPPED}:
            self._canary_pending = False
            if any(verdict.red for verdict in verdicts):
                self._called_off = Fault(
                    verdict=Verdict.CANCELLED, cause=f"the canary {run.entry.id} was red"
                )

    def _end(self, item: pytest.Item, outcome: Outcome) -> NoReturn:
        item.stash[_OUTCOME] = outcome
        if outcome.verdict.junit == "skipped":
            raise pytest.skip.Exception(_reason(self._run(item), outcome), _use_item_location=True)
        pytest.fail(outcome.cause, pytrace=False)


def _outcome(
    item: pytest.Item, report: pytest.TestReport, run: CellRun, error: BaseException | None
) -> Outcome:
    """What the fixtures gave, by the checks that the test required, unless the test itself went wrong."""
    given, case = item.stash.get(_OUTCOME, None), case_of(item)
    measured = given is not None and given.kind != OWN and _REQUIRED in item.stash
    # Each subtest reports too, and one that passed does not speak for the rest.
    if given and not measured and (given.fault or not report.failed):
        return given
    own = (own_case(item) if measured else case).outcome(Verdict.PASSED if report.passed else Verdict.SKIPPED)
    own.seconds = round(report.duration, 3)
    if report.skipped:
        # Not a fault, which would speak of the cell and be red under --cell-strict.
        own.judgement = Judgement(verdict=Verdict.SKIPPED, reason=_why_skipped(report))
    # A test that ended early may not have come to all of its lines.
    checks = {*item.stash.get(_REQUIRED, ()), *(() if report.passed else written_checks(item))}
    outcome = run.measure(case, checks or None) if measured else own
    if (outcome is own or outcome.verdict is Verdict.PASSED) and (fault := _fault(item, report, run, error)):
        outcome = outcome.model_copy(update={"verdict": fault.verdict, "fault": fault})
        outcome.judgement = outcome.judgement if measured else None
    if measured:
        return run.conclude(case, outcome, own, decides=bool(checks))
    run.open()
    return run.record(outcome)


def _why_skipped(report: pytest.TestReport) -> str:
    if hasattr(report, "wasxfail"):
        return ": ".join(filter(None, ("expected to fail", report.wasxfail)))
    said = report.longrepr[2] if isinstance(report.longrepr, tuple) else ""
    return said.removeprefix("Skipped").removeprefix(": ") or "the test gave no reason"


def _fault(
    item: pytest.Item, report: pytest.TestReport, run: CellRun, error: BaseException | None
) -> Fault | None:
    if report.skipped and not hasattr(report, "wasxfail"):
        return None
    if _SERVED in item.stash and report.when == "call":
        run.await_health()
    if _SERVED in item.stash and (fault := run.server_fault(suspect=not report.passed)):
        return fault
    if not report.failed:
        return None
    if run.fault is INTERRUPTED:
        return INTERRUPTED
    crash = getattr(report.longrepr, "reprcrash", None)
    text = crash.message if crash else report.longreprtext
    return _own_fault(item, run, text, error, in_body=report.when == "call")


def _after_teardown(item: pytest.Item, run: CellRun, error: BaseException) -> Outcome:
    """pytest is red when a fixture fails as it ends, so the record must be too."""
    given, outcomes = item.stash[_OUTCOME], run.recorder.result.outcomes
    if given.verdict.red:
        return given
    if given.kind == OWN and given in outcomes:
        outcomes.remove(given)
    fault = _SERVED in item.stash and run.server_fault(suspect=True)
    fault = fault or _own_fault(
        item, run, f"{type(error).__name__} in teardown: {error}", error, in_body=False
    )
    return run.record(own_case(item).outcome(fault.verdict, fault))


def _own_fault(
    item: pytest.Item, run: CellRun, text: str, error: BaseException | None, *, in_body: bool
) -> Fault:
    text = redact(text, run.recorder.secrets)
    cause = (text.strip().splitlines() or ["failed"])[0].removesuffix(" Requesting fixture stack:")[:300]
    if wider := _WIDER_SCOPE.search(cause):
        cause = (
            f'ScopeMismatch: a fixture with scope="{wider[2]}" cannot take `{wider[1]}`; remove that scope'
        )
    asserted = error and in_body and blame.is_assertion(error)
    if asserted or (error and _SERVED in item.stash and blame.is_servers(error, item.stash[_SERVED])):
        return Fault(verdict=Verdict.REGRESSED, cause=cause, signature=OWN_TEST)
    advice = (
        "Fix the test or its fixtures. Only a failed assertion or an error of the server is a regression."
    )
    return Fault(verdict=Verdict.CONFIG, cause=cause, advice=advice, signature=OWN_TEST, deterministic=True)


def _close_quietly(stream: TextIO) -> None:
    with suppress(OSError):
        stream.close()


def _reason(run: CellRun, outcome: Outcome) -> str:
    known = "known failure: " if outcome.verdict is Verdict.KNOWN_FAILURE else ""
    return f"{run.entry.id}: {known}{outcome.cause}"
