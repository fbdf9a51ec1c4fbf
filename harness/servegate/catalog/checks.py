"""What a cell must hold beyond the types of its fields. Each engine's own rules are in `backends`."""

import re
from collections.abc import Mapping
from itertools import pairwise

from pydantic import JsonValue

from servegate.catalog import roles
from servegate.catalog.cell import Cell, Gpus, Role, Router
from servegate.catalog.mounts import mount_problems
from servegate.catalog.names import folder_problem, marker_problem
from servegate.catalog.spec import FieldPath, Problems, Spec
from servegate.secrets import looks_secret
from servegate.text import quoted

VARIABLE = re.compile(r"[A-Za-z_][A-Za-z0-9_]*")
VISIBILITY = ("HIP_VISIBLE_DEVICES", "ROCR_VISIBLE_DEVICES", "CUDA_VISIBLE_DEVICES")

# The dynamic loader expands these three itself.
_UNEXPANDED = re.compile(r"\$(?!\{?(?:ORIGIN|LIB|PLATFORM)\b)[{(]?[A-Za-z_]")
SECRET_ADVICE = (
    "looks like a secret, and a cell is stored with its results; "
    "export it, and list the variable's name under `secrets` in servegate.toml"
)
_GPU_IMAGE = re.compile(r"rocm|cuda|gfx9|mi3\d+x|vllm/vllm-openai|lmsysorg/sglang")
_ARCHS = {"mi35": "gfx950", "mi30": "gfx942", "mi32": "gfx942"}


def problems(cell: Cell) -> Problems:
    if cell.backend == "custom" and not cell.command:
        yield ("command",), 'the custom backend needs one, as in [python3, server.py, --port, "{port}"]'
    if cell.backend != "custom" and cell.command:
        yield ("command",), f"is only for the custom backend; {cell.backend}'s flags go in args"
    if not cell.model.repo.strip():
        yield ("model", "repo"), "is empty; give a Hugging Face repo, such as org/model, or a local folder"
    for number, tag in enumerate(cell.tags):
        if problem := marker_problem(tag):
            yield ("tags", str(number)), problem
    yield from mount_problems(cell.mounts, ("mounts",))
    yield from _gpus(cell.gpus)
    yield from roles.problems(cell)
    for within, part in roles.parts(cell).items():
        yield from (((*within, *path), message) for path, message in _launch(part))
    yield from _secrets(cell)
    yield from _gate_settings(cell)
    offload = cell.offload
    if offload and cell.offloads and (offload.gb is None) == (offload.dram_share is None):
        yield ("offload",), "needs exactly one budget, dram_share or gb; null removes an inherited one"
    for name in cell.overlay.inputs if cell.overlay else ():
        if problem := folder_problem(name):
            yield ("overlay", "inputs", name), problem


def warnings(cell: Cell) -> list[str]:
    """What is allowed, but seldom meant."""
    found = [
        f"{'.'.join((*within, 'env', name))}: `$` is not expanded, so the server gets this text as written, "
        "in place of any value that its image sets; write the whole value out"
        for within, part in roles.parts(cell).items()
        for name, value in part.env.items()
        if _UNEXPANDED.search(value or "")
    ]
    if is_gpu_image(cell) and not cell.gpus.count and "count" not in cell.gpus.model_fields_set:
        fix = "write how many it needs, as in gpus: 8, or gpus: 0 if none is meant"
        found.append(f"gpus: is not set, so this GPU image would start with no GPU; {fix}")
    return found


def is_gpu_image(cell: Cell) -> bool:
    """Going by the name of the image that it runs in."""
    image = "" if cell.runtime == "process" else (cell.image or "").lower()
    return bool(_GPU_IMAGE.search(image)) and not re.search("cpu|xeon", image)


def arch_of(text: str) -> str | None:
    """The architecture of the GPU that the text names, such as MI355X."""
    return next((arch for gpu, arch in _ARCHS.items() if gpu in text.lower()), None)


def _launch(part: Cell | Role | Router) -> Problems:
    if not isinstance(part, Role) and part.image is not None and len(part.image.split()) != 1:
        yield ("image",), "must be one image reference, without spaces"
    yield from _args(part.args)
    for name in part.env:
        if not VARIABLE.fullmatch(name):
            yield ("env", name.partition("=")[0]), "is not a variable's name; write NAME: value"


def _gpus(gpus: Gpus) -> Problems:
    if gpus.arch and "count" not in gpus.model_fields_set:
        yield ("gpus", "count"), "is required with arch, or the server would get no GPU"
    for number, name in enumerate(gpus.arch):
        if arch := arch_of(name):
            message = f"{quoted(name)} is a product; write its architecture, {arch}"
            yield ("gpus", "arch", str(number)), message


def _args(args: Mapping[str, JsonValue]) -> Problems:
    for flag, value in args.items():
        name = re.split(r"[\s=]", flag)[0]
        if name != flag:
            yield ("args", name), "the flag and its value run together; write --flag: value"
        elif not re.match(r"--?[^-]", flag):
            yield ("args", flag), f"is not a flag; write --{flag.lstrip('-–—')}"  # noqa: RUF001
        elif value is False:
            yield ("args", flag), "false is ambiguous; write null to leave it out, or the engine's --no- flag"
        elif value == []:
            yield ("args", flag), "has no values; write true for a bare flag, or null to leave it out"


def _secrets(cell: Cell) -> Problems:
    places: dict[FieldPath, Mapping[str, object]] = {
        (*within, key): getattr(part, key)
        for within, part in roles.parts(cell).items()
        for key in ("env", "args")
    }
    if cell.overlay:
        places["overlay", "args"] = cell.overlay.args
    for path, values in places.items():
        for name, value in values.items():
            if value is not None and looks_secret(name, value):
                yield (*path, name), SECRET_ADVICE
    for number, (word, following) in enumerate(pairwise((*cell.command, ""))):
        name, equals, given = word.partition("=")
        if word.startswith("--") and not equals and not following.startswith("-"):
            given = following
        if looks_secret(name, given):
            yield ("command", str(number)), f"{name} {SECRET_ADVICE}"


def _gate_settings(cell: Cell) -> Problems:
    for key, settings in (cell.model_extra or {}).items():
        named = settings.items() if isinstance(settings, dict) else ()
        for path, spec in [((key,), settings), *(((key, name), spec) for name, spec in named)]:
            if path[1:] and (problem := folder_problem(path[1])):
                yield path, problem
            for inner, message in spec.problems() if isinstance(spec, Spec) else ():
                yield (*path, *inner), message
