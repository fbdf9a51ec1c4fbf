"""Reads and writes results folders."""

import json
import os
import tempfile
from collections.abc import Iterable
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import TypeVar

from pydantic import ValidationError

from servegate.errors import InputError
from servegate.record import Record
from servegate.record.result import SCHEMA, Result

R = TypeVar("R", bound=Record)

RESULT = "result.json"
ATTEMPTS = "attempts"
BASELINE, MOUNTS, OVERLAY, TASKS = KEPT_INPUTS = ("baseline", "mounts", "overlay", "tasks")
"""The folders in which a cell's results keep copies of what a repro needs."""
_RESERVE_BYTES = 4 << 20


def write_atomically(path: Path, text: str) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f".{path.name}.{os.getpid()}")
    try:
        partial.write_text(text, encoding="utf-8", errors="replace")
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def read_versioned(
    path: Path, model: type[R], schema: int, fix: str, *, if_invalid: str = "", if_foreign: str = ""
) -> R:
    """A stored file whose `schema` is at most ours. `fix` mends a damaged one. Raises OSError too."""
    try:
        stored = json.loads(path.read_bytes())
        found = stored.get("schema") if isinstance(stored, dict) else None
        if isinstance(found, int) and found > schema:
            raise InputError(f"{path}: schema {found} is from a newer servegate; upgrade to read it")
        if if_foreign and found != schema:
            raise InputError(f"{path}: schema: expected {schema}, so {if_foreign}; {fix}")
        return model.model_validate(stored)
    except ValidationError as error:
        first = error.errors()[0]
        field = ".".join(map(str, first["loc"])) or "top level"
        raise InputError(f"{path}: {field}: {first['msg']}; {if_invalid or fix}") from None
    except (ValueError, RecursionError) as error:
        raise InputError(f"{path}: half-written or damaged ({error}); {fix}") from None


def read_result(folder: Path) -> Result:
    invalid = "this is not a whole servegate result"
    try:
        return read_versioned(folder / RESULT, Result, SCHEMA, "run the cell again", if_invalid=invalid)
    except OSError as error:
        fix = "give a cell's folder, such as results/<cell id>"
        raise InputError(f"{folder / RESULT}: {error.strerror}; {fix}") from None


def find_results(paths: Iterable[Path], *, attempts: bool = False) -> list[Path]:
    """The cells' folders at or under `paths`. Earlier runs count only when asked for, or named."""
    found: dict[Path, Path] = {}
    for path in paths:
        root = path.parent if path.name == RESULT else path
        folders = [
            file.parent
            for file in sorted(root.rglob(RESULT))
            if not {ATTEMPTS if not attempts else "", MOUNTS, OVERLAY} & set(file.relative_to(root).parts)
        ]
        if not folders:
            raise InputError(f"{path}: holds no {RESULT}; give a results folder, or one cell's folder in it")
        found |= {folder.resolve(): folder for folder in folders}
    return list(found.values())


def last_attempt(folder: Path) -> int:
    return max((int(path.name) for path in (folder / ATTEMPTS).glob("*") if path.name.isdecimal()), default=0)


def new_attempt(folder: Path, paths: Iterable[Path]) -> Path:
    """Move these parts of a cell's folder to its next attempts/N."""
    target = folder / ATTEMPTS / str(last_attempt(folder) + 1)
    target.mkdir(parents=True)
    for path in paths:
        moved = target / path.relative_to(folder)
        moved.parent.mkdir(exist_ok=True)
        path.rename(moved)
    return target


def set_aside(folder: Path) -> str | None:
    """Make room for a new run. Gives the place to which an earlier one went."""
    earlier = [path for path in folder.glob("*") if path.name != ATTEMPTS]
    return str(new_attempt(folder, earlier).relative_to(folder)) if earlier else None


def is_blank(folder: Path) -> bool:
    """Whether it holds only the record of a run that has not got to its cell."""
    try:
        if {path.name for path in folder.iterdir()} - {ATTEMPTS} != {RESULT}:
            return False
        result = read_result(folder)
    except (OSError, InputError):
        return False
    return not (result.outcomes or result.attempts or result.finished)


class DiskReserve:
    """Room kept for the last write. Its file has no name, so a run that is killed leaves nothing behind."""

    def __init__(self) -> None:
        self._held = ExitStack()

    def take(self, folder: Path) -> None:
        with suppress(OSError):
            file = self._held.enter_context(tempfile.TemporaryFile(dir=folder))  # noqa: SIM115
            os.posix_fallocate(file.fileno(), 0, _RESERVE_BYTES)

    def release(self) -> None:
        with suppress(OSError):
            self._held.close()
