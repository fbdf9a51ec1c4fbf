"""Gives each test its cells, and orders the tests so that each server starts once."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any

import pytest

from servegate.catalog.load import Entry
from servegate.lifecycle.cases import Case, cases_of
from servegate.lifecycle.planning import cost
from servegate.plugin.fixtures import MEASURING
from servegate.plugin.slot import Slot, case_of, slot_of

if TYPE_CHECKING:
    from servegate.plugin.cells import Cells

Runs = dict[tuple[str, int], list[pytest.Item]]

_ORDER = ("quick_check", "custom", "accuracy", "offload", "perf")
"""Perf comes last, when the harness's own background work is over."""
_PROPERTIES_ARE_WRITTEN = pytest.mark.filterwarnings("ignore:record_property is incompatible")
"""pytest writes them under any junit family, and the reports are built on them."""


def parameters(cells: Cells, metafunc: pytest.Metafunc, cell_markers: set[str]) -> Iterator[Any]:
    option = metafunc.config.option
    kinds = [kind for name, kind in MEASURING.items() if name in metafunc.fixturenames]
    # A test that carries a model's, a backend's or a tag's marker is for those cells only.
    only = {mark.name for mark in metafunc.definition.iter_markers()} & cell_markers
    for entry in cells.entries:
        if not (only <= set(entry.markers) or entry.unread):
            continue
        cases: Sequence[Case | None] = (
            [c for c in cases_of(entry.cell) if c.kind in kinds] if kinds else [None]
        )
        for repeat in range(option.cell_repeat):
            for case in cases:
                if option.cell_test and not (entry.unread or (case and case.test in option.cell_test)):
                    continue
                names = (*entry.markers, *(case.markers if case else ()))
                marks = [pytest.mark.xdist_group(entry.id), *(getattr(pytest.mark, name) for name in names)]
                marks.append(_PROPERTIES_ARE_WRITTEN)
                parts = (entry.id, case and case.test, option.cell_repeat > 1 and f"run{repeat + 1}")
                identity = "-".join(part for part in parts if isinstance(part, str))
                yield pytest.param(Slot(cells, entry, case, repeat), id=identity, marks=marks)


def group(items: list[pytest.Item], entries: Sequence[Entry], *, canary: bool, failed_first: bool) -> Runs:
    """Reorders `items`: other tests first, then one cell after another."""
    runs: Runs = {}
    for item in items:
        if slot := slot_of(item):
            runs.setdefault(slot.run, []).append(item)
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
        run: sorted(runs[run], key=lambda i: _ORDER.index(case_of(i).kind)) for run in sorted(runs, key=rank)
    }
    items[:] = [item for item in items if not slot_of(item)] + [item for run in runs.values() for item in run]
    return runs
