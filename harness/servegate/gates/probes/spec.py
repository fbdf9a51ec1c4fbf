"""A cell's `probes`."""

from typing import Literal

from pydantic import Field, PositiveFloat

from servegate.catalog.spec import Problems, Spec

SHORTEST = 256
"""Tokens. A shorter prompt would be the control."""
MOST_STREAMS = 4096


class ProbeSpec(Spec):
    api: Literal["completions", "chat"] | None = None
    """Defaults to completions where the server has them, and to chat for `tools`."""


class LengthSpec(ProbeSpec):
    up_to: int | None = Field(default=None, ge=SHORTEST)
    """The longest prompt, in tokens. Defaults to the server's context."""


class ConcurrencySpec(ProbeSpec):
    up_to: int | None = Field(default=None, ge=2, le=MOST_STREAMS)
    """The most requests at once. Defaults to the most that the cell's perf uses."""


class CacheSpec(ProbeSpec):
    length: int = Field(default=8192, ge=SHORTEST)
    """Of the prompt, in tokens. At most half of the context is used."""


class AfterLoadSpec(ProbeSpec):
    seconds: PositiveFloat | None = None
    """How long the burst lasts. By default it ends once it has filled the KV pool."""


class Probes(Spec):
    """They run in this order, from the least likely to damage the server to the most."""

    takes_all = True

    sampling: ProbeSpec | None = None
    """Temperature varies the replies, and stop strings and budgets hold."""
    logprobs: ProbeSpec | None = None
    """Decode agrees with prefill, and prefill with the baseline."""
    tools: ProbeSpec | None = None
    """Tool calls and JSON output fit their schemas."""
    cache: CacheSpec | None = None
    """A long prompt gets the right answer from the prefix cache too."""
    concurrency: ConcurrencySpec | None = None
    """Known answers at each power of two."""
    length: LengthSpec | None = None
    """A hidden code is found at doubling lengths."""
    after_load: AfterLoadSpec | None = None
    """Known answers during and after a burst that fills the KV pool."""

    def named(self) -> dict[str, ProbeSpec]:
        return {name: spec for name, spec in self if isinstance(spec, ProbeSpec)}

    def problems(self) -> Problems:
        if not self.named():
            yield (), "names no probe; write all, or some as in {length: {}}, or null to remove it"
