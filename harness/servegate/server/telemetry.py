"""Makes a timeline and an energy figure of the samples taken during a measurement."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise

from servegate.node.gpus import Reading
from servegate.record.activity import Counters, Energy, Timeline

POINTS = 120
LONGEST_GAP = 3.0
"""Seconds between power readings beyond which InferenceX, too, gives no energy figure."""


@dataclass(frozen=True)
class Sample:
    time: float
    counters: Counters
    readings: tuple[Reading, ...]

    @property
    def power_w(self) -> float | None:
        return _total([reading.power_w for reading in self.readings])


def timeline(samples: Sequence[Sample]) -> Timeline:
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


def energy(samples: Sequence[Sample]) -> Energy:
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
