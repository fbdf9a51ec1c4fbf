"""A catalog that cannot be read makes the run red, as no filter can tell that its cells were not meant."""

from collections.abc import Generator, Sequence

import pytest

from servegate.catalog.load import Entry
from servegate.plugin.slot import slot_of
from servegate.reports.text import inert


class Unread:
    def __init__(self, entries: Sequence[Entry]) -> None:
        self._entries = entries

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_collection_modifyitems(self, items: list[pytest.Item]) -> Generator[None, None, None]:
        """Each keeps one test, by which it reaches junit and the results."""
        before = _first_tests(items)
        yield
        left = _first_tests(items)
        items += [item for cell, item in before.items() if cell not in left]

    def pytest_sessionfinish(self, session: pytest.Session) -> None:
        """For a run in which no test takes a cell."""
        if session.exitstatus in (pytest.ExitCode.OK, pytest.ExitCode.NO_TESTS_COLLECTED):
            session.exitstatus = pytest.ExitCode.TESTS_FAILED

    def pytest_terminal_summary(self, terminalreporter: pytest.TerminalReporter) -> None:
        for entry in self._entries:
            terminalreporter.line(
                inert(f"servegate: a catalog cannot be read: {entry.problems[0]}"), red=True
            )


def _first_tests(items: Sequence[pytest.Item]) -> dict[str, pytest.Item]:
    first: dict[str, pytest.Item] = {}
    for item in items:
        if (slot := slot_of(item)) and slot.entry.unread:
            first.setdefault(slot.entry.id, item)
    return first
