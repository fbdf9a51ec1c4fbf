"""The cells that a command's flags select."""

import argparse
import sys

from servegate.catalog.load import Entry
from servegate.config import flags
from servegate.runner.selection import Chosen, catalog_for, choose, nothing_selected, require_one


def add_flags(parser: argparse.ArgumentParser) -> None:
    flags.add_filter_flags(parser.add_argument)
    flags.add_selection_flags(parser.add_argument)


def selected(args: argparse.Namespace, *, everything: bool = False, unread: bool = False) -> Chosen:
    """Empty only after saying why."""
    catalog = catalog_for(args)
    chosen = choose(catalog, args, everything=everything, unread=unread)
    ids = {entry.id for entry, _ in chosen}
    others = [str(entry.problems[0]) for entry in catalog.unread if entry.id not in ids]
    for line in [*catalog.ignored, *(others if chosen else [nothing_selected(catalog, args.markexpr)])]:
        print(f"servegate: {line}", file=sys.stderr)
    return chosen


def add_one_cell(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("id", metavar="CELL", help="a cell's id; `servegate plan` lists them")
    flags.add_definition_flags(parser.add_argument)
    parser.set_defaults(markexpr="", keyword="")


def the_cell(args: argparse.Namespace, command: str) -> Entry:
    args.cell = [args.id]
    entries = [entry for entry, _ in selected(args)]
    require_one(entries, command)
    return entries[0]
