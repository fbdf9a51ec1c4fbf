"""Print catalog YAML for the cells in one of ATOM's or MAD's own files."""

import argparse
import sys
from pathlib import Path
from typing import get_args

from servegate.backends.rules import rule_problems
from servegate.catalog.dump import to_yaml
from servegate.errors import InputError
from servegate.importers.atom import import_atom
from servegate.importers.cells import EngineName, ImportedCells
from servegate.importers.mad import import_mad
from servegate.text import counted, escaped

IMPORTERS = {"atom": import_atom, "mad": import_mad}


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("project", choices=IMPORTERS, help="whose file it is")
    text = "ATOM: an accuracy catalog, a workflow or its matrix; MAD: a config or models.json"
    parser.add_argument("file", type=Path, metavar="FILE", help=text)
    parser.add_argument("--backend", required=True, choices=get_args(EngineName), help="the file's engine")
    parser.add_argument("--image", required=True, metavar="REF", help="the image for every cell")


def run(args: argparse.Namespace) -> int:
    if len(args.image.split()) != 1:
        raise InputError("--image: needs one image reference, such as rocm/atom-dev:latest")
    imported = ImportedCells(args.backend, args.image.strip())
    IMPORTERS[args.project](args.file, imported)
    cells = imported.cells()
    broken = [
        escaped(f"{cell.id}: {'.'.join(problem.field)}: {problem.message}")
        for cell in cells
        for problem in rule_problems(cell)
    ]
    lists = {"Not carried over:": imported.notes(), "To mend before these cells can run:": broken}
    for heading, lines in lists.items():
        if lines:
            print(heading, *lines, sep="\n  ", file=sys.stderr)
    if not cells:
        raise InputError(escaped(f"{args.file}: none of its entries could be imported"))
    # A catalog is UTF-8, whatever the locale.
    sys.stdout.buffer.write(to_yaml(cells).encode())
    print(f"Imported {counted(len(cells), 'cell')}.", file=sys.stderr)
    return 0
