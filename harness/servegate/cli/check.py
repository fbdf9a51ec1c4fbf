"""Validate cells and hold them to the rules, with no GPU, daemon or network.

With no selection it checks the whole catalog.

  servegate check
  servegate check my_cells/
"""

import argparse
import sys
from pathlib import Path

from servegate.catalog.checks import warnings
from servegate.catalog.load import Entry, catalog_files
from servegate.catalog.names import is_pinned
from servegate.cli import NOTHING_SELECTED, cells
from servegate.config.site import Site, load_site
from servegate.diagnosis.signatures import load_signatures
from servegate.gates.base import cases_of
from servegate.runner.preflight import offline_faults
from servegate.runner.selection import catalog_for, choose, nothing_selected, problems_of
from servegate.runtimes.base import runtime_for


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("paths", nargs="*", type=Path, metavar="PATH", help="the same as --cell-catalog")
    cells.add_flags(parser)


def run(args: argparse.Namespace) -> int:
    load_signatures(site := load_site())
    args.cell_catalog = [*args.cell_catalog, *args.paths]
    catalog = catalog_for(args)
    for problem in catalog.ignored:
        print(f"warning: {problem}")
    entries = [entry for entry, _ in choose(catalog, args, everything=True, unread=True)]
    if not entries:
        print(f"servegate: {nothing_selected(catalog, args.markexpr)}", file=sys.stderr)
        return NOTHING_SELECTED
    errors = {entry.id: _errors(entry, site) for entry in entries}
    # Cells that extend a broken one share its problem.
    for line in dict.fromkeys(line for each in errors.values() for line in each):
        print(line)
    own = set(catalog_files(args.cell_catalog))
    if own and not (args.cell or args.markexpr):
        # The shipped cells are checked too, but counted only where they are broken.
        entries = [entry for entry in entries if entry.file in own or errors[entry.id]]
    sound = [entry.cell for entry in entries if entry.cell and not errors[entry.id]]
    for cell in sound:
        for warning in (*warnings(cell), *runtime_for(cell, None, site).warnings()):
            print(f"warning: {cell.id}: {warning}")
        if not cases_of(cell):
            print(f"note: {cell.id} has no task, workload or quick check, so only your own tests run on it")
    if floating := [cell for cell in sound if cell.image and not is_pinned(cell.image)]:
        print(f"note: {len(floating)} of the cells name an image by tag alone; `servegate pin` adds digests")
    broken = [cell for cell, lines in errors.items() if lines]
    tally = f"{len(sound)} of {len(entries)} cells are valid"
    print(f"{tally}; broken: {', '.join(broken)}" if broken else tally)
    return 1 if broken else 0


def _errors(entry: Entry, site: Site) -> list[str]:
    if (problems := problems_of(entry)) or entry.cell is None:
        return list(map(str, problems))
    return [str(entry.problem((), f"{f.cause}. {f.advice}")) for f in offline_faults(entry.cell, site)]
