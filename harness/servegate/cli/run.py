"""Run the shipped accuracy and perf tests on the named cells, from any folder.

  servegate run -m smoke
  servegate run -m "kimi_k3 and sglang and accuracy" --cell-set accuracy.gsm8k.limit=50

Any other option of pytest is passed on, such as -n 4, -x, --lf or --junitxml=FILE.
"""

import argparse
import os
import signal
import subprocess
import sys
from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path

from servegate import bundled
from servegate.cli import cells
from servegate.config import flags

PYTEST = (sys.executable, "-m", "pytest")


def configure(parser: argparse.ArgumentParser) -> None:
    cells.add_flags(parser)
    flags.add_place_flags(parser.add_argument)
    flags.add_run_flags(parser.add_argument)
    parser.set_defaults(rest=[])


def run(args: argparse.Namespace) -> int:
    # pytest cannot start with a standard stream closed, and a new descriptor takes the lowest free number.
    while (spare := os.open(os.devnull, os.O_RDWR)) <= 2:
        os.set_inheritable(spare, True)
    os.execv(sys.executable, shipped_tests(args.words))


def shipped_tests(arguments: Sequence[str]) -> list[str]:
    """With a config of their own, so that they are named and run alike in every folder."""
    settings = ["-c", str(bundled.PYTEST_INI), f"--rootdir={bundled.ROOT}"]
    cache = f"cache_dir={Path.cwd() / '.pytest_cache'}"
    return [*PYTEST, *settings, "-o", cache, *map(str, bundled.TESTS), *arguments]


def call(argv: Sequence[str]) -> int:
    """Signals are passed on, and pytest is given all the time that it needs to stop its servers."""
    with subprocess.Popen(argv) as process, ExitStack() as afterwards:
        for each in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
            earlier = signal.signal(each, lambda number, _: process.send_signal(number))
            afterwards.callback(signal.signal, each, earlier)
        status = process.wait()
    return status if status >= 0 else 2
