"""Each engine's counters under its own names."""

import json

from standin import atom


def speculation(engine):
    """Verification steps, draft tokens and accepted tokens so far."""
    counts, steps = engine.counts, engine.counts["verified"]
    return steps, steps * engine.config.draft_tokens, counts["finished_output"] - counts["finished"] - steps


def kv_use(engine):
    return min(1, engine.counts["held_tokens"] / engine.config.pool)


def computed(counts):
    return counts["prompt"] - counts["gpu_hits"] - counts["host_hits"] - counts["received"]


def exposition(engine):
    """The text of /metrics."""
    dialect = engine.config.dialect
    common = {} if dialect == "atom" else {"model_name": engine.config.name}
    if dialect == "sglang" and engine.config.role:
        common["engine_type"] = engine.config.role
    lines, typed = [], set()
    samples = {"vllm": _vllm, "sglang": _sglang, "atom": atom.samples}[dialect]
    for name, value, *labels in samples(engine, kv_use(engine)):
        if name not in typed:
            typed.add(name)
            lines.append(f"# TYPE {dialect}:{name} {'counter' if name.endswith('_total') else 'gauge'}")
        pairs = (common | dict(*labels)).items()
        inside = ",".join(f"{key}={json.dumps(str(text), ensure_ascii=False)}" for key, text in pairs)
        lines.append(f"{dialect}:{name}{f'{{{inside}}}' if inside else ''} {float(value)}")
    return "\n".join(lines) + "\n"


def _vllm(engine, usage):
    config, counts = engine.config, engine.counts
    yield "num_requests_running", counts["running"]
    yield "num_requests_waiting", counts["waiting"]
    yield "kv_cache_usage_perc", usage
    yield "prompt_tokens_total", counts["prompt"]
    yield "generation_tokens_total", counts["generated"]
    yield "num_preemptions_total", 0
    yield "prefix_cache_queries_total", counts["prompt"] * config.prefix_caching
    yield "prefix_cache_hits_total", counts["gpu_hits"]
    # vLLM 0.32 v1/core/sched/scheduler.py:1039-1042,1077-1081: any connector's tokens count alike.
    external, connected = counts["host_hits"] + counts["received"], bool(config.offload or config.connector)
    yield "external_prefix_cache_queries_total", (counts["prompt"] - counts["gpu_hits"]) * connected
    yield "external_prefix_cache_hits_total", external
    yield "prompt_tokens_by_source_total", computed(counts), {"source": "local_compute"}
    yield "prompt_tokens_by_source_total", counts["gpu_hits"], {"source": "local_cache_hit"}
    yield "prompt_tokens_by_source_total", external, {"source": "external_kv_transfer"}
    effective = {
        "block_size": config.block_size,
        "cache_dtype": config.kv_dtype,
        "enable_prefix_caching": config.prefix_caching,
        "gpu_memory_utilization": config.fraction,
        "kv_cache_size_tokens": config.pool,
        "kv_offloading_size": config.flags.get("kv_offloading_size"),
        "num_cpu_blocks": None,
        "num_gpu_blocks": config.blocks,
    }
    yield "cache_config_info", 1, effective
    if config.draft_tokens:
        steps, drafted, accepted = speculation(engine)
        yield "spec_decode_num_drafts_total", steps
        yield "spec_decode_num_draft_tokens_total", drafted
        yield "spec_decode_num_accepted_tokens_total", accepted


def _sglang(engine, usage):
    """Its request counters move when a request ends, and a counter has no series until it moves."""
    config, counts = engine.config, engine.counts
    yield "startup_time_seconds", 1
    yield "num_running_reqs", counts["running"]
    yield "num_queue_reqs", counts["waiting"]
    yield "token_usage", round(usage, 2)
    yield "full_token_usage", usage
    yield "max_total_num_tokens", config.pool
    yield "cache_hit_rate", (counts["gpu_hits"] + counts["host_hits"]) / max(counts["prompt"], 1)
    counters = [
        ("realtime_tokens_total", computed(counts), {"mode": "prefill_compute"}),
        ("realtime_tokens_total", counts["generated"] * (config.role != "prefill"), {"mode": "decode"}),
        ("kv_transfer_total_mb_sum", counts["sent"] / 256),  # 4 KiB a token
        ("kv_transfer_total_mb_count", counts["transfers"]),
        ("num_requests_total", counts["finished"]),
        ("prompt_tokens_total", counts["finished_prompt"]),
        ("generation_tokens_total", counts["finished_output"]),
        ("cached_tokens_total", counts["gpu_hits"], {"cache_source": "device"}),
        ("cached_tokens_total", counts["host_hits"], {"cache_source": "host"}),
        ("spec_verify_calls_total", counts["verified"] * bool(config.draft_tokens)),
    ]
    yield from (counter for counter in counters if counter[1])
    if config.offload:
        yield "hicache_host_total_tokens", engine.settings.host_pool
    if config.draft_tokens:
        yield "spec_accept_length", config.accept
        yield "spec_accept_rate", (config.accept - 1) / config.draft_tokens
