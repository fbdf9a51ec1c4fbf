"""The end of a run, in the process that sees every report: table, CI summary and exit status."""

import os
import shlex
from collections.abc import Generator, Sequence
from contextlib import nullcontext, suppress
from dataclasses import dataclass
from pathlib import Path

import pytest

from servegate import bundled
from servegate.catalog.load import Catalog, Entry
from servegate.config.options import Options
from servegate.plugin import workers
from servegate.plugin.cells import CellsPlugin
from servegate.plugin.collection import Planned
from servegate.plugin.result_files import JunitFile, PendingResults
from servegate.record.masking import Masker
from servegate.record.verdict import Fault, FaultError, Verdict
from servegate.reports.ci import annotations, append_summary
from servegate.reports.rows import Row, shipped_nodeid
from servegate.reports.status import exit_status, measured_any
from servegate.reports.terminal import table
from servegate.runner.faults import INTERRUPTED
from servegate.runner.selection import Chosen
from servegate.runtimes.orphans import sweep
from servegate.secrets import secret_values
from servegate.text import printable, shown


@dataclass(eq=False)
class Header:
    """Says at the top of a run where its cells, its site file and its results are."""

    catalog: Catalog
    named: Sequence[Entry]
    options: Options

    def pytest_sessionstart(self, session: pytest.Session) -> None:
        reporter = session.config.pluginmanager.get_plugin("terminalreporter")
        if reporter and session.config.inipath == bundled.PYTEST_INI:
            # The files of the shipped tests are deep in the install, and tell a user nothing.
            reporter.showfspath = False

    def pytest_report_header(self) -> list[str]:
        site = self.options.site.file or "no servegate.toml"
        files = (bundled.CELLS if each.is_shipped else each.file for each in self.named)
        catalogs = printable(", ".join(map(shown, dict.fromkeys(files))), 300)
        header = f"cells from {catalogs}; {site}; results in {shown(self.options.results)}"
        return [f"servegate: {line}" for line in (header, *self.catalog.problems, *self.catalog.ignored)]


class SummaryPlugin:
    """Accounts for every selected test, and ends the run."""

    def __init__(
        self,
        config: pytest.Config,
        cells: CellsPlugin,
        expected: Chosen,
        options: Options,
        junit: Path | None,
    ) -> None:
        """`expected` stands in for the selection where collection does not come to its end."""
        self._config = config
        self._cells = cells
        self._entries = {entry.id: entry for entry in cells.entries}
        self._expected = expected
        self._options = options
        self._interrupts = cells.interrupts
        self._pending = PendingResults(self._entries, options, (entry.id for entry, _ in expected))
        self._junit = JunitFile(junit, options.site) if junit else None
        self._rows: list[Row] = []
        self._planned: dict[str, Planned] = {}
        """By node id."""
        self._opened = False
        self._under_way: dict[str, pytest.TestReport] = {}
        self._reported: set[str] = set()
        self._lost_worker = False
        self._remarks: list[str] = []
        if self._junit:
            config.add_cleanup(self._junit.reserve.release)

    @pytest.hookimpl(optionalhook=True)
    def pytest_configure_node(self, node: object) -> None:
        workers.ask_for_plan(node, lambda plan: setattr(self._cells, "plan", plan))

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_collection(self) -> Generator[None, object, object]:
        collected = yield
        self._open(self._cells.plan)
        return collected

    @pytest.hookimpl(optionalhook=True)
    def pytest_xdist_node_collection_finished(self) -> None:
        self._open(self._cells.plan)

    def pytest_unconfigure(self) -> None:
        """pytest does not finish a session that was interrupted as it started."""
        if self._interrupts.signal and not self._opened:
            self._open(self._expected_plan())
            self._pending.close(set(), INTERRUPTED)

    def _expected_plan(self) -> list[Planned]:
        only = self._config.option.cell_test
        return [
            Planned(nodeid, entry.id, case)
            for entry, cases in self._expected
            for case in cases
            if (not only or case.test in only) and (nodeid := shipped_nodeid(case.kind, entry.id, case.test))
        ]

    def _open(self, plan: list[Planned] | None) -> None:
        if plan is not None and not self._opened:
            self._opened = True
            self._planned = {test.nodeid: test for test in plan}
            self._pending.open(plan)

    @pytest.hookimpl(optionalhook=True)
    def pytest_testnodedown(self, error: object) -> None:
        if error:
            self._lost_worker = True
            workers.hand_out_no_more(self._config)

    @pytest.hookimpl(optionalhook=True)
    def pytest_handlecrashitem(self, crashitem: str, report: pytest.TestReport) -> None:
        # The scheduler has added "@" and the test's group.
        test = crashitem if crashitem in self._planned else crashitem.rpartition("@")[0]
        if test in self._planned:
            report.nodeid = test
            self._cancel(report, self._loss("the pytest worker that ran it was killed"))

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        facts = {name: str(value) for name, value in report.user_properties}
        if report.when != "teardown":
            self._under_way[report.nodeid] = report
            return
        self._under_way.pop(report.nodeid, None)
        self._reported.add(report.nodeid)
        if {"cell", "verdict"} <= facts.keys():
            self._rows.append(Row.from_properties(facts))

    @pytest.hookimpl(tryfirst=True)
    def pytest_keyboard_interrupt(self) -> None:
        self._interrupts.shielded = True

    @pytest.hookimpl(wrapper=True, trylast=True)
    def pytest_sessionfinish(self, session: pytest.Session) -> Generator[None, None, None]:
        self._interrupts.shielded = True
        # xdist reports -x as an interruption.
        if session.exitstatus == pytest.ExitCode.INTERRUPTED and self._rows and session.testsfailed:
            session.exitstatus = pytest.ExitCode.TESTS_FAILED
        self._account_for_the_rest(session)
        session.exitstatus = self._status(session)
        if session.exitstatus == pytest.ExitCode.OK:
            self._pending.clear_mark()
        cells = list(dict.fromkeys(test.cell for test in self._planned.values()))
        self._write_ci_summary(cells)
        try:
            with self._junit.written(cells, self._remarks.append) if self._junit else nullcontext():
                yield
        except OSError as error:
            self._remarks.append(f"cannot write the junit file: {error}")
            session.exitstatus = session.exitstatus or pytest.ExitCode.TESTS_FAILED
        if self._lost_worker or (self._interrupts.signal and workers.is_controller(self._config)):
            self._remove_servers()

    def _account_for_the_rest(self, session: pytest.Session) -> None:
        """Report and record the tests that never got their turn."""
        self._open(self._cells.plan)
        self._open(self._expected_plan())
        reached = {test.cell for test in self._planned.values() if test.nodeid in self._reported}
        cause = self._loss(self._why_not(session))
        self._pending.close(reached, Fault(verdict=Verdict.CANCELLED, cause=cause))
        # --stepwise would go on from the last of these, and after -x the table is enough to list them.
        left_out = ["session", "stepwiseplugin"]
        left_out += [] if self._lost_worker or self._interrupts.signal else ["terminalreporter"]
        plugins = self._config.pluginmanager
        log = plugins.subset_hook_caller(
            "pytest_runtest_logreport", [plugin for name in left_out if (plugin := plugins.get_plugin(name))]
        )
        for test in [test for test in self._planned if test not in self._reported]:
            report = pytest.TestReport(
                test, (test.partition("::")[0], None, test), {}, "failed", None, "teardown"
            )
            self._cancel(report, cause)
            log(report=report)

    def _why_not(self, session: pytest.Session) -> str:
        if self._lost_worker:
            return "a pytest worker was killed before it ran"
        if self._cells.plan is None or (session.testsfailed and not self._reported):
            return "pytest could not collect the tests"
        if session.testsfailed:
            return "the run stopped early, after a red test"
        return "the run ended before this test"

    def _loss(self, cause: str) -> str:
        return INTERRUPTED.cause if self._interrupts.signal else cause

    def _remove_servers(self) -> None:
        """Those of workers that died."""
        try:
            with suppress(KeyboardInterrupt):
                self._interrupts.shielded = False
                sweep(self._options.site, self._remarks.append)
        except FaultError as error:
            self._remarks.append(f"{error}. {error.fault.advice}")
        finally:
            self._interrupts.shielded = True

    def _cancel(self, report: pytest.TestReport, cause: str) -> None:
        test, option = self._planned[report.nodeid], self._config.option
        entry = self._entries[test.cell]
        repro = ["servegate", "run", f"--cell-catalog={shown(entry.file)}", f"--cell={entry.id}"]
        repro += [f"--cell-set={change}" for change in option.cell_set]
        repro += [f"--cell-image={option.cell_image}"] if option.cell_image else []
        facts = {
            "cell": entry.id,
            "verdict": Verdict.CANCELLED.value,
            "gate": "none",
            "image": (entry.cell and entry.cell.image) or "",
            "repro": Masker(secret_values(self._options.site)).command(shlex.join(repro)),
            "test": test.case.test,
            "cause": cause,
        }
        report.user_properties = list(facts.items())
        killed = self._lost_worker and not self._interrupts.signal
        advice = "; look for the kernel's OOM killer in dmesg" if killed else ""
        report.longrepr = f"{entry.id}: cancelled: {cause}{advice}"
        # junit takes its properties from this phase, and calls its failure an error.
        report.when = "teardown"
        if begun := self._under_way.get(report.nodeid):
            # junit has a testcase open under that worker's name, and a second failure would add one.
            vars(report).update({name: value for name, value in vars(begun).items() if name == "node"})
            report.outcome = "passed" if begun.failed else "failed"

    def _status(self, session: pytest.Session) -> int:
        status = session.exitstatus
        if self._interrupts.signal:
            return pytest.ExitCode.INTERRUPTED
        if self._lost_worker:
            return pytest.ExitCode.TESTS_FAILED
        if status != pytest.ExitCode.OK:
            return status
        if self._measured_nothing():
            self._remarks.append("cells were selected and none was measured")
            return pytest.ExitCode.TESTS_FAILED
        return exit_status(self._rows) if self._planned else status

    def _measured_nothing(self) -> bool:
        if not self._planned:
            # -m may mean a user's own `smoke`, and a filter may have left only other tests on purpose.
            option = self._config.option
            return bool(option.cell) and not (
                option.markexpr or option.keyword or getattr(option, "lf", False)
            )
        return bool(self._rows) and not measured_any(self._rows)

    def _write_ci_summary(self, cells: list[str]) -> None:
        if cells and (path := os.environ.get("GITHUB_STEP_SUMMARY")):
            try:
                append_summary(Path(path), self._rows, planned=cells)
            except OSError as error:
                self._remarks.append(f"cannot write the CI summary to {path}: {error.strerror}")

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_terminal_summary(
        self, terminalreporter: pytest.TerminalReporter, config: pytest.Config
    ) -> Generator[None, None, None]:
        """After pytest's own summaries, so that a run ends with the table."""
        yield
        if self._rows:
            terminalreporter.section("servegate")
            terminalreporter.line(table(self._rows, config.get_terminal_writer().fullwidth))
        for remark in self._remarks:
            terminalreporter.line(f"servegate: {remark}", yellow=True)
        for line in annotations(self._rows) if os.environ.get("GITHUB_ACTIONS") == "true" else ():
            terminalreporter.line(line)
