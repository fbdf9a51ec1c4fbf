"""What a cell must hold beyond the types of its fields. Each engine's own rules are in `backends`."""

import re
from collections import Counter
from collections.abc import Iterator, Mapping
from itertools import pairwise

from pydantic import JsonValue

from servegate.catalog.cell import Cell, Gpus
from servegate.catalog.limits import CONCURRENCY, REQUESTS, TOKENS, TOKENS_IN_FLIGHT
from servegate.catalog.names import folder_problem, marker_problem
from servegate.catalog.problem import FieldPath
from servegate.gates.accuracy.spec import SET_ELSEWHERE
from servegate.gates.perf.spec import FixedLength, Range
from servegate.gates.workloads.spec import METRICS, Workload
from servegate.secrets import looks_secret
from servegate.text import hint, quoted

Problems = Iterator[tuple[FieldPath, str]]

VARIABLE = re.compile(r"[A-Za-z_][A-Za-z0-9_]*")
VISIBILITY = ("HIP_VISIBLE_DEVICES", "ROCR_VISIBLE_DEVICES", "CUDA_VISIBLE_DEVICES")

# The dynamic loader expands these three itself.
_UNEXPANDED = re.compile(r"\$(?!\{?(?:ORIGIN|LIB|PLATFORM)\b)[{(]?[A-Za-z_]")
SECRET_ADVICE = (
    "looks like a secret, and a cell is stored with its results; "
    "export it, and list the variable's name under `secrets` in servegate.toml"
)
_ARCHS = {"mi35": "gfx950", "mi30": "gfx942", "mi32": "gfx942"}
_FRACTIONS = ("error_rate", "hit_rate", "theoretical_hit_rate")


def problems(cell: Cell) -> Problems:
    if cell.backend == "custom" and not cell.command:
        yield ("command",), 'the custom backend needs one, as in [python3, server.py, --port, "{port}"]'
    if cell.backend != "custom" and cell.command:
        yield ("command",), f"is only for the custom backend; {cell.backend}'s flags go in args"
    if not cell.model.repo.strip():
        yield ("model", "repo"), "is empty"
    if cell.image is not None and len(cell.image.split()) != 1:
        yield ("image",), "must be one image reference, without spaces"
    for number, tag in enumerate(cell.tags):
        if fault := marker_problem(tag):
            yield ("tags", str(number)), fault
    yield from _gpus(cell.gpus)
    yield from _args(cell.args)
    yield from _env(cell.env)
    yield from _secrets(cell)
    yield from _accuracy(cell)
    for name, workload in cell.perf.items():
        if fault := folder_problem(name):
            yield ("perf", name), fault
        for path, message in _workload(workload):
            yield ("perf", name, *path), message
    offload = cell.offload
    if offload and offload.tier != "none" and (offload.gb is None) == (offload.dram_share is None):
        yield ("offload",), "needs exactly one budget, dram_share or gb; null removes an inherited one"
    for name in cell.overlay.inputs if cell.overlay else ():
        if fault := folder_problem(name):
            yield ("overlay", "inputs", name), fault


def warnings(cell: Cell) -> list[str]:
    """What is allowed, but seldom meant."""
    return [
        f"env.{name}: `$` is not expanded, so the server gets this text as written, in place of any value "
        "that its image sets; write the whole value out"
        for name, value in cell.env.items()
        if _UNEXPANDED.search(value)
    ]


def arch_of(text: str) -> str | None:
    """The architecture of the GPU that the text names, such as MI355X."""
    return next((arch for gpu, arch in _ARCHS.items() if gpu in text.lower()), None)


def _gpus(gpus: Gpus) -> Problems:
    if gpus.arch and "count" not in gpus.model_fields_set:
        yield ("gpus", "count"), "is required with arch, or the server would get no GPU"
    for number, name in enumerate(gpus.arch):
        if arch := arch_of(name):
            yield (
                ("gpus", "arch", str(number)),
                f"{quoted(name)} is a product; write its architecture, {arch}",
            )


def _args(args: Mapping[str, JsonValue]) -> Problems:
    for flag, value in args.items():
        name = re.split(r"[\s=]", flag)[0]
        if name != flag:
            yield ("args", name), "the flag and its value run together; write --flag: value"
        elif not re.match(r"--?[^-]", flag):
            yield ("args", flag), f"is not a flag; write --{flag.lstrip('-–—')}"  # noqa: RUF001
        elif value is False:
            yield ("args", flag), "false is refused; write null to leave it out, or the engine's --no- flag"
        elif value == []:
            yield ("args", flag), "has no values; write true for a bare flag, or null to leave it out"


def _env(env: Mapping[str, str]) -> Problems:
    for name in env:
        if not VARIABLE.fullmatch(name):
            yield ("env", name.partition("=")[0]), "is not a variable's name; write NAME: value"


def _secrets(cell: Cell) -> Problems:
    places: dict[FieldPath, Mapping[str, object]] = {("env",): cell.env, ("args",): cell.args}
    if cell.overlay:
        places["overlay", "args"] = cell.overlay.args
    for path, values in places.items():
        for name, value in values.items():
            if looks_secret(name, value):
                yield (*path, name), SECRET_ADVICE
    for number, (word, following) in enumerate(pairwise((*cell.command, ""))):
        name, equals, given = word.partition("=")
        if word.startswith("--") and not equals and not following.startswith("-"):
            given = following
        if looks_secret(name, given):
            yield ("command", str(number)), f"{name} {SECRET_ADVICE}"


def _accuracy(cell: Cell) -> Problems:
    for name, task in cell.accuracy.items():
        if fault := folder_problem(name):
            yield ("accuracy", name), fault
        for key in task.gen_kwargs:
            if key in SET_ELSEWHERE:
                yield ("accuracy", name, "gen_kwargs", key), f"cannot be set here; {SET_ELSEWHERE[key]}"


def _workload(workload: Workload) -> Problems:
    points = workload.concurrency
    if not points:
        yield ("concurrency",), "needs at least one value"
    for value, count in Counter(points).items():
        if count > 1:
            yield ("concurrency",), f"{value} is listed twice"
    for side, limits in (("at_least", workload.at_least), ("at_most", workload.at_most)):
        for metric, limit in limits.items():
            if metric not in METRICS:
                yield (side, metric), f"unknown metric{hint(metric, METRICS)}"
            for point in limit.keys() - set(points) if isinstance(limit, dict) else ():
                yield (
                    (side, metric, str(point)),
                    f"is not in concurrency {list(points)}; null removes a limit",
                )
            highest = max(limit.values(), default=0) if isinstance(limit, dict) else limit
            if metric in _FRACTIONS and highest > 1:
                yield (side, metric), f"is a fraction from 0 to 1, not a percentage; write {highest / 100:g}"
    yield from _sizes(workload)
    if isinstance(workload, FixedLength):
        yield from _lengths(workload)


def _sizes(workload: Workload) -> Problems:
    streams = max(workload.concurrency, default=0)
    sizes = {"concurrency": (streams, CONCURRENCY)}
    if isinstance(workload, FixedLength):
        for key, length in (("input", workload.input), ("output", workload.output)):
            sizes[key] = length.max if isinstance(length, Range) else length, TOKENS
        sizes |= {"requests": (workload.requests or 0, REQUESTS), "warmup": (workload.warmup or 0, REQUESTS)}
    over = {key: (size, most) for key, (size, most) in sizes.items() if size > most}
    for key, (size, most) in over.items():
        yield (key,), f"{size:,} is more than the load client can build; the limit is {most:,}"
    if not over and "input" in sizes and (tokens := streams * sizes["input"][0]) > TOKENS_IN_FLIGHT:
        fix = f"the limit is {TOKENS_IN_FLIGHT:,}, so lower it or input"
        yield ("concurrency",), f"puts {tokens:,} prompt tokens in flight; {fix}"


def _lengths(workload: FixedLength) -> Problems:
    for key, length in (("input", workload.input), ("output", workload.output)):
        if isinstance(length, Range) and length.min > length.max:
            yield (key,), f"min ({length.min}) is above max ({length.max})"
    shortest = workload.input.min if isinstance(workload.input, Range) else workload.input
    if workload.shared_prefix >= shortest:
        yield ("shared_prefix",), f"is part of input, so it must be below {shortest}"
