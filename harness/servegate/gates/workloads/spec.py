"""What all entries under a cell's `perf` have."""

from collections import Counter
from typing import Annotated, NamedTuple

from pydantic import AfterValidator, Field, JsonValue, PlainSerializer, PositiveFloat, PositiveInt

from servegate.catalog.spec import Problems, Spec
from servegate.text import hint

STATISTICS = ("mean", "median", "p90", "p95", "p99")
LATENCIES = tuple(f"{stat}_{name}_ms" for name in ("ttft", "tpot", "itl", "e2e") for stat in STATISTICS)
THROUGHPUTS = ("output_tok_s", "total_tok_s", "request_s", "output_tok_s_gpu", "total_tok_s_gpu")
OTHERS = ("mean_connect_ms", "error_rate", "theoretical_hit_rate", "hit_rate", "joules_per_token")
OF_OBJECTIVE = ("attainment", "goodput_s")
METRICS = (*LATENCIES, *THROUGHPUTS, "user_tok_s", *OTHERS, *OF_OBJECTIVE, "capacity")
MOST_STREAMS = 100_000
_FRACTIONS = ("error_rate", "hit_rate", "theoretical_hit_rate", "attainment")


def _as_written(level: float) -> int | float:
    return int(level) if level == int(level) else level


Level = Annotated[float, AfterValidator(_as_written), PlainSerializer(_as_written)]
"""A concurrency or a rate."""
Limits = dict[str, float | dict[Level, float]]
"""Metric to limit: one number, or one for each level."""


class Levels(NamedTuple):
    """The key that sets a workload's load, and its values."""

    key: str
    values: tuple[float, ...]


class Objective(Spec):
    """What a request must meet to count for `attainment` and `goodput_s`."""

    ttft_ms: PositiveFloat | None = None
    tpot_ms: PositiveFloat | None = None
    e2e_ms: PositiveFloat | None = None
    share: float = Field(default=0.95, gt=0, le=1)
    """The attainment that a step of a search must reach."""

    @property
    def limits(self) -> dict[str, float]:
        return self.model_dump(include={"ttft_ms", "tpot_ms", "e2e_ms"}, exclude_none=True)


class Workload(Spec):
    concurrency: tuple[PositiveInt, ...] = (1,)
    """One point, and one test, for each value."""
    objective: Objective | None = None
    at_least: Limits = Field(default_factory=dict)
    at_most: Limits = Field(default_factory=dict)

    @property
    def levels(self) -> Levels:
        return Levels("concurrency", self.concurrency)

    def limits_at(self, side: str, level: float | None) -> dict[str, float]:
        """Those of `at_least` or `at_most` that apply to one point."""
        given = getattr(self, side).items()
        found = {name: limit.get(level) if isinstance(limit, dict) else limit for name, limit in given}
        return {name: limit for name, limit in found.items() if limit is not None}

    def allows_failures(self, level: float | None) -> bool:
        """Whether a failed request is only a miss, since something bounds the share of misses."""
        return self.levels.key == "search" or "attainment" in self.limits_at("at_least", level)

    def objective_protocol(self) -> dict[str, JsonValue]:
        return {"objective": {**self.objective.limits}} if self.objective else {}

    def problems(self) -> Problems:
        key, points = self.levels
        if not self.concurrency:
            yield ("concurrency",), "needs at least one value"
        for value, count in Counter(f"{point:g}" for point in points).items():
            if count > 1:
                yield (key,), f"{value} is listed twice"
        if self.objective and not self.objective.limits:
            yield ("objective",), "needs at least one of ttft_ms, tpot_ms and e2e_ms"
        for side, limits in (("at_least", self.at_least), ("at_most", self.at_most)):
            for metric, limit in limits.items():
                for inner, message in self._limit_problems(metric, limit):
                    yield (side, metric, *inner), message
        yield from too_large("concurrency", max(self.concurrency, default=0), MOST_STREAMS)

    def _limit_problems(self, metric: str, limit: float | dict[float, float]) -> Problems:
        key, points = self.levels
        if metric not in METRICS:
            yield (), f"unknown metric{hint(metric, METRICS)}"
        if metric in OF_OBJECTIVE and not self.objective:
            yield (), "needs an objective, as in objective: {ttft_ms: 2000, tpot_ms: 50}"
        if metric == "capacity" and key != "search":
            yield (), "needs a search, as in search: {concurrency: [1, 512]}; null removes a limit"
        if isinstance(limit, dict) and key == "search":
            yield (), "a search is one test, so give one number"
        elif isinstance(limit, dict):
            for point in limit.keys() - set(points):
                listed = ", ".join(f"{each:g}" for each in points)
                yield (str(point),), f"is not in {key} [{listed}]; null removes a limit"
        highest = max(limit.values(), default=0) if isinstance(limit, dict) else limit
        if metric in _FRACTIONS and highest > 1:
            yield (), f"is a fraction from 0 to 1, not a percentage; write {highest / 100:g}"

    def shared_tokens(self) -> int | None:
        """The most that its prompts have in common. None where they are meant to hit the prefix cache."""
        return None


def too_large(key: str, size: int, most: int) -> Problems:
    if size > most:
        yield (key,), f"{size:,} is more than the load client can build; the limit is {most:,}"
