"""A cell: one model on one backend, with one image and one set of flags."""

import os
from functools import cache
from pathlib import Path
from types import GenericAlias
from typing import TYPE_CHECKING, Any, Literal, Self, get_args, get_origin

from pydantic import Field, JsonValue, NonNegativeInt, PositiveFloat, create_model, model_validator

from servegate import registry
from servegate.catalog.spec import Spec
from servegate.errors import InputError

if TYPE_CHECKING:
    from servegate.gates.accuracy.spec import AccuracyTask
    from servegate.gates.perf.spec import FixedLength
    from servegate.gates.probes.spec import Probes
    from servegate.gates.traces.spec import Traces

ATTACHED = "attached"
"""The runtime that `--cell-url` chooses, and that nothing else can."""
DIRECTIVES = ("extends", "abstract", "for_each")
"""Keys of a cell that the loader acts on, and that the finished cell no longer has."""

Tier = Literal["none", "vllm-simple", "vllm-native", "lmcache", "hicache"]


class PrecisionRule(Spec):
    reason: str
    env: dict[str, str] = Field(default_factory=dict)
    """What the final environment must hold, the image's own variables included."""
    args: dict[str, JsonValue] = Field(default_factory=dict)
    """Flags that must be given, with these values."""
    if_given: dict[str, JsonValue] = Field(default_factory=dict)
    """What these flags must be, where the engine's default will also do."""
    without: tuple[str, ...] = ()
    """Flags that must not be given."""


class Model(Spec):
    name: str
    """The marker, and the first part of each cell's id."""
    repo: str
    """A Hugging Face repo or a local folder. It is also the served name."""
    revision: str | None = None
    """A commit, or a branch, which `servegate pin` turns into one."""
    size_gb: PositiveFloat | None = None
    """The checkpoint's size, for plans made without the hub."""
    hybrid: bool = False
    """Some layers keep a recurrent state instead of a KV cache."""
    precision: dict[str, PrecisionRule] = Field(default_factory=dict)
    """Named rules that every cell of the model must keep."""


class Gpus(Spec):
    lone_field = "count"

    count: NonNegativeInt = 0
    arch: tuple[str, ...] = ()
    """Any of these will do. Empty allows all."""
    tensor_parallel: NonNegativeInt | None = None
    """Defaults to `count`. Set it where data parallelism takes the other GPUs."""


class Role(Spec):
    """The prefill or the decode workers of a cell."""

    gpus: Gpus = Gpus()
    """Of each worker."""
    workers: int = Field(default=1, ge=1, le=256)
    args: dict[str, JsonValue] = Field(default_factory=dict)
    """These replace the cell's, and null leaves one of the cell's out."""
    env: dict[str, str | None] = Field(default_factory=dict)
    """The same for variables."""


class Router(Spec):
    """The engine's own router, in front of the workers."""

    image: str | None = None
    """Defaults to the cell's."""
    args: dict[str, JsonValue] = Field(default_factory=dict)
    env: dict[str, str | None] = Field(default_factory=dict)
    """These replace the cell's, which the router gets too."""


class Roles(Spec):
    """Separate servers for prefill and for decode, behind a router."""

    prefill: Role
    decode: Role
    router: Router = Router()

    @property
    def of_workers(self) -> dict[str, Role]:
        return {"prefill": self.prefill, "decode": self.decode}

    @property
    def each(self) -> dict[str, Role | Router]:
        return {**self.of_workers, "router": self.router}


class Timeouts(Spec):
    """In seconds."""

    start: PositiveFloat = 1800
    """For the server to become ready."""
    stall: PositiveFloat = 600
    """Without progress, before the server counts as hung."""
    stop: PositiveFloat = 60
    """For a graceful stop, before the server is killed."""
    release: PositiveFloat = 900
    """For VRAM to come free, before the server starts and again after it has stopped."""


class OverlayInput(Spec):
    lone_field = "path"

    path: str | None = None
    """A file, a folder, or a pattern that matches one of them."""
    sha256: str | None = None


class Overlay(Spec):
    """A Dockerfile that is built on top of the cell's `image`."""

    lone_field = "dockerfile"

    dockerfile: str
    """The stem of a shipped Dockerfile, or a path."""
    inputs: dict[str, OverlayInput] = Field(default_factory=dict)
    """Each is put in the build context, in a folder of its name."""
    args: dict[str, str] = Field(default_factory=dict)


class Offload(Spec):
    lone_field = "tier"

    tier: Tier
    dram_share: float | None = Field(default=None, gt=0, le=1)
    """The budget, as a share of the DRAM that goes with the cell's GPUs."""
    gb: PositiveFloat | None = None
    """The budget for the whole server, in decimal GB."""


class Speculation(Spec):
    min_length: float | None = Field(default=None, ge=1)
    """The lowest acceptance length that passes, measured during the accuracy tasks."""
    min_rate: float | None = Field(default=None, ge=0, le=1)
    forced: str | None = None
    """The curve from which to force the acceptance length, for throughput cells."""


class KnownFailure(Spec):
    verdict: Literal["regressed", "invalid", "crashed", "hung"]
    signature: str
    """The name of a failure signature, or text from the cause or the evidence."""
    reason: str | None = None


class Cell(Spec, extra="allow"):
    """One server and its tests. Each installed gate adds its own key, such as `accuracy` or `perf`."""

    id: str
    model: Model
    backend: str
    file: Path | None = Field(default=None, exclude=True)
    """The catalog file that defines it."""
    line: int | None = Field(default=None, exclude=True)
    role: str | None = Field(default=None, exclude=True)
    """Set in the copy that stands for one process of a cell with `roles`."""

    image: str | None = None
    """The container image, best with its digest."""
    overlay: Overlay | None = None
    runtime: str = "docker"
    """Defaults to the site file's. `auto` is a container where the image can be had, or else a process."""
    packages: tuple[str, ...] = ()
    """Python requirements, installed into an environment of their own for the process runtime."""
    command: tuple[str, ...] = ()
    """The custom backend's argv. `{port}`, `{host}`, `{model}` and `{weights}` are filled in."""
    mounts: tuple[str, ...] = ()
    """Host files for the container, each as `source:target`, and read-only unless it ends in `:rw`."""
    tags: tuple[str, ...] = ()
    """More markers. Naming one in `-m` selects the cell."""
    note: str | None = None
    gpus: Gpus = Gpus()
    memory_gb: PositiveFloat | None = None
    """A cap on the container's host memory."""
    args: dict[str, JsonValue] = Field(default_factory=dict)
    """The engine's flags: `true` is the bare flag, a list is several values, and a map is JSON."""
    env: dict[str, str] = Field(default_factory=dict)
    """The server's variables, each as it is written."""
    transport: str | None = None
    """What moves KV from prefill to decode, by the engine's own name for it."""
    roles: Roles | None = None
    """With these, `gpus.count` is the sum over all workers, and `args` and `env` are for each of them."""
    timeouts: Timeouts = Timeouts()

    rehearse: bool = True
    """Try the flags, the config and the tokenizer in the image before any weights are loaded."""
    expect_log: tuple[str, ...] = ()
    """Text that the server's log must hold once it is ready: proof that a feature is active."""
    offload: Offload | None = None
    speculation: Speculation | None = None
    known_failure: KnownFailure | None = None
    waive: dict[str, str] = Field(default_factory=dict)
    """Rules that this cell may break, each with the reason."""

    if TYPE_CHECKING:
        accuracy: dict[str, AccuracyTask] = Field(default_factory=dict)
        perf: dict[str, FixedLength | Traces] = Field(default_factory=dict)
        probes: Probes | None = None
        quick_check: bool = False
        """Try the API for a few seconds before anything long."""
    else:

        def __getattr__(self, name):
            """A gate's key that is not given is None, and is not stored."""
            unset = not name.startswith("_") and name not in (self.model_extra or ()) and name in gate_keys()
            return None if unset else super().__getattr__(name)

    @model_validator(mode="after")
    def _with_gate_keys(self) -> Self:
        given = {"backend": self.backend, "runtime": self.runtime, **(self.model_extra or {})}
        keys = dict(registered_keys().model_validate(given))
        own = {key: keys[key] for key in gate_keys() if keys[key] is not None}
        object.__setattr__(self, "__pydantic_extra__", own)
        return self

    @property
    def markers(self) -> tuple[str, ...]:
        return (self.model.name, self.backend, *self.tags)

    @property
    def agentic(self) -> bool:
        return any(hasattr(workload, "traces") for workload in self.perf.values())

    @property
    def offloads(self) -> bool:
        """It has a tier in host memory."""
        return self.offload is not None and self.offload.tier != "none"

    @property
    def inputs(self) -> list[str]:
        """What its mounts and its overlay read, as it is written."""
        built = (
            [self.overlay.dockerfile, *(each.path for each in self.overlay.inputs.values())]
            if self.overlay
            else []
        )
        return [*(mount.partition(":")[0].strip() for mount in self.mounts), *filter(None, built)]

    def locate(self, path: str) -> Path:
        """Resolve a path: beside the catalog file if it is there, else from the working folder."""
        # Path's own methods raise for an unknown user, a closed folder and a loop of links.
        given = os.path.expanduser(path)  # noqa: PTH111
        beside = self.file and os.path.exists(self.file.parent / given)  # noqa: PTH110
        return Path(os.path.realpath(self.file.parent / given if self.file and beside else given))

    def command_file(self, word: str) -> Path | None:
        """The file that a word of `command` names, if any. Links stay, as a venv needs them."""
        if "/" not in word and (not Path(word).suffix or word == self.command[0]):
            return None
        folders = [Path.cwd(), *([self.file.absolute().parent] if self.file else [])]
        return next(filter(os.path.isfile, (folder / word for folder in folders)), None)


@cache
def gate_keys() -> dict[str, Any]:
    """The type of each key that a gate owns. Gates that share a map each add a kind of entry to it."""
    types: dict[str, Any] = {}
    for gate in registry.gates().values():
        if (own := gate.settings_type) is None:
            continue
        if other := types.get(gate.kind):
            if not get_origin(own) is get_origin(other) is dict:
                raise InputError(f"the gate {gate.name} claims the key {gate.kind}, which another gate has")
            own = GenericAlias(dict, (str, get_args(other)[1] | get_args(own)[1]))
        elif gate.kind in Cell.model_fields:
            raise InputError(f"the gate {gate.name} claims the key {gate.kind}, which every cell has")
        types[gate.kind] = own
    return types


def runtime_names() -> tuple[str, ...]:
    return tuple(name for name in registry.registered("runtimes") if name != ATTACHED)


def definite_runtimes() -> list[str]:
    """Those that the site file and `--cell-runtime` may name. `auto` is a choice among them."""
    return [name for name in runtime_names() if name != "auto"]


def named_keys() -> list[str]:
    """The gates' keys that hold a map of named tests."""
    return [key for key, shape in gate_keys().items() if get_origin(shape) is dict]


@cache
def registered_keys() -> type[Spec]:
    """The keys of a cell whose types depend on what is installed."""
    fields: dict[str, Any] = {
        "backend": (Literal[tuple(registry.registered("backends"))], ...),
        "runtime": (Literal[runtime_names()], ...),
    }
    for key, shape in gate_keys().items():
        default: object = {} if key in named_keys() else False if shape is bool else None
        fields[key] = (shape | None if default is None else shape, default)
    return create_model("Cell", __base__=Spec, **fields)
