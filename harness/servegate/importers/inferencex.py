"""InferenceX's master file, whose rows each name an srt-slurm recipe and the points to measure on it."""

from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path, PurePosixPath
from typing import Any, NamedTuple

from pydantic import BaseModel, ConfigDict, Field, NonNegativeInt, PositiveFloat, PositiveInt

from servegate.catalog.checks import arch_of
from servegate.catalog.parallel import ENGINES, EngineName
from servegate.catalog.roles import ONE_NODE
from servegate.errors import InputError
from servegate.gates.perf.spec import FixedLength
from servegate.gates.traces.spec import Traces
from servegate.importers.cells import ImportedCells, Note, ServerFlags, Target, image_of, note_unknown
from servegate.importers.document import read_document, reading, sound
from servegate.importers.lengths import USUAL_RATIO, workload, workload_name
from servegate.importers.pair import Member, pair_fields
from servegate.importers.srt_pair import PairVariant
from servegate.importers.srt_recipe import Variant, read_variants

_RECIPES = PurePosixPath("benchmarks/single_node/srt-slurm-recipes")
_PAIR_RECIPES = PurePosixPath("benchmarks/multi_node/srt-slurm-recipes")
_FIXED, _AGENTIC = "fixed-seq-len", "agentic-coding"
# From infx/bench/agentic/traces.py: the other families replay the corpus that is cut to 256k tokens.
_CORPUS = "semianalysis_cc_traces_weka_062126"
_LONG_CONTEXT = ("dsv4", "glm5.2", "glm5.3", "minimaxm3", "kimik3")
_CLIENT_SETTINGS = (
    *("CONC", "ISL", "OSL", "MODEL", "KV_OFFLOADING", "TOTAL_CPU_DRAM_GB", "SPEC_DECODING"),
    *("RANDOM_RANGE_RATIO", "USE_CHAT_TEMPLATE", "WEKA_LOADER_OVERRIDE"),
)
"""Those that a cell holds in another form."""
_DESCRIPTIVE = ("router", "kv-offload-backend", "kv-p2p-transfer")
"""Keys of a row that only repeat its recipe."""


class Dashed(BaseModel):
    model_config = ConfigDict(
        alias_generator=lambda name: name.replace("_", "-"), extra="allow", protected_namespaces=()
    )


class Sizes(Dashed):
    tp: PositiveInt
    ep: PositiveInt = 1
    dcp_size: PositiveInt = 1
    dp_attn: bool = False

    def layout(self) -> list[str]:
        said = {f"ep{self.ep}": self.ep > 1, f"dcp{self.dcp_size}": self.dcp_size > 1, "dpa": self.dp_attn}
        return [word for word, holds in said.items() if holds]


class Points(Dashed):
    spec_decoding: str = "none"
    kv_offloading: str = "none"
    conc_list: list[PositiveInt] = Field(default_factory=list)
    conc_start: PositiveInt | None = None
    conc_end: PositiveInt | None = None
    srt_recipe: str = ""

    def points(self) -> list[int]:
        if self.conc_list:
            return list(dict.fromkeys(self.conc_list))
        if not self.conc_start or not self.conc_end or self.conc_start > self.conc_end:
            raise InputError("needs conc-list, or conc-start and a conc-end that is no lower")
        points = [self.conc_start]
        while points[-1] < self.conc_end:
            points.append(min(2 * points[-1], self.conc_end))
        return points

    def features(self) -> list[str]:
        """What sets it apart, for a cell's key."""
        said = {"spec": self.spec_decoding, self.kv_offloading: self.kv_offloading}
        return [word for word, value in said.items() if value != "none"]


class Row(Points, Sizes):
    """Of one server."""


class Workers(Sizes):
    num_worker: NonNegativeInt = 1
    additional_settings: list[str] = Field(default_factory=list)


class PairRow(Points):
    prefill: Workers
    decode: Workers

    def settings(self) -> dict[str, str]:
        given = (*self.prefill.additional_settings, *self.decode.additional_settings)
        return dict(setting.partition("=")[::2] for setting in given)


class Scenario(Dashed):
    isl: PositiveInt | None = None
    osl: PositiveInt | None = None
    duration: PositiveFloat = 3600
    dram_utilization: float | None = None
    search_space: list[Any]


class Entry(Dashed):
    image: str
    model: str = Field(min_length=1)
    model_prefix: str = ""
    runner: str
    framework: str
    multinode: bool = False
    disagg: bool = False
    srt_recipe_dir: str = ""
    router: Any = None
    scenarios: dict[str, list[Scenario]]


class FixedClient(BaseModel):
    """What a recipe's benchmark.env says to the client of fixed lengths."""

    chat: bool = Field(alias="USE_CHAT_TEMPLATE")
    ratio: float = Field(USUAL_RATIO, alias="RANDOM_RANGE_RATIO", ge=0, le=1)


class Sweep(NamedTuple):
    """All that stands around one row of the master file."""

    name: str
    entry: Entry
    engine: EngineName
    kind: str
    scenario: Scenario

    @property
    def target(self) -> Target:
        return Target(self.engine, image_of(self.entry.image))

    @property
    def gpu(self) -> str:
        return next(word for word in self.entry.runner.replace(":", "-").split("-") if arch_of(word))

    @property
    def arch(self) -> tuple[str]:
        return (arch_of(self.gpu) or "",)


def import_master(file: Path, imported: ImportedCells, recipes: Path | None) -> None:
    data = read_document(file)
    if not isinstance(data, dict) or not any(isinstance(e, dict) and "scenarios" in e for e in data.values()):
        expected = "a master file such as configs/amd-master.yaml, whose entries have `scenarios`"
        raise InputError(f"{file}: holds no InferenceX entries; expected {expected}")
    if recipes and not recipes.is_dir():
        raise InputError(f"--recipes: {recipes} is not a folder")
    roots = [recipes] if recipes else [file.parent, file.absolute().parent.parent]
    for name, given in data.items():
        with imported.entry(f"{file}: {name}"):
            entry = Entry.model_validate(sound(given))
            engine = _engine(entry)
            rows = [
                (kind, scenario, row)
                for kind, scenarios in entry.scenarios.items()
                for scenario in scenarios
                for row in scenario.search_space
            ]
            if not rows:
                raise InputError("scenarios: there is no row in any search-space")
            for number, (kind, scenario, row) in enumerate(rows, 1):
                with imported.entry(place := f"{file}: {name}, row {number}"):
                    if kind not in (_FIXED, _AGENTIC):
                        raise InputError(f"the scenario {kind} is neither {_FIXED} nor {_AGENTIC}")
                    sweep = Sweep(name, entry, engine, kind, scenario)
                    if entry.disagg:
                        _add_pair(sweep, PairRow.model_validate(row), roots, imported)
                    else:
                        _add_row(sweep, Row.model_validate(row), roots, imported, place)


def _engine(entry: Entry) -> EngineName:
    if entry.multinode and not entry.disagg:
        raise InputError(f"it runs on several nodes without prefill and decode roles; {ONE_NODE}")
    if not arch_of(entry.runner):
        raise InputError(f"runner {entry.runner} names no AMD GPU")
    for engine in ENGINES:
        # The recipe tells what stands before the engine's own server.
        if entry.framework.lower() in (engine, f"mori-{engine}", f"dynamo-{engine}", f"{engine}-disagg"):
            return engine
    raise InputError(f"framework {entry.framework} is none of {', '.join(ENGINES)}")


def _add_row(sweep: Sweep, row: Row, roots: Sequence[Path], imported: ImportedCells, place: str) -> None:
    """One cell for each server that the row's points need."""
    note = imported.note_for(sweep.name)
    path, _, selector = row.srt_recipe.partition(":")
    file = _find(_RECIPES, sweep.entry.srt_recipe_dir, path, roots)
    variants, broken = read_variants(file, selector, Variant)
    for error in broken:
        note(f"a variant is left out: {error}")
    servers: dict[str, tuple[Variant, list[int]]] = {}
    for point in row.points():
        with imported.entry(f"{place}, concurrency {point}"):
            variant = _variant_for(sweep, row, point, variants)
            servers.setdefault(_identity(variant), (variant, []))[1].append(point)
    note_unknown(row, note, _DESCRIPTIVE)
    for variant, points in servers.values():
        with imported.entry(f"{place}, concurrency {', '.join(map(str, points))}"):
            key = [f"tp{row.tp}", *row.layout(), *row.features(), f"c{points[0]}" if len(servers) > 1 else ""]
            server = variant.server(sweep.target, row.tp, note)
            _add(sweep, row.srt_recipe, variant, points, key, server, imported)


def _add_pair(sweep: Sweep, row: PairRow, roots: Sequence[Path], imported: ImportedCells) -> None:
    """One cell, as such a row names one variant for all of its points."""
    note, settings, points = imported.note_for(sweep.name), row.settings(), row.points()
    recipe = row.srt_recipe or settings.get("CONFIG_FILE", "")
    path, _, selector = recipe.partition(":")
    folder = sweep.entry.srt_recipe_dir
    if path.startswith("recipes/"):
        folder, path = "", f"{_PAIR_RECIPES}{path.removeprefix('recipes')}"
    variants, broken = read_variants(_find(_PAIR_RECIPES, folder, path, roots), selector, PairVariant)
    if len(variants) + len(broken) > 1:
        raise InputError(f"{recipe} has several variants; name one, as in FILE:override_NAME")
    (variant,) = variants.values()
    if variant.services:
        raise InputError("it needs `services` beside the workers, and a cell with roles has only a router")
    offload = variant.take_offload(sweep.scenario.dram_utilization)
    prefill, decode = (variant.worker(role, sweep.target, note) for role in ("prefill", "decode"))
    fields = pair_fields(prefill, decode, variant.router(sweep.target, note), sweep.arch)
    fields["offload"] = fields["offload"] or offload
    layouts = _layout("prefill", row.prefill, prefill, note), _layout("decode", row.decode, decode, note)
    key = [f"{prefill.workers}p{decode.workers}d", *dict.fromkeys(layouts), *row.features()]
    # Agent traces have a row for each concurrency.
    key.append("" if points[1:] else f"c{points[0]}")
    variant.note_rest(note)
    note_unknown(row, note, _DESCRIPTIVE)
    for name in settings:
        if name not in ("CONFIG_FILE", "PREFILL_NODES", "DECODE_NODES"):
            note(f"additional-settings {name} is left out; it is a setting of InferenceX's own launcher")
    if isinstance(router := sweep.entry.router, dict) and "version" in router:
        note(f"the router is the one in the image, which may not be version {router['version']}")
    _add(sweep, recipe, variant, points, key, prefill, imported, **fields)


def _layout(role: str, said: Workers, member: Member, note: Note) -> str:
    """For a cell's key. A row's sizes only label its results; srt-slurm starts what the recipe says."""
    gpus = member.gpus(())
    tp = said.tp if said.tp in (gpus.count, gpus.tensor_parallel) else gpus.count
    if (said.num_worker, said.tp) != (member.workers, tp):
        labelled, started = f"{said.num_worker} x tp {said.tp}", f"{member.workers} x tp {tp}"
        note(f"the row gives {role} {labelled}, but its recipe starts {started}, and so does the cell")
    return "_".join([f"tp{tp}", *said.layout()])


def _add(
    sweep: Sweep,
    recipe: str,
    variant: Variant | PairVariant,
    points: list[int],
    key: list[str],
    server: ServerFlags,
    imported: ImportedCells,
    **fields: Any,
) -> None:
    note = imported.note_for(sweep.name)
    note("InferenceX sets no limits, so results are measured and not gated; add limits, or a baseline")
    name, load = _workload(sweep, variant, points, note)
    imported.add(
        sweep.entry.model,
        ["ix", sweep.engine, sweep.gpu, name, *key],
        server,
        sweep.arch,
        source=f"InferenceX, {sweep.name}: {recipe}",
        tags=("inferencex",),
        timeouts=variant.timeouts(),
        perf={name: load},
        **fields,
    )


def _find(top: PurePosixPath, folder: str, name: str, roots: Sequence[Path]) -> Path:
    """Below any folder on its path in InferenceX's tree, or in a flat copy with - for each /."""
    if not name:
        raise InputError("it names no srt-recipe, and flags are not read from shell scripts")
    path = top / folder / name if folder else PurePosixPath(name)
    parts = ("inferencex-e2e", *path.parts)
    tails = ["/".join(parts[start:]) for start in range(len(top.parts) + 2) if parts[start:]]
    for root in roots:
        for tail in (*tails, "-".join(path.parts[1:])):
            with suppress(OSError):
                if (root / tail).is_file():
                    return root / tail
    raise InputError(f"{path} is not under {roots[-1]}; give --recipes the folder of InferenceX's checkout")


def _identity(variant: Variant) -> str:
    """The same for variants that differ only in name and concurrency."""
    return variant.model_dump_json(exclude={"name": True, "benchmark": {"env": {"CONC"}}})


def _variant_for(sweep: Sweep, row: Row, point: int, variants: dict[str, Variant]) -> Variant:
    misfits = {name: _misfits(sweep, row, point, variant) for name, variant in variants.items()}
    fitting = {name: variant for name, variant in variants.items() if not misfits[name]}
    if not fitting:
        nearest = min(misfits, key=lambda name: (len(misfits[name]), "concurrency" in misfits[name]))
        why = f"the nearest, {nearest}, differs in {', '.join(misfits[nearest])}"
        raise InputError(f"no variant of {row.srt_recipe} fits; {why}")
    if len(set(map(_identity, fitting.values()))) > 1:
        raise InputError(f"{' and '.join(fitting)} all fit; name one, as in srt-recipe: FILE:override_NAME")
    return next(iter(fitting.values()))


def _misfits(sweep: Sweep, row: Row, point: int, variant: Variant) -> list[str]:
    """Where it differs from the point, as InferenceX's launcher, infx/srt_slurm/single_node.py, sees it."""
    client, flag = variant.benchmark.env, variant.roles.agg.flag
    ranks = flag("data-parallel-size", default=1) if sweep.engine == "vllm" else 1
    tensor = flag("tensor-parallel-size", "tp-size", default=row.tp if ranks == 1 else 1)
    if not isinstance(ranks, int) or not isinstance(tensor, int):
        raise InputError(f"{row.srt_recipe}: a parallel size is not a whole number")
    experts = flag("expert-parallel-size", "ep-size", default=row.tp if flag("enable-expert-parallel") else 1)
    speculates = variant.speculates() or client.get("SPEC_DECODING", "none") != "none"
    agrees = {
        "concurrency": client.get("CONC", str(point)) == str(point),
        "kv-offloading": client.get("KV_OFFLOADING", row.kv_offloading) == row.kv_offloading,
        "tp": tensor * ranks == (variant.roles.agg.gpus or row.tp) == row.tp,
        "ep": experts == row.ep if sweep.engine == "sglang" else (experts != 1) == (row.ep != 1),
        "dp-attn": (ranks > 1 or bool(flag("enable-dp-attention"))) == row.dp_attn,
        "dcp-size": flag("decode-context-parallel-size", default=1) == row.dcp_size,
        "spec-decoding": speculates == (row.spec_decoding != "none"),
    }
    return [key for key, holds in agrees.items() if not holds]


def _workload(
    sweep: Sweep, variant: Variant | PairVariant, points: list[int], note: Note
) -> tuple[str, FixedLength | Traces]:
    scenario, client = sweep.scenario, variant.benchmark.env
    for name in client:
        if name not in _CLIENT_SETTINGS:
            note(f"benchmark.env {name} is left out; it is a setting of InferenceX's own client")
    if sweep.kind == _AGENTIC:
        if variant.speculates():
            note(
                "InferenceX forces the acceptance length under agent traces; set speculation.forced to match"
            )
        corpus = _CORPUS if sweep.entry.model_prefix.startswith(_LONG_CONTEXT) else f"{_CORPUS}_256k"
        corpus = client.get("WEKA_LOADER_OVERRIDE", corpus)
        return "agentx", Traces(traces=corpus, duration=scenario.duration, concurrency=tuple(points))
    if not scenario.isl or not scenario.osl:
        raise InputError(f"{_FIXED} needs isl and osl")
    # The client of prefill/decode recipes applies the template unless it is told not to.
    chat = sweep.entry.disagg or variant.speculates()
    with reading("benchmark.env"):
        settings = FixedClient.model_validate({"USE_CHAT_TEMPLATE": chat, **client})
    api = "chat" if settings.chat else "completions"
    load = workload(scenario.isl, scenario.osl, settings.ratio, concurrency=points, api=api)
    return workload_name(scenario.isl, scenario.osl), load
