"""A catalog before it has types: text as it was written, and the place of each value.

Only the field that a value lands in decides what it means, so `on`, `0123` and `1.10` are never guessed at.
"""

from collections.abc import Iterable
from dataclasses import dataclass, field, replace

from servegate.catalog.spec import Place

_NULLS = frozenset(("", "~", "null", "Null", "NULL"))


@dataclass(frozen=True, slots=True)
class Scalar:
    place: Place
    text: str
    plain: bool = True
    """Written without quotes."""
    span: tuple[int, int] = (0, 0)
    """Its characters in the file."""


@dataclass(frozen=True, slots=True)
class List:
    place: Place
    items: tuple["Node", ...]


@dataclass(frozen=True, slots=True)
class Map:
    place: Place
    items: dict[str, "Node"] = field(default_factory=dict)
    flow: bool = False
    """Written in braces."""

    def without(self, *keys: str) -> "Map":
        return Map(self.place, {key: value for key, value in self.items.items() if key not in keys})


@dataclass(frozen=True, slots=True)
class ErrorNode:
    """Stands where a value could not be read, so that only the cells that use it break."""

    place: Place
    message: str
    remains: "Node | None" = None


Node = Scalar | List | Map | ErrorNode


def is_null(node: Node | None) -> bool:
    return node is None or (isinstance(node, Scalar) and node.plain and node.text in _NULLS)


def children(node: Node | None) -> dict[str, Node]:
    """The keys of a map, or of what remains of one."""
    if isinstance(node, ErrorNode):
        return children(node.remains)
    return node.items if isinstance(node, Map) else {}


def text_of(node: Node | None) -> str:
    if isinstance(node, ErrorNode):
        return text_of(node.remains)
    return node.text if isinstance(node, Scalar) and not is_null(node) else ""


def message_of(node: Node | None, otherwise: str) -> str:
    """Why a node is not what was expected."""
    return node.message if isinstance(node, ErrorNode) else otherwise


def place_of(node: Node, path: Iterable[str]) -> Place:
    """The place of a field, or of the nearest thing around it that was written."""
    for key in path:
        if isinstance(node, List) and key.isdecimal() and int(key) < len(node.items):
            node = node.items[int(key)]
        elif key in children(node):
            node = children(node)[key]
        else:
            break
    return node.place


def size(node: Node) -> int:
    if isinstance(node, Map):
        return 1 + sum(1 + len(key) // 64 + size(value) for key, value in node.items.items())
    if isinstance(node, List):
        return 1 + sum(map(size, node.items))
    return 1 + len(node.text) // 64 if isinstance(node, Scalar) else 1


def same_key(key: str) -> str:
    """Engines read `--max_num_seqs` as `--max-num-seqs`."""
    if not key.startswith("--"):
        return key
    flag, dot, rest = key.partition(".")
    return flag.replace("_", "-") + dot + rest


def merge(base: Map, over: Map) -> Map:
    """Maps merge, all else replaces, and null removes. An ErrorNode that is merged into stays."""
    items = dict(base.items)
    spelled = {same_key(key): key for key in items}
    for key, value in over.items.items():
        old = spelled.get(same_key(key))
        if old is None:
            items[key] = value
        elif is_null(value):
            items.pop(old, None)
        elif isinstance(value, Map) and isinstance(below := items.get(old), Map):
            items[old] = merge(below, value)
        elif not (isinstance(value, Map) and isinstance(items.get(old), ErrorNode)):
            items[old] = value
    # An option that changes one field does not become the place of all around it.
    return replace(over if over.place.line else base, items=items)
