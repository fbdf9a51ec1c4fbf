"""Writes cells out: as catalog YAML, and as the definition that a result keeps."""

import io
from collections.abc import Mapping, Sequence
from itertools import groupby
from typing import Any

from pydantic import ValidationError
from ruamel.yaml import YAML
from ruamel.yaml.comments import CommentedSeq

from servegate.catalog.builder import fields
from servegate.catalog.cell import Cell, gate_keys, named_keys, registered_keys
from servegate.errors import InputError


def definition(cell: Cell) -> dict[str, Any]:
    """Defaults are kept, so that it means the same to a later release."""
    return cell.model_dump(mode="json")


def from_definition(data: Mapping[str, Any]) -> Cell:
    """Without the fields, tasks and workloads that only a later release knows."""
    try:
        keys = registered_keys().model_validate({"runtime": "docker", **data}, extra="ignore")
        given = {key: value for key, value in keys if key in gate_keys() and value is not None}
        return Cell.model_validate(data, extra="ignore").model_copy(update=given)
    except ValidationError as error:
        first = error.errors()[0]
        if len(first["loc"]) > 1 and (kind := str(first["loc"][0])) in named_keys():
            rest = {name: each for name, each in data[kind].items() if name != first["loc"][1]}
            return from_definition({**data, kind: rest})
        why = f"{'.'.join(map(str, first['loc']))}: {first['msg']}"
        raise InputError(f"the stored cell cannot be read by this servegate: {why}") from None


def to_yaml(cells: Sequence[Cell]) -> str:
    """One document for each run of cells that share a model."""
    documents = [
        {
            "model": model.model_dump(mode="json", exclude_defaults=True),
            "cells": {cell.id.removeprefix(f"{model.name}-"): _body(cell) for cell in group},
        }
        for model, group in groupby(cells, key=lambda cell: cell.model)
    ]
    yaml = YAML()
    yaml.width = 1 << 20
    # A key with nothing after it is refused as a mistake.
    yaml.representer.add_representer(
        type(None), lambda writer, _: writer.represent_scalar("tag:yaml.org,2002:null", "null")
    )
    stream = io.StringIO()
    yaml.dump_all(map(_compact, documents), stream)
    return stream.getvalue()


def _body(cell: Cell) -> dict[str, Any]:
    body = cell.model_dump(exclude_defaults=True, exclude={"id", "model"})
    for key, settings in (cell.model_extra or {}).items():
        if not settings:
            del body[key]
        for name, spec in settings.items() if isinstance(settings, dict) else ():
            if body[key][name].get(spec.name_field) == name:
                del body[key][name][spec.name_field]
    if "runtime" in cell.model_fields_set:
        body["runtime"] = cell.runtime
    if cell.roles:
        # The count follows from the roles.
        body.pop("gpus", None)
        body |= {"gpus": {"arch": cell.gpus.arch}} if cell.gpus.arch else {}
        for name, role in cell.roles.of_workers.items() if cell.gpus.count else ():
            body["roles"][name]["gpus"] = {"count": role.gpus.count} | body["roles"][name].get("gpus", {})
    elif cell.gpus.arch:
        body["gpus"] = {"count": cell.gpus.count} | body["gpus"]
    return {"backend": cell.backend} | {key: body[key] for key in fields(Cell) if key in body}


def _compact(value: Any, verbatim: bool = False) -> Any:
    """Lists go on one line, and our own whole numbers lose their `.0`."""
    if isinstance(value, float) and value.is_integer() and not verbatim:
        return int(value)
    if isinstance(value, dict):
        return {key: _compact(item, verbatim or key in ("args", "gen_kwargs")) for key, item in value.items()}
    if isinstance(value, list | tuple):
        items = CommentedSeq(_compact(item, verbatim) for item in value)
        items.fa.set_flow_style()
        return items
    return value
