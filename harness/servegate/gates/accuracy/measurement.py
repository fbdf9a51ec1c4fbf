"""What an evaluation measured, and what it and its worker tell each other on the way."""

from collections.abc import Iterator
from pathlib import Path

from pydantic import BaseModel, JsonValue, ValidationError

from servegate.errors import InputError
from servegate.gates.accuracy.spec import AccuracyTask
from servegate.record import Record
from servegate.record.result import Measurement, Outcome, Provenance
from servegate.record.verdict import Fault


class Answer(Record):
    """One row of `answers.jsonl`."""

    index: int
    question: str
    target: str
    text: str
    extracted: str
    correct: bool
    reasoning: str = ""
    """What the server sent apart from the answer. Only a task with `reasoning_fallback` grades it."""
    past_stop: str = ""
    """What the server sent after a stop string. It is never graded."""
    finish_reason: str | None = None
    prompt_tokens: int | None = None
    completion_tokens: int | None = None
    truncated: bool = False
    empty: bool = False


class Accuracy(Measurement):
    """The score of one task. The answers themselves are in `answers_file`."""

    protocol: dict[str, JsonValue]
    """All that decides the prompts and the grading. Not `limit`, which only shortens the run."""
    score: float
    """Over the questions that were answered."""
    scores: dict[str, float] = {}
    """By lm-eval filter."""
    questions: int
    """How many were answered: fewer than `planned` after an early stop."""
    planned: int
    total: int
    """How many the data set has."""
    truncated: int
    empty: int
    answers_file: str
    """Relative to the cell's folder."""

    @property
    def partial(self) -> bool:
        return self.questions < max(1, self.planned)

    def figures(self) -> dict[str, float | None]:
        counts = {"questions": self.questions, "truncated": self.truncated, "empty": self.empty}
        return {"score": self.score if self.questions else None, **counts}

    def marks(self, outcome: Outcome, used: Provenance) -> Iterator[str]:
        cut = f"accuracy.{outcome.name}.limit" in used.overridden
        if (cut or (outcome.judgement and outcome.judgement.shortened)) and self.planned < self.total:
            yield "shortened"
        if self.questions < self.planned:
            yield "stopped early"

    def files(self) -> dict[str, str]:
        return {"answers": self.answers_file}


def read_answers(folder: Path, accuracy: Accuracy) -> list[Answer]:
    path = folder / accuracy.answers_file
    try:
        with path.open("rb") as rows:
            return [Answer.model_validate_json(row) for row in rows if row.strip()]
    except OSError as error:
        raise InputError(f"{path}: {error.strerror}; keep a cell's folder whole") from None
    except ValidationError:
        raise InputError(f"{path}: half-written or damaged; run the cell again") from None


def whole_answers(folder: Path, accuracy: Accuracy) -> list[Answer]:
    """A file cut at a line's end still parses, so count its rows."""
    answers = read_answers(folder, accuracy)
    indices = {answer.index for answer in answers if 0 <= answer.index < accuracy.total}
    if not len(indices) == len(answers) == accuracy.questions:
        raise InputError(
            f"{folder / accuracy.answers_file}: does not hold one answer for each of "
            f"{accuracy.questions} questions; run the cell again"
        )
    return answers


class LmEvalJob(BaseModel):
    """The task that a worker is started with."""

    spec: AccuracyTask
    name: str
    data: Path | None
    output: Path


class PromptsBuilt(BaseModel):
    """The worker is ready, and waits to be sent an `Endpoint`."""

    protocol: dict[str, JsonValue]
    planned: int
    total: int


class Graded(BaseModel):
    """One answer, and whether it is right."""

    answer: Answer
    correct: dict[str, bool]
    """By lm-eval filter."""


class LmEvalReport(BaseModel):
    """A message from the worker. With nothing set, it says that tokens are arriving."""

    plan: PromptsBuilt | None = None
    graded: Graded | None = None
    fault: Fault | None = None
    data_unavailable: bool = False
    finished: bool = False
