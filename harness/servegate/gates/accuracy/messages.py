"""What an evaluation and its worker tell each other."""

from pathlib import Path

from pydantic import BaseModel, JsonValue

from servegate.gates.accuracy.measurement import Answer
from servegate.gates.accuracy.spec import AccuracyTask
from servegate.record.verdict import Fault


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
