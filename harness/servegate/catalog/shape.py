"""What kind of value a field takes, read from the catalog's types."""

from functools import cache
from types import NoneType, UnionType
from typing import Annotated, Any, TypeGuard, Union, get_args, get_origin

from servegate.catalog.cell import Cell, registered_keys
from servegate.catalog.problem import FieldPath
from servegate.catalog.spec import Spec
from servegate.catalog.tree import Map, Node, children, is_null

Shape = Any
"""A type annotation."""


def origin(shape: Shape) -> object:
    return get_origin(shape)


def is_spec(shape: Shape) -> TypeGuard[type[Spec]]:
    return isinstance(shape, type) and issubclass(shape, Spec)


def is_dict(shape: Shape) -> bool:
    return origin(shape) is dict


def is_tuple(shape: Shape) -> bool:
    return origin(shape) is tuple


def bare(shape: Shape) -> Shape:
    return get_args(shape)[0] if origin(shape) is Annotated else shape


@cache
def fields(spec: type[Spec]) -> dict[str, Shape]:
    """The fields that a file may hold."""
    known = spec.model_fields | (registered_keys().model_fields if spec is Cell else {})
    return {name: field.annotation for name, field in known.items() if not field.exclude}


def alternatives(shape: Shape) -> list[Shape]:
    members = get_args(shape) if origin(shape) in (Union, UnionType) else (shape,)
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


def takes_source(path: FieldPath) -> bool:
    """Whether `source`, in the map of free names at this path, is a note and not one of the names."""
    return path[0] != "overlay" and path[-1] != "gen_kwargs"
