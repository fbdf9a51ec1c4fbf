"""Run the shipped accuracy and perf tests on the named cells, from any folder.

  servegate run -m smoke
  servegate run -m "kimi_k3 and sglang and accuracy" --cell-set accuracy.gsm8k.limit=50

Any other option of pytest is passed on, such as -n 4, -x, --lf or --junitxml=FILE.
"""

import argparse
import os
import sys

from servegate.cli import cells
from servegate.cli.pytest_process import shipped_tests
from servegate.lifecycle import flags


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
