"""Keeps a cell's folder: `result.json` as each test ends, and earlier runs under attempts/."""

import hashlib
import os
import shutil
import socket
from collections.abc import Callable, Sequence
from contextlib import suppress
from datetime import UTC, datetime
from importlib.metadata import version
from pathlib import Path

from filelock import FileLock, Timeout

from servegate.catalog.checks import warnings
from servegate.catalog.dump import definition
from servegate.catalog.load import Entry
from servegate.catalog.secrets import secret_values
from servegate.lifecycle.options import Options
from servegate.record.masking import Masker
from servegate.record.result import Attempt, Outcome, Provenance, Result
from servegate.record.store import RESULT, new_attempt, set_aside, write_atomically
from servegate.record.verdict import FaultError, Verdict, failure

_OF_THE_LAUNCH = ("args", "env", "command", "image", "overlay", "packages", "runtime", "memory_gb", "offload")


class Recorder:
    def __init__(self, entry: Entry, options: Options, planned: Sequence[str]) -> None:
        self.folder = options.results / entry.id
        self.secrets = secret_values(options.site)
        self.result = Result(
            servegate=version("servegate"),
            cell=entry.id,
            model=entry.model,
            backend=entry.backend,
            definition=definition(entry.cell) if entry.cell else {},
            started=datetime.now(UTC),
            planned=list(planned),
            series=options.series,
            used=Provenance(
                host=os.environ.get("SLURMD_NODENAME") or socket.gethostname(),
                slurm_job=os.environ.get("SLURM_JOB_ID"),
                image=entry.cell.image if entry.cell and not options.url else None,
                seed=options.seed,
                catalog=str(entry.file),
                overridden=[*options.overridden, *entry.overridden],
                data=str(options.data) if options.data else None,
            ),
        )
        self.masker = Masker(self.secrets, self.result)
        if options.url:
            self._note_unapplied()
        elif entry.cell:
            self.result.notes += [f"{warning}." for warning in warnings(entry.cell)]
        name = hashlib.sha256(os.fsencode(self.folder.resolve())).hexdigest()[:16]
        self._lock = FileLock(options.site.cache / "results" / f"{name}.lock")

    def open(self, progress: Callable[[str], None]) -> None:
        """Take the folder, after any other run that is using it."""
        if self._lock.is_locked:
            return
        try:
            while not self._lock.is_locked:
                try:
                    self._lock.acquire(timeout=1)
                except Timeout:
                    progress(f"another run is writing {self.folder}")
            self.folder.mkdir(parents=True, exist_ok=True)
            set_aside(self.folder)
        except OSError as error:
            self._lock.release()
            raise _unwritable(error) from None
        self.save()

    def add(self, outcome: Outcome) -> Outcome:
        outcome = self.masker.record(outcome.model_copy(deep=True))
        self.result.outcomes.append(outcome)
        try:
            self.save()
        except FaultError as error:
            if not outcome.verdict.red:
                outcome.verdict, outcome.fault = error.fault.verdict, error.fault
        return outcome

    def retry(self, outcome: Outcome, *, needs: Sequence[str]) -> None:
        """Set aside the logs of a try that failed, with a result and copies of what its repro `needs`."""
        assert outcome.fault
        if not self._lock.is_locked:
            return
        own = [*self.folder.glob("*.log"), *self.folder.glob("hang"), *self.folder.glob(f"*/{outcome.test}")]
        try:
            target = new_attempt(self.folder, own)
            for path in (self.folder / name for name in needs):
                if path.is_dir():
                    shutil.copytree(path, target / path.name, symlinks=True)
                elif path.exists():
                    shutil.copy(path, target)
        except OSError as error:
            raise _unwritable(error) from None
        only = {
            "planned": [outcome.test],
            "outcomes": [outcome],
            "attempts": [],
            "series": None,
            "finished": datetime.now(UTC),
        }
        self._write(self.result.model_copy(update=only), target)
        self.result.attempts.append(
            Attempt(
                test=outcome.test,
                fault=outcome.fault,
                host=self.result.used.host,
                folder=str(target.relative_to(self.folder)),
            )
        )

    def note(self, text: str) -> None:
        if (text := self.masker.text(text)) not in self.result.notes:
            self.result.notes.append(text)

    def save(self) -> None:
        if self._lock.is_locked:
            self._write(self.result, self.folder)

    def close(self) -> None:
        self.result.finished = datetime.now(UTC)
        # `add` has already put a full disk on the tests themselves.
        with suppress(FaultError):
            self.save()
        self._lock.release()

    def _note_unapplied(self) -> None:
        if keys := [key for key in self.result.used.overridden if key.partition(".")[0] in _OF_THE_LAUNCH]:
            self.note(f"Not applied, as the server at --cell-url was already running: {', '.join(keys)}.")

    def _write(self, result: Result, folder: Path) -> None:
        try:
            write_atomically(folder / RESULT, self.masker.record(result).model_dump_json(indent=1) + "\n")
        except OSError as error:
            raise _unwritable(error) from None


def _unwritable(error: OSError) -> FaultError:
    ours = isinstance(error, NotADirectoryError | FileExistsError | PermissionError)
    return failure(
        Verdict.CONFIG if ours else Verdict.NODE,
        "the results cannot be written",
        evidence=str(error),
        advice="Free some disk, or give another folder with --cell-results=DIR.",
    )
