"""Show what differs between two results or two cells, and what that did to accuracy and speed.

With --best, rank any number of cells by one metric.
"""

import argparse
from pathlib import Path

from servegate.analysis.comparison import compare, pair_up
from servegate.analysis.ranking import ranking
from servegate.analysis.sweep import entrants
from servegate.config.flags import add_results_flag
from servegate.errors import InputError
from servegate.record.store import RESULT
from servegate.text import escaped, nearest


def configure(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s [options] A B\n       %(prog)s [options] A [B [MORE ...]] --best METRIC"
    add = parser.add_argument
    add("before", metavar="A", help="a cell's folder, a results folder, or a cell id")
    # With nargs "?" or "*", argparse would refuse those that follow an option.
    add("after", metavar="B", help="the same, for the run in question").required = False
    add("more", nargs="+", default=[], metavar="MORE", help="others to rank").required = False
    add("--best", metavar="METRIC", help="rank the cells by this, such as output_tok_s or capacity")
    add_results_flag(add, "where cell ids are looked up")
    text = "take perf intervals from earlier runs that were set up the same"
    add("--attempts", action="store_true", help=text)


def run(args: argparse.Namespace) -> int:
    if args.best is not None:
        names = [name for name in (args.before, args.after, *args.more) if name is not None]
        cells, unread = entrants([_locate(name, args.cell_results) for name in names], attempts=args.attempts)
        print(ranking(cells, args.best, unread))
        return 0
    if args.after is None or args.more:
        raise InputError("compare takes two results, A and B; to rank any number, add --best METRIC")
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
