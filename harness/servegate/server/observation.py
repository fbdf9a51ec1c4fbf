"""One test's line to the watchdog, and the record of what the server did meanwhile."""

import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace

from servegate.node.gpus import Reading
from servegate.record.activity import Activity, Counters, Energy
from servegate.record.verdict import FaultError
from servegate.server.telemetry import Sample, energy, timeline
from servegate.server.watchdog import Watchdog

_INTERVAL = 1.0
_STALE = 3.0


class Observation:
    """A `Watch`. Without `read_gpus` it takes no telemetry."""

    def __init__(
        self,
        watchdog: Watchdog,
        progress: Callable[[str], None],
        *,
        counter_lag: float,
        read_counters: Callable[[], Counters],
        read_gpus: Callable[[], tuple[Reading, ...]] | None,
    ) -> None:
        self._watchdog = watchdog
        self._pulse = watchdog.pulse
        self._progress = progress
        self._lag = counter_lag
        self._read_counters = read_counters
        self._read_gpus = read_gpus
        self._samples: list[Sample] = []
        self._before = Counters()
        self._after: Counters | None = None
        self._window: tuple[float, float] = (0, float("inf"))

    def beat(self) -> None:
        self._pulse.beat()

    def check(self) -> None:
        if fault := self._watchdog.fault:
            raise FaultError(fault)

    def progress(self, text: str) -> None:
        self._progress(text)

    @contextmanager
    def measuring(self) -> Iterator[None]:
        self._before, self._after = self._settled_counters(), None
        self.check()
        self._window = (time.monotonic(), float("inf"))
        self._sample()
        yield
        self._sample()
        self._window = (self._window[0], time.monotonic())
        self._after = self._settled_counters()

    @contextmanager
    def sampling(self) -> Iterator[None]:
        over = threading.Event()

        def repeat() -> None:
            while not over.wait(_INTERVAL) and not self._watchdog.fault:
                self._sample()

        if self._read_gpus:
            threading.Thread(target=repeat, name="servegate-telemetry", daemon=True).start()
        try:
            yield
        finally:
            over.set()

    def activity(self) -> Activity:
        """Of the measured window; after a fault, as far as it got, or else of the warm-up."""
        start, end = self._window
        samples = sorted((s for s in self._samples if start <= s.time <= end), key=lambda s: s.time)
        after = self._pulse.counters if self._after is None else self._after
        if samples and self._after is not None:
            samples[-1] = replace(samples[-1], counters=after)
        # Without a first reading, a counter's whole life would pass for its growth.
        growth = Counters() if self._before == Counters() else after.since(self._before)
        activity = Activity(counters=growth, timeline=timeline(samples))
        if samples and samples[0].readings:
            cut_short = Energy(problem="the measurement did not finish")
            activity.energy = cut_short if self._after is None else energy(samples)
        return activity

    def _sample(self) -> None:
        if self._read_gpus:
            now = time.monotonic()
            counters = self._pulse.counters if now - self._pulse.counted < _STALE else Counters()
            self._samples.append(Sample(now, counters, self._read_gpus()))

    def _settled_counters(self) -> Counters:
        """The counters once they have caught up with the requests so far."""
        counters = self._read()
        # Only /metrics trails. Older ATOM has none, and gives its speculation counters as they are.
        if self._lag and counters.output_tokens is not None:
            deadline = time.monotonic() + self._lag
            while time.monotonic() < deadline and not self._watchdog.fault:
                self._pulse.excuse()
                time.sleep(0.05)
            counters = self._read()
        return counters

    def _read(self) -> Counters:
        """Time spent on our own request is not the engine's stall."""
        if self._watchdog.fault:
            return Counters()
        self._pulse.excuse()
        counters = self._read_counters()
        self._pulse.count(counters)
        self._pulse.excuse()
        return counters
