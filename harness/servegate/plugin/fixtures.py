"""The public fixtures. A test that takes one runs once for each cell that is named."""

from __future__ import annotations

from collections.abc import Iterator
from typing import TYPE_CHECKING

import pytest

if TYPE_CHECKING:
    from servegate.catalog.cell import Cell
    from servegate.plugin.collection import CellParam
    from servegate.plugin.server import Server
    from servegate.record.result import Outcome

PARAMETER = "_servegate_cell"
"""Private, because users have a `cell` and a `server` of their own."""

MEASURING = {
    "accuracy_task": "accuracy",
    "perf_point": "perf",
    "offload_proof": "offload",
    "quick_check_outcome": "quick_check",
}


@pytest.fixture
def _servegate_cell(request: pytest.FixtureRequest) -> CellParam:
    slot: CellParam = request.param
    return slot


@pytest.fixture
def cell(_servegate_cell: CellParam, request: pytest.FixtureRequest) -> Cell:
    """The cell under test, as its catalog and `--cell-set` define it. Starts nothing."""
    return _servegate_cell.cells.cell(request.node)


@pytest.fixture
def server(_servegate_cell: CellParam, request: pytest.FixtureRequest) -> Iterator[Server]:
    """The cell's live server, started once and shared by all its tests."""
    with _servegate_cell.cells.server(request.node) as live:
        yield live


@pytest.fixture
def accuracy_task(_servegate_cell: CellParam, request: pytest.FixtureRequest) -> Outcome:
    """One of the cell's accuracy tasks, measured and judged. An error if it cannot be trusted."""
    return _servegate_cell.cells.measure(request.node)


@pytest.fixture
def perf_point(_servegate_cell: CellParam, request: pytest.FixtureRequest) -> Outcome:
    """One of the cell's perf points, measured and judged. An error if it cannot be trusted."""
    return _servegate_cell.cells.measure(request.node)


@pytest.fixture
def offload_proof(_servegate_cell: CellParam, request: pytest.FixtureRequest) -> Outcome:
    """Whether the cell's host tier served prompts that were pushed out of the GPU."""
    return _servegate_cell.cells.measure(request.node)


@pytest.fixture
def quick_check_outcome(_servegate_cell: CellParam, request: pytest.FixtureRequest) -> Outcome:
    """Whether the server started and answered, for a cell that has a quick check and no other test."""
    return _servegate_cell.cells.measure(request.node)
