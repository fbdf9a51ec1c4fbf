"""The streams that commands print to."""

import io
import sys
from typing import Any, TextIO

from servegate.reports.text import inert


def replace_unencodable() -> None:
    """A character that the locale lacks becomes `?`. Standard error is lenient already."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="replace")


class InertStream:
    """Nothing written to it is a command to GitHub's runner."""

    def __init__(self, stream: TextIO) -> None:
        self._stream = stream

    def write(self, text: str) -> int:
        self._stream.write(inert(text))
        return len(text)

    def flush(self) -> None:
        self._stream.flush()

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)
