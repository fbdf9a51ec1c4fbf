"""Lets a run go on when nobody reads its output: a closed pipe or terminal, or a log on a full disk."""

import os
import sys
from contextlib import suppress
from functools import partial
from typing import Any, TextIO

import pytest


class SafeStream:
    def __init__(self, stream: TextIO) -> None:
        self._stream = stream

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)

    def write(self, text: str) -> int:
        try:
            self._stream.write(text)
        except OSError:
            self._discard()
        # Nothing may wait in the buffer, where someone else's flush would fail on it.
        self.flush()
        return len(text)

    def flush(self) -> None:
        try:
            self._stream.flush()
        except OSError:
            self._discard()

    def _discard(self) -> None:
        with suppress(OSError), open(os.devnull, "wb") as nowhere:  # noqa: PTH123
            os.dup2(nowhere.fileno(), self._stream.fileno())
            self._stream.flush()


def ignore_write_errors(config: pytest.Config) -> None:
    """Before pytest's terminal reporter takes hold of standard output."""
    for name in ("stdout", "stderr"):
        if stream := getattr(sys, name):
            setattr(sys, name, SafeStream(stream))
            config.add_cleanup(partial(setattr, sys, name, stream))
