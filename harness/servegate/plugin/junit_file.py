"""Looks after the junit file that pytest writes: room for it, and another run that writes it too."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from xml.etree import ElementTree

from servegate.catalog.problem import shown
from servegate.catalog.site import Site
from servegate.errors import InputError
from servegate.lifecycle.recorder import lock_for
from servegate.record.disk_reserve import DiskReserve
from servegate.reports.rows import FOREIGN, rows_from_junit
from servegate.reports.stale import backup_path, holds_junit
from servegate.reports.text import printable

_LOCK_SECONDS = 30


class JunitFile:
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
