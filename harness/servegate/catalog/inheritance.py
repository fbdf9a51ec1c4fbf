"""Follows `extends`, and keeps the meaning of the paths and thresholds that are inherited."""

import os
from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, replace
from difflib import get_close_matches
from pathlib import Path

from servegate.catalog import for_each
from servegate.catalog.cell import named_keys
from servegate.catalog.definition import Definition
from servegate.catalog.names import MAX_NAME_LENGTH
from servegate.catalog.spec import FieldPath, Problem
from servegate.catalog.tree import (
    List,
    Map,
    Node,
    Scalar,
    children,
    is_null,
    merge,
    message_of,
    same_key,
    text_of,
)
from servegate.errors import InputError
from servegate.registry import registered
from servegate.text import nearest, quoted

MAX_EXTENDS = 64
_HINTS = 20
"""Each hint looks at every cell, so a file full of bad names would otherwise take quadratic time."""
_COMPARED = 100
_SET_FOR = "threshold_limit"
"""Keeps the limit that a threshold was set for, when only the limit is changed."""
_FILES = (("overlay", "dockerfile"), ("accuracy", "*", "task"))
_FILES_OR_FOLDERS = (("overlay", "inputs", "*", "path"), ("perf", "*", "traces"), ("perf", "*", "tokenizer"))
"""Most of these fields may also hold a name, so a value is a path only where it names something."""


@dataclass(frozen=True)
class Merged:
    """A cell with all that it inherits."""

    body: Map
    model: Node | None
    problems: tuple[Problem, ...]
    """If there are any, the body is only good for its markers."""
    depth: int = 0


class Inheritance:
    """Merges each cell into the one that it extends, once."""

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
            problem = Problem(cell.extends.place, ("extends",), str(error))
            return Merged(cell.body, model, (*cell.problems, problem))
        body = _extended(base.body, cell.body)
        found = (*_other_engine(cell, body), *_missed_removals(cell.body, base.body))
        problems = (*base.problems, *cell.problems, *found)
        return Merged(body, _model(base.model, model), problems, base.depth + 1)

    def _base(self, cell: Definition, chain: tuple[Definition, ...]) -> Merged:
        if not isinstance(cell.extends, Scalar):
            raise InputError(message_of(cell.extends, "takes the key or the id of one cell"))
        name = stem = cell.extends.text.lower()[: 3 * MAX_NAME_LENGTH]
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
        close = nearest(name, (key for key in keys if key not in (cell.key, cell.id)))
        fix = f"did you mean '{close}'?" if close else "give the key of a cell of this model, or a cell's id"
        raise InputError(f"no cell {quoted(cell.extends.text)}; {fix}")

    def _variant(self, parent: Definition, suffix: str, chain: tuple[Definition, ...]) -> Merged | None:
        if len(chain) > MAX_EXTENDS or (base := self.merged(parent, chain)).depth >= MAX_EXTENDS:
            raise InputError(f"the chain is longer than the limit of {MAX_EXTENDS} cells")
        if not suffix:
            return base
        values = dict(for_each.variants(base.body)).get(suffix)
        return replace(base, body=for_each.fill(base.body, values)) if values else None

    def _find(self, name: str, cell: Definition) -> Definition | None:
        """A bundled cell sees only bundled ones. A cell that names its own id means the one it replaces."""
        if name in cell.document.cells:
            return cell.document.cells[name]
        named = self._by_id.get(name, ())
        visible = [one for one in named if one.document.bundled or not cell.document.bundled]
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
        yield Problem(cell.body.items["args"].place, ("args",), message)


def _missed_removals(own: Map, base: Map) -> Iterator[Problem]:
    """A misspelt `null` would silently leave in what it was meant to remove."""
    for section in ("args", "env", *named_keys()):
        given = {same_key(key): node for key, node in children(own.items.get(section)).items()}
        inherited = {same_key(key): key for key in children(base.items.get(section))}
        kept = [key for key in inherited if key not in given][:_COMPARED]
        missed = [key for key, node in given.items() if is_null(node) and key not in inherited]
        for key in missed[:_HINTS]:
            for close in get_close_matches(key[:MAX_NAME_LENGTH], kept, n=1, cutoff=0.9):
                message = f"null removes nothing here; did you mean '{inherited[close]}'?"
                yield Problem(given[key].place, (section, key), message)


def _extended(base: Map, own: Map) -> Map:
    """`own` merged into the cell that it extends."""
    cell = merge(base, own)
    for name, given in _tasks(own).items():
        before, keys = children(_tasks(base).get(name)), children(given)
        if _SET_FOR in keys or not isinstance(_tasks(cell).get(name), Map):
            continue
        if "threshold" in keys:
            cell = _with_threshold_limit(cell, name, None)
        elif "limit" in keys and not is_null(before.get("threshold")):
            cell = _with_threshold_limit(cell, name, _set_for(before, given))
    return cell


def keep_threshold_limits(written: Map, cell: Map, keys: Collection[str]) -> Map:
    """`cell` is what `--cell-set` made of `written` by setting `keys`."""
    for name, task in _tasks(cell).items():
        if not isinstance(task, Map) or f"accuracy.{name}.{_SET_FOR}" in keys:
            continue
        if f"accuracy.{name}.threshold" in keys:
            cell = _with_threshold_limit(cell, name, _limit(task.items, task))
        elif f"accuracy.{name}.limit" in keys:
            cell = _with_threshold_limit(cell, name, _set_for(children(_tasks(written).get(name)), task))
        # A base's limit may be a pattern that only its own for_each could fill.
        kept = children(_tasks(cell)[name]).get(_SET_FOR)
        if kept is not None and (not isinstance(kept, Scalar) or "{" in kept.text):
            cell = _with_threshold_limit(cell, name, None)
    return cell


def _tasks(cell: Map) -> dict[str, Node]:
    tasks = cell.items.get("accuracy")
    return tasks.items if isinstance(tasks, Map) else {}


def _set_for(task: dict[str, Node], around: Node) -> Node | None:
    return _limit(task, around) if is_null(task.get(_SET_FOR)) else task[_SET_FOR]


def _limit(task: dict[str, Node], around: Node) -> Node | None:
    if is_null(limit := task.get("limit")):
        return Scalar(around.place, "0")
    return limit if text_of(limit).replace("_", "").isdecimal() or "{" in text_of(limit) else None


def _with_threshold_limit(cell: Map, name: str, value: Node | None) -> Map:
    task = _tasks(cell)[name]
    fields = {key: node for key, node in children(task).items() if key != _SET_FOR}
    tasks = _tasks(cell) | {name: Map(task.place, fields | ({_SET_FOR: value} if value else {}))}
    return Map(cell.place, cell.items | {"accuracy": Map(cell.items["accuracy"].place, tasks)})


def rebased(cell: Map, folder: Path) -> Map:
    """The cell, with each path that is beside the file that wrote it given as seen from `folder`."""
    for path in (*_FILES, *_FILES_OR_FOLDERS):
        cell = _rebased_at(cell, path, folder, file_only=path in _FILES)
    if isinstance(mounts := cell.items.get("mounts"), List):
        items = tuple(
            _mount_from(folder, each) if isinstance(each, Scalar) else each for each in mounts.items
        )
        cell = replace(cell, items=cell.items | {"mounts": replace(mounts, items=items)})
    return cell


def _mount_from(folder: Path, node: Scalar) -> Scalar:
    source, *rest = node.text.partition(":")
    return replace(
        node, text="".join([_seen_from(folder, replace(node, text=source), file_only=False).text, *rest])
    )


def _rebased_at(node: Map, path: FieldPath, folder: Path, *, file_only: bool) -> Map:
    items = dict(node.items)
    for key, child in node.items.items():
        if path[0] in (key, "*") and path[1:] and isinstance(child, Map):
            items[key] = _rebased_at(child, path[1:], folder, file_only=file_only)
        elif path in ((key,), ("*",)) and isinstance(child, Scalar):
            items[key] = _seen_from(folder, child, file_only=file_only)
    return replace(node, items=items)


def _seen_from(folder: Path, node: Scalar, *, file_only: bool) -> Scalar:
    file, text = node.place.file, text_of(node)
    if not isinstance(file, Path) or file.parent == folder or not text or Path(text).is_absolute():
        return node
    target = file.parent / text
    try:
        found = target.is_file() if file_only else target.exists() or any(file.parent.glob(text))
    except (OSError, ValueError):
        return node
    return replace(node, text=os.path.relpath(target, folder), plain=False) if found else node
