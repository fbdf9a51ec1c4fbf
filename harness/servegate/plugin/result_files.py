"""Makes sure that the results folder and the junit file tell of this run, however it ends."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from datetime import UTC, datetime
from pathlib import Path
from xml.etree import ElementTree

from servegate.catalog.load import Entry
from servegate.config.options import Options
from servegate.config.site import Site
from servegate.errors import InputError
from servegate.plugin.collection import Planned
from servegate.record.store import DiskReserve, read_result
from servegate.record.verdict import Fault
from servegate.reports.junit import rows_from_junit
from servegate.reports.rows import FOREIGN
from servegate.reports.stale import backup_path, clear_stale_mark, holds_junit
from servegate.runner.recorder import Recorder, lock_for
from servegate.runner.repro import command
from servegate.text import printable, shown

_LOCK_SECONDS = 30


class PendingResults:
    """Gives each selected cell a record at once, so that no earlier result passes for this run's."""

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


class JunitFile:
    """Keeps room for the junit file, and merges it with one that another run writes meanwhile."""

    def __init__(self, path: Path, site: Site) -> None:
        """After the earlier file was moved away, so that one which appears later is a simultaneous run's."""
        self._path = path
        self._site = site
        self._stuck = holds_junit(path)
        self.reserve = DiskReserve()
        with suppress(OSError):
            self.reserve.take(next(folder for folder in path.parents if folder.is_dir()))

    @contextmanager
    def written(self, cells: Sequence[str], remark: Callable[[str], None]) -> Iterator[None]:
        """Around pytest's writing of it, for a run of these cells."""
        with ExitStack() as stack:
            with suppress(OSError):
                stack.enter_context(lock_for(self._path, self._site).acquire(timeout=_LOCK_SECONDS))
            others = [] if self._stuck else self._suites()
            self.reserve.release()
            yield
            if others and (own := self._suites()):
                root = ElementTree.Element("testsuites", name="pytest tests")
                root.extend([*others, *own])
                ElementTree.ElementTree(root).write(self._path, encoding="utf-8", xml_declaration=True)
                remark(f"another run wrote {shown(self._path)} meanwhile, so it holds the tests of both")
            if lost := sorted(self._earlier_red().difference(cells)):
                remark(
                    f"{shown(self._path)} replaces another run's, with red cells that this run did not "
                    f"select: {printable(', '.join(lost), 300)}; to keep both, give --junitxml"
                )
            with suppress(OSError):
                backup_path(self._path).unlink()

    def _earlier_red(self) -> set[str]:
        """Also of a run that was launched beside this one, and ended while this one was starting."""
        with suppress(InputError):
            rows = rows_from_junit(backup_path(self._path))
            return {row.cell for row in rows if row.red and row["kind"] != FOREIGN}
        return set()

    def _suites(self) -> list[ElementTree.Element]:
        with suppress(OSError, ElementTree.ParseError):
            if holds_junit(self._path):
                return list(ElementTree.parse(self._path).iter("testsuite"))
        return []
