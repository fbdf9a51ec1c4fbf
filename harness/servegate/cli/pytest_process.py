"""Starts pytest for the commands that run tests."""

import signal
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path

from servegate import bundled

PYTEST = (sys.executable, "-m", "pytest")


def shipped_tests(arguments: Sequence[str]) -> list[str]:
    """With a config of their own, so that they are named and run alike in every folder."""
    settings = ["-c", str(bundled.PYTEST_INI), f"--rootdir={bundled.ROOT}"]
    cache = f"cache_dir={Path.cwd() / '.pytest_cache'}"
    return [*PYTEST, *settings, "-o", cache, *map(str, bundled.TESTS), *arguments]


def call(argv: Sequence[str]) -> int:
    """Signals are passed on, and pytest is given all the time that it needs to stop its servers."""
    with subprocess.Popen(argv) as process:
        signals = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)
        earlier = [signal.signal(each, lambda number, _: process.send_signal(number)) for each in signals]
        try:
            status = process.wait()
        finally:
            for number, handler in zip(signals, earlier, strict=True):
                signal.signal(number, handler)
    return status if status >= 0 else 2
