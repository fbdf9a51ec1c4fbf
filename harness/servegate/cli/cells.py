"""The cells that a command's flags select."""

import argparse
import sys
from collections.abc import Iterable
from dataclasses import replace

from servegate.catalog.load import Catalog, Entry, catalog_files
from servegate.config import flags
from servegate.runner.selection import Chosen, catalog_for, choose, nothing_selected, require_one
from servegate.text import listed

_HOW_TO_SELECT = (
    "name a model or a tag with -m, or a cell with --cell; --cell-catalog=PATH adds your own cells"
)


def add_flags(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("which cells").add_argument
    flags.add_filter_flags(add)
    flags.add_selection_flags(add)


def catalog_of(args: argparse.Namespace, *, own: bool) -> Catalog:
    """With `own`, and catalogs but no selection, the shipped cells are left out."""
    catalog = catalog_for(args)
    if not own or args.cell or args.markexpr:
        return catalog
    files = set(catalog_files(args.cell_catalog))
    entries = {key: entry for key, entry in catalog.entries.items() if entry.file in files or entry.unread}
    return replace(catalog, entries=entries) if entries else catalog


def selected(
    args: argparse.Namespace, *, everything: bool = False, unread: bool = False, own: bool = False
) -> Chosen:
    """Empty only after saying why."""
    catalog = catalog_of(args, own=own)
    chosen = choose(catalog, args, everything=everything, unread=unread)
    ids = {entry.id for entry, _ in chosen}
    others = [str(entry.problems[0]) for entry in catalog.unread if entry.id not in ids]
    for line in [*catalog.ignored, *(others if chosen else [why_nothing(catalog, args)])]:
        print(f"servegate: {line}", file=sys.stderr)
    return chosen


def why_nothing(catalog: Catalog, args: argparse.Namespace) -> str:
    text = nothing_selected(catalog, args.markexpr)
    if "\n" in text:
        return text
    filters = " and ".join(
        f"{flag} {it!r}" for flag, it in (("-m", args.markexpr), ("-k", args.keyword)) if it
    )
    return f"{text}{f' by {filters}' if filters else ''}; {_HOW_TO_SELECT}"


def once_each(remarks: Iterable[tuple[str, str]]) -> list[str]:
    """From pairs of a cell's id and a text, one line for each text, with the cells that it is about."""
    about: dict[str, list[str]] = {}
    for cell_id, text in remarks:
        about.setdefault(text, []).append(cell_id)
    return [f"{listed(ids)}: {text}" for text, ids in about.items()]


def add_one_cell(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("id", metavar="CELL", help="a cell's id; `servegate plan` lists them")
    flags.add_definition_flags(parser.add_argument)
    parser.set_defaults(markexpr="", keyword="")


def the_cell(args: argparse.Namespace, command: str) -> Entry:
    args.cell = [args.id]
    entries = [entry for entry, _ in selected(args)]
    require_one(entries, command)
    return entries[0]
