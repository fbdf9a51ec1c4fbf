"""InferenceX's aggregated result JSON: a list with one object for each point."""

import json
import re
from collections.abc import Iterable
from typing import Any

from servegate.analysis.topology import defined, transport, workers
from servegate.catalog.parallel import DATA_PARALLEL, PIPELINE_PARALLEL
from servegate.catalog.roles import DECODE, PREFILL
from servegate.exports.points import ExportedPoint
from servegate.record.activity import Activity
from servegate.reports.properties import marks, tier
from servegate.text import inert_json

_LATENCIES = {"ttft": "ttft", "tpot": "tpot", "itl": "itl", "e2e": "e2el"}
_PRECISION = "fp4|fp8|int4|int8|bf16|fp16"
_SPECULATIVE = ("--speculative-config", "--speculative-algorithm", "--num-speculative-tokens", "--method")


def to_json(points: Iterable[ExportedPoint]) -> str:
    entries = []
    for point in points:
        figures = _agentic(point) if point.perf.agentic else _fixed(point)
        entries.append(_known(_labels(point) | figures | _power(point) | {"servegate": _ours(point)}))
    return inert_json(json.dumps(entries, indent=2)) + "\n"


def _labels(point: ExportedPoint) -> dict[str, Any]:
    result, used = point.result, point.result.used
    gpu = used.gpus[0].model if used.gpus else ""
    short = re.search(r"\b(MI\d+\w*|G?[ABH]\d{2,3})\b", gpu, re.IGNORECASE)
    # A tag such as `fp8_kv` says nothing of the weights.
    tagged = re.findall(f"'({_PRECISION})'", str(defined(result, "tags")))
    precision = tagged or re.findall(_PRECISION, f"{point.flag('--quantization')} {point.repo}".lower())
    speculative = point.flag(*_SPECULATIVE) or "acceptance_length" in point.figures
    return {
        "hw": (short[0] if short else gpu or "unknown").lower(),
        "conc": point.perf.concurrency,
        "image": used.image or used.image_digest or "",
        "model": point.repo,
        "infmax_model_prefix": result.model.replace("_", ""),
        "framework": f"{result.backend}-disagg" if point.roles else result.backend,
        "precision": precision[0] if precision else "unknown",
        "spec_decoding": "mtp" if speculative or used.forced_acceptance is not None else "none",
        "disagg": bool(point.roles),
        # InferenceX refuses a disaggregated run without this, even one that fits a node.
        "is_multinode": bool(point.roles),
        **(_roles(point) if point.roles else _parallelism(point)),
    }


def _parallelism(point: ExportedPoint) -> dict[str, Any]:
    stages = _stages(point)
    # InferenceX takes tp x pp x pcp for a server's GPUs, so its tp includes data-parallel ranks.
    tp = point.worker_gpus // (stages["pp"] * stages["pcp_size"]) or point.tensor_parallel
    experts = tp if point.flag("--enable-expert-parallel") else 0
    replicas = point.result.backend == "vllm" and point.count(DATA_PARALLEL) > 1
    return {
        "tp": tp,
        "ep": experts or point.count("--ep-size", "--expert-parallel-size", "--ep"),
        "dp_attention": "true" if replicas or point.flag("--enable-dp-attention") else "false",
    }


def _stages(point: ExportedPoint) -> dict[str, int]:
    return {
        "pp": point.count(PIPELINE_PARALLEL),
        "dcp_size": point.count("--decode-context-parallel-size", "--dcp-size", "-dcp"),
        "pcp_size": point.count("--prefill-context-parallel-size", "-pcp"),
    }


def _roles(point: ExportedPoint) -> dict[str, Any]:
    entry: dict[str, Any] = {"kv_p2p_transfer": transport(point.result)}
    for role, (count, gpus) in workers(point.result).items():
        own = _parallelism(point.roles[role]) | _stages(point.roles[role]) | {"num_workers": count}
        entry |= {f"{role}_{name}": value for name, value in own.items()} | {f"num_{role}_gpu": count * gpus}
    if point.perf.agentic:
        tp, ep, attention = (
            [entry[f"{role}_{name}"] for role in point.roles] for name in ("tp", "ep", "dp_attention")
        )
        entry |= {"tp": sum(tp), "ep": max(ep), "dp_attention": "true" if "true" in attention else "false"}
    return entry


def _fixed(point: ExportedPoint) -> dict[str, Any]:
    entry: dict[str, Any] = {"isl": point.length("input"), "osl": point.length("output")}
    entry |= {} if point.roles else _stages(point)
    # Unlike in its agentic results, InferenceX divides each side's tokens by its own role's GPUs.
    taken = {role: count * gpus for role, (count, gpus) in workers(point.result).items()}
    gpus = {"input": taken.get(PREFILL), "output": taken.get(DECODE)}
    for side, rate in _rates(point).items():
        entry[f"{side}_tput_per_gpu".removeprefix("total_")] = _ratio(rate, gpus.get(side) or point.gpus)
    for statistic in ("mean", "median", "p90", "p99"):
        for ours, theirs in _LATENCIES.items():
            entry[f"{statistic}_{theirs}"] = _ratio(point.figures.get(f"{statistic}_{ours}_ms"), 1000)
        entry[f"{statistic}_intvty"] = _ratio(1000, point.figures.get(f"{statistic}_tpot_ms"))
    return entry


def _agentic(point: ExportedPoint) -> dict[str, Any]:
    perf, figures, offload = point.perf, point.figures, point.result.used.offload
    statistics = {"mean": "mean", "p50": "median", "p90": "p90"}
    # In these results, `itl` is the same per-request figure as `tpot`.
    latency = {
        theirs: {key: _ratio(figures.get(f"{name}_{ours}_ms"), 1000) for key, name in statistics.items()}
        for theirs, ours in {"ttft": "ttft", "e2el": "e2e", "itl": "tpot", "tpot": "tpot"}.items()
    }
    latency["intvty"] = {key: _ratio(1, seconds) for key, seconds in latency["itl"].items()}
    rates, good = _rates(point), perf.requests - perf.failed_requests
    counters = (point.outcome.activity or Activity()).counters
    offloads = tier(point.result) != "none"
    return {
        "scenario_type": "agentic-coding",
        "kv_offloading": "dram" if offloads else "none",
        "kv_offload_backend": {"name": tier(point.result)} if offloads else None,
        "allocated_cpu_dram_gb": offload.budget_gb if offload else None if offloads else 0,
        "num_requests_successful": good,
        "request_accounting": {"records_profiled": good, "records_error_dropped": perf.failed_requests},
        "request_metrics": {
            "latency": latency,
            "tokens": {
                "input": {"mean": _ratio(perf.input_tokens, good)},
                "output_actual": {"mean": _ratio(perf.output_tokens, good)},
            },
            "throughput": {
                **{side: {"tokens_per_second": rate} for side, rate in rates.items()},
                "duration_seconds": perf.seconds,
                "per_gpu": {f"{side}_tput_tps": _ratio(rate, point.gpus) for side, rate in rates.items()},
            },
            "cache": {"theoretical_cache_hit_rate": figures.get("theoretical_hit_rate")},
        },
        "server_metrics": {
            "present": counters.prefix_queries is not None,
            "cache": {
                "prefix_cache_hits": counters.prefix_hits,
                "prefix_cache_queries": counters.prefix_queries,
                "external_prefix_cache_hits": counters.offload_hits,
            },
        },
    }


def _power(point: ExportedPoint) -> dict[str, Any]:
    energy, perf = (point.outcome.activity or Activity()).energy, point.perf
    if energy is None or energy.joules is None:
        return {"power_valid": 0}
    return {
        "power_valid": 1,
        "avg_power_w": _ratio(energy.mean_power_w, point.gpus),
        "avg_total_gpu_power_w": energy.mean_power_w,
        "total_gpu_energy_j": energy.joules,
        "joules_per_successful_query": _ratio(energy.joules, perf.requests - perf.failed_requests),
        "joules_per_input_token": _ratio(energy.joules, perf.input_tokens),
        "joules_per_output_token": _ratio(energy.joules, perf.output_tokens),
        "joules_per_total_token": _ratio(energy.joules, perf.input_tokens + perf.output_tokens),
    }


def _ours(point: ExportedPoint) -> dict[str, Any]:
    result, outcome = point.result, point.outcome
    return {
        "cell": result.cell,
        "test": outcome.test,
        "verdict": outcome.verdict,
        "marks": marks(result, outcome),
        "forced_acceptance": result.used.forced_acceptance,
        "hit_rate": point.figures.get("hit_rate"),
    }


def _rates(point: ExportedPoint) -> dict[str, float | None]:
    total, output = point.figures.get("total_tok_s"), point.figures.get("output_tok_s")
    prompts = None if total is None or output is None else total - output
    return {"total": total, "output": output, "input": prompts}


def _ratio(part: float | None, whole: float | None) -> float | None:
    return part / whole if part is not None and whole else None


def _known(entry: dict[str, Any]) -> dict[str, Any]:
    """Without what was not measured."""
    measured = {name: value for name, value in entry.items() if value is not None}
    return {name: _known(value) if isinstance(value, dict) else value for name, value in measured.items()}
