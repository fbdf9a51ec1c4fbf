"""The entries under a cell's `perf`."""

from typing import Literal

from pydantic import Field, NonNegativeInt, PositiveFloat, PositiveInt

from servegate.catalog.spec import Spec

STATISTICS = ("mean", "median", "p90", "p99")
LATENCIES = tuple(f"{stat}_{name}_ms" for name in ("ttft", "tpot", "itl", "e2e") for stat in STATISTICS)
RATES = ("output_tok_s", "total_tok_s", "request_s", "output_tok_s_gpu", "total_tok_s_gpu", "user_tok_s")
OTHERS = ("mean_connect_ms", "error_rate", "theoretical_hit_rate", "hit_rate", "joules_per_token")
METRICS = LATENCIES + RATES + OTHERS

Limits = dict[str, float | dict[int, float]]
"""Metric to limit: one number, or one for each concurrency."""


class Range(Spec):
    min: PositiveInt
    max: PositiveInt


class Workload(Spec):
    concurrency: tuple[PositiveInt, ...] = (1,)
    """One point, and one test, for each value."""
    at_least: Limits = Field(default_factory=dict)
    at_most: Limits = Field(default_factory=dict)


class FixedLength(Workload):
    input: PositiveInt | Range
    output: PositiveInt | Range
    requests: PositiveInt | None = None
    """Measured requests for each point. Defaults to ten times the concurrency."""
    warmup: NonNegativeInt | None = None
    """Unmeasured requests before each point. Defaults to the concurrency."""
    prompts: Literal["auto", "token_ids", "text"] = "auto"
    api: Literal["completions", "chat"] = "completions"
    shared_prefix: NonNegativeInt = 0
    """How many leading tokens of `input` all of a point's prompts share."""


class Traces(Workload):
    traces: str
    """A file or folder of WEKA traces, or the name of an AgentX corpus."""
    duration: PositiveFloat = 3600
    tokenizer: str | None = None
    """Defaults to the model's."""
