"""Ties a pytest item to its cell."""

from __future__ import annotations

import os
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

import pytest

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


def slot_of(item: pytest.Item | None) -> Slot | None:
    slot = item.callspec.params.get(PARAMETER) if item and hasattr(item, "callspec") else None
    return slot if isinstance(slot, Slot) else None


def case_of(item: pytest.Item) -> Case:
    slot = slot_of(item)
    return slot.case if slot and slot.case else own_case(item)


def own_case(item: pytest.Item) -> Case:
    """Named as pytest would take it here. A node id starts at the rootdir, and outside it lacks the file."""
    file = os.path.relpath(item.path, item.config.invocation_params.dir)
    return Case("custom", f"{file}::{item.nodeid.partition('::')[2]}")
