"""An srt-slurm recipe: its variants, and the server that each starts on one node."""

import json
import re
from collections.abc import Iterator, Mapping
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any, TypeVar

from pydantic import BaseModel, JsonValue, PositiveFloat, PositiveInt

from servegate.backends.flags import words
from servegate.catalog.cell import Timeouts
from servegate.errors import InputError
from servegate.importers.cells import Note, ServerFlags, Target, note_unknown
from servegate.importers.document import Word, merged, read_document, reading, sound

_FOR_THE_CLUSTER = (
    *("schema", "name", "model", "engine", "identity", "resources", "observability", "telemetry"),
    *("slurm", "sbatch_directives", "srun_options"),
)
_PLACEHOLDER = re.compile(r"@(dram|fabric)\.[\w-]+")


class Role(BaseModel):
    workers: PositiveInt = 1
    gpus: PositiveInt | None = None
    args: dict[str, JsonValue] = {}
    env: dict[str, Word] = {}

    def flag(self, *names: str, default: Any = None) -> Any:
        """The value of the first of these flags that it has."""
        args = {key.replace("_", "-"): value for key, value in self.args.items()}
        return next((args[name] for name in names if name in args), default)

    def speculates(self) -> bool:
        return bool(self.flag("method", "speculative-config", "speculative-algorithm", "speculative-algo"))


class Aggregated(Role):
    nodes: PositiveInt = 1


class Roles(BaseModel):
    agg: Aggregated


class Benchmark(BaseModel):
    env: dict[str, Word] = {}


class Frontend(BaseModel, extra="allow"):
    type: str = ""
    container_image: str = ""
    args: dict[str, JsonValue] = {}
    env: dict[str, Word] = {}


class HealthCheck(BaseModel):
    interval_seconds: PositiveFloat = 10
    max_attempts: PositiveInt | None = None


class Recipe(BaseModel, extra="allow"):
    """A recipe's base with one override laid over it."""

    environment: dict[str, Word] = {}
    benchmark: Benchmark = Benchmark()
    frontend: Frontend = Frontend()
    health_check: HealthCheck = HealthCheck()
    setup_script: str = ""
    container_mounts: dict[str, str] = {}
    extra_mount: list[str] = []
    services: list[Any] = []

    def timeouts(self) -> Timeouts:
        attempts = self.health_check.max_attempts
        return Timeouts(start=attempts * self.health_check.interval_seconds) if attempts else Timeouts()

    def env_of(self, role: Role) -> dict[str, str]:
        # srt-slurm reads each value as a format string.
        return {name: _undoubled(value) for name, value in (role.env | self.environment).items()}

    def note_rest(self, note: Note) -> None:
        note_unknown(self, note, _FOR_THE_CLUSTER)
        if self.setup_script:
            note(f"setup_script {self.setup_script} is not run; put what it installs in an `overlay`")
        extra = (mount.partition(":")[::2] for mount in self.extra_mount)
        for source, inside in (*self.container_mounts.items(), *extra):
            note(f"the mount of {source} at {inside} is left out; add it to `mounts`")


R = TypeVar("R", bound=Recipe)


class Variant(Recipe):
    roles: Roles

    def speculates(self) -> bool:
        return self.roles.agg.speculates()

    def server(self, target: Target, gpus: int, note: Note) -> ServerFlags:
        """`gpus` is the tensor-parallel size where the recipe leaves that to the launcher."""
        role, server = self.roles.agg, ServerFlags(target, note)
        if role.nodes * role.workers > 1:
            raise InputError("it starts several workers, and a cell without roles has one server")
        if self.services:
            raise InputError("it needs `services` beside the server; write a cell with `offload` instead")
        refuse_placeholders([role.args, self.env_of(role)])
        if not (target.engine == "vllm" and role.flag("data-parallel-size", default=1) != 1):
            server.add_flag("-tp", gpus)
        add_args(server, role.args)
        server.add_env(self.env_of(role))
        if self.frontend.type not in ("", target.engine):
            note(f"the frontend {self.frontend.type} is left out; requests go straight to the server")
        self.note_rest(note)
        return server


def add_args(server: ServerFlags, args: Mapping[str, JsonValue]) -> None:
    for key, value in args.items():
        if key == "extra-kv-connectors" and isinstance(value, list) and value:
            several: JsonValue = {"kv_connector": "multi", "connectors": value}
            server.add_flag("--kv-transfer-config", several if value[1:] else value[0])
        elif value is not False and value is not None and value != []:
            # Only ATOM's flags are passed as they are spelt.
            flag = key if server.engine == "atom" else key.replace("_", "-")
            server.add_words([f"--{flag}", *words(value)])


def refuse_placeholders(settings: object) -> None:
    if found := _PLACEHOLDER.search(json.dumps(settings)):
        advice = "; write a cell with `offload` instead" if found[1] == "dram" else ""
        raise InputError(f"only InferenceX's cluster can fill in {found[0]}{advice}")


def _undoubled(text: str) -> str:
    return re.sub(r"([{}])\1", r"\1", text) if "{{" in text else text


def read_variants(file: Path, selector: str, shape: type[R]) -> tuple[dict[str, R], list[InputError]]:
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
                        variants[name] = shape.model_validate(given)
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
        yield key, merged(base, over)
        return
    lengths = set(_list_lengths(over)) - {1}
    if len(lengths) > 1:
        raise InputError("its lists differ in length; give each one value, or one for each variant")
    for index in range(max(lengths, default=1)):
        yield f"{key}[{index}]", merged(base, _slice(over, index))


def _list_lengths(value: Any) -> Iterator[int]:
    if isinstance(value, list):
        yield len(value)
    for inner in value.values() if isinstance(value, dict) else ():
        yield from _list_lengths(inner)


def _slice(value: Any, index: int) -> Any:
    if isinstance(value, dict):
        return {key: _slice(inner, index) for key, inner in value.items()}
    return value[index % len(value)] if isinstance(value, list) else value
