"""Shows what a cell is doing, and times its phases."""

import os
import shutil
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import TextIO

from servegate.text import inert, printable

_HEARTBEAT_SECONDS = 60
_FIRST_LINE_SECONDS = 1


class Display:
    """One live line on a terminal. In a log, a line for each phase that lasts, and one more every minute."""

    def __init__(self, stream: TextIO, *, live: bool | None = None) -> None:
        self._stream = stream
        self._live = stream.isatty() and not os.environ.get("CI") if live is None else live
        self._lock = threading.RLock()
        self._title = ""
        self._detail = ""
        self._began = 0.0
        self._due = 0.0
        self._drawn = False
        self._needs_newline = False
        threading.Thread(target=self._tick, daemon=True).start()

    def begin(self, title: str) -> None:
        """An empty title ends the phase."""
        with self._lock:
            self._erase()
            self._title, self._detail, self._began = title, "", time.monotonic()
            self._due = self._began + _FIRST_LINE_SECONDS

    def progress(self, detail: str) -> None:
        self._detail = detail

    def say(self, text: str) -> None:
        with self._lock:
            self._erase()
            self._write(f"{inert(printable(text, 4000))}\n")

    def yield_line(self) -> None:
        """Someone else has written on the current line."""
        self._needs_newline = True

    def _tick(self) -> None:
        while not self._stream.closed:
            time.sleep(0.5)
            with self._lock:
                now = time.monotonic()
                if not self._title or now < self._due:
                    continue
                minutes, seconds = divmod(int(now - self._began), 60)
                line = inert(printable(f"{self._title} {minutes}:{seconds:02} {self._detail}"))
                if self._live:
                    self._write(f"\r\x1b[K{line[: shutil.get_terminal_size().columns - 1]}")
                    self._drawn = True
                else:
                    self._write(f"{line[:200]}\n")
                    self._due = now + _HEARTBEAT_SECONDS

    def _erase(self) -> None:
        if self._drawn:
            self._write("\r\x1b[K")
            self._drawn = False

    def _write(self, text: str) -> None:
        with suppress(OSError, ValueError):
            self._stream.write("\n" * self._needs_newline + text)
            self._stream.flush()
        self._needs_newline = False


class Status:
    """One cell's side of the display. Each phase's seconds are added to `phases`."""

    def __init__(self, cell: str, display: Display, phases: dict[str, float]) -> None:
        self.cell = cell
        self._display = display
        self._phases = phases
        self.progress = display.progress

    @contextmanager
    def phase(self, name: str, subject: str = "") -> Iterator[None]:
        self._display.begin(f"[{self.cell}] {name} {subject}".rstrip())
        began = time.monotonic()
        try:
            yield
        finally:
            self._phases[name] = round(self._phases.get(name, 0) + time.monotonic() - began, 3)
            self._display.begin("")

    def say(self, text: str) -> None:
        self._display.say(f"[{self.cell}] {text}")
