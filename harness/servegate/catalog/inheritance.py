"""Follows `extends`."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

from servegate.catalog import for_each, limits
from servegate.catalog.definition import Definition
from servegate.catalog.problem import Problem, hint, quoted
from servegate.catalog.tree import Flaw, Map, Scalar, is_null, merge
from servegate.errors import InputError

_HINTS = 20
"""Each hint looks at every cell, so a file full of bad names would otherwise take quadratic time."""


@dataclass(frozen=True)
class Merged:
    body: Map
    problems: tuple[Problem, ...]
    """If there are any, the body is only good for its markers."""
    depth: int = 0


class Inheritance:
    def __init__(self, definitions: Sequence[Definition]) -> None:
        self._by_id: dict[str, list[Definition]] = defaultdict(list)
        for definition in definitions:
            self._by_id[definition.id].append(definition)
        self._merged: dict[Definition, Merged] = {}
        self._hints = _HINTS

    def merged(self, cell: Definition, below: tuple[Definition, ...] = ()) -> Merged:
        if cell not in self._merged:
            self._merged[cell] = self._merge(cell, (*below, cell))
        return self._merged[cell]

    def _merge(self, cell: Definition, chain: tuple[Definition, ...]) -> Merged:
        if cell.extends is None or is_null(cell.extends):
            return Merged(cell.body, tuple(cell.problems))
        try:
            base = self._base(cell, chain)
        except InputError as error:
            problem = Problem.at(cell.extends.place, ("extends",), str(error))
            return Merged(cell.body, (*cell.problems, problem))
        return Merged(merge(base.body, cell.body), (*base.problems, *cell.problems), base.depth + 1)

    def _base(self, cell: Definition, chain: tuple[Definition, ...]) -> Merged:
        if not isinstance(cell.extends, Scalar):
            raise InputError(cell.extends.message if isinstance(cell.extends, Flaw) else "takes one cell")
        name = stem = cell.extends.text.lower()[: 3 * limits.NAME_LENGTH]
        # A name such as base_c8 may be one of the cells that base expands into.
        while stem:
            if parent := self._find(stem, cell):
                if parent in chain and stem == name:
                    cycle = " -> ".join(link.id for link in (*chain[chain.index(parent) :], parent))
                    raise InputError(f"goes in a circle: {cycle}")
                if parent not in chain and (base := self._variant(parent, name[len(stem) :], chain)):
                    return base
            stem = stem.rpartition("_")[0]
        self._hints -= 1
        keys = [*cell.document.cells, *self._by_id] if self._hints >= 0 else []
        others = (key for key in keys if key not in (cell.key, cell.id))
        raise InputError(f"no cell {quoted(cell.extends.text)}{hint(name, others)}")

    def _variant(self, parent: Definition, suffix: str, chain: tuple[Definition, ...]) -> Merged | None:
        if len(chain) > limits.EXTENDS or (base := self.merged(parent, chain)).depth >= limits.EXTENDS:
            raise InputError(f"the chain is longer than the limit of {limits.EXTENDS} cells")
        if not suffix:
            return base
        values = dict(for_each.variants(base.body)).get(suffix)
        return Merged(for_each.fill(base.body, values), base.problems, base.depth) if values else None

    def _find(self, name: str, cell: Definition) -> Definition | None:
        """A bundled cell sees only bundled ones. A cell that names its own id means the one it replaces."""
        if name in cell.document.cells:
            return cell.document.cells[name]
        visible = [
            one for one in self._by_id.get(name, ()) if one.document.bundled or not cell.document.bundled
        ]
        return next((one for one in reversed(visible) if one is not cell), cell if visible else None)
