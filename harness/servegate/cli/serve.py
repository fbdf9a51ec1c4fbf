"""Start a cell's server and leave it up. Its URL is printed.

It keeps its GPUs and ports until its time is up, or until `servegate clean --kept`.

  servegate serve kimi_k3-vllm --minutes 30
"""

import argparse
import sys
from dataclasses import replace

from servegate.cli import INTERRUPTED, cells
from servegate.config import flags
from servegate.config.options import Options
from servegate.errors import InputError
from servegate.gates.base import Case
from servegate.progress import Display
from servegate.record.result import OWN, Outcome
from servegate.reports.failure import explain
from servegate.runner.interrupts import Interrupts
from servegate.runner.run import CellRun


def configure(parser: argparse.ArgumentParser) -> None:
    cells.add_one_cell(parser)
    flags.add_place_flags(parser.add_argument)
    text = "how long it stays up; default: node.keep in servegate.toml, or else an hour"
    parser.add_argument("--minutes", type=float, help=text)


def run(args: argparse.Namespace) -> int:
    if args.minutes is not None and not 0 < args.minutes < float("inf"):
        raise InputError("--minutes: give a number above 0")
    entry, options = cells.the_cell(args, "serve"), Options.for_serving(args)
    options = replace(options, keep=args.minutes * 60 if args.minutes else options.site.node.keep)
    interrupts = Interrupts()
    cell_run = CellRun(entry, [], options, display=Display(sys.stderr), interrupts=interrupts)
    with interrupts.handled():
        try:
            served = cell_run.serve(Case(OWN, "serve"))
        finally:
            cell_run.close()
    if isinstance(served, Outcome):
        print(explain(cell_run.recorder.result, served, cell_run.recorder.folder), file=sys.stderr)
    elif cell_run.kept:
        print(served.endpoint.url)
        return 0
    else:
        print("servegate: the server came up, but has ended since", file=sys.stderr)
    return INTERRUPTED if interrupts.signal else 1
