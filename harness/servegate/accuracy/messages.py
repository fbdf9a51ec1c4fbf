"""What an evaluation and its worker tell each other, as lines of JSON."""

from pathlib import Path

from pydantic import BaseModel, JsonValue

from servegate.catalog.accuracy import AccuracyTask
from servegate.record.accuracy import Answer
from servegate.record.verdict import Fault


class Job(BaseModel):
    """The worker's first line."""

    spec: AccuracyTask
    name: str
    data: Path | None
    output: Path


class Target(BaseModel):
    """Its second, once the server is ready. A pipe keeps the key out of files, argv and environments."""

    url: str
    model: str
    api_key: str | None
    unsupported: frozenset[str]
    secrets: list[str] = []


class Plan(BaseModel):
    protocol: dict[str, JsonValue]
    planned: int
    total: int


class Graded(BaseModel):
    answer: Answer
    correct: dict[str, bool]
    """By lm-eval filter."""


class Report(BaseModel):
    """A line from the worker. With nothing set, it says that tokens are arriving."""

    plan: Plan | None = None
    graded: Graded | None = None
    fault: Fault | None = None
    data_unavailable: bool = False
    finished: bool = False
