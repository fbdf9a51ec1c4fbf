"""Gives each selected cell a record of this run, whether or not the run gets as far as that cell."""

from collections.abc import Iterable, Mapping
from datetime import UTC, datetime

from servegate.catalog.load import Entry
from servegate.errors import InputError
from servegate.lifecycle.options import Options
from servegate.lifecycle.recorder import Recorder
from servegate.lifecycle.repro import command
from servegate.plugin.slot import Planned
from servegate.record.store import read_result
from servegate.record.verdict import Fault
from servegate.reports.stale import clear_stale_mark


class PendingResults:
    def __init__(self, entries: Mapping[str, Entry], options: Options, marked: Iterable[str]) -> None:
        self._marked = list(marked)
        self._entries = entries
        self._options = options
        self._started = datetime.now(UTC)
        self._tests: dict[str, list[Planned]] = {}
        self._unclaimed: set[str] = set()
        """Their folders were in another run's use, or could not be written."""

    def open(self, tests: Iterable[Planned]) -> None:
        for test in tests:
            self._tests.setdefault(test.cell, []).append(test)
        self._unclaimed = {cell for cell in self._tests if not self._recorder(cell).claim()}
        if self._tests and not self._unclaimed:
            self.clear_mark()

    def close(self, reached: set[str], fault: Fault) -> None:
        """`fault` goes to the tests of the cells that were not `reached`."""
        waiting = {cell for cell in self._unclaimed if cell not in reached or not self._is_new(cell)}
        for cell in self._tests.keys() - reached:
            recorder = self._recorder(cell)
            for case in dict.fromkeys(test.case for test in self._tests[cell]):
                outcome = case.outcome(fault.verdict, fault)
                outcome.repro = command(recorder, outcome)
                recorder.result.outcomes.append(outcome)
            recorder.result.finished = datetime.now(UTC)
            if recorder.claim(if_blank=cell not in waiting):
                waiting.discard(cell)
        if self._unclaimed and not waiting:
            self.clear_mark()

    def clear_mark(self) -> None:
        clear_stale_mark(self._options.results, [*self._marked, *self._tests])

    def _is_new(self, cell: str) -> bool:
        try:
            return read_result(self._options.results / cell).started >= self._started
        except InputError:
            return False

    def _recorder(self, cell: str) -> Recorder:
        tests = self._tests[cell]
        planned = list(dict.fromkeys(test.case.test for test in tests))
        recorder = Recorder(self._entries[cell], self._options, planned)
        recorder.result.nodeids = {test.case.test: test.nodeid for test in reversed(tests)}
        return recorder
