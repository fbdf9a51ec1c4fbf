"""Cells made in code, and what a backend makes of them."""

import json

from servegate.backends.launch import Placement
from servegate.backends.rules import rule_problems
from servegate.catalog.cell import Cell
from servegate.registry import backend_for

PORTS = (9000, 9001, 9002, 9003)


def make_cell(backend="vllm", *, model=None, gpus=8, **fields):
    if backend == "custom":
        fields.setdefault("command", ["serve", "{model}", "--host", "{host}", "--port", "{port}"])
    return Cell.model_validate(
        {
            "id": "m-c",
            "model": {"name": "m", "repo": "org/model", **(model or {})},
            "backend": backend,
            "image": "engine:1",
            "gpus": gpus if isinstance(gpus, dict) else {"count": gpus},
            **fields,
        }
    )


def launch_of(cell, **placement):
    return backend_for(cell).launch(cell, Placement(PORTS, **placement))


def broken(cell, image_env=None):
    """The names of the rules that the cell breaks."""
    return [violation.rule for violation in rule_problems(cell, image_env)]


def after(argv, flag):
    """The word after a flag that is given exactly once."""
    assert argv.count(flag) == 1, argv
    return argv[argv.index(flag) + 1]


def json_after(argv, flag):
    return json.loads(after(argv, flag))
