"""ATOM's three perf catalogs: for its own server, for its SGLang plugin and for its vLLM plugin."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

from pydantic import BaseModel, Field, NonNegativeInt, PositiveInt

from servegate.catalog.command_line import parse_flags
from servegate.catalog.parallel import EngineName
from servegate.errors import InputError
from servegate.gates.perf.spec import FixedLength
from servegate.importers.atom_ci import CiJob
from servegate.importers.cells import ImportedCells, Note, Target, note_unknown
from servegate.importers.document import reading, sound
from servegate.importers.lengths import USUAL_RATIO, workload, workload_name

_LABELS = ("choice_label", "dashboard_model", "nightly_group", "suffix", "tp_size", "workload_label")
"""Keys for ATOM's dashboard and schedule."""
_CLIENT_FLAGS = {"--num-prompts": "requests", "--num-warmups": "warmup"}


class Scenario(BaseModel):
    isl: PositiveInt
    osl: PositiveInt
    concurrency: tuple[PositiveInt, ...]
    random_range_ratio: float = Field(USUAL_RATIO, ge=0, le=1)


def _grid(pairs: list[tuple[int, int]], points: tuple[int, ...], ratio: float) -> list[Scenario]:
    return [Scenario(isl=isl, osl=osl, concurrency=points, random_range_ratio=ratio) for isl, osl in pairs]


# The plugins' catalogs hold no lengths. These are the defaults of atom-{sglang,vllm}-benchmark.yaml.
_POINTS = (4, 8, 16, 32, 64, 128, 256, 512)
_SGLANG_GRID = [
    *_grid([(1024, 1024), (8192, 1024)], _POINTS[:5], USUAL_RATIO),
    *_grid([(61440, 600)], (64,), 1),
]
_VLLM_GRID = _grid([(1024, 1024), (1024, 8192), (8192, 1024)], _POINTS, USUAL_RATIO)
_VLLM_AW_GRID = _grid([(1000, 100), (5000, 500), (10000, 1000)], _POINTS, 0)


class Templates(BaseModel):
    """Named pieces, which the SGLang catalog's entries list."""

    extra_args: dict[str, str] = {}
    env_vars: dict[str, str] = {}


class Catalog(BaseModel):
    default_scenarios: list[Scenario] = []
    templates: Templates = Templates()


class Config(BaseModel):
    """What all variants of a model share on ATOM's own server."""

    kv_cache_dtype: str = "fp8"
    tp: PositiveInt | None = None
    trust_remote_code: bool = False
    extra_args: str = ""

    def args(self) -> str:
        trust = "--trust-remote-code" if self.trust_remote_code else ""
        return f"--kv_cache_dtype {self.kv_cache_dtype} -tp {self.tp or 1} {trust} {self.extra_args}"


class PerfEntry(BaseModel, extra="allow", coerce_numbers_to_str=True):
    """A model with one of its variants laid over it."""

    display: str
    path: str = Field(min_length=1)
    source_path: str = ""
    label: str = ""
    prefix: str = ""
    runner: str | list[str] = ""
    config: Config = Config()
    extra_args: str | list[str] = ""
    env_vars: str | list[str] = ""
    bench_args: str = ""

    scenarios: list[Scenario] = []
    conc_min: NonNegativeInt = 0
    conc_max: PositiveInt = 256
    supported_input_output_pairs: list[str] = []
    excluded_input_output_pairs: list[str] = []
    supported_concurrency_values: list[int] = []
    supported_concurrency_values_by_pair: dict[str, list[int]] = {}


def engine_of(data: Any) -> EngineName | None:
    """The engine that a perf catalog is for, or None for any other file."""
    if not isinstance(data, dict):
        return None
    if isinstance(data.get("families"), list):
        return "vllm"
    if isinstance(data.get("models"), list):
        return "sglang" if "templates" in data else "atom"
    return None


def import_catalog(file: Path, data: dict[str, Any], imported: ImportedCells, target: Target) -> None:
    with reading(str(file)):
        if (engine := engine_of(data)) != target.engine:
            raise InputError(f"this catalog is for {engine}; try --backend {engine}")
        catalog = Catalog.model_validate(data)
    for number, model in enumerate(data["families" if engine == "vllm" else "models"], 1):
        for suffix, given in _variants(model, target.engine):
            name = given.get("display") if isinstance(given, dict) else None
            with imported.entry(f"{file}: entry {number}{suffix}" + (f" ({name})" if name else "")):
                _add(PerfEntry.model_validate(sound(given)), catalog, file, imported, target)


def _variants(model: Any, engine: EngineName) -> Iterator[tuple[str, Any]]:
    if not isinstance(model, dict) or not isinstance(model.get("variants"), list) or not model["variants"]:
        yield "", model
        return
    shared = {key: value for key, value in model.items() if key != "variants"}
    for number, variant in enumerate(model["variants"], 1):
        given = shared | variant if isinstance(variant, dict) else variant
        if engine == "atom" and isinstance(variant, dict):
            # Here a variant adds to its model's variables.
            given["env_vars"] = [shared.get("env_vars") or "", variant.get("env_vars") or ""]
        yield f", variant {number}", given


def _add(entry: PerfEntry, catalog: Catalog, file: Path, imported: ImportedCells, target: Target) -> None:
    name = f"{entry.display} {entry.label}".strip()
    note = imported.note_for(name)
    note_unknown(entry, note, _LABELS)
    note("ATOM's perf catalogs have no limits, so results are measured and not gated; add a baseline")
    args = " ".join(_expanded(entry.extra_args, catalog.templates.extra_args))
    env = "\n".join(_expanded(entry.env_vars, catalog.templates.env_vars))
    shared = entry.config.args() if target.engine == "atom" else ""
    job = CiJob(name, entry.source_path or entry.path, f"{shared} {args}", env, entry.runner)
    job.add_to(
        imported,
        "perf",
        job.server(target, note),
        source=f"ROCm/ATOM, {file.name}: {name}",
        tags=("atom_perf",),
        perf=_workloads(entry, catalog, target.engine, note),
    )


def _expanded(parts: str | list[str], templates: dict[str, str]) -> list[str]:
    return [templates.get(part, part) for part in ([parts] if isinstance(parts, str) else parts)]


def _workloads(entry: PerfEntry, catalog: Catalog, engine: EngineName, note: Note) -> dict[str, FixedLength]:
    usual = {
        "atom": entry.scenarios or catalog.default_scenarios,
        "sglang": _SGLANG_GRID,
        "vllm": _VLLM_AW_GRID if "-aw-" in entry.prefix else _VLLM_GRID,
    }[engine]
    # An entry that none of those fits is run by hand, with the points that it lists.
    scenarios = _narrowed(usual, entry, engine) or _listed(entry)
    if not scenarios:
        raise InputError("none of the lengths and concurrencies that ATOM runs apply to it")
    with reading("bench_args"):
        client = _client(entry.bench_args, note)
    workloads: dict[str, FixedLength] = {}
    for one in scenarios:
        name = workload_name(one.isl, one.osl)
        name += f"_{len(workloads) + 1}" if name in workloads else ""
        workloads[name] = workload(
            one.isl, one.osl, one.random_range_ratio, concurrency=one.concurrency, **client
        )
    return workloads


def _narrowed(scenarios: list[Scenario], entry: PerfEntry, engine: EngineName) -> list[Scenario]:
    return [
        one.model_copy(update={"concurrency": points})
        for one in scenarios
        if (points := tuple(point for point in one.concurrency if _runs(entry, engine, one, point)))
    ]


def _listed(entry: PerfEntry) -> list[Scenario]:
    return [
        Scenario.model_validate(dict(zip(("isl", "osl"), pair.split("x"), strict=False), concurrency=points))
        for pair, points in entry.supported_concurrency_values_by_pair.items()
    ]


def _runs(entry: PerfEntry, engine: EngineName, scenario: Scenario, point: int) -> bool:
    if engine == "atom":
        return entry.conc_min <= point <= entry.conc_max
    pair = f"{scenario.isl}x{scenario.osl}"
    return (
        pair in (entry.supported_input_output_pairs or [pair])
        and pair not in entry.excluded_input_output_pairs
        and point in (entry.supported_concurrency_values or [point])
        and point in (entry.supported_concurrency_values_by_pair.get(pair) or [point])
    )


def _client(bench_args: str, note: Note) -> dict[str, Any]:
    fields: dict[str, Any] = {}
    for flag, value in parse_flags(bench_args).items():
        if flag == "--use-chat-template":
            fields["api"] = "chat"
        elif flag in _CLIENT_FLAGS:
            fields[_CLIENT_FLAGS[flag]] = value
        else:
            note(f"bench_args {flag} is left out; it is an option of ATOM's own client")
    return fields
