"""ROCm/MAD's benchmark configs and the models.json that points at them, with what its runners add."""

import json
import shlex
from collections.abc import Iterator
from itertools import product
from pathlib import Path
from typing import Annotated, Any, NamedTuple

from pydantic import AfterValidator, BaseModel, BeforeValidator, Field, JsonValue, NonNegativeInt, PositiveInt

from servegate.catalog.cell import Timeouts
from servegate.catalog.command_line import parse_flags, split_words
from servegate.catalog.parallel import ENGINES, EngineName
from servegate.errors import InputError
from servegate.gates.perf.spec import FixedLength
from servegate.importers.cells import Archs, ImportedCells, Note, ServerFlags, Target, note_unknown
from servegate.importers.document import read_document, reading, sound
from servegate.importers.lengths import USUAL_RATIO, workload, workload_name
from servegate.importers.lm_eval_command import TEMPLATE_NOTE, Task

_KNOWN_ARGS = ("--config", "--model_repo", "--variant", "--benchmark")
_ARCHS = ("gfx950", "gfx942")
"""MAD names the architectures that differ or are skipped; a cell allows the rest of these."""

# From scripts/<engine>/run_<engine>.py.
_RUNNER_FLAGS = {
    "vllm": "--no-enable-prefix-caching --trust-remote-code --disable-uvicorn-access-log",
    "sglang": "--trust-remote-code",
    "atom": "",
}
_START_TIMEOUT = 5400


def _words(value: Any) -> Any:
    words = value if isinstance(value, list | tuple) else [] if value is None else str(value).split()
    return list(dict.fromkeys(map(str, words)))


Sweep = Annotated[tuple[PositiveInt, ...], BeforeValidator(_words)]
"""Written as space-separated values, each of which is run."""
Settings = Annotated[dict[str, JsonValue], BeforeValidator(lambda value: {} if value is None else value)]


class Tuning(BaseModel, extra="allow", coerce_numbers_to_str=True):
    """An entry of perf.yaml, whose settings fill the gaps in a config's entries for the same model."""

    model: Annotated[tuple[str, ...], BeforeValidator(_words), Field(min_length=1)]
    env: Settings = {}
    extra_args: Settings = {}
    bench_args: Settings = {}
    bench_serving: Settings = {}


class MadEntry(Tuning):
    """One entry of a config. The accuracy defaults are those of scripts/atom/run_atom.py."""

    benchmark: Annotated[str, AfterValidator(lambda text: text.strip().lower())] = "serving"
    variant: str = ""
    tp: Sweep = Field(min_length=1)
    dtype: str | None = None
    kv_cache_dtype: str | None = None
    arch_overrides: dict[str, dict[str, JsonValue]] = {}

    inp: Sweep = ()
    out: Sweep = ()
    max_concurrency: Sweep = ()
    num_prompts: Sweep = ()

    num_fewshot: NonNegativeInt = 3
    num_concurrent: PositiveInt = 64
    max_gen_toks: PositiveInt = 2048
    limit: PositiveInt | None = None
    apply_chat_template: bool = True

    def filled_from(self, tunings: list[Tuning]) -> "MadEntry":
        """The first tuning that shares a model applies to all the entry's models, as in MAD."""
        tuning = next((tuning for tuning in tunings if set(tuning.model) & set(self.model)), None)
        if tuning is None:
            return self
        filled = {}
        for name in ("env", "extra_args", "bench_args", "bench_serving"):
            own, tuned = getattr(self, name), getattr(tuning, name)
            filled[name] = own | {key: value for key, value in tuned.items() if key not in own}
        return self.model_copy(update=filled)


class Selection(NamedTuple):
    """The part of a config that an entry of models.json runs. Empty means all."""

    repo: str = ""
    variant: str = ""
    benchmark: str = ""
    skipped_archs: Archs = ()

    def includes(self, repo: str, entry: MadEntry) -> bool:
        asked = ((self.repo, repo), (self.variant, entry.variant), (self.benchmark, entry.benchmark))
        return all(wanted in ("", "all", found) or found == "all" for wanted, found in asked)


class MadModel(BaseModel):
    """An entry of models.json. Its other keys are for MAD's own builds and reports."""

    name: str
    dockerfile: str = ""
    scripts: str = ""
    args: str = ""
    skip_gpu_arch: str = ""


def import_mad(file: Path, imported: ImportedCells, target: Target) -> None:
    data = read_document(file)
    maps = [entry for entry in data if isinstance(entry, dict)] if isinstance(data, list) else []
    if any("model" in entry for entry in maps) or not any("name" in entry for entry in maps):
        _import_config(file, data, imported, target, Selection())
        return
    for number, given in enumerate(data, 1):
        with imported.entry(f"{file}: entry {number}"):
            model = MadModel.model_validate(sound(given))
            if reason := _import_model(model, file, imported, target):
                imported.note_for(model.name)(f"not imported: {reason}")


def _import_model(model: MadModel, file: Path, imported: ImportedCells, target: Target) -> str | None:
    """None once it is imported, else why it is not."""
    named = [engine for engine in ENGINES if engine in f"{model.dockerfile} {model.scripts}"]
    if named and target.engine not in named:
        return f"it runs on {named[0]}, so it needs --backend {named[0]}"
    try:
        options = {flag: str(value) for flag, value in parse_flags(model.args).items()}
    except InputError as error:
        return f"args: {error}"
    if "--config" not in options:
        return "its args name no --config, which is where flags and workloads are"
    wanted, repo = options["--config"], options.get("--model_repo", "")
    if not (config := _find_config(wanted, model, file)):
        return f"{wanted} is not beside {file.name}; import that file itself"
    for flag in options:
        if flag not in _KNOWN_ARGS:
            imported.note_for(model.name)(f"args {flag} is left out")
    skipped = tuple(arch.strip() for arch in model.skip_gpu_arch.split(","))
    selection = Selection(repo, options.get("--variant", ""), options.get("--benchmark", ""), skipped)
    chosen = _import_config(config, read_document(config), imported, target, selection)
    return None if chosen else f"{config.name} has no entry for {repo or 'it'}"


def _find_config(config: str, model: MadModel, file: Path) -> Path | None:
    """As in MAD's tree, else in a flat copy of it: `x_default.yaml` goes with `x_models.json`."""
    name = Path(config).name
    flat = file.name.removesuffix("models.json") + name
    places = (Path(model.scripts).parent / config, config, flat, name)
    return next((path for place in places if (path := file.parent / place).is_file()), None)


def _import_config(
    file: Path, entries: Any, imported: ImportedCells, target: Target, selection: Selection
) -> bool:
    """Whether any of its entries was chosen."""
    if not isinstance(entries, list) or not entries:
        raise InputError(f"{file}: holds no MAD entries; expected a list of maps with model and tp")
    tunings = [] if target.engine == "sglang" else _tunings(file.with_name("perf.yaml"))
    chosen = False
    for number, given in enumerate(entries, 1):
        with imported.entry(f"{file}: entry {number}"):
            base = MadEntry.model_validate(sound(given)).filled_from(tunings)
            for suffix, arch, entry in list(_by_arch(base, selection.skipped_archs)):
                for repo, tp in product(entry.model, entry.tp):
                    if selection.includes(repo, entry):
                        chosen = True
                        _add(imported, target, entry, repo, tp, arch, suffix, f"{file.name} entry {number}")
    return chosen


def _tunings(file: Path) -> list[Tuning]:
    # MAD takes a perf.yaml with nothing but comments as no tuning.
    entries = read_document(file, optional=True) if file.is_file() else None
    if not isinstance(entries, list | None):
        raise InputError(f"{file}: expected a list of maps with model, and env or extra_args")
    with reading(str(file)):
        return [Tuning.model_validate(entry) for entry in sound(entries) or ()]


def _by_arch(entry: MadEntry, skipped: Archs) -> Iterator[tuple[str, Archs, MadEntry]]:
    """The key's suffix, the allowed architectures and the entry, for each form that the entry takes."""
    if rest := tuple(arch for arch in _ARCHS if arch not in (*entry.arch_overrides, *skipped)):
        yield "", () if rest == _ARCHS else rest, entry
    for arch, override in entry.arch_overrides.items():
        if arch not in skipped:
            with reading(f"arch_overrides.{arch}"):
                # An override replaces whole keys.
                overridden = MadEntry.model_validate(entry.model_dump() | override)
            yield arch, (arch,), overridden


def _add(
    imported: ImportedCells,
    target: Target,
    entry: MadEntry,
    repo: str,
    tp: int,
    arch: Archs,
    suffix: str,
    label: str,
) -> None:
    note = imported.note_for(label)
    if entry.benchmark not in ("serving", "accuracy", "all"):
        note(f"the {entry.benchmark} benchmark is not imported; only serving and accuracy are")
        return
    note_unknown(entry, note)
    for key in entry.bench_args:
        note(f"bench_args {key} is left out; it is an option of MAD's own client")
    note("MAD has no thresholds, so results are measured and not gated; add some, or a baseline")
    kind = "accuracy" if entry.benchmark == "accuracy" else ""
    imported.add(
        repo,
        ["mad", target.engine, entry.variant, kind, f"tp{tp}", suffix],
        _server(entry, tp, target, note),
        arch,
        source=f"ROCm/MAD, {label}",
        tags=("mad",),
        timeouts=Timeouts(start=_START_TIMEOUT),
        accuracy={} if entry.benchmark == "serving" else {"gsm8k": _gsm8k(entry, target.engine, note)},
        perf={} if entry.benchmark == "accuracy" else _workloads(entry, target.engine, note),
    )


def _server(entry: MadEntry, tp: int, target: Target, note: Note) -> ServerFlags:
    engine, server = target.engine, ServerFlags(target, note)
    server.add_flag("-tp", tp)
    read = "kv_cache_dtype" if engine == "atom" else "dtype"
    for key in ("dtype", "kv_cache_dtype"):
        if (value := getattr(entry, key)) and key == read:
            server.add_flag(f"--{key}", value)
        elif value:
            note(f"{key} is left out, as MAD's {engine} runner ignores it; is --backend right?")
    server.add_command_line(_RUNNER_FLAGS[engine])
    for flag, value in entry.extra_args.items():
        with reading(f"extra_args.{flag}"):
            server.add_command_line(_flag_text(flag, value, engine, note))
    server.add_env({name: _unquoted(str(value)) for name, value in entry.env.items()})
    return server


def _flag_text(flag: str, value: JsonValue, engine: EngineName, note: Note) -> str:
    """What the runner puts on its shell command for one of `extra_args`."""
    if isinstance(value, bool) and engine == "vllm" and not flag.startswith("--"):
        return f"{flag} {value}"
    if value is False and engine == "sglang":
        note(f"{flag}: false turns the flag on, as it does in MAD's SGLang runner; remove it if not meant")
        return flag
    if value is None or isinstance(value, bool):
        return flag if value else ""
    if not isinstance(value, str):
        return f"{flag} {shlex.quote(json.dumps(value))}"
    # Only the vLLM runner quotes values; for the others, the shell splits them.
    whole = engine == "vllm" or value.startswith(("{", "["))
    return f"{flag} {shlex.join([_unquoted(value)] if whole else split_words(value))}"


def _unquoted(text: str) -> str:
    return text[1:-1] if len(text) > 1 and text[0] == text[-1] and text[0] in "'\"" else text


def _gsm8k(entry: MadEntry, engine: EngineName, note: Note) -> Task:
    if entry.apply_chat_template:
        note(TEMPLATE_NOTE)
    if engine != "atom":
        note("accuracy settings that the entry does not give are those of MAD's ATOM runner")
    return {
        "task": "gsm8k",
        "api": "chat" if entry.apply_chat_template else "completions",
        "shots": entry.num_fewshot,
        "concurrency": entry.num_concurrent,
        "max_tokens": entry.max_gen_toks,
        "limit": entry.limit,
    }


def _workloads(entry: MadEntry, engine: EngineName, note: Note) -> dict[str, FixedLength]:
    for key in ("inp", "out", "max_concurrency"):
        if not getattr(entry, key):
            raise InputError(f"{key}: is required for a serving benchmark")
    note("a cell's points share one server and are warmed up; MAD starts a cold server for each point")
    ratio = USUAL_RATIO if engine == "atom" else 1
    return {
        workload_name(inp, out) + suffix: workload(inp, out, ratio, concurrency=points, requests=requests)
        for inp, out, (suffix, points, requests) in product(entry.inp, entry.out, _sizes(entry, engine))
    }


def _sizes(entry: MadEntry, engine: EngineName) -> list[tuple[str, tuple[int, ...], int | None]]:
    """The name's suffix, the concurrencies and the number of requests, for each workload of one shape."""
    points, prompts = entry.max_concurrency, entry.num_prompts
    if prompts:
        return [(f"_n{count}" if len(prompts) > 1 else "", points, count) for count in prompts]
    multiplier = entry.bench_serving.get("num_prompts_multiplier")
    if not multiplier or engine != "atom":
        return [("", points, None)]
    if not isinstance(multiplier, int):
        raise InputError("bench_serving.num_prompts_multiplier: needs a whole number")
    return [(f"_c{point}", (point,), multiplier * point) for point in points]
