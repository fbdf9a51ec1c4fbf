"""The end of a run, in the process that sees every report: table, CI summary and exit status."""

import os
from collections.abc import Sequence
from pathlib import Path

import pytest

from servegate import bundled
from servegate.catalog.load import Catalog, Entry
from servegate.lifecycle.interrupts import Interrupts
from servegate.lifecycle.options import Options
from servegate.lifecycle.repro import shown
from servegate.record.verdict import Verdict
from servegate.reports.annotations import annotations
from servegate.reports.markdown import append_summary
from servegate.reports.rows import Row
from servegate.reports.status import exit_status
from servegate.reports.terminal import table
from servegate.runtimes.orphans import sweep


class Summary:
    def __init__(self, catalog: Catalog, entries: Sequence[Entry], options: Options, interrupts: Interrupts):
        self._catalog = catalog
        self._entries = entries
        self._options = options
        self._interrupts = interrupts
        self._rows: list[Row] = []
        self._planned: dict[str, None] = {}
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
        self._planned |= dict.fromkeys(filter(None, map(self._cell_of, ids)))

    @pytest.hookimpl(optionalhook=True)
    def pytest_handlecrashitem(self, crashitem: str, report: pytest.TestReport) -> None:
        self._lost_worker = True
        if cell := self._cell_of(crashitem):
            cause = "the pytest worker that ran it was killed"
            test = crashitem.rpartition(f"{cell}-")[2].partition("]")[0]
            repro = f"servegate repro {shown(self._options.results / cell)}"
            facts = {
                "cell": cell,
                "verdict": Verdict.CANCELLED.value,
                "gate": "none",
                "image": "",
                "repro": repro,
            }
            report.user_properties = [*facts.items(), ("test", test), ("cause", cause)]
            report.longrepr = f"{cell}: cancelled: {cause}; look for the kernel's OOM killer in dmesg"
            # junit takes its properties from this phase, and calls its failure an error.
            report.when = "teardown"

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        facts = {name: str(value) for name, value in report.user_properties}
        if report.when == "teardown" and {"cell", "verdict"} <= facts.keys():
            self._rows.append(Row.from_properties(facts))

    @pytest.hookimpl(trylast=True)
    def pytest_sessionfinish(self, session: pytest.Session) -> None:
        if self._lost_worker:
            sweep(self._remarks.append, containers=True)
        if session.config.option.collectonly or session.config.option.setupplan or not self._planned:
            return
        if self._interrupts.signal:
            session.exitstatus = pytest.ExitCode.INTERRUPTED
        elif session.exitstatus == pytest.ExitCode.OK:
            session.exitstatus = exit_status(self._rows)
        elif session.exitstatus == pytest.ExitCode.INTERRUPTED and session.testsfailed:
            # xdist reports -x as an interruption.
            session.exitstatus = pytest.ExitCode.TESTS_FAILED
        if path := os.environ.get("GITHUB_STEP_SUMMARY"):
            try:
                append_summary(Path(path), self._rows, planned=list(self._planned))
            except OSError as error:
                self._remarks.append(f"cannot write the CI summary to {path}: {error.strerror}")

    def pytest_terminal_summary(
        self, terminalreporter: pytest.TerminalReporter, config: pytest.Config
    ) -> None:
        if self._rows:
            terminalreporter.section("servegate")
            terminalreporter.line(table(self._rows, config.get_terminal_writer().fullwidth))
        if self._rows and all(row.verdict is Verdict.SKIPPED for row in self._rows):
            self._remarks.append("cells were selected and none was measured")
        for remark in self._remarks:
            terminalreporter.line(f"servegate: {remark}", yellow=True)
        for line in annotations(self._rows) if os.environ.get("GITHUB_ACTIONS") == "true" else ():
            terminalreporter.line(line)

    def _cell_of(self, nodeid: str) -> str | None:
        """Only for tests that have not reported, as a report names its cell itself."""
        words = f"-{nodeid.partition('[')[2].rpartition(']')[0]}-"
        return next((entry.id for entry in self._entries if f"-{entry.id}-" in words), None)
