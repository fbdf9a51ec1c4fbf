"""ATOM's behaviours, each beside the lines of github.com/ROCm/ATOM that it follows.

    c84f29756  28 July 2026. What the oldest image of a shipped cell very likely holds. The default.
    ffdf3bb5d  22 August 2026, main. With STANDIN_METRICS=1, and called `august` here.
    3cea04f45  21 August 2026, the branch k3-dev. Two more flags for `august`.

A citation is a commit, a file and lines. The files are under atom/:

    entrypoints/openai/  api_server, metrics, protocol, reasoning, serving_chat, serving_completion
    model_engine/        arg_utils, engine_core, engine_core_mgr, llm_engine, model_runner, scheduler

Not imitated: the metrics' delay of up to 10 s (ffdf3bb5d engine_core.py:38, api_server.py:117), the end
token's place in `usage` (c84f29756 scheduler.py:1672), and pydantic's wording of a 422.
"""

import gzip
import os
import time
from pathlib import Path

from standin.response import Response
from standin.tokenizer import pieces

# The command line

# c84f29756 arg_utils.py:83-416, api_server.py:1766-1791. A stock parser: abbreviations pass, and a flag
# has only the spellings that are listed.
JULY_FLAGS = {
    "switch": """trust-remote-code enforce-eager enable-expert-parallel enable-dp-attention mark-trace
        eplb-enable|enable-eplb""",
    "negatable": "enable_prefix_caching enable_chunked_prefill",
    "int": """port server-port tensor-parallel-size|-tp prefill-context-parallel-size|-pcp
        data-parallel-size|-dp block-size max-model-len level num-speculative-tokens max-num-batched-tokens
        long-prefill-token-threshold attn-prefill-chunk-size max-num-seqs""",
    "float": "gpu-memory-utilization scheduler-delay-factor",
    "text": """model host draft-model torch-profiler-dir cudagraph-capture-sizes cudagraph-mode
        dp-load-balance default-chat-template-kwargs request-log""",
    "optional": "enable-tbo load_dummy all2all-backend",
    "json": "online_quant_config hf-overrides kv-transfer-config dspark-config eplb-config",
    ("bf16", "fp8"): "kv-cache-dtype|kv_cache_dtype index-cache-dtype|index_cache_dtype",
    ("mtp", "eagle3", "dspark"): "method",
}
# ffdf3bb5d arg_utils.py:90-542, api_server.py:2014-2071; 3cea04f45 arg_utils.py:375,394.
# Dashes and underscores are alike: ffdf3bb5d utils/arg_parser.py:29-44.
_AUGUST_ADDS = {
    "switch": "fake-eplb enable-rapidserve disagg-constrained disable-uvicorn-access-log",
    "negatable": "state-checkpoint-demand",
    "int": """pipeline-parallel-size decode-context-parallel-size state-checkpoint-interval-tokens
        state-checkpoint-slots disagg-prefill-max-num-seqs timeout-keep-alive""",
    "float": "spec-decode-acceptance-length spec-decode-acceptance-rate",
    "text": "served-model-name chat-template moe-backend",
    "json": "dcp-config",
}
AUGUST_FLAGS = {
    kind: f"{flags} {_AUGUST_ADDS.get(kind, '')}".replace("_", "-") for kind, flags in JULY_FLAGS.items()
} | {("bf16", "fp8"): "kv-cache-dtype", ("bf16", "fp8", "fp4"): "index-cache-dtype"}

KV_DTYPE = "bf16"  # c84f29756 arg_utils.py:135-142


def is_august(settings):
    return settings.metrics == "1"


def conflict(config):
    """What passes the parser, and is refused once the engine is built."""
    flags = config.flags
    # ffdf3bb5d arg_utils.py:582
    if config.metrics and flags.get("method") == "mtp" and "draft_model" in flags:
        return "ValueError: --draft-model is not supported with --method mtp"
    # ffdf3bb5d config.py:1106-1110
    if {"spec_decode_acceptance_length", "spec_decode_acceptance_rate"} <= flags.keys():
        return "ValueError: --spec-decode-acceptance-length and --spec-decode-acceptance-rate are both set"
    return None


def port(flags):
    # c84f29756 api_server.py:1813,1853: the port opens once the model has loaded.
    # c84f29756 model_runner.py:970-979: --port only becomes MASTER_PORT, and the ranks meet elsewhere.
    return flags.get("server_port", 8000)


def speculation(flags):
    """The draft's path, the draft length and any forced acceptance length."""
    length = flags.get("num_speculative_tokens", 1)  # c84f29756 arg_utils.py:248-250,448
    rate = flags.get("spec_decode_acceptance_rate")  # ffdf3bb5d config.py:1113-1138
    forced = flags.get("spec_decode_acceptance_length", rate and 1 + rate * length)
    return flags.get("draft_model"), length, forced


def start_lines(config):
    prefix = time.strftime("[atom %H:%M:%S]")  # c84f29756 utils/__init__.py:811-814
    for _ in range(config.tp):
        # c84f29756 model_runner.py:1728-1738
        yield (
            f"{prefix} Memory budget: total_gpu=287.98GB, available_for_kv={config.pool / 2**18:.2f}GB, "
            f"block_bytes={4096 * config.block_size}, num_kvcache_blocks={config.blocks}"
        )
        # c84f29756 model_runner.py:1777-1779
        yield (
            f"{prefix} Concurrent capacity vs context length (max_model_len={config.context}, "
            f"block_size={config.block_size}, max_slots={config.slots}, pool_blocks={config.blocks}):"
        )
    # c84f29756 engine_core_mgr.py:154
    yield f"{prefix} Engine Core Mgr: All EngineCores are fully initialized and ready"


# Requests

# c84f29756 protocol.py:19. Fields that it does not know are dropped, `min_tokens`, `cache_salt` and
# `stream_options` among them: protocol.py:98,146.
MAX_TOKENS = 8192


def refusal(body, config, *, chat):
    """A status and a message, which goes out as `detail`."""
    if not chat and not isinstance(body["prompt"], str):  # c84f29756 protocol.py:149
        return 422, "prompt: Input should be a valid string"
    if isinstance(body.get("stop"), str):  # c84f29756 protocol.py:108,155
        return 422, "stop: Input should be a valid list"
    # c84f29756 api_server.py:752-764. The name is --model as it was given (api_server.py:1808), unless
    # --served-model-name is (ffdf3bb5d api_server.py:2097).
    asked = body.get("model")
    if asked is not None and asked.rstrip("/") != config.name.rstrip("/"):
        return 400, f"Requested model '{asked}' does not match server model '{config.name}'"
    return None


def too_long(config, prompt_tokens, max_tokens):
    """The message of a 400: c84f29756 api_server.py:191-200,1252-1254."""
    return (
        f"This model's maximum context length is {config.context} tokens. However, you requested "
        f"{max_tokens} output tokens and your prompt contains at least {prompt_tokens} input tokens."
    )


def last_step_end(config, max_tokens):
    """How long a reply that uses its budget is: the step that reaches `max_tokens` is sent whole."""
    # c84f29756 scheduler.py:1645-1659; ffdf3bb5d scheduler.py:2326-2334
    step = 0
    while 1 + int(step * config.accept) < max_tokens:
        step = max(step + 1, int((max_tokens - 1) / config.accept))
    return 1 + int(step * config.accept)


def until(prompt, tokens, stops):
    """The tokens up to and including the first stop, and whether there was one."""
    # c84f29756 llm_engine.py:467: a stop string is encoded alone, so `eight` is not ` eight`.
    wanted = [sequence for stop in stops if (sequence := pieces(stop))]
    # c84f29756 scheduler.py:1617-1631: tokens are compared, the prompt's too. :1672 keeps the stop's own.
    seen = pieces(prompt[-200:])
    for count, token in enumerate(tokens, 1):
        seen.append(token)
        if any(seen[-len(sequence) :] == sequence for sequence in wanted):
            return tokens[:count], True
    return tokens, False


# Replies

# c84f29756 reasoning.py:15-18
_KIMI_THOUGHT_END = "<|close|>think<|sep|><|open|>response<|sep|>"
_KIMI_END = "<|close|>response<|sep|><|close|>message<|sep|>"


def thinks(config):
    """Reasoning needs no flag, nor do tool calls, so this stands for a model that thinks."""
    return "kimi" in config.weights.lower()  # c84f29756 serving_chat.py:78-79


class AtomResponse(Response):
    """Finish reasons are the scheduler's own words: c84f29756 scheduler.py:1631-1654."""

    def __init__(self, config, request, reply, cached):
        super().__init__(config, request, reply, cached)
        self.august = config.metrics
        # Streamed, July knows `<think>` alone (c84f29756 reasoning.py:113-151), so Kimi-K3's thought and
        # markers are content. August knows both: ffdf3bb5d reasoning.py:115-127.
        self.raw = not self.august and thinks(config) and bool(reply.thinking) and not reply.tool
        self.held = ""
        if request.chat:  # c84f29756 serving_chat.py:163,237
            self.usage["prompt_tokens_details"] = {"cached_tokens": cached}

    def whole(self):
        event = super().whole()
        # c84f29756 serving_completion.py:21-34,155: only this reply is cut at the stop's text.
        # August's is not: ffdf3bb5d serving_completion.py:142.
        if not self.request.chat and not self.august:
            choice = event["choices"][0]
            found = (choice["text"].find(stop) for stop in self.request.stop if stop)
            choice["text"] = choice["text"][: min((at for at in found if at >= 0), default=None)]
        return event

    def opening(self):
        return (
            [self._delta({"role": "assistant"})] if self.request.chat else []
        )  # c84f29756 serving_chat.py:90

    def tokens(self, start, end):
        reply = self.reply
        if not self.request.chat:
            # c84f29756 serving_completion.py:103-107: the last tokens carry the reason.
            last = end == len(reply.tokens) and reply.reason != "eos"
            return [self._delta(self._parts(start, end), reply.reason if last else None)]
        if reply.tool or (reply.thinking and not self.raw):  # c84f29756 reasoning.py:153-169
            return super().tokens(start, end)
        for index in range(start, end):
            self.held += _KIMI_THOUGHT_END * (self.raw and index == reply.thinking) + reply.tokens[index]
        # c84f29756 reasoning.py:146; ffdf3bb5d reasoning.py:176. After a `<`, nothing comes until the end.
        return self._release() if len(self.held) > 100 and "<" not in self.held else []

    def closing(self):
        if self.request.chat:
            self.held += _KIMI_END * (self.raw and self.reply.reason == "eos")
            # c84f29756 reasoning.py:179-184, serving_chat.py:158: `stop`, even where the budget ran out.
            events = [*self._release(), self._delta({}, "tool_calls" if self.reply.tool else "stop")]
        else:
            # c84f29756 serving_completion.py:128-133: a chunk that says `stop` follows the real reason.
            silent_end = self.reply.reason == "eos" or not self.reply.tokens
            events = [self._delta({}, self.reply.reason)] * silent_end + [self._delta({}, "stop")]
        # Usage comes unasked, with no `choices` (c84f29756 serving_completion.py:117-127,
        # serving_chat.py:165-171) or with none in it (ffdf3bb5d serving_completion.py:108).
        usage = self.envelope | {"usage": self.usage} | ({"choices": []} if self.august else {})
        return [*events, usage, "[DONE]"]

    def _reason(self):
        """Of an unstreamed reply: c84f29756 serving_completion.py:156, serving_chat.py:207."""
        if self.august and self.request.chat:  # ffdf3bb5d serving_chat.py:174-190,393
            return super()._reason()
        return self.reply.reason

    def _release(self):
        held, self.held = self.held, ""
        return [self._delta({"content": held})] if held else []


# Counters


def mtp_stats(engine):
    """c84f29756 llm_engine.py:319-331. The prefill's token is no step: scheduler.py:1543-1548."""
    length = engine.config.draft_tokens
    spread = {accepted: engine.counts["accepted", accepted] for accepted in range(length + 1) if length}
    steps, accepted = sum(spread.values()), sum(tokens * times for tokens, times in spread.items())
    return {
        "enabled": bool(length),
        "total_draft_tokens": steps * length,
        "total_accepted_tokens": accepted,
        "acceptance_rate": accepted / (steps * length) if steps else 0,
        "average_tokens_per_forward": 1 + accepted / steps if steps else 0,
        "distribution": spread,
    }


def samples(engine, usage):
    """/metrics, by the lines of ffdf3bb5d metrics.py. All are there whatever the flags."""
    counts, stats = engine.counts, mtp_stats(engine)
    # ffdf3bb5d scheduler.py:695-697: without the prefix cache, no prompt is counted as a query.
    queried = (counts["prompt"] - counts["received"]) * engine.config.prefix_caching
    # ffdf3bb5d scheduler.py:1673,1863: what was loaded from the host counts as cached too.
    cached = counts["gpu_hits"] + counts["host_hits"]
    yield "metrics_snapshot_available", 1  # :25
    yield "requests_running", counts["running"]  # :47
    yield "requests_waiting", counts["waiting"]  # :52
    yield "kv_cache_usage_ratio", usage  # :87
    # ffdf3bb5d scheduler.py:2396-2400: these two move only once a request has ended.
    yield "prompt_tokens_total", counts["finished_prompt"]  # :104
    yield "generation_tokens_total", counts["finished_output"]  # :109
    yield "preemptions_total", 0  # :114
    yield "prefix_cache_cached_tokens_total", cached  # :131
    yield "prefix_cache_full_tokens_total", queried  # :141
    yield "prefix_cache_hit_ratio", cached / max(queried, 1)  # :178
    yield "lmcache_loaded_tokens_total", counts["host_hits"]  # :210
    yield "mtp_draft_tokens_total", stats["total_draft_tokens"]  # :253
    yield "mtp_accepted_tokens_total", stats["total_accepted_tokens"]  # :258
    yield "mtp_acceptance_rate", stats["acceptance_rate"]  # :269
    yield "mtp_average_tokens_per_forward", stats["average_tokens_per_forward"]  # :274
    for accepted, steps in stats["distribution"].items():
        yield "mtp_decode_steps_total", steps, {"accepted_tokens": accepted}  # :284


# Routes


def routes(engine):
    """Besides generation (c84f29756 api_server.py:1078,1260) and /v1/models, which gives no context
    length (protocol.py:205-211). /metrics is August's alone: ffdf3bb5d api_server.py:1888."""
    config, profiler = engine.config, _Profiler(engine.config)
    table = {
        "GET /health": lambda _: {"status": "ok"},  # c84f29756 api_server.py:1666-1669
        "GET /debug/mtp_stats": lambda _: mtp_stats(engine),  # c84f29756 api_server.py:1672
        "POST /start_profile": profiler.start,  # c84f29756 api_server.py:1724
        "POST /stop_profile": profiler.stop,  # c84f29756 api_server.py:1738
    }
    table["GET /kv_transfer_info"] = lambda _: {  # ffdf3bb5d api_server.py:1925-1958
        "tp_size": config.tp,
        "dp_size": 1,
        "kv_role": config.transfer.get("kv_role"),
        "handshake_port": config.transfer.get("handshake_port", 6301),
    }
    if config.metrics:  # ffdf3bb5d api_server.py:1961-1975
        info = {"model_id": config.name, "served_model_name": config.name, "tp_size": config.tp, "dp_size": 1}
        table["GET /server_info"] = lambda _: info
    return table


class _Profiler:
    """With no folder, both routes still say `success`: c84f29756 model_runner.py:1052,1132."""

    def __init__(self, config):
        # c84f29756 config.py:1215
        root = config.flags.get("torch_profiler_dir", os.environ.get("ATOM_TORCH_PROFILER_DIR"))
        self.folders = [Path(root, f"rank_{rank}") for rank in range(config.tp)] if root else []
        self.model = Path(config.weights).name  # c84f29756 model_runner.py:1054
        self.running = False
        for folder in self.folders:  # c84f29756 model_runner.py:697-700: made once, at the start.
            folder.mkdir(parents=True, exist_ok=True)

    def start(self, _):
        self.running = True
        return {"status": "success", "message": "Profiling started"}

    def stop(self, _):
        for folder in self.folders:
            # c84f29756 model_runner.py:1075,1097: a trace that cannot be written is only logged.
            if self.running and folder.is_dir():
                trace = folder / f"{self.model}_ts_{time.time_ns()}.pt.trace.json.gz"
                trace.write_bytes(gzip.compress(b'{"traceEvents": []}'))
        self.running = False
        # c84f29756 llm_engine.py:282-286, model_runner.py:1148: one entry for each data-parallel engine.
        folder = str(self.folders[0]) if self.folders else None
        return {"status": "success", "traces": [{"trace_dir": folder, "elapsed": 0.0}]}
