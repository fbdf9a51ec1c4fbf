"""Reads answers to find what, beside a wrong result, is the matter with them."""

import re
from collections import Counter
from collections.abc import Collection, Sequence
from decimal import Decimal
from enum import StrEnum

from servegate.client.reply import goes_on
from servegate.gates.accuracy.baseline import ENDING, ending
from servegate.gates.accuracy.measurement import Accuracy, Answer
from servegate.gates.accuracy.spec import AccuracyTask
from servegate.gates.loops import loop_in
from servegate.record.judgement import Sample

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

BROKEN = (
    "Allowing more tokens would not help. Such output points to bad numerics, as in a kernel, the "
    "quantisation or an all-reduce: try another image or other flags, or `servegate bisect`."
)
_SAMPLES = 3


class Symptom(StrEnum):
    """Each value follows a count of answers."""

    RUN = "repeat one token"
    LOOP = "fall into a loop"
    BLANK = "spend their tokens on blank output"
    CUT = "ran out of tokens"
    EMPTY = "are empty"
    STOPPED = "end at a blank line before giving a result"
    MISREAD = "give the right number in a form that the task grades as wrong"


DEGENERATE = (Symptom.RUN, Symptom.LOOP, Symptom.BLANK)
"""The engine's doing."""
NOT_THE_ENGINES = (Symptom.CUT, Symptom.EMPTY, Symptom.STOPPED, Symptom.MISREAD)
"""The measurement's."""


def symptom_of(answer: Answer, spec: AccuracyTask, stops: Sequence[object] = ()) -> Symptom | None:
    """`stops` are the stop strings that were sent."""
    if answer.correct and not answer.truncated:
        return None
    if answer.truncated and _blank(answer, spec):
        return Symptom.BLANK
    # Reasoning that reached an answer has not kept the model from giving one.
    thought = answer.reasoning if answer.empty else ""
    if loop := loop_in(answer.text, answer.completion_tokens) or loop_in(thought, answer.completion_tokens):
        return Symptom.RUN if loop == "run" else Symptom.LOOP
    if answer.truncated:
        return Symptom.LOOP if answer.reasoning and loop_in(answer.reasoning) else Symptom.CUT
    if answer.empty:
        return Symptom.EMPTY
    if (amount := _amount(answer.extracted)) is not None and amount == _amount(answer.target):
        return Symptom.MISREAD
    if stops_at_blank_line(spec, stops) and answer.extracted in _UNREAD:
        return Symptom.STOPPED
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


class AnswerReview:
    """What a run's answers show when they are read, in words for a verdict."""

    def __init__(self, spec: AccuracyTask, accuracy: Accuracy, answers: Sequence[Answer], name: str) -> None:
        self.accuracy, self.answers, self.overran = accuracy, answers, overruns(answers, spec)
        self._spec, self.setting = spec, f"accuracy.{name}"
        stops = accuracy.protocol.get("stop")
        self._stops = stops if isinstance(stops, list) else []
        self._suspects = [
            (answer, symptom_of(answer, spec, self._stops))
            for answer in answers
            if answer.truncated or answer.empty or not answer.correct
        ]

    def having(self, symptoms: Collection[Symptom], *, correct: bool | None = None) -> list[Answer]:
        return [
            one for one, symptom in self._suspects if symptom in symptoms and correct in (None, one.correct)
        ]

    def describe(self, symptoms: Collection[Symptom], *, correct: bool | None = None) -> str:
        """As in `3 of 50 answers fall into a loop and 2 are empty`, the commonest first."""
        return " and ".join(
            f"{count} of {len(self.answers)} answers {symptom}" if not at else f"{count} {symptom}"
            for at, (symptom, count) in enumerate(self._counts(symptoms, correct))
        )

    def remedy(self, symptoms: Collection[Symptom], *, correct: bool | None = None) -> str:
        """For the excuses among `symptoms` that the answers have."""
        remedies = {
            Symptom.CUT: f"Raise `{self.setting}.max_tokens` (now {self._spec.max_tokens}).",
            Symptom.EMPTY: "The empty answers ended by themselves, with tokens to spare. "
            f"A stop string may fire inside the reasoning, so try `{self.setting}.stop: []`. "
            "Otherwise look at the chat template and the reasoning parser.",
            Symptom.STOPPED: self._blank_line(),
            Symptom.MISREAD: "The grading is lm-eval's, which compares text. "
            f"Use a task or `{self.setting}.filter` that reads this form, or a threshold measured with it.",
        }
        return " ".join(
            remedies[symptom] for symptom, _ in self._counts(symptoms, correct) if symptom in NOT_THE_ENGINES
        )

    def blame(self, lacking: float, next_step: str) -> str:
        """The advice for a score that is the engine's fault, and `lacking` so many right answers."""
        if len(self.having(DEGENERATE)) >= max(1, lacking / 2):
            return BROKEN
        advice = f"Read the wrong answers. {next_step}"
        return f"{advice} {self._blank_line()}" if stops_at_blank_line(self._spec, self._stops) else advice

    def samples(self, first: Collection[Symptom]) -> list[Sample]:
        """A few answers that went wrong, beginning with those that have these symptoms."""
        ranked = sorted(self._suspects, key=lambda each: (each[1] not in first, each[0].correct))
        return [_sample(answer) for answer, _ in ranked[:_SAMPLES]]

    def overrun_samples(self) -> list[Sample]:
        return [_sample(answer, past_stop=True) for answer in self.overran[:_SAMPLES]]

    def _counts(self, symptoms: Collection[Symptom], correct: bool | None) -> list[tuple[Symptom, int]]:
        return Counter(
            symptom
            for one, symptom in self._suspects
            if symptom and symptom in symptoms and correct in (None, one.correct)
        ).most_common()

    def _blank_line(self) -> str:
        return (
            'The stop string "\\n\\n", lm-eval\'s default for a task without `until`, ends an answer at its '
            f"first blank line: set `{self.setting}.stop`, or `until` in the task."
        )


def _sample(answer: Answer, *, past_stop: bool = False) -> Sample:
    text = ending(answer)
    if past_stop:
        text = f"[after the stop string] {answer.past_stop.strip()[:50]}"
    elif answer.empty and (thought := answer.reasoning.strip()):
        text = f"{thought[-ENDING:]} [only reasoning]{' [truncated]' * answer.truncated}"
    return Sample(
        index=answer.index, question=answer.question[:ENDING], target=answer.target[-ENDING:], text=text
    )
