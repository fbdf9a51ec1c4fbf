"""Follows `extends`."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from difflib import get_close_matches

from servegate.catalog import for_each, limits, shortening
from servegate.catalog.cell import named_keys
from servegate.catalog.definition import Definition
from servegate.catalog.problem import Problem
from servegate.catalog.tree import ErrorNode, Map, Node, Scalar, children, is_null, merge, same_key, text_of
from servegate.errors import InputError
from servegate.registry import registered
from servegate.text import hint, quoted

_HINTS = 20
"""Each hint looks at every cell, so a file full of bad names would otherwise take quadratic time."""
_COMPARED = 100


@dataclass(frozen=True)
class Merged:
    body: Map
    model: Node | None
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
        model = cell.document.model
        if cell.extends is None or is_null(cell.extends):
            return Merged(cell.body, model, (*cell.problems, *_other_engine(cell, cell.body)))
        try:
            base = self._base(cell, chain)
        except InputError as error:
            problem = Problem.at(cell.extends.place, ("extends",), str(error))
            return Merged(cell.body, model, (*cell.problems, problem))
        body = shortening.extended(base.body, cell.body)
        found = (*_other_engine(cell, body), *_missed_removals(cell.body, base.body))
        return Merged(
            body, _model(base.model, model), (*base.problems, *cell.problems, *found), base.depth + 1
        )

    def _base(self, cell: Definition, chain: tuple[Definition, ...]) -> Merged:
        if not isinstance(cell.extends, Scalar):
            raise InputError(
                cell.extends.message if isinstance(cell.extends, ErrorNode) else "takes one cell"
            )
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
        return replace(base, body=for_each.fill(base.body, values)) if values else None

    def _find(self, name: str, cell: Definition) -> Definition | None:
        """A bundled cell sees only bundled ones. A cell that names its own id means the one it replaces."""
        if name in cell.document.cells:
            return cell.document.cells[name]
        visible = [
            one for one in self._by_id.get(name, ()) if one.document.bundled or not cell.document.bundled
        ]
        return next((one for one in reversed(visible) if one is not cell), cell if visible else None)


def _model(base: Node | None, own: Node | None) -> Node | None:
    """What is known of a checkpoint, such as its revision and its rules, goes with its repo."""
    if base is own or not (isinstance(base, Map) and isinstance(own, Map)):
        return own
    same = text_of(base.items.get("repo")) == text_of(own.items.get("repo"))
    return merge(base, own) if same else own


def _other_engine(cell: Definition, body: Map) -> Iterator[Problem]:
    backend = text_of(body.items.get("backend")).lower()
    if cell.launches and backend in registered("backends") and backend not in ("custom", cell.launches):
        message = f"the command starts {cell.launches}, but backend is {backend}; change one of them"
        yield Problem.at(cell.body.items["args"].place, ("args",), message)


def _missed_removals(own: Map, base: Map) -> Iterator[Problem]:
    """A misspelt `null` would silently leave in what it was meant to remove."""
    for section in ("args", "env", *named_keys()):
        given = {same_key(key): node for key, node in children(own.items.get(section)).items()}
        inherited = {same_key(key): key for key in children(base.items.get(section))}
        kept = [key for key in inherited if key not in given][:_COMPARED]
        missed = [key for key, node in given.items() if is_null(node) and key not in inherited]
        for key in missed[:_HINTS]:
            for close in get_close_matches(key[: limits.NAME_LENGTH], kept, n=1, cutoff=0.9):
                message = f"null removes nothing here; did you mean '{inherited[close]}'?"
                yield Problem.at(given[key].place, (section, key), message)
