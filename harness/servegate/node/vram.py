"""Whether GPUs have the memory for a start, and the waits while a stopped server's memory drains."""

import math
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace

from servegate.node.gpus import GIB, Gpu, GpuSource, Holder
from servegate.node.preflight import PreflightCheck, check_partition, gib
from servegate.record.verdict import Verdict

INTERRUPTED_RELEASE = 120
"""Seconds that a run which was told to end still waits for its VRAM. The next start waits for the rest."""

# The driver itself keeps a few hundred MiB of an idle GPU.
_EMPTY = GIB
_TOLERANCE = GIB // 4
# InferenceX has seen idle MI355X keep up to about 4%, and starts a server at 10% or less.
_BASELINE = 0.05
_MAX_UNOWNED = 0.1
# SGLang refuses a tensor-parallel group in which one GPU has less than this share of another's free memory.
_BALANCE = 0.9

_POLL_SECONDS = 0.2
_SETTLE_SECONDS = 2
_HOLDER_GRACE_SECONDS = 5
"""For a running holder, which may be on its way out."""

_ADVICE_HELD = (
    "Have its owner stop what holds the memory. `servegate clean` removes servers that dead runs have left."
)
_ADVICE_DRAINING = (
    "A stopped server's memory can drain for minutes, and a run waits timeouts.release for it. "
    "If it does not fall, an administrator must reset the GPU."
)


@dataclass(frozen=True)
class _Usage:
    """The VRAM in use on one GPU, and the processes that hold it."""

    gpu: Gpu
    used: int | None
    holders: Sequence[Holder]

    @classmethod
    def of(cls, gpu: Gpu, source: GpuSource) -> "_Usage":
        used = source.reading(gpu).vram_used
        return cls(gpu, used, source.holders(gpu) if used and used > _EMPTY else ())

    @property
    def held(self) -> int:
        """By processes that run or that cannot be seen from here."""
        return self._sum([holder for holder in self.holders if holder.running is not False])

    @property
    def held_by_running(self) -> int:
        return self._sum([holder for holder in self.holders if holder.running])

    @property
    def empty(self) -> bool:
        return self.used is not None and self.used <= _EMPTY

    @property
    def advice(self) -> str:
        if self.held <= _EMPTY:
            return _ADVICE_DRAINING
        return _ADVICE_HELD if self.held_by_running > _EMPTY else f"{_ADVICE_HELD} {_ADVICE_DRAINING}"

    def exceeds(self, held: int) -> bool:
        """Whether use exceeds `held` by more than may stay with no process to hold it."""
        return (self.used or 0) - held > max(_EMPTY, _MAX_UNOWNED * self.gpu.vram_bytes)

    def _sum(self, holders: Sequence[Holder]) -> int:
        used = self.used or 0
        return min(used, sum(used if each.vram_bytes is None else each.vram_bytes for each in holders))

    def __str__(self) -> str:
        if self.used is None:
            return "its use is unknown"
        if self.empty:
            return "idle"
        holders = ", ".join(f"{each}{', which has ended' * (each.running is False)}" for each in self.holders)
        return f"{gib(self.used)} is held by {holders or 'no process that can be seen'}"


class _Drain:
    """Follows the memory in use over one wait."""

    def __init__(self, timeout: float, progress: Callable[[str], None]) -> None:
        self.deadline = time.monotonic() + timeout
        self._progress = progress
        self._lowest = math.inf
        self._dropped_at = time.monotonic()

    def seconds_since_drop(self, uses: Sequence[_Usage]) -> float:
        """Takes in a reading, and gives the seconds since use last fell."""
        if (total := sum(use.used or 0 for use in uses)) < self._lowest - _TOLERANCE:
            self._lowest, self._dropped_at = total, time.monotonic()
        return time.monotonic() - self._dropped_at

    def pause(self, uses: Sequence[_Usage]) -> bool:
        """False once the time is up."""
        if (left := self.deadline - time.monotonic()) <= 0:
            return False
        fullest = max(uses, key=lambda use: use.used or 0)
        self._progress(f"waiting for VRAM to come free; GPU {fullest.gpu.index}: {fullest}")
        time.sleep(min(left, _POLL_SECONDS))
        return True


def check_vram(
    gpus: Sequence[Gpu], source: GpuSource, fraction: float | None, *, balanced: bool = False
) -> list[PreflightCheck]:
    """One for each GPU: it has room for `fraction` of its memory or, without a fraction, it is idle.

    `balanced` is for an engine that refuses GPUs with unequal free memory. Partitions share one check.
    """
    uses = [_Usage.of(gpu, source) for gpu in gpus if not gpu.partitioned]
    checks = [_check_gpu(use, fraction, _least_free(uses, balanced)) for use in uses]
    partitions = check_partition("vram", gpus)
    return [partitions, *checks] if partitions else checks


def await_idle(
    gpus: Sequence[Gpu],
    source: GpuSource,
    fraction: float | None,
    *,
    balanced: bool,
    timeout: float,
    progress: Callable[[str], None],
) -> list[PreflightCheck]:
    """`check_vram`, once memory has drained. Any that waiting cannot fix come first."""
    drain, waited = _Drain(timeout, progress), False
    while True:
        uses = [_Usage.of(gpu, source) for gpu in gpus]
        least, steady = _least_free(uses, balanced), drain.seconds_since_drop(uses)
        blocked = [use for use in uses if not _check_gpu(_after_drain(use), fraction, least).ok]
        uses.sort(key=lambda use: use not in blocked)
        checks = [_check_gpu(use, fraction, least) for use in uses]
        # A holder that cannot be seen may have been killed.
        draining = any(use.exceeds(use.held_by_running) for use in uses)
        ready = all(check.ok for check in checks) and not draining
        # An engine sizes its cache by what is free, so a drain that we have seen is left to end.
        settled = not waited or steady >= _SETTLE_SECONDS or all(use.empty for use in uses)
        if (ready and settled) or (blocked and steady >= _HOLDER_GRACE_SECONDS) or not drain.pause(uses):
            return checks
        waited = True


def await_release(
    gpus: Sequence[Gpu],
    source: GpuSource,
    before: Mapping[int, int | None],
    timeout: float,
    progress: Callable[[str], None] = lambda _: None,
    *,
    interrupted: Callable[[], bool] = lambda: False,
) -> PreflightCheck:
    """Wait until each GPU is back to what it had `before` (bytes by index), or has settled at an idle level.

    `interrupted` tells whether the run has been asked to end.
    """
    limits = {gpu: max(_EMPTY, (before.get(gpu.index) or 0) + _TOLERANCE) for gpu in gpus}
    drain, cut_short = _Drain(timeout, progress), False
    while True:
        uses = [_Usage.of(gpu, source) for gpu in gpus]
        steady = drain.seconds_since_drop(uses)
        above = [use for use in uses if use.used is None or use.used > limits[use.gpu]]
        stuck = [use for use in above if not use.used or use.held > limits[use.gpu] or use.exceeds(use.held)]
        if not above:
            return PreflightCheck("vram release", True, "VRAM is free again")
        if interrupted() and (end := time.monotonic() + INTERRUPTED_RELEASE) < drain.deadline:
            drain.deadline, cut_short = end, True
        if (not stuck and steady >= _SETTLE_SECONDS) or not drain.pause(above):
            break
    states = "; ".join(f"GPU {use.gpu.index}: {use}" for use in stuck or above)
    if stuck and not cut_short:
        text = f"VRAM was not released within {timeout:g} s of the server's stop. {states}"
        return PreflightCheck("vram release", False, text, stuck[0].advice)
    what = "was still draining when the run was ended" if stuck else "is idle, at more than before the start"
    return PreflightCheck("vram release", True, f"VRAM {what}. {states}", note=True)


def _after_drain(use: _Usage) -> _Usage:
    """The best that waiting can bring."""
    return use if use.used is None or use.empty else replace(use, used=use.held_by_running)


def _least_free(uses: Sequence[_Usage], balanced: bool) -> float:
    free = [use.gpu.vram_bytes - use.used for use in uses if use.used is not None]
    return _BALANCE * max(free, default=0) if balanced else 0


def _check_gpu(use: _Usage, fraction: float | None, least: float) -> PreflightCheck:
    index, total, used = use.gpu.index, use.gpu.vram_bytes, use.used
    check = f"vram {index}"
    if used is None or not total:
        advice = "The driver does not report its memory use, which points at a fault there: see dmesg."
        return PreflightCheck(check, False, f"GPU {index}: free VRAM is unknown", advice)
    free = total - used
    state = f"GPU {index} has {gib(free)} of {gib(total)} VRAM free"
    if fraction is not None and free < fraction * total:
        text = f"{state}, and a memory fraction of {fraction:g} needs {gib(fraction * total)}: {use}"
        if use.held <= _EMPTY and used <= max(_EMPTY, _BASELINE * total):
            advice = "Lower the cell's memory fraction: a healthy GPU can keep this much while idle."
            return PreflightCheck(check, False, text, advice, Verdict.CONFIG)
        return PreflightCheck(check, False, text, use.advice)
    if use.exceeds(use.held) or (fraction is None and use.held > _EMPTY):
        return PreflightCheck(check, False, f"{state} and is not idle: {use}", use.advice)
    if free < least:
        text = f"{state}, and the engine refuses GPUs whose free memory is this unbalanced: {use}"
        return PreflightCheck(check, False, text, use.advice)
    return PreflightCheck(check, True, f"{state}: {use}", note=used > _EMPTY)
