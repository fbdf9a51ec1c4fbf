"""Keeps a cell's folder: `result.json` as each test ends, the debug log, and earlier runs under attempts/."""

import errno
import glob
import hashlib
import logging
import os
import shutil
import socket
from collections.abc import Callable, Sequence
from contextlib import suppress
from datetime import UTC, datetime
from importlib.metadata import version
from pathlib import Path

from filelock import BaseFileLock, FileLock, Timeout

from servegate.catalog.checks import warnings
from servegate.catalog.dump import definition
from servegate.catalog.load import Entry
from servegate.config.options import Options
from servegate.config.site import Site
from servegate.context import Context
from servegate.progress import Status
from servegate.record.masking import Masker
from servegate.record.result import Attempt, Outcome, Provenance, Result
from servegate.record.store import RESULT, DiskReserve, is_blank, new_attempt, set_aside, write_atomically
from servegate.record.verdict import FaultError, Verdict, fault_error
from servegate.secrets import secret_values
from servegate.text import printable

DEBUG_LOG = "debug.log"
_log = logging.getLogger("servegate")
_OF_THE_LAUNCH = (
    *("args", "env", "command", "image", "overlay", "packages", "runtime", "memory_gb", "offload"),
    *("roles", "transport"),
)


class _DebugLog(logging.Handler):
    """Opens its file for each line, as a retry moves the logs away. A full disk is for others to report."""

    def __init__(self, path: Path, masker: Masker) -> None:
        super().__init__()
        self.setFormatter(logging.Formatter("%(asctime)s %(name)s: %(message)s"))
        self._path, self._masker = path, masker

    def emit(self, record: logging.LogRecord) -> None:
        with suppress(OSError), self._path.open("a", encoding="utf-8", errors="replace") as file:
            print(printable(self._masker.text(self.format(record)), 8000), file=file)


class Recorder:
    """One for each run of a cell."""

    def __init__(self, entry: Entry, options: Options, planned: Sequence[str]) -> None:
        self.folder = options.results / entry.id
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
                require_gate=options.require_gate,
            ),
        )
        self.secrets = secret_values(options.site, self.result.definition)
        self.masker = Masker(self.secrets, self.result)
        self.result.used.masked = self.masker.masked_keys(self.result.definition)
        if options.url:
            self._note_unapplied()
        elif entry.cell:
            self.result.notes += [f"{warning}." for warning in warnings(entry.cell)]
        self._lock = lock_for(self.folder, options.site)
        self._reserve = DiskReserve()
        self._options = options
        self._debug_log = _DebugLog(self.folder / DEBUG_LOG, self.masker)

    def context(self, status: Status) -> Context:
        used, overridden = self.result.used, tuple(self.result.used.overridden)
        return Context(
            self._options,
            self.folder,
            status,
            self.note,
            used,
            overridden,
            self.save,
            self.secrets,
            self.masker,
        )

    def claim(self, *, if_blank: bool = False) -> bool:
        """Put this record in the place of an earlier one, without keeping the folder or waiting for it."""
        try:
            with self._lock.acquire(timeout=0):
                if if_blank and not is_blank(self.folder):
                    return False
                self._make_room()
                self.save()
        except (OSError, FaultError):
            return False
        return True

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
            self._make_room()
        except OSError as error:
            self._lock.release()
            raise _unwritable(error) from None
        self.save()
        self._reserve.take(self.folder.parent)
        _log.setLevel(logging.DEBUG)
        # Not `propagate = False`: pytest captures such a logger too, and would report its lines unmasked.
        _log.parent = None
        _log.addHandler(self._debug_log)

    def add(self, outcome: Outcome, *, replacing: Outcome | None = None) -> Outcome:
        outcome, outcomes = self.masker.record(outcome.model_copy(deep=True)), self.result.outcomes
        _log.debug("%s: %s: %s", outcome.test, outcome.verdict, outcome.cause)
        at = next((at for at, each in enumerate(outcomes) if each is replacing), len(outcomes))
        outcomes[at : at + 1] = [outcome]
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
        patterns = ("*.log", "hang", f"*/{glob.escape(outcome.test)}")
        own = [path for pattern in patterns for path in self.folder.glob(pattern)]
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
            _log.debug("note: %s", text)
            self.result.notes.append(text)

    def save(self) -> None:
        if not self._lock.is_locked:
            return
        try:
            self._write(self.result, self.folder)
        except FaultError:
            self._reserve.release()
            self._write(self.result, self.folder)

    def close(self) -> None:
        self.result.finished = datetime.now(UTC)
        # `add` has already put a full disk on the tests themselves.
        with suppress(FaultError):
            self.save()
        _log.removeHandler(self._debug_log)
        _log.setLevel(logging.NOTSET)
        _log.parent = logging.root
        self._reserve.release()
        self._lock.release()

    def _make_room(self) -> None:
        self.folder.mkdir(parents=True, exist_ok=True)
        if not is_blank(self.folder):
            set_aside(self.folder)

    def _note_unapplied(self) -> None:
        if keys := [key for key in self.result.used.overridden if key.partition(".")[0] in _OF_THE_LAUNCH]:
            self.note(f"Not applied, as the server at --cell-url was already running: {', '.join(keys)}.")

    def _write(self, result: Result, folder: Path) -> None:
        try:
            write_atomically(folder / RESULT, self.masker.record(result).model_dump_json(indent=1) + "\n")
        except OSError as error:
            raise _unwritable(error) from None


def lock_for(path: Path, site: Site) -> BaseFileLock:
    name = hashlib.sha256(os.fsencode(os.path.realpath(path))).hexdigest()[:16]
    return FileLock(site.cache / "results" / f"{name}.lock")


def _unwritable(error: OSError) -> FaultError:
    ours = isinstance(error, NotADirectoryError | FileExistsError | PermissionError)
    remedy = "Free some disk"
    if isinstance(error, PermissionError):
        remedy = "Give this user permission to write there"
    elif error.errno == errno.EROFS:
        remedy = "That file system is read-only: mount it with permission to write"
    elif ours:
        remedy = "Move the file that is in the way"
    return fault_error(
        Verdict.CONFIG if ours else Verdict.NODE,
        "the results cannot be written",
        evidence=str(error),
        advice=f"{remedy}, or give another folder with --cell-results=DIR.",
    )
