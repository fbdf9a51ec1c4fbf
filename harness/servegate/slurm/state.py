"""`<results>/slurm/state.json`: all that a later `submit` needs to take over from a dead one."""

from pathlib import Path
from typing import Self

from pydantic import Field, ValidationError

from servegate.errors import InputError
from servegate.record.base import Record
from servegate.record.result import Attempt, Result
from servegate.record.store import write_atomically
from servegate.record.verdict import Fault, StoredVerdict
from servegate.slurm.request import JobRequest

FOLDER = "slurm"
_NAME = "state.json"


class Job(Record):
    name: str
    """Unique, and stored before `sbatch` is called, so that no job is lost or queued twice."""
    queued: float
    id: str = ""
    node: str = ""
    state: str = ""
    refusal: str = ""
    """What `sbatch` said instead of an id."""
    called_off: Fault | None = None
    """Why we are stopping it."""


class Task(Record):
    """One cell, through all its jobs."""

    request: JobRequest
    blank: Result
    """Each test as `cancelled`, for those of which a job leaves no outcome."""
    job: Job | None = None
    """The one that is queued or running."""
    older: int = 0
    """The last folder under attempts/ that was there before its latest job."""
    avoid: list[str] = Field(default_factory=list)
    attempts: list[Attempt] = Field(default_factory=list)
    verdicts: list[StoredVerdict] = Field(default_factory=list)
    """Empty until the cell has ended."""

    @property
    def done(self) -> bool:
        return bool(self.verdicts)

    @property
    def red(self) -> bool:
        return any(verdict.red for verdict in self.verdicts)


class State(Record):
    key: str
    """Of the cells and flags. Only the same ones may reattach."""
    token: str
    tasks: list[Task]
    finished: bool = False

    @classmethod
    def load(cls, results: Path) -> Self | None:
        """The submission that was left unfinished, if any."""
        path = results / FOLDER / _NAME
        try:
            state = cls.model_validate_json(path.read_bytes())
        except FileNotFoundError:
            return None
        except ValidationError:
            raise InputError(f"{path}: damaged; scancel its servegate-* jobs, then remove it") from None
        return None if state.finished else state

    def save(self, results: Path) -> None:
        write_atomically(results / FOLDER / _NAME, self.model_dump_json(indent=1))

    @property
    def active(self) -> list[tuple[Task, Job]]:
        return [(task, task.job) for task in self.tasks if task.job]
