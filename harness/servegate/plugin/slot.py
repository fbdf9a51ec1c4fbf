"""Ties a pytest item to its cell."""

from __future__ import annotations

import os
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, NamedTuple

import pytest

from servegate import bundled
from servegate.catalog.load import Entry
from servegate.lifecycle.cases import Case
from servegate.plugin.fixtures import PARAMETER

if TYPE_CHECKING:
    from servegate.plugin.cells import Cells


@dataclass(frozen=True, eq=False)
class Slot:
    cells: Cells = field(repr=False)
    entry: Entry = field(repr=False)
    case: Case | None
    """None for a user's own test."""
    repeat: int

    @property
    def run(self) -> tuple[str, int]:
        """The items that share this share a server."""
        return self.entry.id, self.repeat


class Planned(NamedTuple):
    """A selected test, for a process that may not have its item."""

    nodeid: str
    cell: str
    case: Case


def slot_of(item: pytest.Item | None) -> Slot | None:
    slot = item.callspec.params.get(PARAMETER) if item and hasattr(item, "callspec") else None
    return slot if isinstance(slot, Slot) else None


def case_of(item: pytest.Item) -> Case:
    slot = slot_of(item)
    return slot.case if slot and slot.case else own_case(item)


def nodeids(items: Iterable[pytest.Item]) -> dict[str, str]:
    """By each name that a record may give them. A shared measurement goes by its first test."""
    found: dict[str, str] = {}
    for item in items:
        found.setdefault(case_of(item).test, item.nodeid)
        if not any(map(item.path.is_relative_to, bundled.TESTS)):
            found[own_case(item).test] = item.nodeid
    return found


def own_case(item: pytest.Item) -> Case:
    """Named as pytest would take it here. A node id starts at the rootdir, and outside it lacks the file."""
    file = os.path.relpath(item.path, item.config.invocation_params.dir)
    return Case("custom", f"{file}::{item.nodeid.partition('::')[2]}")
