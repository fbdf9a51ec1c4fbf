"""vLLM, with or without ATOM as a plugin."""

from collections.abc import Mapping
from typing import ClassVar

from pydantic import JsonValue

from servegate.backends import engine
from servegate.backends.base import Fetch, Loaders, Requested
from servegate.backends.engine import Engine, ManagedFlag, Tier
from servegate.backends.flags import Flags, integer, number
from servegate.backends.launch import Checkpoint, Command, ForcedAcceptance, Placement
from servegate.backends.metrics import Metrics, document, known, listed_context, logged
from servegate.backends.tiers import lmcache_sidecar, vllm_gpu_only, vllm_native, vllm_simple
from servegate.catalog.cell import Cell
from servegate.catalog.parallel import PARALLEL_ALIASES, TENSOR_ALIASES
from servegate.client.endpoint import Dialect, show_every_token
from servegate.record.activity import Counters

SPECULATIVE = "--speculative-config"
_NOT_WEIGHTS = ("ngram", "[ngram]", "ngram_gpu", "suffix", "mtp")
"""Methods that vLLM also accepts in place of a draft model."""


class Vllm(Engine):
    dialect = Dialect(exact_length=show_every_token, flush="/reset_prefix_cache", enforces_schemas=True)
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

    def entry(self, cell: Cell, placement: Placement) -> tuple[str, ...]:
        return ("vllm", "serve", placement.path(cell.model.repo))

    def managed_flags(self, cell: Cell, placement: Placement) -> dict[str, ManagedFlag]:
        return {
            "--model": engine.managed_model(cell, None),
            "--revision": engine.managed_revision(cell, placement),
            "--served-model-name": engine.managed_model(cell, cell.model.repo),
            "--host": engine.managed_host(),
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
