"""What a run's answers show when they are read, in words for a verdict."""

from collections import Counter
from collections.abc import Collection, Sequence

from servegate.catalog.accuracy import AccuracyTask
from servegate.gates.baseline import ENDING, ending
from servegate.gates.flaws import DEGENERATE, EXCUSES, Flaw, flaw_of, stops_at_blank_line
from servegate.record.accuracy import Accuracy, Answer
from servegate.record.judgement import Sample

LOCATE = "Read the wrong answers, then find what changed with `servegate compare` or `servegate bisect`."
BROKEN = (
    "More room would not help. Such output points to bad numerics, as in a kernel, the quantisation or "
    "an all-reduce: try another image or other flags, or `servegate bisect`."
)
SAMPLES = 3


class Reading:
    def __init__(self, spec: AccuracyTask, accuracy: Accuracy, answers: Sequence[Answer], name: str) -> None:
        self.answers = answers
        self._spec, self._setting = spec, f"accuracy.{name}"
        stops = accuracy.protocol.get("stop")
        self._stops = stops if isinstance(stops, list) else []
        self._suspects = [
            (answer, flaw_of(answer, spec, self._stops))
            for answer in answers
            if answer.truncated or answer.empty or not answer.correct
        ]

    def having(self, flaws: Collection[Flaw], *, correct: bool | None = None) -> list[Answer]:
        return [one for one, flaw in self._suspects if flaw in flaws and correct in (None, one.correct)]

    def tell(self, flaws: Collection[Flaw], *, correct: bool | None = None) -> str:
        """As in `3 of 50 answers fall into a loop and 2 are empty`, the commonest first."""
        return " and ".join(
            f"{count} of {len(self.answers)} answers {flaw}" if not at else f"{count} {flaw}"
            for at, (flaw, count) in enumerate(self._counts(flaws, correct))
        )

    def remedy(self, flaws: Collection[Flaw], *, correct: bool | None = None) -> str:
        """For the excuses among `flaws` that the answers have."""
        remedies = {
            Flaw.CUT: f"Raise `{self._setting}.max_tokens` (now {self._spec.max_tokens}).",
            Flaw.EMPTY: "The empty answers ended by themselves, with room to spare. "
            f"A stop string may fire inside the reasoning, so try `{self._setting}.stop: []`. "
            "Otherwise look at the chat template and the reasoning parser.",
            Flaw.STOPPED: self._blank_line(),
            Flaw.MISREAD: "The grading is lm-eval's, which compares text. "
            f"Use a task or `{self._setting}.filter` that reads this form, or a threshold measured with it.",
        }
        return " ".join(remedies[flaw] for flaw, _ in self._counts(flaws, correct) if flaw in EXCUSES)

    def blame(self, lacking: float) -> str:
        """The advice for a score that is the engine's fault, and `lacking` so many right answers."""
        if len(self.having(DEGENERATE)) >= max(1, lacking / 2):
            return BROKEN
        return f"{LOCATE} {self._blank_line()}" if stops_at_blank_line(self._spec, self._stops) else LOCATE

    def samples(self, first: Collection[Flaw]) -> list[Sample]:
        """A few answers that went wrong, beginning with those that have these flaws."""
        ranked = sorted(self._suspects, key=lambda each: (each[1] not in first, each[0].correct))
        return [sample(answer) for answer, _ in ranked[:SAMPLES]]

    def _counts(self, flaws: Collection[Flaw], correct: bool | None) -> list[tuple[Flaw, int]]:
        return Counter(
            flaw for one, flaw in self._suspects if flaw and flaw in flaws and correct in (None, one.correct)
        ).most_common()

    def _blank_line(self) -> str:
        return (
            'The stop string "\\n\\n", lm-eval\'s default for a task without `until`, ends an answer at its '
            f"first blank line: set `{self._setting}.stop`, or `until` in the task."
        )


def sample(answer: Answer, *, past_stop: bool = False) -> Sample:
    text = ending(answer)
    if past_stop:
        text = f"[after the stop string] {answer.past_stop.strip()[:50]}"
    elif answer.empty and (thought := answer.reasoning.strip()):
        text = f"{thought[-ENDING:]} [only reasoning]{' [truncated]' * answer.truncated}"
    return Sample(
        index=answer.index, question=answer.question[:ENDING], target=answer.target[-ENDING:], text=text
    )
