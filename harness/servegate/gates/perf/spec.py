"""A workload of fixed lengths, under a cell's `perf`."""

import math
from typing import Literal

from pydantic import Field, NonNegativeInt, PositiveFloat, PositiveInt

from servegate.catalog.spec import Problems, Spec
from servegate.gates.workloads.spec import MOST_STREAMS, Levels, Workload, too_large

_MOST_TOKENS, _MOST_IN_FLIGHT, _MOST_REQUESTS = 50_000_000, 20_000_000_000, 10_000_000
_SLOWEST, _FASTEST = 0.001, 100_000
_RATE_SECONDS, _RATE_STREAMS = 60, 4096
_RATE_FEWEST, _RATE_MOST, _RATE_WARMUP = 100, 100_000, 32
_SHARED_TOKENS = {"completions": 4, "chat": 128}
"""What unrelated prompts may still have in common: a BOS token, or the opening of a chat template."""


class Range(Spec):
    min: PositiveInt
    max: PositiveInt


class Search(Spec):
    """Finds the highest concurrency that meets the workload's objective."""

    concurrency: tuple[PositiveInt, ...]
    """The lowest and the highest to try."""


class FixedLength(Workload):
    input: PositiveInt | Range
    output: PositiveInt | Range
    rate: tuple[PositiveFloat, ...] | None = None
    """Requests a second, in place of `concurrency`. One point, and one test, for each value."""
    burstiness: float = Field(default=1, ge=0.01)
    """The gamma shape of the gaps between a rate's requests: 1 is Poisson, and less is burstier."""
    search: Search | None = None
    requests: PositiveInt | None = None
    """Measured requests for each point. Defaults to ten times the concurrency, or a minute of the rate."""
    warmup: NonNegativeInt | None = None
    """Unmeasured requests before each point. Defaults to the concurrency, or the rate up to 32."""
    prompts: Literal["auto", "token_ids", "text"] = "auto"
    api: Literal["completions", "chat"] = "completions"
    shared_prefix: NonNegativeInt = 0
    """How many leading tokens of `input` all of a point's prompts share."""

    @property
    def levels(self) -> Levels:
        if self.search:
            return Levels("search", ())
        return Levels("rate", self.rate) if self.rate else super().levels

    def requests_at(self, level: float) -> int:
        usual = min(max(_RATE_FEWEST, _RATE_SECONDS * level), _RATE_MOST) if self.rate else 10 * level
        return self.requests or math.ceil(usual)

    def warmup_at(self, level: float) -> int:
        # A warm-up is never cut short, so it must not grow with a rate that the server cannot take.
        usual = min(level, _RATE_WARMUP) if self.rate else level
        return math.ceil(usual) if self.warmup is None else self.warmup

    def streams_at(self, level: float | None) -> int:
        """The most requests in flight."""
        if self.search:
            return max(self.search.concurrency, default=0)
        return min(_RATE_STREAMS, self.requests_at(level or 0)) if self.rate else int(level or 0)

    def problems(self) -> Problems:
        yield from super().problems()
        yield from self._load_problems()
        yield from self._search_problems()
        lengths = {"input": bounds(self.input), "output": bounds(self.output)}
        for key, (shortest, longest) in lengths.items():
            yield from too_large(key, longest, _MOST_TOKENS)
            if shortest > longest:
                yield (key,), f"min ({shortest}) is above max ({longest})"
        yield from too_large("requests", self.requests or 0, _MOST_REQUESTS)
        yield from too_large("warmup", self.warmup or 0, _MOST_REQUESTS)
        shortest, longest = lengths["input"]
        tokens = self.streams_at(max(self.levels.values, default=0)) * longest
        if longest <= _MOST_TOKENS and tokens > _MOST_IN_FLIGHT:
            fix = f"the limit is {_MOST_IN_FLIGHT:,}, so lower it or input"
            yield (self.levels.key,), f"puts {tokens:,} prompt tokens in flight; {fix}"
        if self.shared_prefix >= shortest:
            yield ("shared_prefix",), f"is part of input, so it must be below {shortest}"

    def _load_problems(self) -> Problems:
        given = ["concurrency"] * ("concurrency" in self.model_fields_set)
        first, *others = given + [key for key in ("rate", "search") if getattr(self, key) is not None] or [""]
        for key in others:
            yield (key,), f"cannot go with {first}, as each sets the load; null removes an inherited one"
        if self.rate == ():
            yield ("rate",), "needs at least one value"
        for rate in self.rate or ():
            if not _SLOWEST <= rate <= _FASTEST:
                yield ("rate",), f"must be from {_SLOWEST} to {_FASTEST:,} requests a second, not {rate:g}"
        if self.burstiness != 1 and not self.rate:
            yield ("burstiness",), "shapes the arrivals of a rate, and there is none; null removes it"
        if self.objective and self.objective.tpot_ms and bounds(self.output)[1] == 1:
            yield ("objective", "tpot_ms"), "a reply of one token has no TPOT; raise output, or remove this"

    def _search_problems(self) -> Problems:
        if not self.search:
            return
        if not self.objective:
            yield ("search",), "needs an objective, as in objective: {ttft_ms: 2000, tpot_ms: 50}"
        ends = self.search.concurrency
        if len(ends) != 2 or ends[0] >= ends[1]:
            yield ("search", "concurrency"), "takes the lowest and then the highest to try, as in [1, 512]"
            return
        yield from too_large("search", ends[1], MOST_STREAMS)
        # A ceiling at the top could never be missed.
        for side, limits, top in (
            ("at_least", self.at_least, ends[1]),
            ("at_most", self.at_most, ends[1] - 1),
        ):
            if isinstance(limit := limits.get("capacity"), float) and not ends[0] <= limit <= top:
                yield (side, "capacity"), f"a search of {list(ends)} cannot decide {limit:g}; widen its range"

    def shared_tokens(self) -> int | None:
        return None if self.shared_prefix else _SHARED_TOKENS[self.api]


def bounds(length: int | Range) -> tuple[int, int]:
    return (length.min, length.max) if isinstance(length, Range) else (length, length)
