"""How late a worker's event loop runs."""

from array import array
from bisect import bisect_right
from time import monotonic, process_time

from servegate.loadgen.messages import ClientLoadStats

TICK = 0.005
_JITTER = 0.010
_FROZEN = 0.100


class Lag:
    """Is ticked by a timer of period `TICK`. Bytes wait unseen for about as long as that timer is late."""

    def __init__(self) -> None:
        self._ticks = array("d", [monotonic()])
        self._lags = array("d", [0])
        self._cpu = process_time()

    def tick(self, now: float) -> None:
        self._lags.append(max(0, now - self._ticks[-1] - TICK))
        self._ticks.append(now)

    def doubt(self, at: float) -> float:
        """For how long bytes that were stamped `at` may have been waiting."""
        before = max(0, bisect_right(self._ticks, at) - 1)
        return max(self._lags[before], at - self._ticks[before] - TICK)

    def strain(self) -> ClientLoadStats:
        self.tick(monotonic())
        seconds = self._ticks[-1] - self._ticks[0]
        return ClientLoadStats(
            seconds=seconds,
            cpu=(process_time() - self._cpu) / seconds,
            mean_lag_ms=1000 * sum(self._lags) / (len(self._lags) - 1),
            max_lag_ms=1000 * max(self._lags),
            lost_seconds=sum(lag for lag in self._lags if lag > _JITTER),
            frozen_seconds=sum(lag for lag in self._lags if lag > _FROZEN),
        )
