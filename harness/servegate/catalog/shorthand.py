"""Spells out a cell's shorthands, so that `extends` and `--cell-set` merge like with like."""

import json
from dataclasses import replace
from typing import get_args

from pydantic import JsonValue

from servegate.catalog.builder import Shape, choose, fields, is_dict, is_spec, is_tuple
from servegate.catalog.cell import Cell, Role, Router, gate_keys
from servegate.catalog.command_line import parse_flags, split_words
from servegate.catalog.pasted import Pasted, with_variables
from servegate.catalog.spec import Place
from servegate.catalog.tree import ErrorNode, List, Map, Node, Scalar, is_null
from servegate.errors import InputError

_CASELESS = ("arch", "tags", "name")
_EXAMPLES = {
    "args": "{--max-num-seqs: 128}, or a command line",
    "env": "{NAME: value}",
    "accuracy": "{gsm8k: {threshold: 0.9}}",
    "probes": "{length: {}, cache: {}}, or all",
    "roles": "{prefill: {gpus: 4}, decode: {gpus: 4}}",
    **dict.fromkeys(("prefill", "decode"), "{gpus: 4, workers: 1}"),
    "model": "{name: mine, repo: org/model}",
}


def expand_shorthand(node: Node, shape: Shape = Cell, name: str = "") -> Node:
    shape = choose(shape, node)
    if isinstance(node, ErrorNode):
        return replace(node, remains=node.remains and expand_shorthand(node.remains, shape, name))
    if isinstance(node, Scalar):
        return _scalar(node, shape, name)
    if isinstance(node, List) and is_tuple(shape):
        return List(node.place, tuple(_folded(item, name) for item in node.items))
    if isinstance(node, Map) and is_spec(shape):
        node = with_variables(node) if shape in (Cell, Role, Router) else node
        known = fields(shape)
        expand = _test if shape.takes_all else expand_shorthand
        items = {k: expand(v, known[k], k) if k in known else v for k, v in node.items.items()}
        return Map(node.place, items)
    if isinstance(node, Map) and is_dict(shape):
        return Map(node.place, {k: _entry(k, v, get_args(shape)[1], name) for k, v in node.items.items()})
    return _misfit(node, shape, name)


def _misfit(node: Node, shape: Shape, name: str) -> Node:
    """Marked now, as a map that was merged over it later would hide the mistake."""
    if not (is_spec(shape) or is_dict(shape)):
        return node
    example = f", as in {_EXAMPLES[name]}" if name in _EXAMPLES else ""
    return ErrorNode(node.place, f"expected a map of key: value{example}")


def _is_blank(node: Node) -> bool:
    return isinstance(node, Scalar) and node.plain and not node.text


def _test(node: Node, shape: Shape, name: str) -> Node:
    """One that is named must not be dropped as null, nor taken for a switch."""
    if isinstance(node, Scalar) and is_spec(choose(shape, node)) and (_is_blank(node) or not is_null(node)):
        return ErrorNode(node.place, "write {} for the defaults, a map of settings, or null to remove it")
    return expand_shorthand(node, shape, name)


def _entry(key: str, node: Node, shape: Shape, parent: str) -> Node:
    """YAML reads `--flag:` and `gsm8k:` as null, which would drop what the writer meant to add."""
    if _is_blank(node) and key[:1].isdigit() and parent in ("args", "env"):
        return ErrorNode(node.place, "a comma ends a value between braces; put the value in quotes")
    if _is_blank(node):
        wanted = {"args": "true for a bare flag", "accuracy": "{} for the defaults"}.get(parent, "one")
        return ErrorNode(node.place, f"has no value; write {wanted}, or null to remove it")
    is_note = key == "source" and isinstance(node, Scalar) and parent != "inputs"
    return node if is_note else expand_shorthand(node, shape)


def _folded(node: Node, name: str) -> Node:
    return replace(node, text=node.text.lower()) if name in _CASELESS and isinstance(node, Scalar) else node


def _scalar(node: Scalar, shape: Shape, name: str) -> Node:
    if _is_blank(node) and not (is_spec(shape) or is_dict(shape) or is_tuple(shape)):
        return ErrorNode(node.place, "has no value; write one, or null to remove it")
    if _is_blank(node) and is_spec(shape) and name in gate_keys():
        wanted = "all" if shape.takes_all else "{} for the defaults"
        return ErrorNode(node.place, f"has no value; write {wanted}, or null to remove it")
    if _is_blank(node) and shape is Role:
        return ErrorNode(node.place, "has no value; write {gpus: N}, or {} for one worker with no GPU")
    if is_null(node):
        return node
    try:
        if name == "args" and get_args(shape) == (str, JsonValue):
            return _node(parse_flags(node.text), node.place)
        if name == "command":
            return _node(list(split_words(node.text)), node.place)
    except InputError as error:
        return ErrorNode(node.place, str(error))
    if is_tuple(shape):
        return List(node.place, (_folded(node, name),))
    if is_spec(shape) and shape.takes_all and node.text.lower() == "all":
        return _node({key: {} for key in fields(shape) if key != "source"}, node.place)
    if is_spec(shape) and shape.lone_field:
        return Map(node.place, {shape.lone_field: node})
    return _misfit(_folded(node, name), shape, name)


def _node(value: JsonValue, place: Place) -> Node:
    if isinstance(value, dict):
        return Map(place, {key: _node(item, place) for key, item in value.items()})
    if isinstance(value, list):
        return List(place, tuple(_node(item, place) for item in value))
    return Pasted(place, value, plain=False) if isinstance(value, str) else Pasted(place, json.dumps(value))
