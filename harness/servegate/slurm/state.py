"""Each cell's jobs, and the result that they end in.

`<results>/slurm/state.json` holds all that a later `submit` needs to take over from a dead one.
"""

from datetime import UTC, datetime
from pathlib import Path
from typing import Self

from pydantic import Field, ValidationError

from servegate.errors import InputError
from servegate.record import Record
from servegate.record.result import Attempt, Result
from servegate.record.store import ATTEMPTS, RESULT, last_attempt, read_result, write_atomically
from servegate.record.verdict import Fault, StoredVerdict, Verdict
from servegate.reports.rows import rows_of
from servegate.slurm.request import JobRequest
from servegate.slurm.script import CANCEL, TIME_LIMIT, Script
from servegate.text import shown

FOLDER = "slurm"
_FILE = Path(FOLDER, "state.json")
LOST = ("NODE_FAIL", "BOOT_FAIL")
_TAIL = 12
_USAGE_ERROR, _NO_TESTS, _CANNOT_EXECUTE = 4, 5, 126


class Job(Record):
    """One `sbatch` of a cell, as it was last seen."""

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
    """A submission, as `state.json` holds it."""

    key: str
    """Of the cells and flags. Only the same ones may reattach."""
    token: str
    tasks: list[Task]
    finished: bool = False

    @classmethod
    def load(cls, results: Path) -> Self | None:
        """The submission that was left unfinished, if any."""
        path = results / _FILE
        try:
            state = cls.model_validate_json(path.read_bytes())
        except FileNotFoundError:
            return None
        except ValidationError:
            raise InputError(f"{path}: damaged; scancel its servegate-* jobs, then remove it") from None
        return None if state.finished else state

    def save(self, results: Path) -> None:
        write_atomically(results / _FILE, self.model_dump_json(indent=1))

    @property
    def active(self) -> list[tuple[Task, Job]]:
        return [(task, task.job) for task in self.tasks if task.job]


def job_fault(job: Job, script: Script) -> Fault:
    """`job.state` is Slurm's last word on it, and empty where Slurm has forgotten it."""
    notes, name = script.notes(), f"Slurm job {job.id}"
    if job.called_off:
        return job.called_off
    if job.state in LOST:
        advice = "See `scontrol show node` for the reason."
        return Fault(verdict=Verdict.NODE, cause=f"{name} lost its node ({job.state})", advice=advice)
    if job.state == "PREEMPTED":
        advice = "Use a QoS or partition that is not preempted."
        return Fault(verdict=Verdict.NODE, cause=f"{name} was preempted", advice=advice)
    if job.state in ("TIMEOUT", "DEADLINE") or notes.stopped == TIME_LIMIT:
        advice = "The limit grows with the cell's timeouts.start, up to slurm.max_minutes in servegate.toml."
        return Fault(verdict=Verdict.CANCELLED, cause=f"{name} reached its time limit", advice=advice)
    if job.state == "CANCELLED" or notes.stopped == CANCEL:
        return Fault(verdict=Verdict.CANCELLED, cause=f"{name} was cancelled")
    verdict, advice = Verdict.NODE, f"Read {shown(script.log)}."
    if job.state == "OUT_OF_MEMORY":
        verdict, what = Verdict.CONFIG, "ran out of memory"
        advice = "Ask for more with --mem, under slurm.sbatch in servegate.toml."
    elif not notes.job:
        what, advice = "never ran its script", "Check that its node sees the working and results folders."
    elif notes.status is None:
        what = "vanished before its end"
    else:
        what = f"ended early, with status {notes.status}"
        if notes.status in (_USAGE_ERROR, _NO_TESTS):
            verdict = Verdict.CONFIG
        elif notes.status < _CANNOT_EXECUTE and (script.junit.exists() or notes.status != 1):
            verdict = Verdict.INTERNAL
    tail = [line[:300] for line in script.output()[-_TAIL:]]
    evidence = "".join(tail[-1:])
    return Fault(verdict=verdict, cause=f"{name} {what}", evidence=evidence, advice=advice, log_tail=tail)


def store_result(
    task: Task, folder: Path, fault: Fault, *, job: Job | None = None, failed: bool = False
) -> Result:
    """Store a result in which every planned test has a verdict. `failed`: pytest's status was not 0."""
    result = _left_by(job.id, folder) if job else None
    if result is None:
        result = task.blank.model_copy(deep=True)
        result.used.host, result.used.slurm_job = (job.node, job.id or None) if job else ("", None)
    done = {outcome.test for outcome in result.outcomes}
    result.outcomes += [blank.model_copy() for blank in task.blank.outcomes if blank.test not in done]
    # pytest knows that it was interrupted, and only we know why.
    for outcome in result.outcomes:
        if outcome.verdict is Verdict.CANCELLED:
            outcome.verdict, outcome.fault = fault.verdict, fault
    verdicts = {outcome.verdict for outcome in result.outcomes}
    # pytest also fails where it measured nothing, and for an earlier run of `--cell-repeat`.
    earlier = (row for run in earlier_runs(task, result, folder) for row in rows_of(*run))
    unexplained = failed and verdicts != {Verdict.SKIPPED} and not any(row.red for row in earlier)
    if not any(verdict.red for verdict in verdicts) and (unexplained or not result.finished):
        result.shutdown = result.shutdown or fault
    result.finished = result.finished or datetime.now(UTC)
    result.attempts[:0] = [attempt for attempt in task.attempts if attempt not in result.attempts]
    write_atomically(folder / RESULT, result.model_dump_json(indent=1) + "\n")
    return result


def earlier_runs(task: Task, result: Result, folder: Path) -> list[tuple[Result, Path]]:
    """Those of `--cell-repeat` that the same job ended before `result`. A lost job leaves no junit file."""
    runs = {}
    for number in range(task.older + 1, last_attempt(folder) + 1):
        place = folder / ATTEMPTS / str(number)
        run = _left_by(result.used.slurm_job, place)
        # A try that `--cell-retries` set aside shares its start with the whole run, which comes later.
        if run and run.started != result.started:
            runs[run.started] = run, place
    return list(runs.values())


def _left_by(job: str | None, folder: Path) -> Result | None:
    """An earlier job, on a node that only seemed lost, may have written here too."""
    try:
        result = read_result(folder)
    except InputError:
        return None
    return result if job and result.used.slurm_job == job else None
