"""What kind of value a field takes, read from the catalog's types."""

from functools import cache
from types import NoneType, UnionType
from typing import Annotated, Any, TypeGuard, Union, get_args, get_origin

from servegate.catalog.cell import Gpus, Offload, Overlay, OverlayInput
from servegate.catalog.perf import FixedLength, Traces
from servegate.catalog.spec import Spec
from servegate.catalog.tree import Map, Node, children, is_null

Shape = Any
"""A type annotation."""

SHORTHANDS: dict[type[Spec], str] = {
    Gpus: "count",
    Offload: "tier",
    Overlay: "dockerfile",
    OverlayInput: "path",
}
"""The field that a lone value stands for."""


def is_spec(shape: Shape) -> TypeGuard[type[Spec]]:
    return isinstance(shape, type) and issubclass(shape, Spec)


def is_dict(shape: Shape) -> bool:
    return get_origin(shape) is dict


def is_tuple(shape: Shape) -> bool:
    return get_origin(shape) is tuple


def bare(shape: Shape) -> Shape:
    return get_args(shape)[0] if get_origin(shape) is Annotated else shape


@cache
def fields(spec: type[Spec]) -> dict[str, Shape]:
    """The fields that a file may hold."""
    return {name: field.annotation for name, field in spec.model_fields.items() if not field.exclude}


def alternatives(shape: Shape) -> list[Shape]:
    members = get_args(shape) if get_origin(shape) in (Union, UnionType) else (shape,)
    return [member for member in members if member is not NoneType]


def choose(shape: Shape, node: Node) -> Shape:
    """The member of a union that the node means, so that it is judged once."""
    members = alternatives(shape)
    if Traces in members:
        return FixedLength if is_null(children(node).get("traces")) else Traces
    fitting = (one for one in members if (is_spec(one) or is_dict(one)) == isinstance(node, Map))
    return next(fitting, members[0])
