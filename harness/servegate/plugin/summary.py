"""The end of a run, in the process that sees every report: table, CI summary and exit status."""

import os
import shlex
from collections.abc import Generator, Sequence
from pathlib import Path

import pytest

from servegate import bundled
from servegate.catalog.load import Catalog, Entry
from servegate.catalog.problem import shown
from servegate.catalog.secrets import secret_values
from servegate.lifecycle.cases import cases_of
from servegate.lifecycle.faults import INTERRUPTED
from servegate.lifecycle.interrupts import Interrupts
from servegate.lifecycle.options import Options
from servegate.plugin import workers
from servegate.record.masking import Masker
from servegate.record.verdict import FaultError, Verdict
from servegate.reports.annotations import annotations
from servegate.reports.markdown import append_summary
from servegate.reports.rows import UNSERVED, Row
from servegate.reports.status import exit_status
from servegate.reports.terminal import table
from servegate.runtimes.orphans import sweep


class Summary:
    def __init__(
        self,
        config: pytest.Config,
        catalog: Catalog,
        entries: Sequence[Entry],
        options: Options,
        interrupts: Interrupts,
    ) -> None:
        self._config = config
        self._catalog = catalog
        self._entries = entries
        self._options = options
        self._interrupts = interrupts
        self._rows: list[Row] = []
        self._planned: dict[str, Entry] = {}
        """By test."""
        self._reported: set[str] = set()
        self._lost_worker = False
        self._remarks: list[str] = []

    def pytest_report_header(self) -> list[str]:
        site = self._options.site.file or "no servegate.toml"
        header = (
            f"servegate: cells from {shown(bundled.CELLS)}; {site}; results in {shown(self._options.results)}"
        )
        return [header, *(f"servegate: {problem}" for problem in self._catalog.problems)]

    def pytest_collection_finish(self, session: pytest.Session) -> None:
        self.pytest_xdist_node_collection_finished([item.nodeid for item in session.items])

    @pytest.hookimpl(optionalhook=True)
    def pytest_xdist_node_collection_finished(self, ids: Sequence[str]) -> None:
        self._planned |= {test: entry for test in ids if (entry := self._entry_of(test))}

    @pytest.hookimpl(optionalhook=True)
    def pytest_testnodedown(self, error: object) -> None:
        if error:
            self._lost_worker = True
            workers.hand_out_no_more(self._config)

    @pytest.hookimpl(optionalhook=True)
    def pytest_handlecrashitem(self, crashitem: str, report: pytest.TestReport) -> None:
        # The scheduler has added "@" and the test's group.
        if test := next((test for test in self._planned if f"{crashitem}@".startswith(f"{test}@")), None):
            report.nodeid = test
            self._cancel(report, "the pytest worker that ran it was killed")

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        facts = {name: str(value) for name, value in report.user_properties}
        if report.when == "teardown":
            self._reported.add(report.nodeid)
            if {"cell", "verdict"} <= facts.keys():
                self._rows.append(Row.from_properties(facts))

    @pytest.hookimpl(wrapper=True, trylast=True)
    def pytest_sessionfinish(self, session: pytest.Session) -> Generator[None, None, None]:
        if self._config.option.collectonly or self._config.option.setupplan:
            return (yield)
        if self._lost_worker or self._interrupts.signal:
            self._clear_up()
        session.exitstatus = self._status(session)
        self._write_ci_summary()
        try:
            yield
        except OSError as error:
            self._remarks.append(f"cannot write the junit file: {error}")
            session.exitstatus = session.exitstatus or pytest.ExitCode.TESTS_FAILED

    def _clear_up(self) -> None:
        """Report the tests that never got their turn, and remove a dead worker's server."""
        for test in [test for test in self._planned if test not in self._reported]:
            report = pytest.TestReport(
                test, (test.partition("::")[0], None, test), {}, "failed", None, "teardown"
            )
            self._cancel(report, "a pytest worker was killed before it ran")
            self._config.hook.pytest_runtest_logreport(report=report)
        try:
            if self._lost_worker:
                sweep(self._remarks.append)
        except FaultError as error:
            self._remarks.append(f"{error}. {error.fault.advice}")

    def _cancel(self, report: pytest.TestReport, loss: str) -> None:
        """`loss` is the cause, unless the run was interrupted."""
        cause = INTERRUPTED.cause if self._interrupts.signal else loss
        entry, option = self._planned[report.nodeid], self._config.option
        named = (
            case for case in cases_of(entry.cell) if f"-{entry.id}-{case.test}-" in _words(report.nodeid)
        )
        # Its folder may still hold an earlier run, which `servegate repro` would repeat instead.
        repro = ["servegate", "run", f"--cell-catalog={shown(entry.file)}", f"--cell={entry.id}"]
        repro += [f"--cell-set={change}" for change in option.cell_set]
        repro += [f"--cell-image={option.cell_image}"] if option.cell_image else []
        facts = {
            "cell": entry.id,
            "verdict": Verdict.CANCELLED.value,
            "gate": "none",
            "image": (entry.cell and entry.cell.image) or "",
            "repro": Masker(secret_values(self._options.site)).command(shlex.join(repro)),
            "test": next((case.test for case in named), report.nodeid),
            "cause": cause,
        }
        report.user_properties = list(facts.items())
        advice = "" if self._interrupts.signal else "; look for the kernel's OOM killer in dmesg"
        report.longrepr = f"{entry.id}: cancelled: {cause}{advice}"
        # junit takes its properties from this phase, and calls its failure an error.
        report.when = "teardown"

    def _status(self, session: pytest.Session) -> int:
        status = session.exitstatus
        if self._interrupts.signal:
            return pytest.ExitCode.INTERRUPTED
        # xdist reports -x as an interruption.
        if self._lost_worker or (
            status == pytest.ExitCode.INTERRUPTED and self._rows and session.testsfailed
        ):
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
        skipped = [row for row in self._rows if row.verdict is Verdict.SKIPPED]
        # Tests that only read a cell's definition do not make up for those that were skipped.
        return bool(skipped) and all(row in skipped or UNSERVED in row.facts.items() for row in self._rows)

    def _write_ci_summary(self) -> None:
        cells = list(dict.fromkeys(entry.id for entry in self._planned.values()))
        if cells and (path := os.environ.get("GITHUB_STEP_SUMMARY")):
            try:
                append_summary(Path(path), self._rows, planned=cells)
            except OSError as error:
                self._remarks.append(f"cannot write the CI summary to {path}: {error.strerror}")

    def pytest_terminal_summary(
        self, terminalreporter: pytest.TerminalReporter, config: pytest.Config
    ) -> None:
        if self._rows:
            terminalreporter.section("servegate")
            terminalreporter.line(table(self._rows, config.get_terminal_writer().fullwidth))
        for remark in self._remarks:
            terminalreporter.line(f"servegate: {remark}", yellow=True)
        for line in annotations(self._rows) if os.environ.get("GITHUB_ACTIONS") == "true" else ():
            terminalreporter.line(line)

    def _entry_of(self, nodeid: str) -> Entry | None:
        """xdist's controller knows a test only by its id."""
        return next((entry for entry in self._entries if f"-{entry.id}-" in _words(nodeid)), None)


def _words(nodeid: str) -> str:
    return f"-{nodeid.partition('[')[2].rpartition(']')[0]}-"
