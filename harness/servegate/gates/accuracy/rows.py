"""Files of questions and answers, and a hash of what they say rather than of how they were saved."""

import codecs
import hashlib
import json
from collections.abc import Iterable, Mapping
from pathlib import Path

from servegate.record.verdict import FaultError, Verdict, fault_error

Question = dict[str, str]
FIELDS = ("question", "answer")


def content_hash(rows: Iterable[Mapping[str, object]]) -> str:
    digest = hashlib.sha256()
    for row in rows:
        digest.update(json.dumps(row, sort_keys=True, default=_name).encode() + b"\n")
    return digest.hexdigest()


def _name(value: object) -> str:
    """A function's repr holds its address, which differs from run to run."""
    return getattr(value, "__name__", type(value).__name__) if callable(value) else str(value)


def read_rows(path: Path) -> list[Question]:
    try:
        content = path.read_bytes()
    except OSError as error:
        raise _bad(f"{path}: {error.strerror}") from None
    if content.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        content = content.decode("utf-16", "replace").encode()
    lines = content.removeprefix(codecs.BOM_UTF8).splitlines()
    rows = [_row(line, f"{path}:{number}") for number, line in enumerate(lines, 1) if line.strip()]
    if not rows:
        raise _bad(f"{path}: holds no questions")
    return rows


def _row(line: bytes, where: str) -> Question:
    try:
        row = json.loads(line.decode())
    except UnicodeDecodeError:
        raise _bad(f"{where}: not UTF-8") from None
    except (ValueError, RecursionError):
        raise _bad(f"{where}: not valid JSON") from None
    for name in FIELDS:
        if not isinstance(row, dict) or not isinstance(row.get(name), str) or not row[name].strip():
            raise _bad(f"{where}: {name}: missing, empty or not text")
    return {name: row[name] for name in FIELDS}


def _bad(cause: str) -> FaultError:
    return fault_error(
        Verdict.CONFIG, cause, advice='Each line must be an object like {"question": "...", "answer": "..."}.'
    )
