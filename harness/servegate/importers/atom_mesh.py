"""ATOM's prefill/decode catalog, as the scripts in .github/scripts/atomesh/ launch its entries."""

from functools import reduce
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import BaseModel, BeforeValidator, Field, JsonValue, NonNegativeInt, PositiveFloat, PositiveInt

from servegate.backends.flags import integer, words
from servegate.backends.tiers import TRANSFER
from servegate.catalog.cell import Router, Timeouts
from servegate.errors import InputError
from servegate.gates.perf.spec import FixedLength
from servegate.gates.traces.spec import Traces
from servegate.importers.cells import ImportedCells, Note, Target, note_unknown
from servegate.importers.document import Word, merged, reading, sound
from servegate.importers.lengths import USUAL_RATIO, workload, workload_name
from servegate.importers.lm_eval_command import TEMPLATE_NOTE, Task
from servegate.importers.pair import Member, Node, pair_fields

_ROOT = "${ATOMESH_MODEL_ROOT}/"
_OWNERS = {
    "DeepSeek-V4-Pro": "deepseek-ai",
    **dict.fromkeys(("GLM-5.2-MXFP4", "Kimi-K2.5-MXFP4", "MiniMax-M3-MXFP4"), "amd"),
    "MiniMax-M3-MXFP8": "MiniMaxAI",
    "MiniMax-M3-EAGLE3": "Inferact",
}
"""The catalog names folders of ATOM's cluster. These are their repos in ATOM's other catalogs."""
_FLAGS: dict[str, tuple[str, JsonValue]] = {
    "kv_cache_dtype": ("--kv_cache_dtype", "fp8"),
    "block_size": ("--block-size", 16),
    "gpu_memory_utilization": ("--gpu-memory-utilization", 0.85),
    "max_model_len": ("--max-model-len", None),
    "max_num_seqs": ("--max-num-seqs", 256),
    "max_num_batched_tokens": ("--max-num-batched-tokens", None),
    "online_quant_config": ("--online_quant_config", None),
    "hf_overrides": ("--hf-overrides", None),
    "method": ("--method", None),
    "draft_model": ("--draft-model", None),
    "num_speculative_tokens": ("--num-speculative-tokens", None),
}
"""The keys of `common_args` that become a flag, with the script's defaults."""
_OF_DECODE = ("decode_max_num_seqs", "decode_max_num_batched_tokens")
_FOR_THE_CLUSTER = ("nodes", "display_topology", "server_script", "precision")
_MOST_GRAPHS = 16384
_DP_ATTENTION, _RANK_MAPPING = "--enable-dp-attention", "ATOM_PD_RANK_MAPPING_POLICY"


def _listed(value: Any) -> Any:
    if isinstance(value, str):
        return value.replace(",", " ").split()
    return value if isinstance(value, list) else [value]


Numbers = Annotated[list[PositiveInt], BeforeValidator(_listed)]


class Model(BaseModel, extra="allow"):
    backend: Literal["atom"] = "atom"
    suites: dict[str, Any]


class Worker(BaseModel, extra="allow"):
    workers: PositiveInt = 1
    tp: PositiveInt = 8
    enable_dp_attention: bool = False
    cudagraph: JsonValue = ""
    cudagraph_mode: str = ""
    cudagraph_max_num_seqs: PositiveInt | None = None
    compilation_level: Word = ""
    extra_args: str = ""


class Mesh(BaseModel, extra="allow"):
    policy: str = "random"


class Server(BaseModel, extra="allow"):
    common_args: dict[str, JsonValue] = {}


class Benchmark(BaseModel, extra="allow"):
    kind: Literal["random", "aiperf_agentic"] = "random"
    random_range_ratio: float = Field(USUAL_RATIO, ge=0, le=1)
    request_rate: Word = "inf"
    num_prompts_multiplier: PositiveInt = 10
    wait_server_timeout: PositiveFloat = 5000
    wait_router_timeout: PositiveFloat = 300
    public_dataset: str = "semianalysis_cc_traces_weka_062126_256k"
    benchmark_duration: PositiveFloat = 1800


class Accuracy(BaseModel, extra="allow", protected_namespaces=()):
    task: str = "gsm8k"
    fewshot: NonNegativeInt = 3
    limit: PositiveInt | None = None
    model_type: str = "local-completions"
    apply_chat_template: bool = False
    max_gen_toks: PositiveInt = 256
    threshold: float | None = Field(None, ge=0, le=1)
    eval_concurrency: Numbers = []


class Entry(BaseModel, extra="allow", protected_namespaces=()):
    """A suite's entry over its model, its backend and the defaults."""

    name: str = ""
    topology: str
    pd_worker_layout: str = ""
    model_path: str = Field(min_length=1)
    isl: Numbers = Field(min_length=1)
    osl: PositiveInt
    concurrency: Numbers = Field(min_length=1)
    prefill: Worker = Worker()
    decode: Worker = Worker()
    router: Mesh = Mesh()
    server: Server = Server()
    runner: Node = Node()
    env: dict[str, dict[str, Word]] = {}
    benchmark: Benchmark = Benchmark()
    accuracy: Accuracy = Accuracy()
    run_eval: bool = False
    eval_only: bool = False
    eval_limit: PositiveInt | None = None
    eval_concurrency: Numbers = []

    def env_of(self, role: str) -> dict[str, str]:
        return self.env.get("common", {}) | self.env.get(role, {})


class Catalog(BaseModel):
    defaults: Any = None
    backends: dict[str, Any] = {}
    models: dict[str, Any] = Field(min_length=1)


def holds_pairs(data: Any) -> bool:
    return isinstance(data, dict) and "backends" in data and "models" in data


def import_catalog(file: Path, data: Any, imported: ImportedCells, target: Target) -> None:
    if target.engine != "atom":
        raise InputError(f"{file}: its entries run on ATOM's own server; try --backend atom")
    with reading(str(file)):
        catalog = Catalog.model_validate(data)
        shared = sound([catalog.defaults, catalog.backends.get("atom")])
    for name, given in catalog.models.items():
        with imported.entry(f"{file}: {name}"):
            model = Model.model_validate(given)
            for suite, rows in model.suites.items():
                for number, row in enumerate(_listed(rows or []), 1):
                    own = f" ({row['name']})" if isinstance(row, dict) and "name" in row else ""
                    with imported.entry(f"{file}: {name}, {suite} entry {number}{own}"):
                        layers = sound([*shared, model.model_extra, row])
                        entry = Entry.model_validate(reduce(merged, map(_flat, layers)))
                        _add(entry, suite, file, imported, target)


def _flat(layer: Any) -> Any:
    """Only an entry has its roles at the top. The layers below it have them under `service`."""
    if isinstance(layer, dict) and isinstance(layer.get("service"), dict):
        return {key: value for key, value in layer.items() if key != "service"} | layer["service"]
    return layer or {}


def _add(entry: Entry, suite: str, file: Path, imported: ImportedCells, target: Target) -> None:
    if "agg" in entry.pd_worker_layout.replace("disagg", ""):
        raise InputError("it starts one server for both roles; write a cell without roles")
    name = entry.name or entry.topology
    note, source = imported.note_for(name), f"ROCm/ATOM, {file.name}: {name}"
    prefill, decode = (_worker(entry, role, target, note) for role in ("prefill", "decode"))
    note_unknown(entry, note, (*_FOR_THE_CLUSTER, "image"))
    for part in (entry.prefill, entry.decode, entry.router, entry.server):
        note_unknown(part, note, ("port", "prometheus_port"))
    read = (*_FLAGS, *_OF_DECODE, "trust_remote_code", "enable_prefix_caching", "extra_args")
    for key in entry.server.common_args:
        if key not in read:
            note(f"common_args {key} is left out, as ATOM's script does not pass it to the server")
    # The name starts with the model's, and goes on with the shape, such as 1p1d.
    _, shape, rest = name.partition(entry.topology.partition("_")[0] or name)
    imported.add(
        _repo(entry.model_path, note),
        ["mesh", "atom", shape + rest or name],
        prefill,
        (),
        **pair_fields(prefill, decode, _router(entry, target, note), ()),
        source=source,
        tags=("atom_mesh", f"atom_mesh_{suite}"),
        timeouts=Timeouts(start=entry.benchmark.wait_server_timeout),
        accuracy=_accuracy(entry, source, note),
        perf={} if entry.eval_only else _perf(entry, note),
    )


def _repo(path: str, note: Note) -> str:
    folder = path.removeprefix(_ROOT).rstrip("/")
    if folder in _OWNERS:
        return f"{_OWNERS[folder]}/{folder}"
    if "$" in folder or (path.startswith(_ROOT) and folder.count("/") != 1):
        note(f"{path} is a folder of ATOM's cluster; write its repo or your own folder in place of {folder}")
    return folder


def _worker(entry: Entry, name: str, target: Target, note: Note) -> Member:
    role: Worker = getattr(entry, name)
    member, env = Member(target, note, role.workers), entry.env_of(name)
    given = {key: value for key, value in entry.server.common_args.items() if value != ""}
    if name == "decode":
        given |= {key.removeprefix("decode_"): given[key] for key in _OF_DECODE if key in given}
        if (entry.isl, entry.osl) == ([1024], 1024):
            given["max_num_seqs"] = max(entry.concurrency)
    if "draft_model" in given:
        given["draft_model"] = _repo(str(given["draft_model"]), note)
    line = ["--trust-remote-code", "-tp", str(role.tp), *([_DP_ATTENTION] * role.enable_dp_attention)]
    if str(given.get("enable_prefix_caching")).lower() not in ("true", "1"):
        line.append("--no-enable_prefix_caching")
    for key, (flag, default) in _FLAGS.items():
        if (value := given.get(key, default)) is not None:
            line += [flag, *words(value)]
    line += _graph_flags(role, 2 * max(entry.concurrency), given.get("num_speculative_tokens"))
    with reading(name):
        member.use(env.pop("KV_CONNECTOR", "mooncake"))
        if connector := env.pop(f"{name.upper()}_KV_TRANSFER_CONFIG", ""):
            member.add_flag(TRANSFER, connector)
        # The script splits these at spaces, and keeps their quotes.
        member.add_words([*line, *f"{given.get('extra_args', '')} {role.extra_args}".split()])
        of_script = (_RANK_MAPPING, "PREFILL_KV_TRANSFER_CONFIG", "DECODE_KV_TRANSFER_CONFIG")
        member.add_env({key: value for key, value in env.items() if key not in of_script})
        entry.runner.require_room(member.gpus(()).count)
    return member


def _graph_flags(role: Worker, requests: int, drafted: JsonValue) -> list[str]:
    (sizes,) = words([role.cudagraph])
    if sizes.lower() == "auto":
        most = (role.cudagraph_max_num_seqs or requests) * (1 + (integer(drafted) or 0))
        if most > _MOST_GRAPHS:
            raise InputError(f"cudagraph: auto gives {most} sizes, and the limit is {_MOST_GRAPHS}")
        sizes = f"[{','.join(map(str, range(1, most + 1)))}]"
    flags = {
        "--cudagraph-capture-sizes": "" if sizes.lower() in ("none", "false", "off", "disabled") else sizes,
        "--cudagraph-mode": role.cudagraph_mode,
        "--level": role.compilation_level,
    }
    return [word for flag, value in flags.items() if value for word in (flag, value)]


def _router(entry: Entry, target: Target, note: Note) -> Router:
    router, mapping = Member(target, note), entry.env_of("common").get(_RANK_MAPPING, "none")
    attention = [_DP_ATTENTION in role.extra_args.split() for role in (entry.prefill, entry.decode)]
    router.add_words(["--policy", entry.router.policy, "--log-level", "info"])
    if all(attention) and "$" in mapping:
        flags = "--dp-aware and --atom-pd-rank-mapping-policy idx2idx"
        note(f"{_RANK_MAPPING} is taken as none; on ATOM's MI350 cluster the router also gets {flags}")
    elif all(attention) and mapping != "none":
        router.add_words(["--atom-pd-rank-mapping-policy", mapping, "--dp-aware"])
    if any(attention) and entry.benchmark.kind == "aiperf_agentic":
        router.add_words(["--policy", "dp_sticky", "--dp-aware"])
    router.add_env(entry.env.get("router", {}))
    return Router(args=router.args(), env=dict(router.env))


def _accuracy(entry: Entry, source: str, note: Note) -> dict[str, Task]:
    given = entry.accuracy
    if not entry.run_eval:
        return {}
    if given.task != "gsm8k":
        note(f"the accuracy task {given.task} and its threshold are left out; it is not an lm-eval task")
        return {}
    note_unknown(given, note, ("endpoint", "batch_size", "fewshot_as_multiturn"))
    chat = given.model_type == "local-chat-completions"
    if given.apply_chat_template and not chat:
        note(TEMPLATE_NOTE)
    task = {
        "task": given.task,
        "api": "chat" if chat or given.apply_chat_template else "completions",
        "shots": given.fewshot,
        "max_tokens": given.max_gen_toks,
        "limit": entry.eval_limit or given.limit,
        **({} if given.threshold is None else {"threshold": given.threshold, "source": source}),
    }
    points = entry.eval_concurrency or given.eval_concurrency or entry.concurrency
    return {f"gsm8k_c{point}" if points[1:] else "gsm8k": task | {"concurrency": point} for point in points}


def _perf(entry: Entry, note: Note) -> dict[str, FixedLength | Traces]:
    bench, points = entry.benchmark, tuple(dict.fromkeys(entry.concurrency))
    note("ATOM has no limits for these, so results are measured and not gated; add some, or a baseline")
    if bench.model_extra:
        note(f"these settings of ATOM's own client are left out: {', '.join(bench.model_extra)}")
    if bench.kind == "aiperf_agentic":
        load = Traces(traces=bench.public_dataset, duration=bench.benchmark_duration, concurrency=points)
        return {"agentx": load}
    if (bench.request_rate, bench.num_prompts_multiplier) != ("inf", 10):
        note("request_rate and num_prompts_multiplier are left out; each stream sends ten requests in a row")
    return {
        workload_name(isl, entry.osl): workload(isl, entry.osl, bench.random_range_ratio, concurrency=points)
        for isl in entry.isl
    }
