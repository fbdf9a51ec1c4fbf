"""Check this node as a run would, without starting anything.

With a selection it also checks those cells: fit, free VRAM, image, weights, disk and data.

  servegate doctor
  servegate doctor -m kimi_k3
"""

import argparse
from collections.abc import Iterable

from servegate.cli import NOTHING_SELECTED, cells
from servegate.lifecycle import flags
from servegate.lifecycle.examination import cell_findings, node_findings
from servegate.lifecycle.options import Options
from servegate.node.gpus import detect
from servegate.node.preflight import Finding


def configure(parser: argparse.ArgumentParser) -> None:
    cells.add_flags(parser)
    flags.add_place_flags(parser.add_argument)


def run(args: argparse.Namespace) -> int:
    options = Options.for_serving(args)
    selecting = bool(args.cell or args.markexpr)
    chosen = cells.selected(args) if selecting else []
    if selecting and not chosen:
        return NOTHING_SELECTED
    source = detect(options.site)
    sound = [_show(f"this node ({options.site.file or 'no servegate.toml'})", node_findings(options, source))]
    sound += [_show(entry.id, cell_findings(entry, cases, options, source)) for entry, cases in chosen]
    return 0 if all(sound) else 1


def _show(heading: str, findings: Iterable[Finding]) -> bool:
    print(heading)
    sound = True
    for finding in findings:
        print(f"  {'ok' if finding.ok else finding.verdict:<8} {finding.check}: {finding.text}", flush=True)
        if not finding.ok and finding.advice:
            print(f"{'':<11}{finding.advice}")
        sound &= finding.ok
    return sound
