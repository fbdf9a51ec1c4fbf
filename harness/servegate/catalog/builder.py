"""Gives a tree its types, and says what does not fit and where."""

import re
from collections.abc import Callable, Collection
from functools import cache
from itertools import takewhile
from pathlib import Path
from types import NoneType, UnionType
from typing import Annotated, Any, Literal, TypeGuard, TypeVar, Union, get_args, get_origin

from pydantic import ConfigDict, JsonValue, TypeAdapter, ValidationError
from pydantic_core import ErrorDetails

from servegate.catalog.cell import DIRECTIVES, Cell, registered_keys
from servegate.catalog.command_line import as_written, number
from servegate.catalog.spec import FieldPath, Place, Problem, Spec
from servegate.catalog.tree import ErrorNode, List, Map, Node, Scalar, children, is_null, place_of
from servegate.registry import registered
from servegate.text import hint, nearest, quoted

Shape = Any
"""A type annotation."""
S = TypeVar("S", bound=Spec)
_origin: Callable[[Shape], object] = get_origin
"""mypy takes what `get_origin` gives for a `ParamSpec`."""

_BOOLEANS = {spell(str(value)): value for value in (True, False) for spell in (str, str.lower, str.upper)}
_WANTED = {int: "a whole number", float: "a number", bool: "true or false", str: "text", Path: "a path"}
_OTHER_NAMES = {
    "args": ("extra_args", "flags"),
    "env": ("env_vars", "environment"),
    "mounts": ("volumes",),
    "repo": ("model_path", "model_id"),
    "shots": ("num_fewshot", "fewshot"),
    "input": ("isl", "input_len"),
    "output": ("osl", "output_len"),
    "concurrency": ("max_concurrency", "num_concurrent"),
    "requests": ("num_prompts",),
    "rate": ("request_rate",),
}
"""What the engines' clients, lm-eval and others' recipes call our keys."""
_FORMS = {
    r"[\d.]+ ?%": "write a fraction from 0 to 1, as in 0.93",
    r"\d+(,\d+)+": "write a decimal point, and no separator for thousands",
    r"[\d.]+ ?(s|m|min|h)": "times are in seconds, without a unit",
    r"[\d.]+[kK]": "write it out, as in 8192",
}


def is_spec(shape: Shape) -> TypeGuard[type[Spec]]:
    return isinstance(shape, type) and issubclass(shape, Spec)


def is_dict(shape: Shape) -> bool:
    return _origin(shape) is dict


def is_tuple(shape: Shape) -> bool:
    return _origin(shape) is tuple


def bare(shape: Shape) -> Shape:
    return get_args(shape)[0] if _origin(shape) is Annotated else shape


@cache
def fields(spec: type[Spec]) -> dict[str, Shape]:
    """The fields that a file may hold."""
    known = spec.model_fields
    if spec is Cell:
        # In hints and in written YAML, the gates' keys follow those that describe the server.
        server = dict(takewhile(lambda item: item[0] != "rehearse", known.items()))
        installed = registered_keys().model_fields
        known = server | installed | known | installed
    return {name: field.annotation for name, field in known.items() if not field.exclude}


def alternatives(shape: Shape) -> list[Shape]:
    members = get_args(shape) if _origin(shape) in (Union, UnionType) else (shape,)
    return [member for member in members if member is not NoneType]


def choose(shape: Shape, node: Node) -> Shape:
    """The member of a union that the node means, so that it is judged once."""
    members = alternatives(shape)
    for member in filter(is_spec, members):
        if member.told_by and not is_null(children(node).get(member.told_by)):
            return member
    members = [one for one in members if not (is_spec(one) and one.told_by)] or members
    fitting = (one for one in members if (is_spec(one) or is_dict(one)) == isinstance(node, Map))
    return next(fitting, members[0])


def build(spec: type[S], node: Node, path: FieldPath = ()) -> tuple[S | None, list[Problem]]:
    builder = _Builder()
    value = builder.value(node, spec, path)
    return None if builder.problems else value, builder.problems


def boolean(node: Node | None) -> bool | None:
    return _BOOLEANS.get(node.text) if isinstance(node, Scalar) and node.plain else None


def written_keys(spec: type[Spec]) -> list[str]:
    if spec is Cell:
        return [*(key for key in fields(Cell) if key not in ("id", "model")), *DIRECTIVES]
    return list(fields(spec))


def unknown_key(key: str, known: Collection[str]) -> str:
    return f"unknown key{hint(_meant(key, known) or key, known)}"


def _meant(key: str, known: Collection[str]) -> str | None:
    renamed = (ours for ours in known if key.replace("-", "_") in _OTHER_NAMES.get(ours, ()))
    return next(renamed, None) or nearest(key, known)


@cache
def _adapter(shape: Shape) -> TypeAdapter[Any]:
    return TypeAdapter(shape, config=ConfigDict(allow_inf_nan=False))


class _Builder:
    """Walks a tree beside its type, and collects every problem on the way."""

    def __init__(self) -> None:
        self.problems: list[Problem] = []
        self._sources: list[str] = []
        """Those written in maps of free names. They join the `source` of the thing around them."""

    def refuse(self, place: Place, path: FieldPath, message: str) -> None:
        self.problems.append(Problem(place, path, message))

    def value(self, node: Node, shape: Shape, path: FieldPath) -> Any:
        shape = choose(shape, node)
        if isinstance(node, ErrorNode):
            self.refuse(node.place, path, node.message)
        elif shape is JsonValue:
            return self._flag(node, path) if path[-2] in ("args", "if_given") else self._json(node, path)
        elif is_spec(shape) or is_dict(shape):
            if isinstance(node, Map):
                return self._spec(node, shape, path) if is_spec(shape) else self._dict(node, shape, path)
            self.refuse(node.place, path, "expected a map of key: value")
        elif is_tuple(shape):
            if isinstance(node, List):
                item = get_args(shape)[0]
                return tuple(self.value(one, item, (*path, str(n))) for n, one in enumerate(node.items))
            self.refuse(node.place, path, "expected a list, as in [a, b]")
        elif isinstance(node, Scalar) and not is_null(node):
            return self._scalar(node, shape, path)
        else:
            found = "a list" if isinstance(node, List) else "a map" if isinstance(node, Map) else "null"
            advice = "; put it in quotes" if shape is str else ""
            wanted = _WANTED.get(bare(shape), "one value")
            self.refuse(node.place, path, f"expected {wanted}, not {found}{advice}")
        return None

    def _spec(self, node: Map, spec: type[Spec], path: FieldPath) -> Spec | None:
        before = len(self.problems)
        outer, self._sources = self._sources, []
        known = fields(spec)
        data: dict[str, Any] = {spec.name_field: path[-1]} if spec.name_field else {}
        refused = set()
        for key, child in node.items.items():
            count = len(self.problems)
            if key not in known:
                self.refuse(child.place, (*path, key), unknown_key(key, written_keys(spec)))
                refused.add(_meant(key, known))
            elif not is_null(child):
                data[key] = self.value(child, known[key], (*path, key))
            if len(self.problems) > count:
                refused.add(key)
        if self._sources:
            data["source"] = "; ".join(filter(None, (data.get("source"), *self._sources)))
        self._sources = outer
        try:
            built = spec.model_validate(data)
        except ValidationError as error:
            for detail in error.errors():
                if (key := str(detail["loc"][0])) not in refused:
                    refused.add(key)
                    self.refuse(place_of(node, (key,)), (*path, key), _explain(path, key, detail))
            return None
        return built if len(self.problems) == before else None

    def _dict(self, node: Map, shape: Shape, path: FieldPath) -> dict[Any, Any]:
        keys, values = get_args(shape)
        built = {}
        # Whether `source` is a note here, and not one of the names.
        takes_note = path[0] != "overlay" and path[-1] != "gen_kwargs"
        for text, child in node.items.items():
            if is_null(child):
                continue
            if text == "source" and isinstance(child, Scalar) and takes_note:
                self._sources.append(child.text)
                continue
            key = self._scalar(Scalar(child.place, text), keys, (*path, text))
            if key is not None and key in built:
                self.refuse(child.place, (*path, text), "repeated key; keep one")
            built[key] = self.value(child, values, (*path, text))
        return built

    def _scalar(self, node: Scalar, shape: Shape, path: FieldPath) -> Any:
        text = node.text
        if re.search("[\0\ud800-\udfff]", text):
            self.refuse(node.place, path, "holds a NUL or half a Unicode character")
            return None
        if shape is str:
            return text
        if _origin(shape) is Literal:
            if text.lower() not in get_args(shape):
                self.refuse(node.place, path, f"unknown value {quoted(text)}{hint(text, get_args(shape))}")
            return text.lower()
        try:
            return _adapter(shape).validate_python(text)
        except ValidationError as error:
            detail = error.errors()[0]
            wanted = f"expected {_WANTED[bare(shape)]}" if "parsing" in detail["type"] else _plain(detail)
            self.refuse(node.place, path, f"{wanted}, not {quoted(text)}{_advice(text, path)}")
            return None

    def _flag(self, node: Node, path: FieldPath) -> JsonValue:
        """A flag's value reaches argv as it was written."""
        if isinstance(node, List):
            return [self._word(item, path) for item in node.items]
        return flag if (flag := boolean(node)) is not None else self._word(node, path)

    def _word(self, node: Node, path: FieldPath) -> JsonValue:
        if not isinstance(node, Scalar):
            return self._json(node, path)
        text: str = self._scalar(node, str, path) or ""
        return as_written(text) if node.plain else text

    def _json(self, node: Node, path: FieldPath) -> JsonValue:
        if isinstance(node, Map):
            return {key: self._json(item, (*path, key)) for key, item in node.items.items()}
        if isinstance(node, List):
            return [self._json(item, path) for item in node.items]
        if isinstance(node, ErrorNode):
            self.refuse(node.place, path, node.message)
        elif not is_null(node):
            decimal = re.sub(r"^(-?)\.", r"\g<1>0.", node.text)
            readings = (boolean(node), number(decimal)) if node.plain else ()
            text: str = self._scalar(node, str, path)
            return next((value for value in readings if value is not None), text)
        return None


def _advice(text: str, path: FieldPath) -> str:
    """For a number that is written as people write it."""
    if "concurrency" in path and re.fullmatch(r"\d+([, ]+\d+)+", text):
        return f"; write [{', '.join(re.split('[, ]+', text))}]"
    return next((f"; {advice}" for form, advice in _FORMS.items() if re.fullmatch(form, text)), "")


def _plain(detail: ErrorDetails) -> str:
    return re.sub(r"^\w+ should", "must", detail["msg"])


def _explain(path: FieldPath, key: str, detail: ErrorDetails) -> str:
    given = detail["input"]
    if detail["type"] == "missing" and (*path, key) == ("backend",):
        return f"is required; choose from {', '.join(registered('backends'))}"
    if detail["type"] == "missing" and detail["loc"] == (key,):
        return "is required, unless the workload has traces" if path[:-1] == ("perf",) else "is required"
    if detail["type"] == "less_than_equal" and detail["ctx"]["le"] == 1 and given <= 100:
        return f"is a fraction from 0 to 1, not a percentage; write {given / 100:g}"
    if detail["type"] in ("missing", "too_long"):
        return "takes two values, the first and the last"
    return f"{_plain(detail)}, not {given}"
