"""The public fixtures. A test that takes one runs once for each cell that is named."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import AbstractContextManager
from typing import TYPE_CHECKING, Protocol

import pytest

if TYPE_CHECKING:
    from servegate.catalog.cell import Cell
    from servegate.plugin.live_server import Server
    from servegate.record.result import Outcome

PLUGIN = "servegate-cells"
"""The name under which `CellsPlugin` is registered, once a cell is named."""
PARAMETER = "_servegate_cell"
"""Private, because users have a `cell` and a `server` of their own."""


class _Cells(Protocol):
    def cell(self, item: pytest.Item) -> Cell: ...
    def server(self, item: pytest.Item) -> AbstractContextManager[Server]: ...
    def measure(self, item: pytest.Item) -> Outcome: ...


@pytest.fixture
def _servegate_cell(request: pytest.FixtureRequest) -> object:
    return request.config.pluginmanager.get_plugin(PLUGIN)


@pytest.fixture
def cell(_servegate_cell: _Cells, request: pytest.FixtureRequest) -> Cell:
    """The cell under test, as its catalog and `--cell-set` define it. Starts nothing."""
    return _servegate_cell.cell(request.node)


@pytest.fixture
def server(_servegate_cell: _Cells, request: pytest.FixtureRequest) -> Iterator[Server]:
    """The cell's live server, started once and shared by all its tests."""
    with _servegate_cell.server(request.node) as live:
        yield live


def _outcome_fixture(name: str, doc: str) -> object:
    """The gates that name it as their `fixture` give it their cases."""

    def outcome(_servegate_cell: _Cells, request: pytest.FixtureRequest) -> Outcome:
        return _servegate_cell.measure(request.node)

    outcome.__doc__ = f"{doc} An error if it cannot be trusted."
    return pytest.fixture(outcome, name=name)


accuracy_task = _outcome_fixture("accuracy_task", "One of the cell's accuracy tasks, measured and judged.")
perf_point = _outcome_fixture("perf_point", "One of the cell's perf points, measured and judged.")
offload_proof = _outcome_fixture("offload_proof", "Whether the cell's host tier served evicted prompts.")
probe_outcome = _outcome_fixture("probe_outcome", "One of the cell's probes, measured and judged.")
quick_check_outcome = _outcome_fixture("quick_check_outcome", "For a cell that has only a quick check.")
gate_outcome = _outcome_fixture("gate_outcome", "A case of a gate that another package adds.")
