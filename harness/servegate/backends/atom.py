"""ATOM's own server."""

import re
from collections.abc import Mapping
from typing import ClassVar

from pydantic import JsonValue

from servegate.backends import engine
from servegate.backends.base import Fetch, Loaders, Requested
from servegate.backends.disaggregation import KV_ROLES, Disaggregation, KvCounters, side_port
from servegate.backends.engine import Engine, ManagedFlag, Tier
from servegate.backends.flags import Config, integer, number
from servegate.backends.launch import Command, ForcedAcceptance, Placement
from servegate.backends.metrics import Metrics, document, known, logged
from servegate.backends.tiers import TRANSFER, lmcache_in_process
from servegate.catalog.cell import Cell
from servegate.catalog.parallel import DATA_PARALLEL, PARALLEL_ALIASES, TENSOR_ALIASES
from servegate.client.endpoint import Dialect
from servegate.record.activity import Counters

_LENGTH = "--spec-decode-acceptance-length"
_RATE = "--spec-decode-acceptance-rate"
_RECEIVED = re.compile(r"\[PD-TRANSITION\] seq .*?\bnum_prompt=(\d+)")
"""A decode worker logs this for each request whose KV has come. No counter tells of it."""
_PREFILLED = re.compile(r"Scheduled prefill batch: \d+ reqs, (\d+) new tokens")


class Atom(Engine):
    # The engine sends its metrics every five seconds, and the server picks them up every five.
    dialect = Dialect(token_ids=False, counter_lag=11, stops_by_token=True, named_by_path=True)
    aliases: ClassVar[Mapping[str, str]] = PARALLEL_ALIASES | TENSOR_ALIASES
    tiers: ClassVar[Mapping[str, Tier]] = {"lmcache": lmcache_in_process}
    loaders = Loaders(("atom.config.get_hf_config",), ("atom.model_engine.llm_engine._load_tokenizer",))
    draft_flag = "--draft-model"
    pool_pattern = r"\bavailable_for_kv=(\d+(?:\.\d+)?)GB"

    def __init__(self) -> None:
        self.disaggregation = AtomDisaggregation(self)

    def stops_at_parser(self, cell: Cell) -> bool:
        # That entry point passes unknown flags on, and builds the engine before it listens.
        return cell.env.get("USE_ATOMESH_ENTRYPOINTS") != "1"

    def served_name(self, cell: Cell, placement: Placement) -> str:
        return placement.path(cell.model.repo)

    def entry(self, cell: Cell, placement: Placement) -> tuple[str, ...]:
        return ("python3", "-m", "atom.entrypoints.openai_server")

    def managed_flags(self, cell: Cell, placement: Placement) -> dict[str, ManagedFlag]:
        return {
            "--model": engine.managed_model(cell, placement.path(cell.model.repo)),
            "--served-model-name": engine.managed_model(cell, None),  # older images refuse it
            "--host": engine.managed_host(placement.host),
            "--server-port": engine.managed_port(placement.ports[0]),
            "--port": engine.managed_port(placement.ports[1]),  # the engine's own, not HTTP
            "--tensor-parallel-size": engine.managed_size(cell),
        }

    def force(self, command: Command, length: float) -> None:
        flags = command.flags
        if _RATE in flags:
            message = "ATOM takes a length or a rate; remove the rate"
            command.refuse("forced_curve", flags.field(_RATE), message)
        if flags.config("--dspark-config").get("confidence_schedule"):
            message = "ATOM refuses a forced acceptance length with confidence_schedule; remove one of them"
            command.refuse("forced_curve", flags.field("--dspark-config"), message)
        command.fix_flag("forced_curve", _LENGTH, length)

    def forced(self, command: Command) -> ForcedAcceptance | None:
        flags = command.flags
        if _LENGTH in flags:
            return ForcedAcceptance(flags.field(_LENGTH), flags.number(_LENGTH))
        if _RATE not in flags:
            return None
        rate, drafted = flags.number(_RATE), flags.integer("--num-speculative-tokens")
        length = 1 + rate * drafted if rate is not None and drafted else None
        return ForcedAcceptance(flags.field(_RATE), length)

    def profile(self, command: Command, folder: str) -> None:
        command.flags.set("--torch-profiler-dir", folder)
        # As long as the harness waits for a trace. ATOM by itself gives up after 300 s.
        command.default_env(ATOM_PROFILER_TIMEOUT="3600")

    def overshoot(self, cell: Cell) -> int:
        flags = self.flags(cell)
        drafted = flags.integer("--num-speculative-tokens")
        return (1 if drafted is None else max(drafted, 0)) if "--method" in flags else 0

    def requested(self, cell: Cell) -> Requested:
        flags = self.flags(cell)
        return Requested(
            memory_fraction=flags.number("--gpu-memory-utilization"),
            context_length=flags.tokens("--max-model-len"),
            block_size=flags.integer("--block-size"),
            prefix_caching=flags.switch("--enable-prefix-caching"),
            kv_dtype=flags.text("--kv-cache-dtype"),
            max_running=flags.integer("--max-num-seqs"),
            draft_length=flags.integer("--num-speculative-tokens"),
            tool_parser="--tool-call-parser" in flags,
        )

    def counters(self, cell: Cell, fetch: Fetch) -> Counters:
        page = fetch("/metrics")
        if page is None:
            # Older images have only this route. It calls into the engine, so it is not polled in vain.
            speculative = cell.speculation or "--method" in self.flags(cell)
            return self._mtp_stats(cell, fetch) if speculative else Counters()
        metrics = Metrics(page)
        if metrics.total("atom:metrics_snapshot_available") == 0:
            return Counters()
        drafted = metrics.total("atom:mtp_draft_tokens")
        # Its cached tokens include those that were loaded from the host.
        cached = metrics.total("atom:prefix_cache_cached_tokens")
        loaded = metrics.total("atom:lmcache_loaded_tokens")
        return Counters(
            running=metrics.total("atom:requests_running"),
            waiting=metrics.total("atom:requests_waiting"),
            kv_use=metrics.mean("atom:kv_cache_usage_ratio"),
            prompt_tokens=metrics.total("atom:prompt_tokens"),
            output_tokens=metrics.total("atom:generation_tokens"),
            prefix_hits=None if cached is None else max(cached - (loaded or 0), 0),
            prefix_queries=metrics.total("atom:prefix_cache_full_tokens"),
            offload_hits=loaded,
            preemptions=metrics.total("atom:preemptions"),
            spec_steps=metrics.total("atom:mtp_decode_steps") or self._steps(cell, drafted),
            spec_drafted=drafted,
            spec_accepted=metrics.total("atom:mtp_accepted_tokens"),
        )

    def effective(self, fetch: Fetch, log: str) -> dict[str, JsonValue]:
        capacity = r"Concurrent capacity vs context length \(.*?\b{}=(\d+)"
        block = logged(capacity.format("block_size"), log)
        blocks = logged(capacity.format("pool_blocks"), log) or logged(r"num_kvcache_blocks=(\d+)", log)
        info = document(fetch, "/server_info")
        return known(
            context_length=logged(capacity.format("max_model_len"), log),
            block_size=block,
            kv_pool_tokens=blocks * block if blocks and block else None,
            tp_size=integer(info.get("tp_size")),
            dp_size=integer(info.get("dp_size")),
        )

    def _mtp_stats(self, cell: Cell, fetch: Fetch) -> Counters:
        stats = document(fetch, "/debug/mtp_stats")
        if not stats.get("enabled"):
            return Counters()
        drafted, spread = number(stats.get("total_draft_tokens")), stats.get("distribution")
        steps = sum(number(count) or 0 for count in spread.values()) if isinstance(spread, dict) else None
        return Counters(
            spec_steps=steps or self._steps(cell, drafted),
            spec_drafted=drafted,
            spec_accepted=number(stats.get("total_accepted_tokens")),
        )

    def _steps(self, cell: Cell, drafted: float | None) -> float | None:
        length = self.requested(cell).draft_length
        return drafted / length if drafted is not None and length else None


class AtomDisaggregation(Disaggregation):
    program = ("atomesh", "launch", "--pd-disaggregation")
    transports = ("mooncake", "mooncake_tcp", "moriio")
    tiers = ("lmcache",)
    host_env = "ATOM_HOST_IP"
    help_flag = "--help"

    def connect(self, cell: Cell, placement: Placement, command: Command, transport: str) -> None:
        connector, _, protocol = transport.partition("_")
        fixed: Config = {
            "kv_connector": connector,
            "kv_role": KV_ROLES[str(cell.role)],
            "handshake_port": side_port(placement.ports),
            "http_port": placement.ports[0],
            **({"protocol": protocol} if protocol else {}),
        }
        # Older images ping this, and ATOM's own CI gives each worker its own address.
        command.fix_config("roles", TRANSFER, fixed | {"proxy_ip": placement.host})
        # Only where it is used, as the port is part of the key of ATOM's compile cache.
        if (command.flags.integer(DATA_PARALLEL) or 1) > 1 or "--enable-dp-attention" in command.flags:
            command.fix_env("roles", "ATOM_DP_MASTER_PORT", str(side_port(placement.ports, second=True)))

    def joined(self, transport: Config, tier: Config) -> Config:
        return {"kv_connector": "multi", "connectors": [transport, tier]}

    def managed_flags(self, cell: Cell, placement: Placement) -> dict[str, ManagedFlag]:
        return {"--backend": ManagedFlag("atom", "it follows from `backend`, so remove it", "atom")}

    def kv_counters(self, cell: Cell, fetch: Fetch, log: str) -> KvCounters:
        counters, received = self.engine.counters(cell, fetch), sum(map(int, _RECEIVED.findall(log)))
        # Only a prefill looks the cache up, and only where there is one: zero proves nothing.
        looked_up = (counters.prefix_queries or 0) - (counters.prefix_hits or 0)
        computed = max(looked_up, sum(map(int, _PREFILLED.findall(log))))
        return KvCounters(counters.prompt_tokens, computed or None, received or None)
