"""Expands a cell into one for each value of its `for_each`."""

import ast
import math
import operator
import re
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from itertools import product
from typing import Any

from servegate.catalog.command_line import number
from servegate.catalog.names import tidy
from servegate.catalog.tree import ErrorNode, List, Map, Node, Scalar, is_null, message_of
from servegate.errors import InputError
from servegate.text import hint, quoted

Values = Mapping[str, Scalar]

MAX_EXPANSION = 256
_FILLED_LATER = ("port", "host", "model")
_BRACES = re.compile(r"(?<!\$)\{([\w\s+\-*/%(),.]{1,200})\}")
_OPERATORS: dict[type[ast.operator], Callable[[Any, Any], float]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.truediv,
    ast.FloorDiv: operator.floordiv,
    ast.Mod: operator.mod,
}
_FUNCTIONS: dict[str, Callable[..., float]] = {"min": min, "max": max}


def variants(cell: Map) -> Iterator[tuple[str, Values]]:
    """The suffix of each id, and the values that go with it."""
    axes = _axes(cell.items.get("for_each"))
    for chosen in product(*axes.values()):
        values = dict(zip(axes, chosen, strict=True))
        yield "".join(f"_{name}{tidy(value.text)}" for name, value in values.items()), values


def fill(cell: Map, values: Values) -> Map:
    cell = cell.without("for_each")
    return _fill_map(cell, values) if values else cell


def _axes(node: Node | None) -> dict[str, list[Scalar]]:
    if is_null(node):
        return {}
    if not isinstance(node, Map):
        raise InputError(message_of(node, "expected a map, as in {c: [8, 16]}"))
    axes = {}
    for name, given in node.items.items():
        if isinstance(given, ErrorNode):
            raise InputError(f"{name}: {given.message}")
        if is_null(given) or name == "source":
            continue
        if not re.fullmatch(r"[a-z][a-z0-9_]*", name) or name in (*_FILLED_LATER, *_FUNCTIONS):
            raise InputError(f"{quoted(name)} cannot name a value; choose a name such as c")
        items = given.items if isinstance(given, List) else (given,)
        axes[name] = [item for item in items if isinstance(item, Scalar) and not is_null(item)]
        if not items or len({tidy(item.text) for item in axes[name]}) != len(items):
            raise InputError(f"{name} needs a list of distinct numbers or words, as in [8, 16]")
    if math.prod(map(len, axes.values())) > MAX_EXPANSION:
        raise InputError(f"expands past the limit of {MAX_EXPANSION} cells")
    return axes


def _fill_map(node: Map, values: Values) -> Map:
    items = {}
    for key, child in node.items.items():
        name = _fill(Scalar(child.place, key), values)
        if isinstance(name, Scalar):
            items[name.text] = _fill(child, values)
        else:
            items[key] = name
    return Map(node.place, items)


def _fill(node: Node, values: Values) -> Node:
    if isinstance(node, Map):
        if len(node.items) == 1 and (key := next(iter(node.items))) in values and is_null(node.items[key]):
            return ErrorNode(node.place, f'YAML reads {{{key}}} as a map; write "{{{key}}}"')
        return _fill_map(node, values)
    if isinstance(node, List):
        return List(node.place, tuple(_fill(item, values) for item in node.items))
    if not isinstance(node, Scalar):
        return node
    try:
        if (whole := _BRACES.fullmatch(node.text)) and (value := _evaluate(whole[1], values)):
            return replace(value, place=node.place)
        text = _BRACES.sub(
            lambda found: (_evaluate(found[1], values) or Scalar(node.place, found[0])).text, node.text
        )
    except InputError as error:
        return ErrorNode(node.place, str(error))
    return replace(node, text=text)


def _evaluate(expression: str, values: Values) -> Scalar | None:
    """None for braces that name no value of ours: they belong to someone else."""
    expression = expression.strip()
    if expression in values:
        return values[expression]
    used = [values[name] for name in re.findall(r"[A-Za-z_]\w*", expression) if name in values]
    if not used:
        return None
    try:
        result = _arithmetic(ast.parse(expression, mode="eval").body, values)
        return Scalar(used[0].place, str(int(result) if result == int(result) else result))
    except (SyntaxError, TypeError, ValueError, ArithmeticError):
        message = "takes only numbers, + - * / // %, min and max, and no division by zero"
        raise InputError(f"{quoted('{' + expression + '}')} {message}") from None


def _arithmetic(node: ast.expr, values: Values) -> float:
    match node:
        case ast.Constant(value=int() | float() as constant):
            return constant
        case ast.Name(id=name) if name not in values:
            raise InputError(f"'{name}' is not in for_each{hint(name, values)}")
        case ast.Name(id=name) if (value := number(values[name].text)) is not None:
            return value
        case ast.UnaryOp(op=ast.USub()):
            return -_arithmetic(node.operand, values)
        case ast.BinOp(op=op) if type(op) in _OPERATORS:
            return _OPERATORS[type(op)](_arithmetic(node.left, values), _arithmetic(node.right, values))
        case ast.Call(func=ast.Name(id=name)) if name in _FUNCTIONS:
            return _FUNCTIONS[name](_arithmetic(argument, values) for argument in node.args)
    raise ValueError(node)
