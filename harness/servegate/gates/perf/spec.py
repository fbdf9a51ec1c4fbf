"""A workload of fixed lengths, under a cell's `perf`."""

from typing import Literal

from pydantic import NonNegativeInt, PositiveInt

from servegate.catalog.spec import Problems, Spec
from servegate.gates.workloads.spec import Workload, too_large

_MOST_TOKENS, _MOST_IN_FLIGHT, _MOST_REQUESTS = 50_000_000, 20_000_000_000, 10_000_000
_SHARED_TOKENS = {"completions": 4, "chat": 128}
"""What unrelated prompts may still have in common: a BOS token, or the opening of a chat template."""


class Range(Spec):
    min: PositiveInt
    max: PositiveInt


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

    def problems(self) -> Problems:
        yield from super().problems()
        lengths = {"input": bounds(self.input), "output": bounds(self.output)}
        for key, (shortest, longest) in lengths.items():
            yield from too_large(key, longest, _MOST_TOKENS)
            if shortest > longest:
                yield (key,), f"min ({shortest}) is above max ({longest})"
        yield from too_large("requests", self.requests or 0, _MOST_REQUESTS)
        yield from too_large("warmup", self.warmup or 0, _MOST_REQUESTS)
        shortest, longest = lengths["input"]
        tokens = max(self.concurrency, default=0) * longest
        if longest <= _MOST_TOKENS and tokens > _MOST_IN_FLIGHT:
            fix = f"the limit is {_MOST_IN_FLIGHT:,}, so lower it or input"
            yield ("concurrency",), f"puts {tokens:,} prompt tokens in flight; {fix}"
        if self.shared_prefix >= shortest:
            yield ("shared_prefix",), f"is part of input, so it must be below {shortest}"

    def shared_tokens(self) -> int | None:
        return None if self.shared_prefix else _SHARED_TOKENS[self.api]


def bounds(length: int | Range) -> tuple[int, int]:
    return (length.min, length.max) if isinstance(length, Range) else (length, length)
