"""SGLang, with or without ATOM as a plugin."""

from collections.abc import Mapping
from typing import ClassVar

from pydantic import JsonValue

from servegate.backends import engine
from servegate.backends.base import Fetch, KvMemory, Loaders, Requested
from servegate.backends.disaggregation import Disaggregation, KvCounters, side_port
from servegate.backends.engine import Engine, ManagedFlag, Tier
from servegate.backends.flags import Config, Flags, integer, number
from servegate.backends.launch import Address, Command, ForcedAcceptance, Placement
from servegate.backends.metrics import Metrics, document, known, listed_context, logged
from servegate.backends.tiers import hicache
from servegate.catalog.cell import Cell
from servegate.catalog.parallel import PARALLEL_ALIASES
from servegate.catalog.roles import DECODE
from servegate.client.endpoint import Dialect, show_every_token
from servegate.record.activity import Counters

_SIMULATED = "SGLANG_SIMULATE_ACC_LEN"
_TRANSPORT = "--disaggregation-transfer-backend"
_RECORDED = ("attention_backend", "chunked_prefill_size", "dp_size", "dtype", "quantization", "tp_size")
"""What else is kept of `/server_info`. It echoes every argument, API keys included."""
_HF_MODULES = ("sglang.srt.hf_transformers", "sglang.srt.utils.hf_transformers_utils")
_POOLS = ("sglang:full_token_usage", "sglang:swa_token_usage", "sglang:mamba_usage")


class Sglang(Engine):
    # The dialect has no flush route, because /flush_cache empties the host tier too.
    dialect = Dialect(exact_length=show_every_token, sampled={"top_k": -1}, enforces_schemas=True)
    argparse = balances_vram = True
    loaders = Loaders(
        config=tuple(f"{module}.get_config" for module in _HF_MODULES),
        tokenizer=tuple(f"{module}.get_tokenizer" for module in _HF_MODULES),
    )
    admin_key_env = "SGLANG_ADMIN_API_KEY"
    draft_flag, draft_revision_flag = "--speculative-draft-model-path", "--speculative-draft-model-revision"
    aliases: ClassVar[Mapping[str, str]] = {
        **PARALLEL_ALIASES,
        "--model": "--model-path",
        **dict.fromkeys(("-tp", "--tp", "--tensor-parallel", "--tensor-parallel-size"), "--tp-size"),
        "--speculative-draft-model": draft_flag,
    }
    tiers: ClassVar[Mapping[str, Tier]] = {"hicache": hicache}
    start_limits = ("SGLANG_WARMUP_TIMEOUT",)

    def __init__(self) -> None:
        self.disaggregation = SglangDisaggregation(self)

    def entry(self, cell: Cell, placement: Placement) -> tuple[str, ...]:
        return ("python3", "-m", "sglang.launch_server")

    def managed_flags(self, cell: Cell, placement: Placement) -> dict[str, ManagedFlag]:
        return {
            "--model-path": engine.managed_model(cell, placement.path(cell.model.repo)),
            "--revision": engine.managed_revision(cell, placement),
            "--served-model-name": engine.managed_model(cell, cell.model.repo),
            "--host": engine.managed_host(placement.host),
            "--port": engine.managed_port(placement.ports[0]),
            "--tp-size": engine.managed_size(cell),
            "--enable-metrics": ManagedFlag(True, "its counters are always read, so remove it", True),
        }

    def force(self, command: Command, length: float) -> None:
        command.fix_env("forced_curve", _SIMULATED, str(length))
        command.default_env(
            SGLANG_SIMULATE_ACC_METHOD="match-expected", SGLANG_SIMULATE_ACC_TOKEN_MODE="real-draft-token"
        )

    def forced(self, command: Command) -> ForcedAcceptance | None:
        length = number(command.env.get(_SIMULATED))
        return ForcedAcceptance(("env", _SIMULATED), length) if length and length > 0 else None

    def profile(self, command: Command, folder: str) -> None:
        command.env["SGLANG_TORCH_PROFILER_DIR"] = folder

    def admin_key(self, cell: Cell) -> str | None:
        return self.flags(cell).text("--admin-api-key") or cell.env.get(self.admin_key_env)

    def requested(self, cell: Cell) -> Requested:
        flags = self.flags(cell)
        verified = flags.integer("--speculative-num-draft-tokens")
        return Requested(
            memory_fraction=flags.number("--mem-fraction-static"),
            context_length=flags.tokens("--context-length", binary="K"),
            block_size=flags.integer("--page-size"),
            prefix_caching=False if "--disable-radix-cache" in flags else True if cell.offload else None,
            kv_dtype=flags.text("--kv-cache-dtype"),
            max_running=flags.integer("--max-running-requests"),
            draft_length=verified - 1 if verified else flags.integer("--speculative-num-steps"),
            reasoning_parser="--reasoning-parser" in flags,
            tool_parser="--tool-call-parser" in flags,
        )

    def counters(self, cell: Cell, fetch: Fetch) -> Counters:
        metrics, requested = Metrics(fetch("/metrics")), self.requested(cell)
        prompt, output = metrics.total("sglang:prompt_tokens"), metrics.total("sglang:generation_tokens")
        steps, drafted = metrics.total("sglang:spec_verify_calls"), requested.draft_length
        # A counter has no series until it first moves.
        zero = None if prompt is None else 0.0
        uncached = None if requested.prefix_caching is False else zero
        sources = {sample.labels.get("cache_source") for sample in metrics.samples("sglang:cached_tokens")}
        on_gpu = metrics.total("sglang:cached_tokens", lambda labels: not _offloaded(labels))
        on_host = metrics.total("sglang:cached_tokens", _offloaded)
        # Each step gives one token that is no draft's, and so does each request's prefill.
        undrafted = (steps or 0) + (metrics.total("sglang:num_requests") or 0)
        running, waiting, kv_use = _load(metrics, fetch)
        return Counters(
            running=running,
            waiting=waiting,
            kv_use=kv_use,
            prompt_tokens=prompt,
            output_tokens=output,
            # The two above move only when a request ends.
            computed_tokens=metrics.total("sglang:realtime_tokens", _computed),
            prefix_hits=on_gpu if sources else uncached,
            prefix_queries=prompt,
            offload_hits=None if sources & {None, "total"} else on_host if sources else uncached,
            preemptions=metrics.total("sglang:num_retracted_requests") or zero,
            spec_steps=steps,
            spec_drafted=steps * drafted if steps and drafted else None,
            # Its acceptance gauges cover only the latest interval, so they are not used.
            spec_accepted=output - undrafted if steps and output is not None else None,
        )

    def tier_tokens(self, cell: Cell, memory: KvMemory) -> int:
        gauges = Metrics(memory.metrics).samples("sglang:hicache_host_total_tokens")
        if told := [gauge.value for gauge in gauges if gauge.value]:
            return int(min(told))
        if memory.pool and memory.host and (ratio := Flags(cell.args).number("--hicache-ratio")):
            return int(memory.pool * ratio)
        # Half of a hybrid model's tier holds no KV.
        return super().tier_tokens(cell, memory) // (2 if cell.model.hybrid else 1)

    def effective(self, fetch: Fetch, log: str) -> dict[str, JsonValue]:
        info = document(fetch, "/server_info") or document(fetch, "/get_server_info")
        disabled = info.get("disable_radix_cache")
        verified = integer(info.get("speculative_num_draft_tokens"))
        # The scheduler may lower the limit and says so only in the log, for each data-parallel rank.
        running = logged(r"max_total_num_tokens=.*?max_running_requests=(\d+)", log)
        if not running or info.get("dp_size", 1) != 1:
            running = integer(info.get("max_running_requests"))
        return known(
            memory_fraction=number(info.get("mem_fraction_static")),
            context_length=listed_context(fetch) or logged(r"\bcontext_len=(\d+)", log),
            block_size=integer(info.get("page_size")),
            prefix_caching=not disabled if isinstance(disabled, bool) else None,
            kv_dtype=info.get("kv_cache_dtype"),
            max_running=running,
            draft_length=verified - 1 if verified else None,
            kv_pool_tokens=logged(r"max_total_num_tokens=(\d+)", log)
            or integer(info.get("max_total_num_tokens")),
            version=info.get("version"),
            **{name: info.get(name) for name in _RECORDED},
        )


class SglangDisaggregation(Disaggregation):
    program = ("python3", "-m", "sglang_router.launch_router", "--pd-disaggregation")
    # Not `fake`, which moves nothing.
    transports = ("mooncake", "mooncake_tcp", "mori", "nixl", "ascend")
    tiers = ("hicache",)
    host_env = "SGLANG_HOST_IP"
    moved_unit = "MB"

    def named_transport(self, flags: Flags) -> str | None:
        return flags.text(_TRANSPORT)

    def connect(self, cell: Cell, placement: Placement, command: Command, transport: str) -> None:
        managed = {
            "--disaggregation-mode": ManagedFlag(cell.role, "it is the role's name, so remove it", cell.role),
            _TRANSPORT: ManagedFlag(transport, "set `transport` instead", transport),
            "--disaggregation-bootstrap-port": engine.managed_port(side_port(placement.ports)),
            "--base-gpu-id": ManagedFlag(None, "each worker sees only its own GPUs, so remove it", 0),
            **dict.fromkeys(
                ("--nccl-port", "--dist-init-addr"),
                ManagedFlag(None, "workers may share a node, so remove it"),
            ),
        }
        engine.manage(command, managed)

    def alone(self, cell: Cell) -> Config:
        # SGLang's own mark for a request with no decode worker. Nothing is sent to that address.
        return {"bootstrap_host": "2.2.2.2", "bootstrap_room": 0}

    def bootstrap_port(self, cell: Cell, prefill: Address) -> int:
        return side_port(prefill.ports)

    def kv_counters(self, cell: Cell, fetch: Fetch, log: str) -> KvCounters:
        metrics = Metrics(fetch("/metrics"))
        return KvCounters(
            prompt_tokens=metrics.total("sglang:prompt_tokens"),
            computed_tokens=metrics.total("sglang:realtime_tokens", _prefilled),
            moved=None if cell.role == DECODE else metrics.total("sglang:kv_transfer_total_mb_sum"),
        )


def _prefilled(labels: Mapping[str, str]) -> bool:
    return labels.get("mode") == "prefill_compute"


def _offloaded(labels: Mapping[str, str]) -> bool:
    return labels.get("cache_source", "").startswith(("host", "storage"))


def _computed(labels: Mapping[str, str]) -> bool:
    return labels.get("mode") in ("decode", "prefill_compute")


def _load(metrics: Metrics, fetch: Fetch) -> tuple[float | None, float | None, float | None]:
    """Running, waiting and KV use. Its gauges are refreshed only every 40 steps, and miss short requests."""
    # Releases without this metric ask the scheduler for /v1/loads, which would disturb a measurement.
    cheap = metrics.samples("sglang:startup_time_seconds")
    loads = document(fetch, "/v1/loads?include=core").get("loads") if cheap else None
    ranks = [rank for rank in loads if isinstance(rank, dict)] if isinstance(loads, list) else []

    def total(name: str) -> float | None:
        values = [value for rank in ranks if (value := number(rank.get(name))) is not None]
        return sum(values) if values else None

    running, waiting, usage = total("num_running_reqs"), total("num_waiting_reqs"), total("token_usage")
    if running is not None and usage is not None:
        return running, waiting, usage / len(ranks)
    # `token_usage` is the fullest of the pools too, but rounded to 0.01.
    pools = [use for name in _POOLS if (use := metrics.mean(name)) is not None]
    kv_use = max(pools) if any(pools) else metrics.mean("sglang:token_usage", _POOLS[0])
    return metrics.total("sglang:num_running_reqs"), metrics.total("sglang:num_queue_reqs"), kv_use
