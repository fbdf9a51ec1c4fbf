"""Finds a place in the cell for each part of a recipe that was pasted as it is."""

from contextlib import suppress
from dataclasses import replace

from servegate.catalog.cell import Cell, Gpus
from servegate.catalog.checks import VISIBILITY, is_gpu_image
from servegate.catalog.command_line import split_variables
from servegate.catalog.parallel import ENGINES, gpus_for
from servegate.catalog.tree import ErrorNode, Map, Node, Scalar, children, is_null, same_key, text_of
from servegate.errors import InputError

ADDRESS_FLAGS = ("--host", "--port", "--server-port")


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
    update: dict[str, object] = {}
    for field, leased in (("args", (*ADDRESS_FLAGS, "--served-model-name")), ("env", VISIBILITY)):
        given = children(tree.items.get(field))
        gone = [key for key, node in given.items() if isinstance(node, Pasted) and same_key(key) in leased]
        if gone:
            update[field] = {key: value for key, value in getattr(cell, field).items() if key not in gone}
    # A size that is no number is left to the engine's rules.
    with suppress(InputError):
        if cell.backend in ENGINES and (gpus := _sized(cell)):
            update["gpus"] = gpus
    return cell.model_copy(update=update)


def _sized(cell: Cell) -> Gpus | None:
    if cell.gpus.tensor_parallel is not None or not (needed := gpus_for(cell.backend, cell.args)):
        return None
    if "count" in cell.gpus.model_fields_set:
        fits = cell.gpus.count == needed.count
    else:
        # A server on CPU may have a tensor-parallel size of 1 too.
        fits = (needed.tensor_parallel or needed.count) > 1 or bool(cell.gpus.arch) or is_gpu_image(cell)
    sizes = {"count": needed.count, "tensor_parallel": needed.tensor_parallel}
    return cell.gpus.model_copy(update=sizes) if fits else None
