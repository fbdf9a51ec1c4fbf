"""Turns Ctrl-C and SIGTERM into an orderly end: work is cut short, clean-up is not."""

import os
import signal
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import FrameType

SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)

_ECHO_SECONDS = 2
"""A terminal and an xdist controller each pass on the same Ctrl-C."""
_REMIND_SECONDS = 1


class Interrupts:
    def __init__(self, on_first: Callable[[], None] = lambda: None) -> None:
        self.signal: signal.Signals | None = None
        self.shielded = False
        """Set for the last step, which writes the reports: not even a second Ctrl-C cuts it short."""
        self._on_first = on_first
        self._first = 0.0
        self._allowed = False

    @contextmanager
    def handled(self) -> Iterator[None]:
        main = threading.current_thread() is threading.main_thread()
        # nohup ignores SIGHUP for a reason.
        wanted = [n for n in SIGNALS if main and (n, signal.getsignal(n)) != (signal.SIGHUP, signal.SIG_IGN)]
        earlier = {number: signal.signal(number, self._handle) for number in wanted}
        over = threading.Event()
        reminder = threading.Thread(target=self._remind, args=[over], name="servegate-interrupt", daemon=True)
        reminder.start()
        try:
            yield
        finally:
            over.set()
            reminder.join()
            for number, handler in earlier.items():
                signal.signal(number, handler)

    @contextmanager
    def allowed(self, allowed: bool = True) -> Iterator[None]:
        """Here a signal raises KeyboardInterrupt. Elsewhere it is only noted, until a second Ctrl-C."""
        outer, self._allowed = self._allowed, allowed
        try:
            if allowed and self.signal:
                raise KeyboardInterrupt
            yield
        finally:
            self._allowed = outer

    @contextmanager
    def put_off(self) -> Iterator[None]:
        """For a step that must not be left half done. A signal takes effect after it."""
        with self.allowed(False):
            yield
        if self._allowed and self.signal:
            raise KeyboardInterrupt

    def _handle(self, number: int, _frame: FrameType | None) -> None:
        if self.signal is None:
            self.signal, self._first = signal.Signals(number), time.monotonic()
            self._on_first()
            if self._allowed:
                raise KeyboardInterrupt
        elif number == signal.SIGINT:
            if not self.shielded and time.monotonic() - self._first > _ECHO_SECONDS:
                raise KeyboardInterrupt
        elif self._allowed and not _unwinding():
            raise KeyboardInterrupt

    def _remind(self, over: threading.Event) -> None:
        """Python drops an exception that is raised in a finalizer, and the work would then go on."""
        while not over.wait(_REMIND_SECONDS):
            if self.signal and self._allowed:
                os.kill(os.getpid(), signal.SIGTERM)


def _unwinding() -> bool:
    """Whether the code that runs now is cleaning up after an interrupt."""
    error = sys.exception()
    while error and not isinstance(error, KeyboardInterrupt):
        error = error.__context__
    return error is not None
