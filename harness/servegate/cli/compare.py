"""Show what differs between two results or two cells, and what that did to accuracy and speed.

A may be a baseline file. With no B, each cell of A is compared with the baseline that it ran against.
With --best, rank any number of cells by one metric.
"""

import argparse
from pathlib import Path

from servegate.analysis.against_baseline import compare_with_baseline, with_file, with_kept_copies
from servegate.analysis.comparison import Side, compare, pair_up
from servegate.analysis.ranking import ranking
from servegate.analysis.sweep import entrants
from servegate.config.flags import add_results_flag
from servegate.errors import InputError
from servegate.record.store import RESULT
from servegate.text import escaped, nearest


def configure(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s [options] A [B]\n       %(prog)s [options] A [B [MORE ...]] --best METRIC"
    add = parser.add_argument
    add("before", metavar="A", help="a cell's folder, a results folder, a cell id, or a baseline file")
    # With nargs "?" or "*", argparse would refuse those that follow an option.
    add("after", metavar="B", help="the run in question: a folder or a cell id").required = False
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
    if args.more:
        raise InputError("compare takes two results, A and B; to rank any number, add --best METRIC")
    before = _locate(args.before, args.cell_results)
    after = None if args.after is None else _locate(args.after, args.cell_results)
    if not after or _is_baseline(before):
        found = _baselines(before, after)
        print("\n\n".join(compare_with_baseline(*pair, attempts=args.attempts) for pair in found))
        return 0
    if _is_baseline(after):
        raise InputError(f"{after}: a baseline file comes first, as in `servegate compare BASELINE RESULTS`")
    pairs, alone = pair_up(before, after)
    print("\n\n".join(compare(*pair, attempts=args.attempts) for pair in pairs))
    for side in alone:
        print(escaped(f"Not compared, as only one side has it: {side.result.cell} in {side.folder}"))
    return 0


def _is_baseline(path: Path) -> bool:
    return path.is_file() and path.suffix == ".json" and path.name != RESULT


def _baselines(first: Path, second: Path | None) -> list[tuple[Path, Side]]:
    if second:
        return with_file(first, second)
    if _is_baseline(first):
        raise InputError(f"{first}: give the results to compare with this baseline too")
    if not (found := with_kept_copies(first)):
        fix = "give a second result to compare with, or add --best METRIC to rank its cells"
        raise InputError(f"{first}: no cell there ran against a baseline; {fix}")
    return found


def _locate(name: str, results: Path) -> Path:
    for path in (Path(name), results / name):
        if path.exists():
            return path
    near = nearest(name, [file.parent.name for file in results.glob(f"*/{RESULT}")])
    fix = f"did you mean {near}?" if near else "run that cell first, or give --cell-results=DIR"
    raise InputError(f"{name}: no such folder, and no such cell in {results}; {fix}")
