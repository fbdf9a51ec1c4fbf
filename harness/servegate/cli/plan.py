"""Show what a selection would run: cells, tests, downloads, a rough duration and the exact commands.

It needs no GPU, daemon or network. With no selection it shows the whole catalog.

  servegate plan -m kimi_k3
  servegate plan --cell=kimi_k3-atom --format commands
"""

import argparse
import json
import sys
from collections.abc import Sequence

from servegate.catalog.site import load_site
from servegate.cli import NOTHING_SELECTED, cells
from servegate.lifecycle import flags
from servegate.lifecycle.planning import Plan, plan
from servegate.lifecycle.selection import problems_of
from servegate.node.gpus import detect
from servegate.reports.plan import overview

_COMMANDS_SHOWN = 8
"""For more cells than this, the table stands alone."""


def configure(parser: argparse.ArgumentParser) -> None:
    cells.add_flags(parser)
    flags.add_place_flags(parser.add_argument)
    parser.add_argument(
        "--format", choices=("table", "commands", "json"), default="table", help="default: table"
    )


def run(args: argparse.Namespace) -> int:
    chosen = cells.selected(args, everything=True)
    if not chosen:
        return NOTHING_SELECTED
    site = load_site()
    source = detect(site)
    plans = []
    for entry, cases in chosen:
        problems = problems_of(entry)
        for problem in problems:
            print(f"servegate: {entry.id}: {problem}", file=sys.stderr)
        if entry.cell and not problems:
            plans.append(plan(entry.cell, cases, site, source, args.cell_runtime))
    print({"table": _table, "commands": _commands, "json": _json}[args.format](plans))
    return 0 if len(plans) == len(chosen) else 1


def _table(plans: Sequence[Plan]) -> str:
    return f"{overview(plans)}\n\n{_commands(plans)}" if len(plans) <= _COMMANDS_SHOWN else overview(plans)


def _commands(plans: Sequence[Plan]) -> str:
    return "\n\n".join(f"# {each.setup.cell.id}\n{each.setup.shell()}" for each in plans)


def _json(plans: Sequence[Plan]) -> str:
    launches = ((each.setup.cell, each.setup.launch) for each in plans)
    listed = [
        {"id": cell.id, "image": cell.image, "argv": it.argv, "env": dict(it.env)} for cell, it in launches
    ]
    return json.dumps(listed, indent=1)
