"""What each probe will ask of a cell, and roughly how long that takes, worked out before any server runs."""

import math

from servegate.catalog.cell import Cell
from servegate.gates.base import PREFILL_TOK_S, SECONDS_PER_TOKEN
from servegate.gates.probes.spec import MOST_STREAMS, Probes
from servegate.registry import backend_for

DEPTHS = (0, 0.25, 0.5, 0.75, 1)
"""Where in its prompt the code is hidden."""
CONTROL, CACHE_PROMPTS = 16, 6
"""Questions in a batch."""
BURST_SECONDS, BURST_STREAMS = 180, 256
"""The most of each."""
_FIRST_LENGTH = 512
_STREAMS_WITHOUT_PERF = 32

# Round guesses, which docs/ci.md states.
_CONTEXT = 131072
_SECONDS = {"sampling": 30, "logprobs": 15, "tools": 200}
_CONTROL_SECONDS, _ANSWER_TOKENS, _PROMPT_TOKENS = 10, 26, 128


def lengths(longest: int) -> list[int]:
    return _doublings(_FIRST_LENGTH, longest)


def levels(cell: Cell) -> list[int]:
    """Each power of two is a kernel path of its own, and perf's own levels are those that get quoted."""
    assert cell.probes
    used = {level for workload in cell.perf.values() for level in workload.concurrency}
    up_to = cell.probes.concurrency.up_to if cell.probes.concurrency else None
    most = up_to or min(max(*used, 2) if used else _STREAMS_WITHOUT_PERF, MOST_STREAMS)
    return sorted({*_doublings(2, most), *(level for level in used if 1 < level < most)})


def requests_at(streams: int) -> int:
    """The first of each stream's start together. The later ones are prefilled while the others decode."""
    return max(CONTROL, 3 * streams)


def seconds(cell: Cell, probes: Probes, name: str) -> float:
    """For a healthy server, on completions."""
    if name == "length":
        return _CONTROL_SECONDS + len(DEPTHS) * sum(lengths(_longest(cell, probes))) / PREFILL_TOK_S
    if name == "concurrency":
        decode = sum(math.ceil(requests_at(n) / n) * (_ANSWER_TOKENS + n // 8) for n in (1, *levels(cell)))
        prefill = _PROMPT_TOKENS * sum(map(requests_at, levels(cell)))
        return decode * SECONDS_PER_TOKEN + prefill / PREFILL_TOK_S
    if name == "cache" and probes.cache:
        return _CONTROL_SECONDS + CACHE_PROMPTS * probes.cache.length / PREFILL_TOK_S
    if name == "after_load" and probes.after_load:
        return _CONTROL_SECONDS + (probes.after_load.seconds or BURST_SECONDS)
    return _SECONDS[name]


def extent(cell: Cell, probes: Probes, name: str) -> str:
    if name == "length":
        known = (probes.length and probes.length.up_to) or backend_for(cell).requested(cell).context_length
        return f"up to {_longest(cell, probes):,} tokens, " if known else "up to the context, "
    return f"up to {levels(cell)[-1]}, " if name == "concurrency" else ""


def _longest(cell: Cell, probes: Probes) -> int:
    limits = (
        probes.length.up_to if probes.length else None,
        backend_for(cell).requested(cell).context_length,
    )
    return min(filter(None, limits), default=_CONTEXT)


def _doublings(first: int, last: int) -> list[int]:
    return [*(first << n for n in range(last.bit_length()) if first << n < last), last]
