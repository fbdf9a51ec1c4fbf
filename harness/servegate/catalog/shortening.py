"""Keeps, as `threshold_limit`, the limit that a threshold was set for when only the limit is changed."""

from collections.abc import Collection

from servegate.catalog.tree import Map, Node, Scalar, children, is_null, merge, text_of

_KEY = "threshold_limit"


def extended(base: Map, own: Map) -> Map:
    """`own` merged into the cell that it extends."""
    cell = merge(base, own)
    for name, given in _tasks(own).items():
        before, keys = children(_tasks(base).get(name)), children(given)
        if _KEY in keys or not isinstance(_tasks(cell).get(name), Map):
            continue
        if "threshold" in keys:
            cell = _with(cell, name, None)
        elif "limit" in keys and not is_null(before.get("threshold")):
            cell = _with(cell, name, _set_for(before, given))
    return cell


def overridden(written: Map, cell: Map, keys: Collection[str]) -> Map:
    """`cell` is what `--cell-set` made of `written` by setting `keys`."""
    for name, task in _tasks(cell).items():
        if not isinstance(task, Map) or f"accuracy.{name}.{_KEY}" in keys:
            continue
        if f"accuracy.{name}.threshold" in keys:
            cell = _with(cell, name, _limit(task.items, task))
        elif f"accuracy.{name}.limit" in keys:
            cell = _with(cell, name, _set_for(children(_tasks(written).get(name)), task))
        # A base's limit may be a pattern that only its own for_each could fill.
        kept = children(_tasks(cell)[name]).get(_KEY)
        if kept is not None and (not isinstance(kept, Scalar) or "{" in kept.text):
            cell = _with(cell, name, None)
    return cell


def _tasks(cell: Map) -> dict[str, Node]:
    tasks = cell.items.get("accuracy")
    return tasks.items if isinstance(tasks, Map) else {}


def _set_for(task: dict[str, Node], around: Node) -> Node | None:
    return _limit(task, around) if is_null(task.get(_KEY)) else task[_KEY]


def _limit(task: dict[str, Node], around: Node) -> Node | None:
    if is_null(limit := task.get("limit")):
        return Scalar(around.place, "0")
    return limit if text_of(limit).replace("_", "").isdecimal() or "{" in text_of(limit) else None


def _with(cell: Map, name: str, value: Node | None) -> Map:
    task = _tasks(cell)[name]
    fields = {key: node for key, node in children(task).items() if key != _KEY}
    tasks = _tasks(cell) | {name: Map(task.place, fields | ({_KEY: value} if value else {}))}
    return Map(cell.place, cell.items | {"accuracy": Map(cell.items["accuracy"].place, tasks)})
