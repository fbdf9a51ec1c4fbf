"""An srt-slurm recipe: its variants, and the one server that each of them starts."""

import json
import re
from collections.abc import Iterator
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

from pydantic import BaseModel, JsonValue, PositiveFloat, PositiveInt

from servegate.backends.flags import words
from servegate.catalog.cell import Timeouts
from servegate.errors import InputError
from servegate.importers.cells import Note, ServerFlags, Target, note_unknown
from servegate.importers.document import Word, read_document, reading, sound

_FOR_THE_CLUSTER = (
    *("schema", "name", "model", "engine", "identity", "resources", "observability", "telemetry"),
    *("slurm", "sbatch_directives", "srun_options"),
)
_PLACEHOLDER = re.compile(r"@(dram|fabric)\.[\w-]+")


class Role(BaseModel):
    nodes: PositiveInt = 1
    workers: PositiveInt = 1
    gpus: PositiveInt | None = None
    args: dict[str, JsonValue] = {}
    env: dict[str, Word] = {}


class Roles(BaseModel):
    agg: Role


class Benchmark(BaseModel):
    env: dict[str, Word] = {}


class Frontend(BaseModel):
    type: str = ""


class HealthCheck(BaseModel):
    interval_seconds: PositiveFloat = 10
    max_attempts: PositiveInt | None = None


class Variant(BaseModel, extra="allow"):
    """A recipe's base with one override laid over it."""

    roles: Roles
    environment: dict[str, Word] = {}
    benchmark: Benchmark = Benchmark()
    frontend: Frontend = Frontend()
    health_check: HealthCheck = HealthCheck()
    setup_script: str = ""
    container_mounts: dict[str, str] = {}
    services: list[Any] = []

    def flag(self, *names: str, default: Any = None) -> Any:
        """The value of the first of these flags that it has."""
        args = {key.replace("_", "-"): value for key, value in self.roles.agg.args.items()}
        return next((args[name] for name in names if name in args), default)

    def speculates(self) -> bool:
        return bool(self.flag("method", "speculative-config", "speculative-algorithm", "speculative-algo"))

    def timeouts(self) -> Timeouts:
        attempts = self.health_check.max_attempts
        return Timeouts(start=attempts * self.health_check.interval_seconds) if attempts else Timeouts()

    def server(self, target: Target, gpus: int, note: Note) -> ServerFlags:
        """`gpus` is the tensor-parallel size where the recipe leaves that to the launcher."""
        role, server = self.roles.agg, ServerFlags(target, note)
        env = role.env | self.environment
        if role.nodes * role.workers > 1:
            raise InputError("it starts several workers, and a cell has one server")
        if self.services:
            raise InputError("it needs `services` beside the server; write a cell with `offload` instead")
        if found := _PLACEHOLDER.search(json.dumps([role.args, env])):
            advice = "; write a cell with `offload` instead" if found[1] == "dram" else ""
            raise InputError(f"only InferenceX's cluster can fill in {found[0]}{advice}")
        if not (target.engine == "vllm" and self.flag("data-parallel-size", default=1) != 1):
            server.add_flag("-tp", gpus)
        for key, value in role.args.items():
            if key == "extra-kv-connectors" and isinstance(value, list) and value:
                several: JsonValue = {"kv_connector": "multi", "connectors": value}
                server.add_flag("--kv-transfer-config", several if value[1:] else value[0])
            elif value is not False and value is not None and value != []:
                # Only ATOM's flags are passed as they are spelt.
                flag = key if target.engine == "atom" else key.replace("_", "-")
                server.add_words([f"--{flag}", *words(value)])
        # srt-slurm reads each value as a format string.
        server.add_env({name: _undoubled(value) for name, value in env.items()})

        note_unknown(self, note, _FOR_THE_CLUSTER)
        if self.frontend.type not in ("", target.engine):
            note(f"the frontend {self.frontend.type} is left out; requests go straight to the server")
        if self.setup_script:
            note(f"setup_script {self.setup_script} is not run; put what it installs in an `overlay`")
        for source, inside in self.container_mounts.items():
            note(f"the mount of {source} at {inside} is left out; add it to `mounts`")
        return server


def _undoubled(text: str) -> str:
    return re.sub(r"([{}])\1", r"\1", text) if "{{" in text else text


def read_variants(file: Path, selector: str) -> tuple[dict[str, Variant], list[InputError]]:
    """Those that the selector names, or all of them, by name; and what is wrong with the unreadable ones."""
    data = read_document(file)
    if not isinstance(data, dict):
        raise InputError(f"{file.name}: expected a map with `base` or `roles`")
    keys = [key for key in data if key.startswith(("override_", "zip_override_"))]
    variants, broken = {}, []
    for key in keys if keys and selector != "base" else ["base"]:
        if selector and not fnmatchcase(key, selector) and not selector.startswith(f"{key}["):
            continue
        try:
            with reading(f"{file.name}: {key}"):
                for name, given in _expanded(data, key):
                    if not selector or selector == name or fnmatchcase(key, selector):
                        variants[name] = Variant.model_validate(given)
        except InputError as error:
            broken.append(error)
    if not variants:
        raise broken[0] if broken else InputError(f"{file.name}: has no {selector}")
    return variants, broken


def _expanded(data: dict[str, Any], key: str) -> Iterator[tuple[str, Any]]:
    if key == "base":
        yield key, sound(data.get(key, data))
        return
    base, over = sound([data.get("base"), data[key] or {}])
    if key.startswith("override_"):
        yield key, _merged(base, over)
        return
    lengths = set(_list_lengths(over)) - {1}
    if len(lengths) > 1:
        raise InputError("its lists differ in length; give each one value, or one for each variant")
    for index in range(max(lengths, default=1)):
        yield f"{key}[{index}]", _merged(base, _slice(over, index))


def _merged(base: Any, over: Any) -> Any:
    """Maps merge, all else replaces, and null removes."""
    if not isinstance(over, dict):
        return over
    below = base if isinstance(base, dict) else {}
    merged = below | {key: _merged(below.get(key), value) for key, value in over.items()}
    return {key: value for key, value in merged.items() if value is not None}


def _list_lengths(value: Any) -> Iterator[int]:
    if isinstance(value, list):
        yield len(value)
    for inner in value.values() if isinstance(value, dict) else ():
        yield from _list_lengths(inner)


def _slice(value: Any, index: int) -> Any:
    if isinstance(value, dict):
        return {key: _slice(inner, index) for key, inner in value.items()}
    return value[index % len(value)] if isinstance(value, list) else value
