"""The signs that a server is at work: tokens that a client saw, and the engine's own counters."""

import time

from servegate.record.activity import Counters

_WORK = ("output_tokens", "computed_tokens", "spec_steps")


class Pulse:
    """Times are `time.monotonic()`."""

    def __init__(self, counter_lag: float) -> None:
        self.latest = time.monotonic()
        """When progress was last noticed, or began to be expected."""
        self.proven = 0.0
        """The server is known to have worked after this."""
        self.counters = Counters()
        self.counted = 0.0
        self._lag = counter_lag

    def beat(self) -> None:
        self.latest = self.proven = time.monotonic()

    def excuse(self) -> None:
        """Nothing was asked of the server until now."""
        self.latest = time.monotonic()

    def count(self, counters: Counters) -> None:
        if counters == Counters():
            return
        now = time.monotonic()
        if advanced(self.counters, counters):
            # The work may have been done right after the previous reading, however old that is.
            self.latest = now
            self.proven = max(self.proven, self.counted - self._lag)
        self.counters, self.counted = counters, now


def load(counters: Counters) -> float:
    return (counters.running or 0) + (counters.waiting or 0)


def advanced(before: Counters, after: Counters) -> bool:
    """Whether the engine did work between two readings."""

    def grew(earlier: float | None, later: float | None) -> bool:
        return earlier is not None and later is not None and later > earlier

    if any(grew(getattr(before, name), getattr(after, name)) for name in _WORK):
        return True
    # A long prefill shows only in these two, but a request that merely arrives may move them too.
    prefilled = grew(before.prompt_tokens, after.prompt_tokens) or grew(before.kv_use, after.kv_use)
    return prefilled and load(after) <= load(before)
