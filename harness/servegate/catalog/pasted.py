"""Finds a place in the cell for each part of a recipe that was pasted as it is."""

from contextlib import suppress
from dataclasses import replace
from typing import TypeVar

from servegate.catalog.cell import Cell, Gpus
from servegate.catalog.checks import VISIBILITY, is_gpu_image
from servegate.catalog.command_line import split_variables
from servegate.catalog.parallel import ENGINES, gpus_for, long_name
from servegate.catalog.roles import total_gpus, worker_cell
from servegate.catalog.spec import Spec
from servegate.catalog.tree import ErrorNode, Map, Node, Scalar, children, is_null, same_key, text_of
from servegate.errors import InputError

ADDRESS_FLAGS = ("--host", "--port", "--server-port")
_PAIRING_FLAGS = (
    *("--disaggregation-bootstrap-port", "--base-gpu-id", "--nccl-port", "--dist-init-addr"),
    *("--prefill", "--decode", "--prometheus-port", "--prometheus-host"),
)
_SIZES = {"count", "tensor_parallel"}

P = TypeVar("P", bound=Spec)


class Pasted(Scalar):
    """A value out of a command line, which was written for another machine."""


def with_variables(cell: Map) -> Map:
    """`env` as a map, with the variables that lead `args` beneath its own."""
    items = dict(cell.items)
    if text_of(env := items.get("env")) and isinstance(env, Scalar):
        variables, rest = _split(env)
        items["env"] = rest if isinstance(rest, ErrorNode) else env if rest.text else variables
    if isinstance(args := items.get("args"), Scalar):
        variables, items["args"] = _split(args)
        own = items.get("env")
        if variables.items and isinstance(own, Map):
            items["env"] = Map(own.place, variables.items | own.items)
        elif variables.items and is_null(own):
            items["env"] = variables
    return replace(cell, items=items)


def _split(node: Scalar) -> tuple[Map, Scalar | ErrorNode]:
    try:
        variables, rest = split_variables(node.text)
    except InputError as error:
        return Map(node.place), ErrorNode(node.place, str(error))
    values: dict[str, Node] = {
        name: Pasted(node.place, text, plain=False) for name, text in variables.items()
    }
    return Map(node.place, values), replace(node, text=rest, plain=False) if variables else node


def settled(cell: Cell, tree: Map) -> Cell:
    """Without the recipe's address, served name and devices, and with as many GPUs as its sizes take."""
    if cell.backend == "custom":
        return cell
    cell = _without_leased(cell, tree)
    if not cell.roles:
        return cell.model_copy(update={"gpus": _sized(cell)})
    written = children(tree.items.get("roles"))
    roles = cell.roles.model_copy(
        update={name: _of_role(part, written.get(name), cell) for name, part in cell.roles.each.items()}
    )
    for name, role in roles.of_workers.items():
        worker = worker_cell(cell.model_copy(update={"roles": roles}), name)
        own = role.gpus.model_copy(update=_sized(worker).model_dump(include=_SIZES, exclude_unset=True))
        roles = roles.model_copy(update={name: role.model_copy(update={"gpus": own})})
    sized = any("count" in role.gpus.model_fields_set for role in roles.of_workers.values())
    derived = {"count": total_gpus(roles)} if sized and "count" not in cell.gpus.model_fields_set else {}
    return cell.model_copy(update={"roles": roles, "gpus": cell.gpus.model_copy(update=derived)})


def _without_leased(part: P, tree: Node | None) -> P:
    update: dict[str, object] = {}
    flags = (
        *ADDRESS_FLAGS,
        "--served-model-name",
        *(() if isinstance(part, Cell) and not part.roles else _PAIRING_FLAGS),
    )
    for field, leased in (("args", flags), ("env", VISIBILITY)):
        given = children(children(tree).get(field))
        gone = [key for key, node in given.items() if isinstance(node, Pasted) and same_key(key) in leased]
        if gone:
            update[field] = {key: value for key, value in getattr(part, field).items() if key not in gone}
    return part.model_copy(update=update)


def _of_role(part: P, tree: Node | None, cell: Cell) -> P:
    """With the nulls that take one of the cell's flags or variables away from it."""
    part, update = _without_leased(part, tree), {}
    for field in ("args", "env"):
        shared, given = set(map(long_name, getattr(cell, field))), children(children(tree).get(field))
        if nulls := [key for key, node in given.items() if is_null(node) and long_name(key) in shared]:
            update[field] = getattr(part, field) | dict.fromkeys(nulls)
    return part.model_copy(update=update)


def _sized(cell: Cell) -> Gpus:
    needed = None
    # A size that is no number is left to the engine's rules.
    with suppress(InputError):
        needed = gpus_for(cell.backend, cell.args) if cell.backend in ENGINES else None
    if cell.gpus.tensor_parallel is not None or not needed:
        return cell.gpus
    if "count" in cell.gpus.model_fields_set:
        fits = cell.gpus.count == needed.count
    else:
        # A server on CPU may have a tensor-parallel size of 1 too.
        fits = (needed.tensor_parallel or needed.count) > 1 or bool(cell.gpus.arch) or is_gpu_image(cell)
    return cell.gpus.model_copy(update=needed.model_dump(include=_SIZES)) if fits else cell.gpus
