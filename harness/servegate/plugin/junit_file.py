"""Looks after the junit file that pytest writes: room for it, and another run that writes it too."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from xml.etree import ElementTree

from servegate.catalog.problem import shown
from servegate.catalog.site import Site
from servegate.lifecycle.recorder import lock_for
from servegate.record.reserve import Reserve
from servegate.reports.earlier import holds_junit, retired

_LOCK_SECONDS = 30


class JunitFile:
    def __init__(self, path: Path, site: Site) -> None:
        """After the earlier file was retired, so that one which appears later is a simultaneous run's."""
        self._path = path
        self._site = site
        self._stuck = holds_junit(path)
        self.reserve = Reserve()
        with suppress(OSError):
            self.reserve.take(next(folder for folder in path.parents if folder.is_dir()))

    @contextmanager
    def written(self, remark: Callable[[str], None]) -> Iterator[None]:
        """Around pytest's writing of it."""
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
            with suppress(OSError):
                retired(self._path).unlink()

    def _suites(self) -> list[ElementTree.Element]:
        with suppress(OSError, ElementTree.ParseError):
            if holds_junit(self._path):
                return list(ElementTree.parse(self._path).iter("testsuite"))
        return []
