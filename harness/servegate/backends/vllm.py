"""vLLM, with or without ATOM as a plugin."""

from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import ClassVar

from pydantic import JsonValue

from servegate.backends import engine
from servegate.backends.base import Fetch, Loaders, Requested
from servegate.backends.disaggregation import KV_ROLES, Disaggregation, KvCounters, side_port
from servegate.backends.engine import Engine, ManagedFlag, Tier
from servegate.backends.flags import Config, Flags, integer, number
from servegate.backends.launch import Address, Checkpoint, Command, ForcedAcceptance, Placement
from servegate.backends.metrics import Metrics, document, known, listed_context, logged
from servegate.backends.tiers import EXTRA, TRANSFER, lmcache_sidecar, vllm_gpu_only, vllm_native, vllm_simple
from servegate.catalog.cell import Cell
from servegate.catalog.parallel import PARALLEL_ALIASES, TENSOR_ALIASES
from servegate.catalog.roles import DECODE, PREFILL, ROUTER, worker_cell
from servegate.client.endpoint import Dialect, show_every_token
from servegate.record.activity import Counters

SPECULATIVE = "--speculative-config"
_NOT_WEIGHTS = ("ngram", "[ngram]", "ngram_gpu", "suffix", "mtp")
"""Methods that vLLM also accepts in place of a draft model."""
_CONNECTORS = {"nixl": "NixlConnector", "moriio": "MoRIIOConnector", "mooncake": "MooncakeConnector"}
"""By the router's names for them."""


class Vllm(Engine):
    dialect = Dialect(
        exact_length=show_every_token,
        flush="/reset_prefix_cache",
        sampled={"top_k": -1},
        enforces_schemas=True,
    )
    argparse = True
    loaders = Loaders(
        config=("vllm.transformers_utils.config.get_config",),
        tokenizer=("vllm.tokenizers.get_tokenizer", "vllm.transformers_utils.tokenizer.get_tokenizer"),
    )
    aliases: ClassVar[Mapping[str, str]] = {
        **PARALLEL_ALIASES,
        **TENSOR_ALIASES,
        "-sc": SPECULATIVE,
        "-cc": "--compilation-config",
        "-q": "--quantization",
    }
    tiers: ClassVar[Mapping[str, Tier]] = {
        "none": vllm_gpu_only,
        "vllm-simple": vllm_simple,
        "vllm-native": vllm_native,
        "lmcache": lmcache_sidecar,
    }
    start_limits = ("VLLM_ENGINE_READY_TIMEOUT_S",)
    pool_pattern = r"Available KV cache memory: (\d+(?:\.\d+)?) GiB"

    def __init__(self) -> None:
        self.disaggregation = VllmDisaggregation(self)

    def entry(self, cell: Cell, placement: Placement) -> tuple[str, ...]:
        return ("vllm", "serve", placement.path(cell.model.repo))

    def managed_flags(self, cell: Cell, placement: Placement) -> dict[str, ManagedFlag]:
        return {
            "--model": engine.managed_model(cell, None),
            "--revision": engine.managed_revision(cell, placement),
            "--served-model-name": engine.managed_model(cell, cell.model.repo),
            "--host": engine.managed_host(placement.host),
            "--port": engine.managed_port(placement.ports[0]),
            "--uds": ManagedFlag(None, "the server is reached over TCP, so remove it"),
            "--tensor-parallel-size": engine.managed_size(cell),
        }

    def drafts(self, flags: Flags) -> tuple[Checkpoint, ...]:
        config = flags.config(SPECULATIVE)
        repo, revision = config.get("model"), config.get("revision")
        if not isinstance(repo, str) or repo in _NOT_WEIGHTS:
            return ()
        return (Checkpoint(repo, None if revision is None else str(revision)),)

    def place_drafts(self, flags: Flags, placement: Placement) -> None:
        for draft in self.drafts(flags):
            flags.set(SPECULATIVE, flags.config(SPECULATIVE) | {"model": placement.path(draft.repo)})

    def force(self, command: Command, length: float) -> None:
        # The sampling method that an accuracy cell shares with this one gives way.
        config = command.flags.config(SPECULATIVE) | {"rejection_sample_method": "synthetic"}
        command.flags.set(SPECULATIVE, config)
        command.fix_config("forced_curve", SPECULATIVE, {"synthetic_acceptance_length": length})

    def forced(self, command: Command) -> ForcedAcceptance | None:
        config = command.flags.config(SPECULATIVE)
        length = number(config.get("synthetic_acceptance_length"))
        if length is None and config.get("rejection_sample_method") != "synthetic":
            return None
        return ForcedAcceptance(command.flags.field(SPECULATIVE), length)

    def profile(self, command: Command, folder: str) -> None:
        config = {"profiler": "torch"} | command.flags.config("--profiler-config")
        command.flags.set("--profiler-config", {**config, "torch_profiler_dir": folder})
        # Writing a trace out can take many minutes. In milliseconds.
        command.default_env(VLLM_RPC_TIMEOUT="1800000")

    def requested(self, cell: Cell) -> Requested:
        flags = self.flags(cell)
        context, caching = flags.tokens("--max-model-len"), flags.switch("--enable-prefix-caching")
        return Requested(
            memory_fraction=flags.number("--gpu-memory-utilization"),
            context_length=None if context == -1 else context,  # -1 asks for whatever fits
            block_size=flags.integer("--block-size"),
            prefix_caching=True if caching is None and cell.offload else caching,
            kv_dtype=flags.text("--kv-cache-dtype"),
            max_running=flags.integer("--max-num-seqs"),
            draft_length=integer(flags.config(SPECULATIVE).get("num_speculative_tokens")),
            reasoning_parser="--reasoning-parser" in flags,
            tool_parser="--tool-call-parser" in flags and "--enable-auto-tool-choice" in flags,
        )

    def counters(self, cell: Cell, fetch: Fetch) -> Counters:
        metrics = Metrics(fetch("/metrics"))
        return Counters(
            running=metrics.total("vllm:num_requests_running"),
            waiting=metrics.total("vllm:num_requests_waiting"),
            kv_use=metrics.mean("vllm:kv_cache_usage_perc", "vllm:gpu_cache_usage_perc"),
            prompt_tokens=metrics.total("vllm:prompt_tokens"),
            output_tokens=metrics.total("vllm:generation_tokens"),
            prefix_hits=metrics.total("vllm:prefix_cache_hits"),
            prefix_queries=metrics.total("vllm:prefix_cache_queries"),
            offload_hits=metrics.total("vllm:external_prefix_cache_hits"),
            preemptions=metrics.total("vllm:num_preemptions"),
            spec_steps=metrics.total("vllm:spec_decode_num_drafts"),
            spec_drafted=metrics.total("vllm:spec_decode_num_draft_tokens"),
            spec_accepted=metrics.total("vllm:spec_decode_num_accepted_tokens"),
        )

    def effective(self, fetch: Fetch, log: str) -> dict[str, JsonValue]:
        samples = Metrics(fetch("/metrics")).samples("vllm:cache_config_info")
        cache = samples[0].labels if samples else {}
        return known(
            memory_fraction=number(cache.get("gpu_memory_utilization")),
            context_length=listed_context(fetch),
            # A hybrid model's block is resized in the engine's process, and the label may predate that.
            block_size=logged(r"Setting attention block size to (\d+) tokens", log)
            or integer(cache.get("block_size")),
            prefix_caching={"True": True, "False": False}.get(cache.get("enable_prefix_caching", "")),
            kv_dtype=cache.get("cache_dtype"),
            kv_pool_tokens=logged(r"[GC]PU KV cache size: ([\d,]+) tokens", log)
            or integer(cache.get("kv_cache_size_tokens")),
            version=document(fetch, "/version").get("version"),
        )


class VllmDisaggregation(Disaggregation):
    program = ("vllm-router", "--vllm-pd-disaggregation")
    transports = tuple(_CONNECTORS)
    tiers = ("vllm-simple",)
    host_env = "VLLM_HOST_IP"
    no_eviction: ClassVar[Mapping[str, bool | int]] = {"--health-failure-threshold": 1_000_000}

    def connect(self, cell: Cell, placement: Placement, command: Command, transport: str) -> None:
        ports, port = placement.ports, side_port(placement.ports)
        fixed: Config = {"kv_connector": _CONNECTORS[transport], "kv_role": KV_ROLES[str(cell.role)]}
        defaults: Config = {}
        if transport == "nixl":
            self.own_address(command, "VLLM_NIXL_SIDE_CHANNEL_HOST", placement)
            command.fix_env("roles", "VLLM_NIXL_SIDE_CHANNEL_PORT", str(port))
            # NIXL's recipes write this for both roles.
            if command.flags.config(TRANSFER).get("kv_role") == "kv_both":
                del fixed["kv_role"]
        elif transport == "mooncake":
            command.fix_env("roles", "VLLM_MOONCAKE_BOOTSTRAP_PORT", str(port))
        else:
            routers = (peer for peer in placement.peers if peer.role == ROUTER)
            router = next(routers, Address(ROUTER, placement.host, ports))
            fixed[EXTRA] = {
                "proxy_ip": router.host,
                "proxy_ping_port": router.ports[2],
                "http_port": ports[0],
                "handshake_port": port,
                "notify_port": side_port(ports, second=True),
            }
            defaults = {EXTRA: {"read_mode": True}}
            # MoRIIO finds a request's KV by the id that the router gave both workers.
            command.default_env(VLLM_DISABLE_REQUEST_ID_RANDOMIZATION="1")
        command.fix_config("roles", TRANSFER, fixed, defaults)

    def requested(self, cell: Cell) -> Requested:
        """Prefill reads the whole request too, and refuses tools that it cannot parse."""
        whole, prefill = super().requested(cell), self.engine.requested(worker_cell(cell, PREFILL))
        return replace(whole, tool_parser=whole.tool_parser and prefill.tool_parser)

    def known_workers(self, fetch: Fetch) -> int | None:
        """It does not count those that have reported to it."""
        roles = [
            each for role in KV_ROLES if isinstance(each := document(fetch, "/readiness").get(role), dict)
        ]
        return sum(integer(each.get("healthy")) or 0 for each in roles) or None

    def joined(self, transport: Config, tier: Config) -> Config:
        # The scheduler reads this from the outermost.
        policy = known(kv_load_failure_policy=transport.get("kv_load_failure_policy"))
        return policy | {
            "kv_connector": "MultiConnector",
            "kv_role": "kv_both",
            EXTRA: {"connectors": [transport, tier]},
        }

    def router_first(self, cell: Cell) -> bool:
        return self.transport(cell) == "moriio"

    def bootstrap_port(self, cell: Cell, prefill: Address) -> int | None:
        return side_port(prefill.ports) if self.transport(cell) == "mooncake" else None

    def managed_flags(self, cell: Cell, placement: Placement) -> dict[str, ManagedFlag]:
        transport = self.transport(cell)
        discovery = f"{placement.host}:{placement.ports[2]}" if self.router_first(cell) else None
        return {
            "--kv-connector": ManagedFlag(transport, "set `transport` instead", transport),
            "--vllm-discovery-address": ManagedFlag(discovery, "each run picks free ports, so remove it"),
        }

    def worker_flags(self, cell: Cell, placement: Placement) -> Iterable[str]:
        return () if self.router_first(cell) else super().worker_flags(cell, placement)

    def kv_counters(self, cell: Cell, fetch: Fetch, log: str) -> KvCounters:
        metrics = Metrics(fetch("/metrics"))

        def by_source(source: str) -> float | None:
            return metrics.total(
                "vllm:prompt_tokens_by_source", lambda labels: labels.get("source") == source
            )

        prompt, computed = metrics.total("vllm:prompt_tokens"), by_source("local_compute")
        loaded = by_source("external_kv_transfer")
        # Older releases count only the hits.
        if loaded is None and (loaded := metrics.total("vllm:external_prefix_cache_hits")) is not None:
            computed = prompt and prompt - loaded - (metrics.total("vllm:prefix_cache_hits") or 0)
        return KvCounters(prompt, computed, loaded if cell.role == DECODE else None)
