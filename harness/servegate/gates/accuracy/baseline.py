"""What a baseline keeps of an accuracy task: one character for each question of each run."""

from collections.abc import Sequence
from pathlib import Path
from typing import Annotated

from pydantic import Field, StringConstraints

from servegate.gates.accuracy.measurement import Accuracy, Answer, whole_answers
from servegate.gates.baseline import BaselineEntry
from servegate.record.masking import Masker

ROW = 100

TEXT_BUDGET = 40_000
"""Characters of answers for each task, shared among its questions."""

ENDING = 200

MARKS = {(True, False): ".", (False, False): "x", (True, True): "c", (False, True): "t"}
"""By (correct, truncated)."""

CORRECT, WHOLE, NOT_ASKED = ".c", ".x", "-"

MarkRow = Annotated[str, StringConstraints(pattern=r"^[.xct-]+$")]


class TaskBaseline(BaselineEntry):
    runs: dict[str, list[MarkRow]] = Field(default_factory=dict)
    """By run: one mark for each question, in rows of `ROW`."""
    right: dict[int, str] = Field(default_factory=dict)
    """By question: how a right answer ended."""
    wrong: dict[int, str] = Field(default_factory=dict)

    def take(self, run: str, measured: Accuracy, folder: Path, masker: Masker) -> None:
        self.add(run, masker.record(whole_answers(folder, measured)))

    def redact(self, masker: Masker) -> None:
        self.right, self.wrong = masker.record((self.right, self.wrong))

    def add(self, run: str, answers: Sequence[Answer]) -> None:
        marks = [NOT_ASKED] * (max(answer.index for answer in answers) + 1)
        length = min(ENDING, TEXT_BUDGET // len(answers))
        for answer in answers:
            marks[answer.index] = MARKS[answer.correct, answer.truncated]
            (self.right if answer.correct else self.wrong).setdefault(answer.index, ending(answer, length))
        self.runs[run] = ["".join(marks[start : start + ROW]) for start in range(0, len(marks), ROW)]

    def history(self) -> list[str]:
        """For each question, its marks in the runs."""
        runs = ["".join(rows) for rows in self.runs.values()]
        longest = max(map(len, runs), default=0)
        columns = zip(*(run.ljust(longest, NOT_ASKED) for run in runs), strict=True)
        return list(map("".join, columns))


def ending(answer: Answer, length: int = ENDING) -> str:
    """The end of an answer, which is the part that is graded."""
    text = answer.text.strip()
    shown = f"...{text[len(text) - length :]}" if len(text) > length else text or "(empty)"
    if answer.truncated:
        shown += " [truncated]"
    return shown if answer.correct or not text else f"{shown} [read as {answer.extracted[:24]}]"
