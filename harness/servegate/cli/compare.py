"""Show what differs between two results or two cells, and what that did to accuracy and speed."""

import argparse
from pathlib import Path

from servegate.analysis.comparison import compare, pair_up
from servegate.config.flags import add_results_flag
from servegate.errors import InputError
from servegate.record.store import RESULT
from servegate.text import escaped, nearest


def configure(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("before", metavar="A", help="a cell's folder, a results folder, or a cell id")
    add("after", metavar="B", help="the same, for the run in question")
    add_results_flag(add, "where cell ids are looked up")
    text = "take perf intervals from earlier runs that were set up the same"
    add("--attempts", action="store_true", help=text)


def run(args: argparse.Namespace) -> int:
    pairs, alone = pair_up(*(_locate(name, args.cell_results) for name in (args.before, args.after)))
    print("\n\n".join(compare(*pair, attempts=args.attempts) for pair in pairs))
    for side in alone:
        print(escaped(f"Not compared, as only one side has it: {side.result.cell} in {side.folder}"))
    return 0


def _locate(name: str, results: Path) -> Path:
    for path in (Path(name), results / name):
        if path.exists():
            return path
    near = nearest(name, [file.parent.name for file in results.glob(f"*/{RESULT}")])
    fix = f"did you mean {near}?" if near else "run that cell first, or give --cell-results=DIR"
    raise InputError(f"{name}: no such folder, and no such cell in {results}; {fix}")
