"""Store runs as the baseline that later runs are gated on."""

import argparse
import sys
from pathlib import Path

from servegate.analysis.baseline_update import add_results
from servegate.config.options import baselines_to_write
from servegate.config.site import load_site
from servegate.record.store import find_results
from servegate.secrets import secret_values
from servegate.text import counted, escaped


def configure(parser: argparse.ArgumentParser) -> None:
    actions = parser.add_subparsers(dest="action", required=True)
    add = actions.add_parser("add", help="add the valid measurements of one run or several").add_argument
    add("results", nargs="+", type=Path, metavar="RESULTS", help="results folders, or cells' folders")
    add("--to", type=Path, metavar="DIR", help="default: the project's fixtures/baselines")
    add("--attempts", action="store_true", help="also take the earlier runs under attempts/")
    add("--allow-regressed", action="store_true", help="also take measurements that regressed")
    add("--replace", action="store_true", help="drop the stored runs of each test that is added")


def run(args: argparse.Namespace) -> int:
    folders = find_results(args.results, attempts=args.attempts)
    update = add_results(
        folders,
        args.to or baselines_to_write(),
        replace=args.replace,
        allow_regressed=args.allow_regressed,
        secrets=secret_values(load_site()),
    )
    for heading, lines in (("added", update.added), ("left out", update.left_out), ("wrote", update.written)):
        for line in lines:
            print(escaped(f"{heading} {line}"))
    if earlier := len(find_results(args.results, attempts=True)) - len(folders):
        print(f"left out {counted(earlier, 'earlier run')} under attempts/; give --attempts to add those too")
    if not update.added:
        print("Nothing was added.", file=sys.stderr)
    return 0 if update.added else 1
