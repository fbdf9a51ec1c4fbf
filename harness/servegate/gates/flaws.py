"""Reads an answer to find what, beside a wrong result, is the matter with it."""

import re
from collections.abc import Sequence
from decimal import Decimal
from enum import StrEnum

from servegate.catalog.accuracy import AccuracyTask
from servegate.gates.loops import loop_in
from servegate.record.accuracy import Answer
from servegate.server.stop_strings import goes_on

_BLANK_TOKENS = 8
"""Fewer may all be spaces or a template's own tokens."""
_SPENT_TOKENS, _TOKENS_PER_BYTE = 64, 4
"""A token that shows is at least one byte, in any script."""
_FEW_WORDS = 32
"""In bytes."""
_OVERRUN = 40
"""Characters that one step of speculative decoding may add after a stop string."""
_UNREAD = ("", "[invalid]")
_AMOUNT = re.compile(r"\$?(-?)\$?(\d{1,30}(?:\.\d{1,30})?)\.?")


class Flaw(StrEnum):
    """Each value follows a count of answers."""

    RUN = "repeat one token"
    LOOP = "fall into a loop"
    BLANK = "spend the budget on blank output"
    CUT = "ran out of room"
    EMPTY = "are empty"
    STOPPED = "end at a blank line before giving a result"
    MISREAD = "give the right number in a form that the task grades as wrong"


DEGENERATE = (Flaw.RUN, Flaw.LOOP, Flaw.BLANK)
"""The engine's doing."""
EXCUSES = (Flaw.CUT, Flaw.EMPTY, Flaw.STOPPED, Flaw.MISREAD)
"""The measurement's."""


def flaw_of(answer: Answer, spec: AccuracyTask, stops: Sequence[object] = ()) -> Flaw | None:
    """`stops` are the stop strings that were sent."""
    if answer.correct and not answer.truncated:
        return None
    if answer.truncated and _blank(answer, spec):
        return Flaw.BLANK
    # Reasoning that reached an answer has not kept the model from giving one.
    thought = answer.reasoning if answer.empty else ""
    if loop := loop_in(answer.text, answer.completion_tokens) or loop_in(thought, answer.completion_tokens):
        return Flaw.RUN if loop == "run" else Flaw.LOOP
    if answer.truncated:
        return Flaw.LOOP if answer.reasoning and loop_in(answer.reasoning) else Flaw.CUT
    if answer.empty:
        return Flaw.EMPTY
    if (amount := _amount(answer.extracted)) is not None and amount == _amount(answer.target):
        return Flaw.MISREAD
    if stops_at_blank_line(spec, stops) and answer.extracted in _UNREAD:
        return Flaw.STOPPED
    return None


def stops_at_blank_line(spec: AccuracyTask, stops: Sequence[object]) -> bool:
    """lm-eval's default for a task without `until`. It suits examples in a prompt, and no chat."""
    return spec.api == "chat" and "\n\n" in stops


def overruns(answers: Sequence[Answer], spec: AccuracyTask) -> list[Answer]:
    """Those that went on well past a stop string."""
    if spec.gen_kwargs.get("min_tokens"):
        return []
    return [
        answer
        for answer in answers
        if goes_on(answer.past_stop) and (len(answer.past_stop) > _OVERRUN or _ran_out(answer, spec))
    ]


def _ran_out(answer: Answer, spec: AccuracyTask) -> bool:
    return answer.finish_reason != "stop" and (answer.completion_tokens or 0) >= spec.max_tokens


def _blank(answer: Answer, spec: AccuracyTask) -> bool:
    if spec.gen_kwargs.get("include_reasoning") is False:
        return False
    said = len("".join((answer.reasoning + answer.text).split()).encode(errors="replace"))
    if not said:
        return spec.max_tokens >= _BLANK_TOKENS
    # A server may count reasoning that it hides or shortens, and then begin a sound answer.
    if answer.correct or ((spec.api == "chat" or answer.reasoning) and said > _FEW_WORDS):
        return False
    return (answer.completion_tokens or 0) >= max(_SPENT_TOKENS, _TOKENS_PER_BYTE * said)


def _amount(text: str) -> Decimal | None:
    found = _AMOUNT.fullmatch(text.strip().replace(",", ""))
    return Decimal(found[1] + found[2]) if found else None
