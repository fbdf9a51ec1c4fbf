"""When the requests of a rate are due, and whether the server keeps up with them."""

import math
from collections.abc import Sequence
from itertools import accumulate, pairwise
from random import Random
from statistics import median

from servegate.gates.workloads.metrics import seconds
from servegate.loadgen.messages import BatchResult, RequestRow

_FEWEST_ROWS = 16
_SIGMAS = 3
_LEAST_EXCESS = 0.1
_PATIENCE_MS = 10_000
_DRAIN_MARGIN, _LONGEST_DRAIN = 2, 3600


def due_times(rate: float, burstiness: float, count: int, seed: int) -> list[float]:
    """Seconds from the first. The gaps are scaled to the exact rate, so that no seed is an easier test."""
    random = Random(f"{seed} arrivals")
    gaps = [random.gammavariate(burstiness, 1) for _ in range(count - 1)]
    scale = len(gaps) / rate / (sum(gaps) or 1)
    return [0, *accumulate(gap * scale for gap in gaps)]


def backlog(rows: Sequence[RequestRow], rate: float, burstiness: float) -> str | None:
    """Says how the wait for a first token grew, if it did so throughout and by more than chance explains."""
    waits = [row.ttft_ms for row in sorted(rows, key=lambda row: row.started) if row.ttft_ms is not None]
    if (count := len(waits)) < _FEWEST_ROWS:
        return None
    quarters = [median(waits[count * part // 4 : count * (part + 1) // 4]) for part in range(4)]
    between = 0.75 * count
    # In arrivals. A queue that is only just served wanders by about the root of their number.
    chance = _SIGMAS * math.sqrt(between / min(burstiness, 1))
    least_ms = 1000 * max(chance, _LEAST_EXCESS * between) / rate
    if quarters[-1] - quarters[0] < least_ms or any(b - a < least_ms / 6 for a, b in pairwise(quarters)):
        return None
    return f"the wait for a first token kept growing, from {quarters[0]:.0f} to {quarters[-1]:.0f} ms"


def overload(result: BatchResult, rate: float, burstiness: float, cap: int) -> str | None:
    """How it showed, if the server did not keep up."""
    if result.overloaded:
        return f"the requests in flight reached the limit of {cap}"
    cut_short = "its queue kept growing" if any(row.abandoned for row in result.rows) else None
    return backlog(result.rows, rate, burstiness) or cut_short


def hopeless(rows: Sequence[RequestRow], rate: float, burstiness: float) -> bool:
    """Whether more requests would only lengthen the queue. `rows` are in the order in which they ended."""
    return bool(rows and (rows[-1].ttft_ms or 0) > _PATIENCE_MS and backlog(rows, rate, burstiness))


def drain_seconds(rows: Sequence[RequestRow]) -> float:
    """How long a server that ignores hang-ups may work on the abandoned ones, going by its pace so far."""
    if not (abandoned := sum(row.abandoned for row in rows)):
        return 0
    answered = [row for row in rows if row.error is None]
    each = seconds(answered) / len(answered) if answered else math.inf
    return min(_DRAIN_MARGIN * abandoned * each, _LONGEST_DRAIN)
