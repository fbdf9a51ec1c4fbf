"""Gives each test its cells, and orders the tests so that each server starts once."""

from __future__ import annotations

import ast
import inspect
import math
import os
import textwrap
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cache
from typing import Any, NamedTuple

import pytest

from servegate import bundled, registry
from servegate.catalog.load import Entry
from servegate.gates.base import ANY_GATE, Case, cases_of
from servegate.plugin.fixtures import PARAMETER
from servegate.record.result import OWN
from servegate.runner.planning import cost
from servegate.text import inert

_OWN_SECONDS = 30
"""A round guess, which docs/ci.md states."""


@dataclass(frozen=True, eq=False)
class CellParam:
    """The parameter that ties a pytest item to its cell."""

    entry: Entry = field(repr=False)
    case: Case | None
    """None for a user's own test."""
    repeat: int

    @property
    def run(self) -> tuple[str, int]:
        """The items that share this share a server."""
        return self.entry.id, self.repeat

    @property
    def name(self) -> str:
        return f"{self.entry.id}-{self.case.test}" if self.case else self.entry.id


class Planned(NamedTuple):
    """A selected test, for a process that may not have its item."""

    nodeid: str
    cell: str
    case: Case


def param_of(item: pytest.Item | None) -> CellParam | None:
    param = item.callspec.params.get(PARAMETER) if item and hasattr(item, "callspec") else None
    return param if isinstance(param, CellParam) else None


def case_of(item: pytest.Item) -> Case:
    param = param_of(item)
    return param.case if param and param.case else own_case(item)


def nodeids(items: Iterable[pytest.Item]) -> dict[str, str]:
    """By each name that a record may give them. A shared measurement goes by its first test."""
    found: dict[str, str] = {}
    for item in items:
        found.setdefault(case_of(item).test, item.nodeid)
        if not is_shipped(item):
            found[own_case(item).test] = item.nodeid
    return found


def is_shipped(item: pytest.Item) -> bool:
    return any(map(item.path.is_relative_to, bundled.TESTS))


def written_checks(item: pytest.Item) -> frozenset[str]:
    """The checks that the test's own lines require, which are known before its server starts."""
    gate, function = case_of(item).gate, getattr(item, "function", None)
    return _required_in(function, gate.fixture) if gate and function else frozenset()


@cache
def _required_in(function: Callable[..., object], fixture: str) -> frozenset[str]:
    found = set()
    with suppress(OSError, SyntaxError, TypeError):
        for node in ast.walk(ast.parse(textwrap.dedent(inspect.getsource(function)))):
            match node:
                case ast.Call(ast.Attribute(ast.Name(name), "require"), words, keywords) if name == fixture:
                    argument = next(iter([*words, *(keyword.value for keyword in keywords)]), None)
                    # One that is worked out as the test runs could be any.
                    if not (isinstance(argument, ast.Constant) and isinstance(argument.value, str)):
                        return frozenset()
                    found.add(argument.value)
    return frozenset(found)


def expected_checks(items: Iterable[pytest.Item]) -> dict[Case, frozenset[str]]:
    """For each case with a test that drops a check: those that none of its tests drops."""
    expected: dict[Case, frozenset[str]] = {}
    for item in filter(_lenient, items):
        checks = written_checks(item)
        expected[case_of(item)] = expected.get(case_of(item), checks) & checks
    return expected


def _lenient(item: pytest.Item) -> bool:
    """It runs after the tests that share its measurement, as the first of them gives that its verdict."""
    gate, checks = case_of(item).gate, written_checks(item)
    return bool(gate and checks and not checks >= set(gate.checks))


def own_case(item: pytest.Item) -> Case:
    """Named as pytest would take it here. A node id starts at the rootdir, and outside it lacks the file."""
    file = os.path.relpath(item.path, item.config.invocation_params.dir)
    name = item.nodeid.partition("::")[2]
    if param := param_of(item):
        # Each run of --cell-repeat is of the same test.
        name = name.replace(f"{param.name}-run{param.repeat + 1}", param.name, 1)
    return Case(OWN, f"{file}::{name}", seconds=_OWN_SECONDS)


Runs = dict[tuple[str, int], list[pytest.Item]]

_PROPERTIES_ARE_WRITTEN = pytest.mark.filterwarnings("ignore:record_property is incompatible")
"""pytest writes them under any junit family, and the reports are built on them."""


def parameters(entries: Sequence[Entry], metafunc: pytest.Metafunc, cell_markers: set[str]) -> Iterator[Any]:
    option = metafunc.config.option
    marked = {mark.name for mark in metafunc.definition.iter_markers()}
    gates = [gate for gate in registry.gates().values() if gate.fixture in metafunc.fixturenames]
    # Gates share a fixture, and a test that carries the marker of some is for those alone.
    gates = [gate for gate in gates if gate.marker in marked] or gates
    measuring = bool(gates) or ANY_GATE in metafunc.fixturenames
    # A test that carries a model's, a backend's or a tag's marker is for those cells only.
    only = marked & cell_markers
    for entry in entries:
        if not (only <= set(entry.markers) or entry.unread):
            continue
        cases: Sequence[Case | None] = (
            [c for c in cases_of(entry.cell) if c.gate in gates] if measuring else [None]
        )
        for repeat in range(option.cell_repeat):
            for case in cases:
                names = (*entry.markers, *(case.markers if case else ()))
                marks = [pytest.mark.xdist_group(entry.id), *(getattr(pytest.mark, name) for name in names)]
                marks.append(_PROPERTIES_ARE_WRITTEN)
                param = CellParam(entry, case, repeat)
                identity = f"{param.name}-run{repeat + 1}" if option.cell_repeat > 1 else param.name
                yield pytest.param(param, id=identity, marks=marks)


def group(items: list[pytest.Item], entries: Sequence[Entry], *, canary: bool, failed_first: bool) -> Runs:
    """Reorders `items`: other tests first, then one cell after another."""
    runs: Runs = {}
    for item in items:
        if param := param_of(item):
            runs.setdefault(param.run, []).append(item)
    by_id = {entry.id: entry for entry in entries}
    place = {
        cell: index for index, cell in enumerate(dict.fromkeys(c for c, _ in runs) if failed_first else by_id)
    }

    def rank(run: tuple[str, int]) -> tuple[float, int, int]:
        cell = by_id[run[0]].cell
        if by_id[run[0]].unread:
            # Last, where neither a canary nor -x lets it stop the cells that were asked for.
            return math.inf, place[run[0]], run[1]
        return cost(cell, list(map(case_of, runs[run]))) if canary and cell else 0, place[run[0]], run[1]

    runs = {
        run: sorted(runs[run], key=lambda i: (case_of(i).order, _lenient(i)))
        for run in sorted(runs, key=rank)
    }
    items[:] = [item for item in items if not param_of(item)] + [
        item for run in runs.values() for item in run
    ]
    return runs


class UnreadCatalogs:
    """A catalog that cannot be read makes the run red: no filter can tell that it was not meant."""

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
        if (param := param_of(item)) and param.entry.unread:
            first.setdefault(param.entry.id, item)
    return first
