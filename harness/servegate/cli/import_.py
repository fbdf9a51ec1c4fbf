"""Print catalog YAML for the cells in a file of ATOM, MAD, InferenceX or vLLM's recipes.

What could not be carried over is listed on standard error.

  servegate import vllm-recipes Kimi-K3.yaml --image vllm/vllm-openai-rocm:nightly > my_cells.yaml
  servegate import inferencex configs/amd-master.yaml > my_cells.yaml
  servegate import atom models_accuracy.json --backend atom --image rocm/atom-dev:latest > my_cells.yaml
"""

import argparse
import sys
from pathlib import Path

from servegate.backends.rules import rule_problems
from servegate.catalog.dump import to_yaml
from servegate.catalog.parallel import ENGINES
from servegate.errors import InputError
from servegate.importers.atom import import_atom
from servegate.importers.cells import ImportedCells, Target
from servegate.importers.inferencex import import_master
from servegate.importers.mad import import_mad
from servegate.importers.vllm_recipes import VRAM_GB, import_recipe
from servegate.text import counted, escaped

_OPTIONS = {
    "atom": ("backend", "image"),
    "mad": ("backend", "image"),
    "inferencex": ("recipes",),
    "vllm-recipes": ("image", "gpu", "variant"),
}
_REQUIRED = ("backend", "image")
"""By each project that takes them."""


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("project", choices=_OPTIONS, help="whose file it is")
    text = (
        "atom: an accuracy, perf or prefill/decode catalog, a workflow or its matrix; "
        "mad: a config or models.json; inferencex: a master file; vllm-recipes: a model's recipe"
    )
    parser.add_argument("file", type=Path, metavar="FILE", help=text)
    parser.add_argument("--backend", choices=ENGINES, help="atom, mad: the file's engine")
    parser.add_argument("--image", metavar="REF", help="atom, mad, vllm-recipes: the image for every cell")
    text = "inferencex: the folder that holds the recipes (default: the checkout around FILE)"
    parser.add_argument("--recipes", type=Path, metavar="DIR", help=text)
    text = "vllm-recipes: the node's GPUs (default: mi355x)"
    parser.add_argument("--gpu", type=str.lower, choices=VRAM_GB, help=text)
    parser.add_argument("--variant", metavar="NAME", help="vllm-recipes: another variant than `default`")


def run(args: argparse.Namespace) -> int:
    _check_options(args)
    imported = _imported(args)
    cells, refused = imported.cells(), imported.refused
    if not cells and len(refused) == 1:
        raise InputError(refused[0])
    broken = [
        escaped(f"{cell.id}: {'.'.join(problem.field)}: {problem.message}")
        for cell in cells
        for problem in rule_problems(cell)
    ]
    lists = {
        "Not carried over:": imported.notes(),
        "Left out:": refused,
        "To mend before these cells can run:": broken,
    }
    for heading, lines in lists.items():
        if lines:
            print(heading, *lines, sep="\n  ", file=sys.stderr)
    if not cells:
        raise InputError(escaped(f"{args.file}: none of its entries could be imported"))
    # A catalog is UTF-8, whatever the locale.
    sys.stdout.buffer.write(to_yaml(cells).encode())
    rest = f"; {len(refused)} left out" if refused else ""
    print(f"Imported {counted(len(cells), 'cell')}{rest}.", file=sys.stderr)
    return 0


def _check_options(args: argparse.Namespace) -> None:
    own = _OPTIONS[args.project]
    for name in dict.fromkeys(name for names in _OPTIONS.values() for name in names):
        given = getattr(args, name) is not None
        if given and name not in own:
            raise InputError(f"--{name} does not apply to {args.project}; remove it")
        if not given and name in own and name in _REQUIRED:
            raise InputError(f"--{name} is required for {args.project}; see `servegate import --help`")
    if args.image is not None and len(args.image.split()) != 1:
        raise InputError("--image: needs one image reference, such as rocm/atom-dev:latest")


def _imported(args: argparse.Namespace) -> ImportedCells:
    imported = ImportedCells()
    if args.project == "inferencex":
        import_master(args.file, imported, args.recipes)
    elif args.project == "vllm-recipes":
        import_recipe(
            args.file, imported, args.image.strip(), args.gpu or "mi355x", args.variant or "default"
        )
    else:
        read = import_atom if args.project == "atom" else import_mad
        read(args.file, imported, Target(args.backend, args.image.strip()))
    return imported
