"""Why the figures of a point would mislead."""

from collections.abc import Sequence
from statistics import fmean, median

from servegate.gates.workloads.metrics import peak_concurrency, seconds
from servegate.loadgen.messages import ClientLoadStats, RequestRow
from servegate.loadgen.prompts import Scale

_TTFT_SHARE = 0.10
_E2E_SHARE = 0.05
_FROZEN_SHARE = 0.05
_TPOT_SHARE = 0.05
_JITTER_MS = 10
_BRIEF_SECONDS = 0.4
_SATURATED = 0.9


def failures(rows: Sequence[RequestRow], planned: int, noun: str = "requests") -> list[str]:
    failed = [row for row in rows if row.failed]
    if not failed:
        return []
    unsent = f", so the other {planned - len(rows)} were not sent" if len(rows) < planned else ""
    first = min(failed, key=lambda row: row.ended)
    return [f"{len(failed)} of {len(rows)} {noun} failed{unsent}; the first: {first.error}"]


def wrong_lengths(rows: Sequence[RequestRow], text: Scale | None, overshoot: int) -> list[str]:
    """`text` is None for prompts of token ids, which must be exact. A reply may be `overshoot` too long."""
    good = [row for row in rows if row.error is None]
    inputs = [
        (row.asked_input, row.input_tokens)
        for row in good
        if row.asked_input is not None
        and abs(row.input_tokens - row.asked_input) > (_tolerance(row.asked_input, text) if text else 0)
    ]
    outputs = [
        (row.asked_output, row.output_tokens)
        for row in good
        if row.asked_output is None or not 0 <= row.output_tokens - row.asked_output <= overshoot
    ]
    return [
        f"{len(wrong)} of {len(good)} requests had the wrong {side} length: "
        f"asked for {wrong[0][0]} tokens, got {wrong[0][1]}{hint}"
        for side, wrong, hint in (
            ("input", inputs, "" if text else " (`prompts: text` allows for tokens that a server adds)"),
            ("output", outputs, " (the server must honour `max_tokens` and generate past its end token)"),
        )
        if wrong
    ]


def _tolerance(tokens: int, scale: Scale) -> float:
    """By how much a text prompt may miss its length: a word is not always the same number of tokens."""
    return max(2, scale.slope, tokens / 100)


def too_few(planned: int, concurrency: int) -> list[str]:
    if planned >= concurrency:
        return []
    return [f"concurrency {concurrency} cannot be reached with {planned} requests: raise `requests`"]


def unstreamed(rows: Sequence[RequestRow]) -> list[str]:
    """A note, not a problem: the figures are what a user would see."""
    replies = sum(row.error is None for row in rows)
    whole = sum(row.error is None and row.output_tokens > 1 and row.tpot_ms is None for row in rows)
    return [f"{whole} of {replies} replies came in one piece, and are left out of TPOT"] if whole else []


def bundled(rows: Sequence[RequestRow]) -> list[str]:
    """A note: TPOT keeps its usual definition, which takes the first chunk for one token."""
    timed = [
        (tpot, min(row.opening_tokens or 1, row.output_tokens - 1), row.output_tokens)
        for row in rows
        if row.error is None and (tpot := row.tpot_ms) is not None
    ]
    if not timed:
        return []
    shown = fmean(tpot for tpot, _, _ in timed)
    paced = fmean(tpot * (tokens - 1) / (tokens - held) for tpot, held, tokens in timed)
    if shown >= (1 - _TPOT_SHARE) * paced:
        return []
    return [
        f"TPOT reads too low, and user_tok_s too high: a reply's first chunk held about "
        f"{fmean(held for _, held, _ in timed):.0f} tokens, and the rest came at about {paced:.3g} ms "
        f"a token, not {shown:.3g}; a longer `output` shrinks the error"
    ]


def client_stats(rows: Sequence[RequestRow], load_stats: Sequence[ClientLoadStats]) -> dict[str, float]:
    """The client's own load and timing error. Of several processes, the worst counts."""
    window = seconds(rows)
    return {
        "processes": len(load_stats),
        "cpu": max(stats.cpu for stats in load_stats),
        "mean_lag_ms": max(stats.mean_lag_ms for stats in load_stats),
        "max_lag_ms": max(stats.max_lag_ms for stats in load_stats),
        "ttft_doubt_ms": fmean(row.ttft_doubt_ms for row in rows),
        "e2e_doubt_ms": fmean(row.e2e_doubt_ms for row in rows),
        "peak_concurrency": peak_concurrency(rows),
        "mean_concurrency": sum(row.e2e_ms for row in rows) / 1000 / window if window else 0,
    }


def unstamped(load_stats: Sequence[ClientLoadStats]) -> list[str]:
    """A note: the check on the client holds on either clock."""
    if all(stats.kernel_stamps for stats in load_stats):
        return []
    return [
        "this kernel gave no receive timestamps, so tokens were timed when the load client read them, "
        "and its own delay is part of every latency"
    ]


def bottleneck(
    rows: Sequence[RequestRow], load_stats: Sequence[ClientLoadStats]
) -> tuple[list[str], list[str]]:
    """Problems and notes. A problem is a delay that is large beside a figure and not brief."""
    # Abandoned requests count, because a client that sends its arrears at once can cause an overload.
    good = [row for row in rows if row.abandoned or (row.error is None and row.ttft_ms is not None)]
    if not good:
        return [], []
    notes = unstamped(load_stats)
    ttft, e2e = fmean(row.ttft_ms or row.e2e_ms for row in good), fmean(row.e2e_ms for row in good)
    distorted = [
        (timing_error, f"its own delay may be {timing_error:.1f} ms of the mean {name} of {figure:.1f} ms")
        for name, figure, timing_error, share in (
            ("TTFT", ttft, fmean(row.ttft_doubt_ms for row in good), _TTFT_SHARE),
            ("request time", e2e, fmean(row.e2e_doubt_ms for row in good), _E2E_SHARE),
        )
        if timing_error > share * figure
    ]
    timing_error, effect = max(distorted, default=(0, ""))
    late = median(min(row.queued_ms or 0, row.ttft_doubt_ms) for row in good)
    for stats in load_stats:
        if distorted and stats.cpu >= _SATURATED and stats.seconds >= _BRIEF_SECONDS:
            why = f"it used {stats.cpu:.0%} of a core, and {effect}"
        elif timing_error > _JITTER_MS and stats.lost_seconds >= _BRIEF_SECONDS:
            why = f"it ran late for {stats.lost_seconds:.1f} s of {stats.seconds:.1f} s, and {effect}"
        elif stats.frozen_seconds >= max(_BRIEF_SECONDS, _FROZEN_SHARE * stats.seconds):
            why = f"it stood still for {stats.frozen_seconds:.1f} s of {stats.seconds:.1f} s"
        elif distorted and late > _JITTER_MS and stats.seconds >= _BRIEF_SECONDS:
            why = f"it sent half of its requests {late:.0f} ms late or more, and {effect}"
        else:
            continue
        return [f"the load client was the bottleneck: {why}; give it more free cores"], notes
    return [], notes + ([f"the load client was briefly held up: {effect}"] if timing_error > 1 else [])
