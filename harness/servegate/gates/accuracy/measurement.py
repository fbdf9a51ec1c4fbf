"""What an evaluation measured."""

from pydantic import JsonValue

from servegate.record.base import Record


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


class Accuracy(Record):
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
