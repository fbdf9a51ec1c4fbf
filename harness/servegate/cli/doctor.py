"""Check this node as a run would, without loading a model.

With a selection it also checks those cells: fit, free VRAM, image, weights, disk and data. Each cell whose
image or program is here is rehearsed: the engine judges its flags, and loads its config and tokenizer.

  servegate doctor
  servegate doctor -m kimi_k3 --pull
"""

import argparse
import sys
from collections.abc import Iterable

from servegate.catalog.problem import printable
from servegate.cli import NOTHING_SELECTED, cells
from servegate.errors import InputError
from servegate.lifecycle import flags
from servegate.lifecycle.examination import cell_findings, node_findings, rehearsal_findings
from servegate.lifecycle.interrupts import Interrupts
from servegate.lifecycle.options import Options
from servegate.lifecycle.status import Display
from servegate.node.gpus import detect
from servegate.node.preflight import Finding
from servegate.reports.text import inert

_REHEARSAL_NEEDS = ("catalog", "image", "weights")


def configure(parser: argparse.ArgumentParser) -> None:
    cells.add_flags(parser)
    flags.add_place_flags(parser.add_argument)
    parser.add_argument(
        "--pull",
        action="store_true",
        help="first pull the cells' images, build overlays and install packages",
    )


def run(args: argparse.Namespace) -> int:
    options = Options.for_serving(args)
    selecting = bool(args.cell or args.markexpr)
    if args.pull and not selecting:
        raise InputError("--pull: say whose images to pull, with -m or --cell")
    chosen = cells.selected(args) if selecting else []
    if selecting and not chosen:
        return NOTHING_SELECTED
    source, display, interrupts = detect(options.site), Display(sys.stderr), Interrupts()
    print(f"this node ({options.site.file or 'no servegate.toml'})")
    failed = _show(node_findings(options, source))
    with interrupts.handled(), interrupts.allowed():
        for entry, cases in chosen:
            print(entry.id)
            own = _show(cell_findings(entry, cases, options, source))
            if not own.intersection(_REHEARSAL_NEEDS):
                own |= _show(rehearsal_findings(entry, options, source, display, interrupts, pull=args.pull))
            failed |= own
    return 1 if failed else 0


def _show(findings: Iterable[Finding]) -> set[str]:
    """Gives the checks that failed."""
    failed = set()
    for finding in findings:
        state = "note" if finding.note else "ok" if finding.ok else finding.verdict
        print(f"  {state:<8} {finding.check}: {inert(printable(finding.text))}", flush=True)
        if not finding.ok:
            failed.add(finding.check)
            if finding.advice:
                print(f"{'':<11}{finding.advice}")
    return failed
