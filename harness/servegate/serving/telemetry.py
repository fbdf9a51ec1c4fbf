"""Records what the server and its GPUs do during a measurement: counters, a timeline and the energy."""

import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from itertools import pairwise

from servegate import clock
from servegate.node.gpus import Reading
from servegate.record.activity import Activity, Counters, Energy, Timeline
from servegate.record.verdict import FaultError
from servegate.serving.watchdog import Watchdog

POINTS = 120
LONGEST_GAP = 3.0
"""Seconds between power readings beyond which InferenceX, too, gives no energy figure."""
_INTERVAL = 1.0
_STALE = 3.0


@dataclass(frozen=True)
class TelemetrySample:
    """The engine's counters and the GPUs' readings at one moment."""

    time: float
    counters: Counters
    readings: tuple[Reading, ...]

    @property
    def power_w(self) -> float | None:
        return _total([reading.power_w for reading in self.readings])


def timeline(samples: Sequence[TelemetrySample]) -> Timeline:
    """Evenly thinned, with the first and the last sample kept. A series with no value is left out."""
    if len(samples) > POINTS:
        samples = [samples[round(i * (len(samples) - 1) / (POINTS - 1))] for i in range(POINTS)]
    rows = []
    first = previous = None
    for sample in samples:
        counters, readings = sample.counters, sample.readings
        if first is None and counters != Counters():
            first = previous = counters
        vram = _total([reading.vram_used for reading in readings])
        busy = _total([reading.busy for reading in readings])
        rows.append(
            {
                "kv_use": _round(counters.kv_use, 4),
                "running": counters.running,
                "waiting": counters.waiting,
                "hit_rate": _round(counters.since(previous).hit_rate, 4) if previous else None,
                "preemptions": counters.since(first).preemptions if first else None,
                "power_w": _round(sample.power_w, 1),
                "vram_gb": None if vram is None else round(vram / 1e9, 2),
                "gpu_busy": None if busy is None else round(busy / len(readings), 3),
            }
        )
        if counters != Counters():
            previous = counters
    series = {name: [row[name] for row in rows] for name in (rows[0] if rows else ())}
    return Timeline(
        seconds=[round(sample.time - samples[0].time, 2) for sample in samples],
        series={name: values for name, values in series.items() if any(v is not None for v in values)},
    )


def energy(samples: Sequence[TelemetrySample]) -> Energy:
    """By the trapezoid rule. The first and the last sample are the ends of the window."""
    known = [(sample.time, power) for sample in samples if (power := sample.power_w) is not None]
    if not known:
        return Energy(problem="not every GPU reports its power")
    if len(known) < 2 or (known[0][0], known[-1][0]) != (samples[0].time, samples[-1].time):
        return Energy(problem="the power readings do not reach both ends of the measurement")
    gap = max(later - earlier for (earlier, _), (later, _) in pairwise(known))
    if gap > LONGEST_GAP:
        return Energy(problem=f"the power readings have a gap of {gap:.1f} s")
    joules = sum((t1 - t0) * (p0 + p1) / 2 for (t0, p0), (t1, p1) in pairwise(known))
    return Energy(joules=round(joules, 3), mean_power_w=round(joules / (known[-1][0] - known[0][0]), 1))


def _total(values: Sequence[float | None]) -> float | None:
    """A sum over some of the GPUs would pass for a sum over all."""
    known = [value for value in values if value is not None]
    return sum(known) if known and len(known) == len(values) else None


def _round(value: float | None, digits: int) -> float | None:
    return None if value is None else round(value, digits)


class Observation:
    """The `Watch` of one measurement. It records the `Activity`, with telemetry if given `read_gpus`."""

    def __init__(
        self,
        watchdog: Watchdog,
        progress: Callable[[str], None],
        read_gpus: Callable[[], tuple[Reading, ...]] | None,
    ) -> None:
        self._watchdog = watchdog
        self._tracker = watchdog.tracker
        self._progress = progress
        self._read_gpus = read_gpus
        self._samples: list[TelemetrySample] = []
        self._before = Counters()
        self._after: Counters | None = None
        self._window: tuple[float, float] = (0, float("inf"))

    def beat(self) -> None:
        self._tracker.beat()

    def check(self) -> None:
        if fault := self._watchdog.fault:
            raise FaultError(fault)

    def settle(self) -> None:
        """After a request has failed: `check`, once it is known whether the server is dying."""
        self._watchdog.settle()
        self.check()

    def progress(self, text: str) -> None:
        self._progress(text)

    @contextmanager
    def measuring(self) -> Iterator[None]:
        self._before, self._after = self._settled_counters(), None
        self.check()
        self._window = (clock.monotonic(), float("inf"))
        self._sample()
        yield
        self._sample()
        self._window = (self._window[0], clock.monotonic())
        self._after = self._settled_counters()

    @contextmanager
    def sampling(self) -> Iterator[None]:
        over = threading.Event()

        def repeat() -> None:
            while not clock.wait(over, _INTERVAL) and not self._watchdog.fault:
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
        after = self._tracker.counters if self._after is None else self._after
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
            now = clock.monotonic()
            counters = self._tracker.counters if now - self._tracker.counters_at < _STALE else Counters()
            self._samples.append(TelemetrySample(now, counters, self._read_gpus()))

    def _settled_counters(self) -> Counters:
        """The counters once they have caught up with the requests so far."""
        counters = self._read()
        # Only /metrics trails. Older ATOM has none, and gives its speculation counters as they are.
        if self._tracker.counter_lag and counters.output_tokens is not None:
            deadline = clock.monotonic() + self._tracker.counter_lag
            while clock.monotonic() < deadline and not self._watchdog.fault:
                self._tracker.reset_timer()
                clock.sleep(0.05)
            counters = self._read()
        return counters

    def _read(self) -> Counters:
        """Time spent on our own request is not the engine's stall."""
        if self._watchdog.fault:
            return Counters()
        self._tracker.reset_timer()
        counters = self._watchdog.read_counters()
        self._tracker.record(counters)
        self._tracker.reset_timer()
        return counters
