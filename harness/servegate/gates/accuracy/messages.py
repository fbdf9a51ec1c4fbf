"""What an evaluation and its worker tell each other, as lines of JSON."""

from pathlib import Path

from pydantic import BaseModel, JsonValue

from servegate.gates.accuracy.measurement import Answer
from servegate.gates.accuracy.spec import AccuracyTask
from servegate.record.verdict import Fault


class LmEvalJob(BaseModel):
    """The worker's first line."""

    spec: AccuracyTask
    name: str
    data: Path | None
    output: Path


class LmEvalTarget(BaseModel):
    """Its second, once the server is ready. A pipe keeps the key out of files, argv and environments."""

    url: str
    model: str
    api_key: str | None
    unsupported: frozenset[str]
    secrets: list[str] = []


class PromptsBuilt(BaseModel):
    protocol: dict[str, JsonValue]
    planned: int
    total: int


class Graded(BaseModel):
    answer: Answer
    correct: dict[str, bool]
    """By lm-eval filter."""


class LmEvalReport(BaseModel):
    """A line from the worker. With nothing set, it says that tokens are arriving."""

    plan: PromptsBuilt | None = None
    graded: Graded | None = None
    fault: Fault | None = None
    data_unavailable: bool = False
    finished: bool = False
