"""The entries under a cell's `perf`."""

from pydantic import Field, PositiveInt

from servegate.catalog.spec import Spec

STATISTICS = ("mean", "median", "p90", "p99")
LATENCIES = tuple(f"{stat}_{name}_ms" for name in ("ttft", "tpot", "itl", "e2e") for stat in STATISTICS)
RATES = ("output_tok_s", "total_tok_s", "request_s", "output_tok_s_gpu", "total_tok_s_gpu", "user_tok_s")
OTHERS = ("mean_connect_ms", "error_rate", "theoretical_hit_rate", "hit_rate", "joules_per_token")
METRICS = LATENCIES + RATES + OTHERS

Limits = dict[str, float | dict[int, float]]
"""Metric to limit: one number, or one for each concurrency."""


class Workload(Spec):
    concurrency: tuple[PositiveInt, ...] = (1,)
    """One point, and one test, for each value."""
    at_least: Limits = Field(default_factory=dict)
    at_most: Limits = Field(default_factory=dict)
