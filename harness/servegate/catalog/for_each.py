"""Expands a cell into one for each value of its `for_each`."""

import ast
import operator
import re
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

from servegate.catalog.axes import Values, combinations, suffix
from servegate.catalog.builder import boolean
from servegate.catalog.command_line import number
from servegate.catalog.spec import FieldPath
from servegate.catalog.tree import ErrorNode, List, Map, Node, Scalar, is_null
from servegate.errors import InputError
from servegate.text import hint, quoted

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
    return ((suffix(values), values) for values in combinations(cell.items.get("for_each")))


def fill(cell: Map, values: Values) -> Map:
    cell = cell.without("for_each")
    return _fill_map(cell, values) if values else cell


def _fill_map(node: Map, values: Values, path: FieldPath = ()) -> Map:
    items: dict[str, Node] = {}
    for key, child in node.items.items():
        name = _fill_text(Scalar(child.place, key), values)
        if not isinstance(name, Scalar):
            items[key] = name
            continue
        filled = _fill(child, values, (*path, key))
        is_flag = path == ("args",) or (path[:1], path[2:]) == (("roles",), ("args",))
        off = is_flag and boolean(filled) is False and boolean(child) is None
        items[name.text] = _left_out(name) if off else filled
    return Map(node.place, items)


def _left_out(flag: Scalar) -> Node:
    """A key of a flag's JSON is no switch: left out, it may well be true."""
    if "." in flag.text:
        return ErrorNode(flag.place, 'takes a value; write ["true", "false"] in for_each, with the quotes')
    return Scalar(flag.place, "null")


def _fill(node: Node, values: Values, path: FieldPath) -> Node:
    if isinstance(node, Map):
        if len(node.items) == 1 and (key := next(iter(node.items))) in values and is_null(node.items[key]):
            return ErrorNode(node.place, f'YAML reads {{{key}}} as a map; write "{{{key}}}"')
        return _fill_map(node, values, path)
    if isinstance(node, List):
        filled = ((item, _fill(item, values, (*path, ""))) for item in node.items)
        return List(node.place, tuple(new for old, new in filled if is_null(old) or not is_null(new)))
    if not isinstance(node, Scalar):
        return node
    try:
        if (whole := _BRACES.fullmatch(node.text)) and (value := _evaluate(whole[1], values)):
            return replace(value, place=node.place)
    except InputError as error:
        return ErrorNode(node.place, str(error))
    return _fill_text(node, values)


def _fill_text(node: Scalar, values: Values) -> Node:
    def text(found: re.Match[str]) -> str:
        value = _evaluate(found[1], values)
        if value and is_null(value):
            raise InputError(f'{found[0]} is null, which can only be a whole value; write "" for no text')
        return value.text if value else found[0]

    try:
        return replace(node, text=_BRACES.sub(text, node.text))
    except InputError as error:
        return ErrorNode(node.place, str(error))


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
        case ast.Attribute(value=ast.Name(id=group), attr=name):
            raise InputError(f"a paired value goes by its own name; write {name} for {group}.{name}")
        case ast.UnaryOp(op=ast.USub()):
            return -_arithmetic(node.operand, values)
        case ast.BinOp(op=op) if type(op) in _OPERATORS:
            return _OPERATORS[type(op)](_arithmetic(node.left, values), _arithmetic(node.right, values))
        case ast.Call(func=ast.Name(id=name)) if name in _FUNCTIONS:
            return _FUNCTIONS[name](_arithmetic(argument, values) for argument in node.args)
    raise ValueError(node)
