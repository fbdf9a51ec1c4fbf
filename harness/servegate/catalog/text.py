"""Reads a settings file as people save it."""

import json
from pathlib import Path

from servegate.catalog import limits
from servegate.catalog.problem import Problem
from servegate.errors import InputError


class UnreadableError(InputError):
    def __init__(self, problem: Problem) -> None:
        super().__init__(str(problem))
        self.problem = problem


def read_text(file: Path) -> str:
    """The file's text, with its line ends as they are and without its BOM."""
    try:
        with file.open("rb") as stream:
            raw = stream.read(limits.FILE_BYTES + 1)
    except OSError as error:
        raise UnreadableError(Problem(file, None, "", f"cannot be read: {error.strerror}")) from None
    if len(raw) > limits.FILE_BYTES:
        message = f"is over the limit of {limits.FILE_BYTES:,} bytes; split it"
        raise UnreadableError(Problem(file, None, "", message))
    try:
        return raw.decode(json.detect_encoding(raw))
    except UnicodeDecodeError as error:
        line = raw.count(b"\n", 0, error.start) + 1
        raise UnreadableError(Problem(file, line, "", "is not UTF-8 text; save it as UTF-8")) from None
