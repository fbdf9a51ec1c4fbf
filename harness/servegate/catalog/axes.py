"""Reads a `for_each`: a map gives every combination of its lists, and a list only its own entries."""

import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import product

from servegate.catalog.names import tidy
from servegate.catalog.tree import ErrorNode, List, Map, Node, Scalar, is_null, message_of
from servegate.errors import InputError
from servegate.text import quoted

Values = Mapping[str, Scalar]

MAX_EXPANSION = 256
_RESERVED = ("port", "host", "model", "min", "max")
_PAIRS = "[{tp: 4, c: 8}, {tp: 8, c: 16}]"


def combinations(node: Node | None) -> list[Values]:
    """The values of each cell."""
    if is_null(node):
        return [{}]
    if isinstance(node, Map):
        given = {name: each for name, each in node.items.items() if not is_null(each) and name != "source"}
        cells = _product([_axis(name, each) for name, each in given.items()])
    elif isinstance(node, List) and _holds_maps(node):
        cells = _paired(node.items)
    else:
        raise InputError(message_of(node, f"expected a map, as in {{c: [8, 16]}}, or pairs, as in {_PAIRS}"))
    for name in cells[0]:
        _refuse_flag_and_null(name, [values[name] for values in cells])
    return cells


def suffix(values: Values) -> str:
    return "".join(f"_{name}{tidy(value.text)}" for name, value in values.items())


def _refuse_flag_and_null(name: str, values: Sequence[Scalar]) -> None:
    """In a command line it would be read as the value of the flag before it, and null would remove that."""
    if any(map(is_null, values)) and (flags := [it.text for it in values if it.text.startswith("--")]):
        fix = f'write {name}: [true, false], and in args {quoted(flags[0])[1:-1]}: "{{{name}}}"'
        raise InputError(f"{name} holds a flag and null; to sweep a switch, {fix}")


def _holds_maps(node: List) -> bool:
    return any(isinstance(item, Map) for item in node.items)


def _axis(name: str, given: Node) -> list[Values]:
    if isinstance(given, List) and _holds_maps(given):
        return _paired(given.items)
    if len(names := re.split(r"\s*,\s*", name)) == 1:
        return _plain(name, given)
    entries = []
    for row in given.items if isinstance(given, List) and given.items else (given,):
        if not isinstance(row, List) or not len(row.items) == len(names) == len(set(names)):
            example = '{"tp, c": [[4, 8], [8, 16]]}'
            raise InputError(f"{quoted(name)} needs lists with one value for each name, as in {example}")
        entries.append(Map(row.place, dict(zip(names, row.items, strict=True))))
    return _paired(entries)


def _plain(name: str, given: Node) -> list[Values]:
    if not re.fullmatch(r"[a-z][a-z0-9_]*", name) or name in _RESERVED:
        raise InputError(f"{quoted(name)} cannot name a value; choose a name such as c")
    items = given.items if isinstance(given, List) else (given,)
    for item in items:
        if isinstance(item, ErrorNode):
            raise InputError(f"{name}: {item.message}")
    values = [replace(it, text="null") if is_null(it) else it for it in items if isinstance(it, Scalar)]
    if not items or len({tidy(value.text) for value in values}) != len(items):
        pairs = f"; pairs are written {_PAIRS}" if len(values) < len(items) else ""
        raise InputError(f"{name} needs a list of distinct numbers or words, as in [8, 16]{pairs}")
    return [{name: value} for value in values]


def _paired(entries: Sequence[Node]) -> list[Values]:
    found: dict[str, Values] = {}
    names: list[str] = []
    for number, entry in enumerate(entries, 1):
        if not isinstance(entry, Map) or not (own := entry.without("source").items):
            raise InputError(f"entry {number}: {message_of(entry, f'expected a map, as in {_PAIRS}')}")
        names = names or list(own)
        if odd := sorted(own.keys() ^ set(names)):
            fix = "give each entry the same names, with null for no value"
            raise InputError(f"only one of entries 1 and {number} has {quoted(odd[0])}; {fix}")
        for values in _product([_plain(name, own[name]) for name in names]):
            if found.setdefault(suffix(values), values) is not values:
                raise InputError(f"entry {number} makes the cell {suffix(values)} again; remove one")
        _limit(len(found))
    return list(found.values())


def _product(axes: Sequence[list[Values]]) -> list[Values]:
    _limit(math.prod(map(len, axes)))
    names = [name for axis in axes for name in axis[0]]
    if len(set(names)) < len(names):
        raise InputError(f"{max(names, key=names.count)} is given twice; keep one")
    return [{name: value for part in chosen for name, value in part.items()} for chosen in product(*axes)]


def _limit(cells: int) -> None:
    if cells > MAX_EXPANSION:
        raise InputError(
            f"expands past the limit of {MAX_EXPANSION} cells; give fewer values, or split the cell"
        )
