"""Runs blocking work on a thread, so that the caller can go on checking the watchdog."""

import math
import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import TypeVar

from servegate import clock
from servegate.client.endpoint import Watch
from servegate.client.reply import RequestError

T = TypeVar("T")

_POLL = 0.2


def start_thread(work: Callable[[], T]) -> Future[T]:
    """A daemon thread, unlike an executor's, cannot hold up the exit after Ctrl-C."""
    future: Future[T] = Future()

    def run() -> None:
        try:
            future.set_result(work())
        except BaseException as error:  # noqa: BLE001 - raised again by `result`
            future.set_exception(error)

    threading.Thread(target=run, name="servegate-background", daemon=True).start()
    return future


def run_watched(watch: Watch, work: Callable[[], T], *, beat: bool = False, timeout: float = math.inf) -> T:
    """Gives what `work` gives, unless `watch` raises first. With `beat`, the time spent is not a stall."""
    deadline = clock.monotonic() + timeout
    done = threading.Event()
    future = start_thread(work)
    future.add_done_callback(lambda _: done.set())
    while True:
        if beat:
            watch.beat()
        watch.check()
        if clock.wait(done, _POLL):
            return future.result()
        if clock.monotonic() > deadline:
            raise RequestError(f"no answer within {timeout:g} s")
