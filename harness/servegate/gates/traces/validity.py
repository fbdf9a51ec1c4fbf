"""Why the figures of a replay would mislead. The limits are InferenceX's."""

from servegate.diagnosis.log import clip
from servegate.gates.traces.agentx import IDLE_CAP
from servegate.gates.traces.records import Records, Traffic

_ERROR_SHARE = 0.10
_OVERFLOW_SHARE = 0.01
_COVERAGE = 0.95


def problems(records: Records, traffic: Traffic, duration: float) -> list[str]:
    warmup, rows = traffic.warmup, records.rows
    if warmup.failed:
        first = clip(warmup.first_error)
        return [f"{warmup.failed} of {warmup.sent} warm-up requests failed; the first: {first}"]
    if traffic.began is None:
        answered = f"{warmup.done} of {warmup.sent} requests were answered"
        overflows = f", and {warmup.overflows} overflowed the context" if warmup.overflows else ""
        return [f"the warm-up never finished: {answered}{overflows}"]
    found = []
    failed = [row for row in rows if row.error is not None]
    if len(failed) > _ERROR_SHARE * len(rows):
        found.append(
            f"{len(failed)} of {len(rows)} requests failed, over {_ERROR_SHARE:.0%}; "
            f"the first: {failed[0].error}"
        )
    overflows_seen, ended = traffic.profiled.overflows, traffic.profiled.ended
    if overflows_seen > _OVERFLOW_SHARE * ended:
        found.append(
            f"{overflows_seen} of {ended} requests overflowed the server's context, "
            f"over {_OVERFLOW_SHARE:.0%}; "
            "raise its context length, or use the model's own tokenizer"
        )
    if not rows:
        found.append("no request finished within the measured window; raise `duration`")
    elif (last := _dried_up(records, traffic, traffic.began, duration)) is not None:
        found.append(f"the server stopped replying {last:.0f} s into the {duration:g} s window")
    if records.short > _ERROR_SHARE * len(rows):
        found.append(
            f"{records.short} of {len(rows)} replies were shorter than asked; "
            "the server must honour `ignore_eos`"
        )
    if records.damaged:
        found.append(f"{records.damaged} of AgentX's records cannot be read")
    return found + [f"AgentX calls the run invalid: {reason}" for reason in records.objections]


def notes(records: Records, traffic: Traffic, *, missed: bool = False) -> list[str]:
    """`missed` where there is an objective for unfinished requests to miss."""
    counted = "count only as misses of the objective" if missed else "are not counted"
    overflows = traffic.warmup.overflows + traffic.profiled.overflows
    counts = (
        (traffic.profiled.waiting, f"were still running when the window closed, and {counted}"),
        (overflows, "overflowed the context, which ended their sessions"),
    )
    found = [f"{count} of the requests {text}" for count, text in counts if count]
    # AgentX's marker against such hits stands in the first user message, after the system prompt.
    if again := sum(len(plays) > 1 for plays in records.plays.values()):
        found.append(
            f"{again} of the traces played more than once; a system prompt then stays cached, "
            "which can lift the hit rate above the theoretical one"
        )
    return found


def _dried_up(records: Records, traffic: Traffic, began: float, duration: float) -> float | None:
    """When the last reply came, if that was early and more was asked. Think time alone is no drought."""
    last = max((row.ended for row in records.rows if row.error is None), default=began) - began
    if traffic.profiled.waiting:
        last = max(last, traffic.last_tokens - began)
    elif duration - last <= IDLE_CAP or all(row.started - began < last for row in records.rows):
        return None
    return last if last < _COVERAGE * duration else None
