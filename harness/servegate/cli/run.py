"""Start each selected cell's server, run its accuracy and performance tests, and stop it.

Only the cells that -m or --cell names are run.

  servegate run -m smoke
  servegate run -m my_model --cell-catalog=my_cells.yaml
  servegate run -m "kimi_k3 and sglang and accuracy" --cell-set accuracy.gsm8k.limit=50
  servegate run -m kimi_k3 --own-tests=tests

Any other option of pytest is passed on, such as -n 4, -x, --lf or --junitxml=FILE.
"""

import argparse
import os
import re
import signal
import subprocess
import sys
from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path

from servegate import bundled
from servegate.cli import cells
from servegate.config import flags
from servegate.errors import InputError
from servegate.text import shown

PYTEST = (sys.executable, "-m", "pytest")
OWN_TESTS = "--own-tests"


def configure(parser: argparse.ArgumentParser) -> None:
    add_test_flags(parser)
    parser.set_defaults(rest=[])


def add_test_flags(parser: argparse.ArgumentParser) -> None:
    cells.add_flags(parser)
    add = parser.add_argument_group("how they are run").add_argument
    flags.add_place_flags(add)
    flags.add_run_flags(add)
    _add_own_tests_flag(add)


def _add_own_tests_flag(add: flags.Add) -> None:
    text = "also run your own tests, under your pytest settings: a folder, a file or FILE::TEST; repeatable"
    add(OWN_TESTS, metavar="PATH", type=own_path, action="append", default=[], help=text)


def own_path(text: str) -> str:
    """Relative, as a matrix is planned in one workspace and run in another."""
    file, *test = text.partition("::")
    if not os.path.exists(file := os.path.expanduser(file)):  # noqa: PTH110, PTH111 - these do not raise
        raise argparse.ArgumentTypeError(f"{file!r}: no such file or folder; give the path of your tests")
    return "".join([shown(Path(file)), *test])


def refuse_catalog(word: str) -> None:
    """`check` and `pin` take a catalog as a bare path, where pytest would look in it for tests."""
    if re.fullmatch(r"[^-].*\.ya?ml", word, re.IGNORECASE):
        raise InputError(f"a bare path is taken for tests here; for a catalog, write --cell-catalog={word}")


def run(args: argparse.Namespace) -> int:
    # A later word may be the value of another plugin's option.
    refuse_catalog(next(iter(args.words), ""))
    # pytest cannot start with a standard stream closed, and a new descriptor takes the lowest free number.
    while (spare := os.open(os.devnull, os.O_RDWR)) <= 2:
        os.set_inheritable(spare, True)
    ours = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
    _add_own_tests_flag(ours.add_argument)
    words = ours.parse_known_args(args.words)[1]
    os.execv(
        sys.executable, with_own_tests(args.own_tests, words) if args.own_tests else shipped_tests(words)
    )


def with_own_tests(paths: Sequence[str], arguments: Sequence[str]) -> list[str]:
    """Those and the shipped ones. A -m or -k in the user's settings would not select what was planned."""
    paths = [f"./{path}" if path.startswith(("-", "@")) else path for path in paths]
    return [*PYTEST, *paths, "--cell-shipped", "-m", "", "-k", "", *arguments]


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
