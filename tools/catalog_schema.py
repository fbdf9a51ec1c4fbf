"""The JSON Schema of a catalog document as it is written, for editors.

`python tools/catalog_schema.py` prints it.
"""

import ast
import inspect
import json
from itertools import pairwise
from typing import Annotated, Any, Literal, get_args, get_origin

from pydantic import JsonValue, TypeAdapter

from servegate.catalog.builder import (
    Shape,
    alternatives,
    bare,
    fields,
    is_dict,
    is_spec,
    is_tuple,
    written_keys,
)
from servegate.catalog.cell import Cell, Model, registered_keys
from servegate.catalog.definition import SCHEMA
from servegate.catalog.spec import Spec
from servegate.gates.workloads.spec import METRICS

Schema = dict[str, Any]

_NULL = {"type": "null"}
_TEXT = {"type": ["string", "number", "boolean"]}
_PATTERN = {"$ref": "#/$defs/Pattern"}
_NAME = {"type": ["string", "number"], "pattern": "^[A-Za-z0-9_]+$"}
_SWEPT = {"anyOf": [{"type": "array", "items": {"anyOf": [_TEXT, _NULL]}, "minItems": 1}, _TEXT, _NULL]}
_PAIRED = {"type": "object", "additionalProperties": _SWEPT, "minProperties": 1}
_DIRECTIVES: dict[str, Schema] = {
    "extends": {
        "type": ["string", "number", "null"],
        "description": "A key of this document, or any cell's id. Maps merge, lists replace, null removes.",
    },
    "abstract": {"type": "boolean", "description": "Only a base for `extends`, and no cell itself."},
    "for_each": {
        "type": ["object", "array", "null"],
        "additionalProperties": {
            "anyOf": [_SWEPT, {"type": "array", "items": {"anyOf": [_PAIRED, _SWEPT]}, "minItems": 1}]
        },
        "items": _PAIRED,
        "minItems": 1,
        "description": 'One cell for each value: {c: [8, 16]} gives <key>_c8 and <key>_c16, and fills "{c}". '
        "[true, false] sweeps a switch, and [{tp: 4, c: 8}, {tp: 8, c: 16}] gives only those pairs.",
    },
}


def json_schema() -> Schema:
    """Little is required in it, as `extends` may supply any field; `servegate check` has the last word."""
    known: dict[str, Schema] = {"Pattern": {"type": "string", "pattern": r"\{.+\}"}}
    model, cell = _shape(Model, known), _shape(Cell, known)
    known["Model"]["required"] = ["name"]
    known["Model"]["properties"]["name"] = _NAME | {"description": _docstrings(Model)["name"]}
    return {
        "$schema": "https://json-schema.org/draft/2020-12/schema",
        "title": "servegate catalog",
        "type": "object",
        "properties": {
            "schema": {"const": SCHEMA},
            "source": _TEXT | {"description": _docstrings(Spec)["source"]},
            "model": model,
            "cells": {
                "type": "object",
                "minProperties": 1,
                "propertyNames": _NAME,
                "properties": {"source": _any_of(_TEXT, cell)},
                "additionalProperties": cell,
            },
        },
        "required": ["model", "cells"],
        "additionalProperties": False,
        "$defs": known,
    }


def _docstrings(spec: type[Spec]) -> dict[str, str]:
    """Read here, as pydantic's own option would parse the source at every import."""
    found = {}
    for base in filter(is_spec, reversed(spec.__mro__)):
        nodes = ast.walk(ast.parse(inspect.getsource(base)))
        for pair in (pair for node in nodes for pair in pairwise(ast.iter_child_nodes(node))):
            match pair:
                case ast.AnnAssign(target=ast.Name(id=name)), ast.Expr(value=ast.Constant(value=str(text))):
                    found[name] = text
    return found


def _any_of(*options: Schema) -> Schema:
    flat = [one for option in options for one in option.get("anyOf", [option])]
    return {"anyOf": [one for number, one in enumerate(flat) if one not in flat[:number]]}


def _shape(shape: Shape, known: dict[str, Schema], name: str = "") -> Schema:
    if len(members := alternatives(shape)) > 1:
        return _any_of(*(_shape(member, known) for member in members))
    shape = members[0]
    if is_spec(shape):
        if shape.__name__ not in known:
            known[shape.__name__] = _spec(shape, known)
        reference = {"$ref": f"#/$defs/{shape.__name__}"}
        if shape.takes_all:
            return _any_of(reference, {"const": "all"})
        return _any_of(reference, _field(shape, shape.lone_field, known)) if shape.lone_field else reference
    if is_tuple(shape):
        item = _shape(get_args(shape)[0], known)
        return _any_of({"type": "array", "items": item}, item)
    if is_dict(shape):
        return _dict(shape, known, name)
    if get_origin(shape) is Literal:  # type: ignore[comparison-overlap]
        caseless = "|".join(
            "".join(f"[{char}{char.upper()}]" if char.isalpha() else char for char in value)
            for value in get_args(shape)
        )
        return _any_of(
            {"enum": list(get_args(shape))}, {"type": "string", "pattern": f"^({caseless})$"}, _PATTERN
        )
    return _TEXT if bare(shape) is str else _any_of(TypeAdapter(shape).json_schema(), _PATTERN)


def _dict(shape: Shape, known: dict[str, Schema], name: str) -> Schema:
    values = get_args(shape)[1]
    if values is JsonValue and name == "args":
        flags = {
            "propertyNames": {"pattern": "^(-|source$)"},
            "additionalProperties": {"not": {"const": False}},
        }
        return _any_of({"type": "object"} | flags, {"type": "string"})
    if values is JsonValue:
        return {"type": "object"}
    value = _any_of(_shape(values, known), _NULL)
    schema = {
        "type": "object",
        "properties": {"source": _any_of(_TEXT, value)},
        "additionalProperties": value,
    }
    if name in ("at_least", "at_most"):
        known["Limits"] = schema | {"propertyNames": {"enum": [*METRICS, "source"]}}
        return {"$ref": "#/$defs/Limits"}
    return _any_of(schema, {"type": "string"}) if name == "env" else schema


def _field(spec: type[Spec], name: str, known: dict[str, Schema]) -> Schema:
    field = (
        registered_keys() if spec is Cell and name in registered_keys().model_fields else spec
    ).model_fields[name]
    members = alternatives(field.annotation)
    shape = Annotated[members[0], *field.metadata] if field.metadata else field.annotation
    return _shape(shape, known, name)


def _spec(spec: type[Spec], known: dict[str, Schema]) -> Schema:
    docstrings = _docstrings(spec)
    properties = {}
    for name in written_keys(spec):
        if name not in fields(spec):
            properties[name] = _DIRECTIVES[name]
            continue
        properties[name] = _any_of(_field(spec, name, known), _NULL)
        if name in docstrings:
            properties[name]["description"] = docstrings[name]
        default = (spec.model_fields.get(name) or registered_keys().model_fields[name]).default
        if isinstance(default, str | int | float):
            properties[name]["default"] = default
    described = {"description": inspect.cleandoc(spec.__doc__)} if spec.__doc__ else {}
    return {"type": "object", **described, "properties": properties, "additionalProperties": False}


if __name__ == "__main__":
    print(json.dumps(json_schema(), indent=1))
