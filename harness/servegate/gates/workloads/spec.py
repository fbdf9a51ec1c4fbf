"""What all entries under a cell's `perf` have."""

from collections import Counter

from pydantic import Field, PositiveInt

from servegate.catalog.spec import Problems, Spec
from servegate.text import hint

STATISTICS = ("mean", "median", "p90", "p99")
LATENCIES = tuple(f"{stat}_{name}_ms" for name in ("ttft", "tpot", "itl", "e2e") for stat in STATISTICS)
RATES = ("output_tok_s", "total_tok_s", "request_s", "output_tok_s_gpu", "total_tok_s_gpu", "user_tok_s")
OTHERS = ("mean_connect_ms", "error_rate", "theoretical_hit_rate", "hit_rate", "joules_per_token")
METRICS = LATENCIES + RATES + OTHERS
_FRACTIONS = ("error_rate", "hit_rate", "theoretical_hit_rate")
_MOST_STREAMS = 100_000

Limits = dict[str, float | dict[int, float]]
"""Metric to limit: one number, or one for each concurrency."""


class Workload(Spec):
    concurrency: tuple[PositiveInt, ...] = (1,)
    """One point, and one test, for each value."""
    at_least: Limits = Field(default_factory=dict)
    at_most: Limits = Field(default_factory=dict)

    def problems(self) -> Problems:
        points = self.concurrency
        if not points:
            yield ("concurrency",), "needs at least one value"
        for value, count in Counter(points).items():
            if count > 1:
                yield ("concurrency",), f"{value} is listed twice"
        for side, limits in (("at_least", self.at_least), ("at_most", self.at_most)):
            for metric, limit in limits.items():
                if metric not in METRICS:
                    yield (side, metric), f"unknown metric{hint(metric, METRICS)}"
                for point in limit.keys() - set(points) if isinstance(limit, dict) else ():
                    fix = f"is not in concurrency {list(points)}; null removes a limit"
                    yield (side, metric, str(point)), fix
                highest = max(limit.values(), default=0) if isinstance(limit, dict) else limit
                if metric in _FRACTIONS and highest > 1:
                    fix = f"write {highest / 100:g}"
                    yield (side, metric), f"is a fraction from 0 to 1, not a percentage; {fix}"
        yield from too_large("concurrency", max(points, default=0), _MOST_STREAMS)

    def shared_tokens(self) -> int | None:
        """The most that its prompts have in common. None where they are meant to hit the prefix cache."""
        return None


def too_large(key: str, size: int, most: int) -> Problems:
    if size > most:
        yield (key,), f"{size:,} is more than the load client can build; the limit is {most:,}"
