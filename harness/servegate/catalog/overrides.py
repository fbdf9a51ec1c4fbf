"""`--cell-set KEY=VALUE`."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import reduce
from typing import cast, get_args

from pydantic import JsonValue

from servegate.catalog.builder import (
    Shape,
    alternatives,
    boolean,
    choose,
    fields,
    is_dict,
    is_spec,
    unknown_key,
)
from servegate.catalog.cell import DIRECTIVES, Cell, named_keys
from servegate.catalog.checks import SECRET_ADVICE
from servegate.catalog.parser import MAX_NESTING, Parser, UnreadableError
from servegate.catalog.shorthand import expand_shorthand
from servegate.catalog.spec import FieldPath, Place
from servegate.catalog.tree import List, Map, Node, Scalar, children, is_null, merge, same_key, text_of
from servegate.errors import InputError
from servegate.secrets import looks_secret
from servegate.text import escaped

OPTION = Place("--cell-set")


@dataclass(frozen=True)
class Override:
    """One `--cell-set`, ready to be merged into any cell."""

    key: str
    path: FieldPath
    value: Node

    @classmethod
    def parse(cls, text: str) -> "Override":
        key, equals, value = text.partition("=")
        key = key.strip()
        if not equals or "" in key.split(".") or key.count(".") > MAX_NESTING:
            raise InputError(f"{OPTION} takes KEY=VALUE, as in accuracy.gsm8k.limit=50")
        try:
            path, shapes = _resolve(key.split("."))
            node = _value(value, shapes, path)
            _refuse_secrets(_nested(path, node))
        except InputError as error:
            raise InputError(escaped(f"{OPTION} {key}: {error}")) from None
        return cls(key, path, node)

    def apply(self, cell: Map) -> tuple[Map, tuple[str, ...]]:
        """The changed cell, and the dotted keys that were set: none where it does not apply."""
        path = self._path_in(cell)
        if not self._applies(cell, path):
            return cell, ()
        keys = tuple(_leaves(self.key, self.value))
        cell = merge(cell, _nested(path, self.value))
        for key in keys:
            if key.startswith("perf.") and key.endswith((".concurrency", ".rate", ".search")):
                cell = _drop_leftover_limits(cell, key.split(".")[1])
        return cell, keys

    def _path_in(self, cell: Map) -> FieldPath:
        """`args.--config.key` is a key of a JSON flag where the cell has one, and otherwise a dotted flag."""
        *args, last = self.path
        if _section(self.path) == "args":
            flag, *inner = last.split(".")
            if isinstance(reduce(_child, (*args, flag), cast(Node | None, cell)), Map):
                return (*args, flag, *inner)
        return self.path

    def _applies(self, cell: Map, path: FieldPath) -> bool:
        node: Node | None = cell
        shape: Shape = Cell
        for depth, key in enumerate(path):
            if node is None or is_null(node):
                if depth == 2 and path[0] in named_keys():
                    return False
                node = Map(OPTION)
                known = spec.model_fields if is_spec(spec := choose(shape, node)) else {}
                if any(field.is_required() for name, field in known.items() if name != key):
                    return False
            shape = choose(shape, node if isinstance(node, Map) else Map(OPTION))
            if is_spec(shape) and key not in fields(shape):
                return False
            named = not is_spec(shape)
            shape = fields(shape)[key] if not named else get_args(shape)[1] if is_dict(shape) else shape
            node = _child(node, key)
        # Removing a flag or a task that is not there is more likely a typo than a wish.
        if named and node is None and path[0] == "roles" and _section(path):
            node = _child(cell.items.get(path[-2]), path[-1])
        return not (named and node is None and is_null(self.value))


def _section(path: Sequence[str]) -> str | None:
    """`args` or `env`, where the path names one flag or variable of the cell or of a role."""
    within = path[2:] if path[0] == "roles" else path
    return within[0] if len(within) == 2 and within[0] in ("args", "env") else None


def _refuse_secrets(change: Map) -> None:
    """At once, since the option itself goes into the commands that a result keeps."""
    for part in map(children, (change, *children(change.items.get("roles")).values())):
        for name, node in (children(part.get("env")) | children(part.get("args"))).items():
            if not is_null(node) and looks_secret(name, boolean(node) or text_of(node) or None):
                raise InputError(f"{name} {SECRET_ADVICE}")


def _nested(path: FieldPath, value: Node) -> Map:
    for key in reversed(path):
        value = Map(OPTION, {key: value})
    return Map(OPTION, children(expand_shorthand(value)))


def _child(node: Node | None, key: str) -> Node | None:
    return next((item for name, item in children(node).items() if same_key(name) == same_key(key)), None)


def _resolve(keys: list[str]) -> tuple[FieldPath, list[Shape]]:
    if keys[0] in (*DIRECTIVES, "id") or keys == ["model", "name"]:
        raise InputError("this decides which cells there are, so only a catalog file can set it")
    shapes: list[Shape] = [Cell]
    for depth, key in enumerate(keys):
        if section := _section(keys[: depth + 1]):
            return (*keys[:depth], ".".join(keys[depth:])), [JsonValue if section == "args" else str]
        specs = [fields(shape) for shape in shapes if is_spec(shape)]
        inner = [known[key] for known in specs if key in known]
        inner += [get_args(shape)[1] for shape in shapes if is_dict(shape)]
        inner += [shape for shape in shapes if shape is JsonValue]
        if not inner and specs:
            raise InputError(unknown_key(key, [name for known in specs for name in known]))
        if not inner:
            raise InputError(f"{'.'.join(keys[:depth])} has no keys; set it whole")
        shapes = [member for shape in inner for member in alternatives(shape)]
    return tuple(keys), shapes


def _value(text: str, shapes: list[Shape], path: FieldPath) -> Node:
    given = text.strip()
    if not given and _section(path) != "env" and path != ("env",):
        raise InputError("has no value; write null to remove it")
    opens = "'\"" if all(shape is str for shape in shapes) else "'\"[{"
    # Anything else is one plain value, in which '#', ': ' and '*' are only characters.
    if not given.startswith(tuple(opens)):
        return Scalar(OPTION, given, plain=bool(given))
    try:
        value = Parser(OPTION.file).documents(given)[0]
    except UnreadableError as error:
        raise InputError(error.message) from None
    if path == ("model",) and "name" in children(value):
        raise InputError("only a catalog file can set the model's name")
    return value


def _leaves(key: str, node: Node) -> Iterator[str]:
    yield key
    for name, child in children(node).items():
        yield from _leaves(f"{key}.{name}", child)


def _level(text: str) -> float | None:
    try:
        return float(text)
    except ValueError:
        return None


def _drop_leftover_limits(cell: Map, name: str) -> Map:
    """The file's limits for the points that are no longer run."""
    workload = children(children(cell.items.get("perf")).get(name))
    listed = next(
        (node for key in ("rate", "concurrency") if isinstance(node := workload.get(key), List)), None
    )
    points = (
        [_level(text_of(item)) for item in listed.items] if listed else [1] * is_null(workload.get("search"))
    )
    null = Scalar(OPTION, "null")
    for side in ("at_least", "at_most"):
        for metric, limit in children(workload.get(side)).items():
            written = (key for key, value in children(limit).items() if value.place != OPTION)
            leftover = [key for key in written if _level(key) not in (None, *points)]
            if leftover:
                nulls = Map(OPTION, dict.fromkeys(leftover, null))
                emptied = len(leftover) == len(children(limit))
                cell = merge(cell, _nested(("perf", name, side, metric), null if emptied else nulls))
    return cell
