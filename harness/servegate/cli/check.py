"""Find mistakes in cells: keys, values, flags and files. It needs no GPU, Docker or network.

With no selection it checks all cells in the given files, or else all that ship with servegate.

  servegate check my_cells/
  servegate check -m kimi_k3
"""

import argparse
import shlex
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path

from servegate.catalog.cell import Cell
from servegate.catalog.checks import warnings
from servegate.catalog.load import Entry, catalog_files
from servegate.catalog.names import is_pinned
from servegate.catalog.tree import place_of
from servegate.cli import NOTHING_SELECTED, cells
from servegate.config.site import Site, load_site
from servegate.diagnosis.signatures import load_signatures
from servegate.gates.base import cases_of
from servegate.runner.preflight import offline_faults
from servegate.runner.selection import choose, problems_of
from servegate.runtimes.base import runtime_for
from servegate.text import escaped, listed


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("paths", nargs="*", type=Path, metavar="PATH", help="a catalog file or folder")
    cells.add_flags(parser)


def run(args: argparse.Namespace) -> int:
    load_signatures(site := load_site())
    args.cell_catalog = [*args.cell_catalog, *args.paths]
    catalog = cells.catalog_of(args, own=True)
    for problem in catalog.ignored:
        print(f"warning: {problem}")
    entries = [entry for entry, _ in choose(catalog, args, everything=True, unread=True)]
    if not entries:
        print(f"servegate: {cells.why_nothing(catalog, args)}", file=sys.stderr)
        return NOTHING_SELECTED
    errors = {entry.id: _errors(entry, site) for entry in entries}
    # Cells that extend a broken one share its problem.
    for line in dict.fromkeys(line for each in errors.values() for line in each):
        print(line)
    broken = [cell for cell, lines in errors.items() if lines]
    sound = [entry for entry in entries if not errors[entry.id]]
    for line in (*_remarks([entry.cell for entry in sound if entry.cell], site), *_unpinned(sound, args)):
        print(line)
    noun = "shipped cells" if all(entry.is_shipped for entry in entries) else "cells"
    tally = f"{len(sound)} of {len(entries)} {noun} are valid"
    print(f"{tally}; broken: {', '.join(broken)}" if broken else tally)
    if not (args.cell_catalog or args.cell or args.markexpr):
        print("To check cells of your own, give their file or folder: servegate check PATH")
    return 1 if broken else 0


def _remarks(sound: Sequence[Cell], site: Site) -> Iterator[str]:
    found = (
        (it.id, text) for it in sound for text in (*warnings(it), *runtime_for(it, None, site).warnings())
    )
    yield from (f"warning: {line}" for line in cells.once_each(found))
    if idle := listed(cell.id for cell in sound if not cases_of(cell)):
        yield f"note: only your own tests would run on {idle}; add `accuracy`, `perf` or `quick_check: true`"


def _unpinned(sound: Sequence[Entry], args: argparse.Namespace) -> Iterator[str]:
    """Only the images that are written in the user's files, as `pin` can change no others, nor a pipe."""
    own = set(filter(Path.is_file, catalog_files(args.cell_catalog)))
    written = (entry.cell for entry in sound if place_of(entry.tree, ("image",)).file in own)
    if images := listed(cell.image for cell in written if cell and cell.image and not is_pinned(cell.image)):
        command = shlex.join(["servegate", "pin", *map(str, args.cell_catalog)])
        yield escaped(f"note: a tag can move to another image; `{command}` adds a digest to {images}")


def _errors(entry: Entry, site: Site) -> list[str]:
    if (problems := problems_of(entry)) or entry.cell is None:
        return list(map(str, problems))
    return [str(entry.problem((), f"{f.cause}. {f.advice}")) for f in offline_faults(entry.cell, site)]
