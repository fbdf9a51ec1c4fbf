"""SGLang, with or without ATOM as a plugin."""

from collections.abc import Mapping
from typing import ClassVar

from pydantic import JsonValue

from servegate.backends import engine
from servegate.backends.backend import Fetch, Requested
from servegate.backends.command import Command, Forced
from servegate.backends.dialect import Dialect, show_every_token
from servegate.backends.engine import Engine, Owned, Tier
from servegate.backends.flags import Flags, integer, number
from servegate.backends.launch import Checkpoint, Placement
from servegate.backends.metrics import Metrics, document, known, listed_context, logged
from servegate.backends.tiers.hicache import hicache
from servegate.catalog.cell import Cell
from servegate.record.activity import Counters

_DRAFT = "--speculative-draft-model-path"
_SIMULATED = "SGLANG_SIMULATE_ACC_LEN"
_RECORDED = ("attention_backend", "chunked_prefill_size", "dp_size", "dtype", "quantization", "tp_size")
"""What else is kept of `/server_info`. It echoes every argument, API keys included."""


class Sglang(Engine):
    # The dialect has no flush route, because /flush_cache empties the host tier too.
    dialect = Dialect(exact_length=show_every_token)
    aliases: ClassVar[Mapping[str, str]] = {
        **engine.PARALLEL_ALIASES,
        "--model": "--model-path",
        "-tp": "--tp-size",
        "--tp": "--tp-size",
        "--tensor-parallel": "--tp-size",
        "--tensor-parallel-size": "--tp-size",
        "--speculative-draft-model": _DRAFT,
    }
    tiers: ClassVar[Mapping[str, Tier]] = {"hicache": hicache}
    start_limits = ("SGLANG_WARMUP_TIMEOUT",)

    def entry(self, cell: Cell, placement: Placement) -> tuple[str, ...]:
        return ("python3", "-m", "sglang.launch_server")

    def owned(self, cell: Cell, placement: Placement) -> dict[str, Owned]:
        return {
            "--model-path": engine.own_model(cell, placement.path(cell.model.repo)),
            "--revision": engine.own_revision(cell, placement),
            "--served-model-name": engine.own_model(cell, cell.model.repo),
            "--host": engine.own_host(),
            "--port": engine.own_port(placement.ports[0]),
            "--tp-size": engine.own_size(cell),
            "--enable-metrics": Owned(True, "its counters are always read, so remove it", True),
        }

    def drafts(self, flags: Flags) -> tuple[Checkpoint, ...]:
        repo = flags.text(_DRAFT)
        return (Checkpoint(repo, flags.text("--speculative-draft-model-revision")),) if repo else ()

    def place_drafts(self, flags: Flags, placement: Placement) -> None:
        for draft in self.drafts(flags):
            flags.set(_DRAFT, placement.path(draft.repo))

    def force(self, command: Command, length: float) -> None:
        command.fix_env("forced_curve", _SIMULATED, str(length))
        command.default_env(
            SGLANG_SIMULATE_ACC_METHOD="match-expected", SGLANG_SIMULATE_ACC_TOKEN_MODE="real-draft-token"
        )

    def forced(self, command: Command) -> Forced | None:
        length = number(command.env.get(_SIMULATED))
        return Forced(("env", _SIMULATED), length) if length and length > 0 else None

    def profile(self, command: Command, folder: str) -> None:
        command.env["SGLANG_TORCH_PROFILER_DIR"] = folder

    def requested(self, cell: Cell) -> Requested:
        flags = self.flags(cell)
        verified = flags.integer("--speculative-num-draft-tokens")
        return Requested(
            memory_fraction=flags.number("--mem-fraction-static"),
            context_length=flags.integer("--context-length"),
            block_size=flags.integer("--page-size"),
            prefix_caching=False if "--disable-radix-cache" in flags else True if cell.offload else None,
            kv_dtype=flags.text("--kv-cache-dtype"),
            max_running=flags.integer("--max-running-requests"),
            draft_length=verified - 1 if verified else flags.integer("--speculative-num-steps"),
            reasoning_parser="--reasoning-parser" in flags,
            tool_parser="--tool-call-parser" in flags,
        )

    def counters(self, cell: Cell, fetch: Fetch) -> Counters:
        metrics = Metrics(fetch("/metrics"))
        prompt, output = metrics.total("sglang:prompt_tokens"), metrics.total("sglang:generation_tokens")
        steps, drafted = metrics.total("sglang:spec_verify_calls"), self.requested(cell).draft_length
        by_source = any("cache_source" in sample.labels for sample in metrics.samples("sglang:cached_tokens"))
        return Counters(
            running=metrics.total("sglang:num_running_reqs"),
            waiting=metrics.total("sglang:num_queue_reqs"),
            kv_use=metrics.mean("sglang:token_usage", "sglang:full_token_usage"),
            prompt_tokens=prompt,
            output_tokens=output,
            prefix_hits=metrics.total("sglang:cached_tokens", lambda labels: not _offloaded(labels)),
            prefix_queries=prompt,
            offload_hits=metrics.total("sglang:cached_tokens", _offloaded) if by_source else None,
            preemptions=metrics.total("sglang:num_retracted_requests"),
            spec_steps=steps,
            spec_drafted=steps * drafted if steps and drafted else None,
            # Its acceptance gauges cover only the latest interval, so they are not used.
            spec_accepted=output - steps if steps and output is not None else None,
        )

    def effective(self, fetch: Fetch, log: str) -> dict[str, JsonValue]:
        info = document(fetch, "/server_info") or document(fetch, "/get_server_info")
        disabled, verified = (
            info.get("disable_radix_cache"),
            integer(info.get("speculative_num_draft_tokens")),
        )
        # The scheduler may lower the limit and says so only in the log, for each data-parallel rank.
        running = logged(r"max_total_num_tokens=.*?max_running_requests=(\d+)", log)
        return known(
            memory_fraction=number(info.get("mem_fraction_static")),
            context_length=listed_context(fetch) or logged(r"\bcontext_len=(\d+)", log),
            block_size=integer(info.get("page_size")),
            prefix_caching=not disabled if isinstance(disabled, bool) else None,
            kv_dtype=info.get("kv_cache_dtype"),
            max_running=running
            if running and info.get("dp_size", 1) == 1
            else integer(info.get("max_running_requests")),
            draft_length=verified - 1 if verified else None,
            kv_pool_tokens=logged(r"max_total_num_tokens=(\d+)", log)
            or integer(info.get("max_total_num_tokens")),
            version=info.get("version"),
            **{name: info.get(name) for name in _RECORDED},
        )


def _offloaded(labels: Mapping[str, str]) -> bool:
    return labels.get("cache_source", "").startswith(("host", "storage"))
