"""The flags that each engine takes, parsed strictly: no unknown flag, and only on ATOM an abbreviation."""

import argparse
import json

from standin import atom

KINDS = {
    "switch": {"action": "store_true"},
    "negatable": {"action": argparse.BooleanOptionalAction},
    "int": {"type": int},
    "ints": {"type": int, "nargs": "+"},
    "float": {"type": float},
    "text": {},
    "optional": {"nargs": "?", "const": True},
    "repeated": {"action": "append"},
    "repeated words": {"action": "append", "nargs": "+"},
    "json": {"type": json.loads},
}

# By kind, or by a tuple of choices. `a|b` are two names of one flag.
VLLM = {
    "switch": """disable-uvicorn-access-log disable-log-stats enable-prompt-tokens-details""",
    "negatable": """trust-remote-code enable-prefix-caching language-model-only enforce-eager
        enable-auto-tool-choice async-scheduling disable-hybrid-kv-cache-manager enable-expert-parallel
        enable-chunked-prefill enable-log-requests""",
    "int": """port tensor-parallel-size|-tp pipeline-parallel-size|-pp data-parallel-size|-dp
        decode-context-parallel-size|-dcp max-model-len max-num-seqs max-num-batched-tokens block-size
        cp-kv-cache-interleave-size seed prefix-match-unit stream-interval num-gpu-blocks-override
        max-cudagraph-capture-size""",
    "ints": "cudagraph-capture-sizes",
    "float": "gpu-memory-utilization kv-offloading-size",
    "text": """host served-model-name revision tokenizer tokenizer-mode moe-backend load-format api-key
        reasoning-parser tool-call-parser attention-backend distributed-executor-backend quantization|-q
        dcp-comm-backend mamba-ssm-cache-dtype chat-template generation-config""",
    "json": """compilation-config|-cc speculative-config additional-config attention-config hf-overrides
        kv-transfer-config profiler-config model-loader-extra-config default-chat-template-kwargs""",
    ("auto", "half", "float16", "bfloat16", "float", "float32"): "dtype",
    ("auto", "bfloat16", "fp8", "fp8_e4m3", "fp8_e5m2"): "kv-cache-dtype",
    ("data", "weights"): "mm-encoder-tp-mode",
    ("native", "lmcache"): "kv-offloading-backend",
}
SGLANG = {
    "switch": """trust-remote-code disable-radix-cache enable-metrics enable-cache-report
        disable-shared-experts-fusion enable-dp-attention enable-nsa-prefill-context-parallel
        enable-hierarchical-cache skip-server-warmup enable-amd-monokernel enable-aiter-allreduce-fusion
        enable-linear-replayssm-spec speculative-use-block-verification weight-loader-prefetch-checkpoints
        disable-cuda-graph sleep-on-idle enable-dp-lm-head disaggregation-decode-enable-radix-cache
        disaggregation-decode-enable-offload-kvcache disaggregation-enable-kv-checksum
        prefill-round-robin-balance""",
    "int": """port tensor-parallel-size|tp-size data-parallel-size|dp-size expert-parallel-size|ep-size
        pipeline-parallel-size|pp-size dcp-size attn-cp-size context-length page-size max-running-requests
        chunked-prefill-size max-prefill-tokens max-total-tokens cuda-graph-max-bs cuda-graph-max-bs-decode
        decode-log-interval random-seed speculative-num-steps speculative-eagle-topk hicache-size
        speculative-num-draft-tokens max-mamba-cache-size prefill-decode-interval scheduler-recv-interval
        stream-interval tokenizer-worker-num dist-timeout nccl-port disaggregation-bootstrap-port
        num-reserved-decode-tokens disaggregation-decode-polling-interval moe-dense-tp-size""",
    "ints": "cuda-graph-bs cuda-graph-bs-decode cuda-graph-bs-prefill",
    "float": """mem-fraction-static swa-full-tokens-ratio hicache-ratio mamba-full-memory-ratio
        watchdog-timeout""",
    "text": """model-path|model host served-model-name revision tokenizer-path attention-backend api-key
        admin-api-key device disaggregation-ib-device disaggregation-decode-retraction-backup
        load-balance-method moe-a2a-backend deepep-mode log-level
        reasoning-parser tool-call-parser load-format quantization schedule-policy dcp-comm-backend
        nsa-decode-backend nsa-prefill-backend nsa-prefill-cp-mode speculative-draft-model-path
        speculative-draft-model-revision speculative-draft-attention-backend mamba-ssm-dtype
        mamba-radix-cache-strategy cuda-graph-backend-prefill hicache-storage-backend
        hicache-storage-prefetch-policy chat-template""",
    "json": "json-model-override-args model-loader-extra-config",
    ("auto", "half", "float16", "bfloat16", "float", "float32"): "dtype",
    ("auto", "fp8_e4m3", "fp8_e5m2", "bf16", "bfloat16"): "kv-cache-dtype speculative-draft-kv-cache-dtype",
    ("EAGLE", "EAGLE3", "NEXTN", "DSPARK", "DFLASH"): "speculative-algorithm",
    ("write_back", "write_through", "write_through_selective"): "hicache-write-policy",
    ("null", "prefill", "decode"): "disaggregation-mode",
    ("mooncake", "mooncake_tcp", "mori", "nixl", "ascend", "fake"): "disaggregation-transfer-backend",
    ("direct", "kernel"): "hicache-io-backend",
    ("layer_first", "page_first", "page_first_direct"): "hicache-mem-layout",
}
TRANSFORMERS = {
    "negatable": "trust-remote-code continuous-batching compile",
    "int": "port default-seed model-timeout max-model-len",
    "text": "host device dtype attn-implementation quantization log-level reasoning",
}
LMCACHE = {
    "int": "port http-port l1-read-ttl-seconds chunk-size max-workers",
    "float": "l1-size-gb l1-init-size-gb",
    "text": "host http-host eviction-policy supported-transfer-mode",
}
# ATOM ffdf3bb5d atom/mesh/src/cliargs.rs:201-471
ATOMESH = {
    "switch": """pd-disaggregation dp-aware json-log disable-retries disable-circuit-breaker
        disable-health-check""",
    "int": """port prometheus-port worker-startup-timeout-secs worker-startup-check-interval
        request-timeout-secs max-concurrent-requests queue-size queue-timeout-secs balance-abs-threshold""",
    "float": "cache-threshold balance-rel-threshold",
    "text": "host prometheus-host log-dir model-path tokenizer-path api-key",
    "repeated": "decode",
    "repeated words": "prefill",
    ("random", "round_robin", "dp_sticky", "cache_aware", "power_of_two", "prefix_hash"): """policy
        prefill-policy decode-policy""",
    ("none", "idx2idx"): "atom-pd-rank-mapping-policy",
    ("debug", "info", "warn", "error"): "log-level",
    ("sglang", "vllm", "atom"): "backend",
}
TABLES = {
    "vllm": VLLM,
    "sglang": SGLANG,
    "atom": atom.JULY_FLAGS,
    "transformers": TRANSFORMERS,
    "lmcache": LMCACHE,
    "atomesh": ATOMESH,
}


def parse(engine, argv, *, august=False):
    """The flags that follow `<engine> serve`, by their first name with underscores. Exits 2 on a bad one."""
    parser = argparse.ArgumentParser(prog=engine, usage="%(prog)s [options]", allow_abbrev=engine == "atom")
    august = august and engine == "atom"
    if engine in ("vllm", "transformers"):
        parser.add_argument("model")
    for kind, flags in (atom.AUGUST_FLAGS if august else TABLES[engine]).items():
        for flag in flags.split():
            names = [name if name.startswith("-") else f"--{name}" for name in flag.split("|")]
            parser.add_argument(*dict.fromkeys(names), **KINDS.get(kind, {"choices": kind}))
    if engine == "vllm" or august:
        argv = [_dashed(word) for word in argv]
    if engine == "atomesh":
        _as_clap(parser, argv[: argv.index("--help")] if "--help" in argv else argv)
    flags = {name: value for name, value in vars(parser.parse_args(argv)).items() if value is not None}
    if engine == "sglang" and "model_path" not in flags:
        parser.error("the following arguments are required: --model-path/--model")
    return flags


def _as_clap(parser, argv):
    """Unlike argparse, clap refuses a repeated flag, and an unknown one that comes before --help."""
    parser.parse_args(argv)
    names = [word.partition("=")[0] for word in argv if word.startswith("--")]
    for name in set(names) - {"--prefill", "--decode"}:
        if names.count(name) > 1:
            parser.error(f"the argument '{name}' cannot be used multiple times")


def _dashed(word):
    name, equals, value = word.partition("=")
    return name.replace("_", "-") + equals + value if word.startswith("--") else word
