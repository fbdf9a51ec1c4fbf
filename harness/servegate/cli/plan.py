"""Show what a selection would run: cells, tests, downloads, a rough duration and the exact commands.

It needs no GPU, daemon or network. With no selection it shows the whole catalog.

  servegate plan -m kimi_k3
  servegate plan --cell=kimi_k3-atom --format commands
  servegate plan --changed-since origin/main --cell-canary --format github
"""

import argparse
import glob
import json
import shlex
from collections.abc import Iterator, Mapping, Sequence

from servegate import registry
from servegate.backends.disaggregation import Disaggregation
from servegate.backends.launch import Launch
from servegate.catalog.cell import Cell
from servegate.catalog.checks import warnings
from servegate.catalog.load import Entry
from servegate.catalog.names import filter_markers, is_pinned, positive_names
from servegate.cli import NOTHING_SELECTED, cells, own_tests, remark
from servegate.cli.changed_since import changed
from servegate.cli.run import OWN_TESTS, add_own_tests_flag, own_path
from servegate.config import flags
from servegate.config.options import forced_runtime
from servegate.config.site import load_site
from servegate.errors import InputError
from servegate.gates.base import cases_of
from servegate.node.preflight import detect
from servegate.record.verdict import FaultError
from servegate.registry import backend_for
from servegate.runner.planning import Plan, plan
from servegate.runner.repro import shell
from servegate.runner.selection import Chosen, catalog_for, problems_of
from servegate.slurm.request import JobRequest, requests
from servegate.text import counted, escaped, inert_json, inert_shell

_COMMANDS_SHOWN = 8
"""For more cells than this, the table stands alone."""
_MATRIX_JOBS = 256
"""GitHub's limit."""


def add_flags(parser: argparse.ArgumentParser) -> None:
    """Those of `run` too, so that one selection serves plan, run and submit."""
    cells.add_flags(parser)
    flags.add_place_flags(parser.add_argument)
    flags.add_run_flags(parser.add_argument)
    text = "only the cells whose definition or overlay differs from git's REF"
    parser.add_argument("--changed-since", metavar="REF", help=text)
    add_own_tests_flag(parser)
    parser.add_argument("paths", nargs="*", type=own_path, metavar="PATH", help=f"the same as {OWN_TESTS}")


def configure(parser: argparse.ArgumentParser) -> None:
    add_flags(parser)
    formats = ("table", "commands", "json", "github")
    parser.add_argument("--format", choices=formats, default="table", help="default: table")


def selected(args: argparse.Namespace, *, everything: bool) -> Chosen | None:
    """None where nothing is selected, and empty where none of the selected cells has changed."""
    args.own_tests, args.own_words = [*args.own_tests, *args.paths], {}
    if args.changed_since is not None or (args.own_tests and everything and not args.markexpr):
        _name_the_catalog(args)
    if args.own_tests:
        chosen = own_tests.selected(args)
    else:
        chosen = cells.selected(args, everything=everything, unread=not args.cell_alone)
    if not chosen:
        return None
    args.cell_alone |= any(entry.unread for entry, _ in chosen)
    if args.cell_test and not args.own_tests:
        chosen = [
            (entry, [case for case in cases if case.test in args.cell_test or entry.unread])
            for entry, cases in chosen
        ]
    if args.changed_since is not None and not (chosen := changed(chosen, args, args.changed_since)):
        remark(f"no selected cell has changed since {args.changed_since}")
    return chosen


def with_tests(chosen: Chosen) -> Chosen:
    """A job would find nothing to do for the others."""
    for entry, cases in chosen:
        if not cases and not cases_of(entry.cell):
            remark(f"{entry.id} has no shipped test; a job runs yours only with {OWN_TESTS}=PATH")
    return [(entry, cases) for entry, cases in chosen if cases]


def _name_the_catalog(args: argparse.Namespace) -> None:
    """Where no cell is named, all are, so that -m only filters. Agentic cells stay opt-in."""
    names = positive_names(args.markexpr)
    if not args.cell and names <= filter_markers():
        entries = catalog_for(args).entries.values()
        args.cell = [glob.escape(entry.id) for entry in entries if not entry.agentic or "agentic" in names]


def run(args: argparse.Namespace) -> int:
    if args.format == "github" and not args.markexpr:
        _name_the_catalog(args)
    chosen = selected(args, everything=True)
    if chosen is None:
        return NOTHING_SELECTED
    site, forced = load_site(), forced_runtime(args)
    for entry, _ in chosen:
        for problem in problems_of(entry):
            remark(f"{entry.id}: {problem}")
        for warning in warnings(entry.cell) if entry.cell else ():
            remark(f"warning: {entry.id}: {warning}")
    if args.format == "github":
        if not (chosen := with_tests(chosen)) and args.changed_since is None:
            return NOTHING_SELECTED
        print(_matrix(requests(chosen, args, site), {entry.id: entry for entry, _ in chosen}))
        return int(any(entry.unread for entry, _ in chosen))
    asked = requests(chosen, args, site)
    by_id = {entry.id: (entry, cases) for entry, cases in chosen}
    ordered = [by_id[each.cell] for each in asked]
    source = detect(site)
    plans = []
    for entry, cases in ordered:
        try:
            plans += (
                [plan(entry.cell, cases, site, source, forced)]
                if entry.cell and not problems_of(entry)
                else []
            )
        except FaultError as error:
            remark(f"{entry.id}: {error}. {error.fault.advice}")
    if plans or args.format == "json":
        print({"table": _table, "commands": _commands, "json": _json}[args.format](plans))
    if asked and asked[0].canary:
        remark(f"the canary is {asked[0].cell}")
    return 0 if len(plans) == len(chosen) else 1


def _matrix(asked: Sequence[JobRequest], entries: Mapping[str, Entry]) -> str:
    """A broken cell stays in, so that its own job goes red and the others run."""
    if len(asked) > _MATRIX_JOBS:
        raise InputError(
            f"{len(asked)} cells are selected, and a GitHub matrix holds {_MATRIX_JOBS}; "
            "narrow the selection, or give it all to one `servegate submit`"
        )
    return inert_json(json.dumps({"include": [_row(each, entries[each.cell]) for each in asked]}))


def _row(request: JobRequest, entry: Entry) -> dict[str, object]:
    return request.model_dump(exclude={"stop_seconds", *["nodes"] * (request.nodes == 1)}) | {
        "args": shlex.join(request.args),
        "arch": entry.cell.gpus.arch if entry.cell else (),
        "tags": entry.tags,
    }


def _table(plans: Sequence[Plan]) -> str:
    downloads = {repo: size for each in plans for repo, size in each.downloads.items()}
    unknown = sum(size is None for size in downloads.values())
    sizes = [f"{known:,.4g} GB"] if (known := sum(filter(None, downloads.values()))) else []
    sizes += [f"{counted(unknown, 'checkpoint')} of unknown size"] if unknown else []
    total = (
        f"{counted(len(plans), 'server start')}, {counted(sum(len(each.cases) for each in plans), 'test')}; "
        f"weights to download: {' and '.join(sizes) or 'none'}; "
        f"roughly {_duration(sum(each.seconds for each in plans))} on one node, without downloads"
    )
    commands = [_commands(plans)] if len(plans) <= _COMMANDS_SHOWN else []
    return "\n\n".join([*("\n".join(map(escaped, _plan_lines(each))) for each in plans), total, *commands])


def _plan_lines(plan: Plan) -> Iterator[str]:
    cell = plan.config.cell
    gpus = f"{cell.gpus.count} x {' or '.join(cell.gpus.arch) or 'GPU'}" if cell.gpus.count else "no GPU"
    yield f"{cell.id}: {cell.backend}, {gpus}, roughly {_duration(plan.seconds)}"
    yield f"  markers  {' '.join(cell.markers)}"
    if cell.note:
        yield f"  note     {' '.join(cell.note.split())}"
    revision = cell.model.revision or ("(unpinned)" if plan.config.weights else "")
    yield f"  model    {cell.model.repo} {revision}".rstrip()
    if plan.runtime.isolated and cell.image:
        overlay = f", with the overlay {cell.overlay.dockerfile}" if cell.overlay else ""
        yield f"  image    {cell.image}{'' if is_pinned(cell.image) else ' (unpinned)'}{overlay}"
    yield from _role_lines(plan)
    if cell.offload and (allocation := plan.offload):
        yield f"  offload  {allocation.tier}, {allocation.allocated_gb:,.0f} GB on this node"
    if forced := plan.launch.forced_acceptance:
        yield f"  forced   acceptance length {forced:g}"
    yield from (f"  own      {case.test}" for case in plan.cases if not case.gate)
    for gate in registry.gates().values():
        if cases := [case for case in plan.cases if case.gate is gate]:
            yield from (f"  {line}" for line in gate.describe(cell, cases))


def _role_lines(plan: Plan) -> Iterator[str]:
    cell, backend = plan.config.cell, backend_for(plan.config.cell)
    if not (cell.roles and isinstance(backend, Disaggregation)):
        return
    for name, role in cell.roles.of_workers.items():
        each = f" with {counted(role.gpus.count, 'GPU')}" if role.gpus.count else ""
        yield f"  {name:<8} {counted(role.workers, 'worker')}{each}"
    image = f", in {cell.roles.router.image}" if cell.roles.router.image and plan.runtime.isolated else ""
    yield f"  router   KV moves over {backend.transport(cell)}{image}"
    if nodes := sorted({each.node for each in plan.placed if each.node}):
        held = (", ".join(each.member.name for each in plan.placed if each.node == node) for node in nodes)
        yield f"  nodes    {len(nodes)}, through Slurm: {'; '.join(held)}"


def _duration(seconds: float) -> str:
    return f"{seconds / 3600:.1f} h" if seconds >= 5400 else f"{seconds / 60:.0f} min"


def _commands(plans: Sequence[Plan]) -> str:
    return "\n\n".join(
        f"# {each.config.cell.id}\n{inert_shell(shell(each.config.cell, each.placed))}" for each in plans
    )


def _json(plans: Sequence[Plan]) -> str:
    def command(cell: Cell, launch: Launch) -> dict[str, object]:
        return {"image": cell.image, "argv": launch.argv, "env": dict(launch.env)}

    listed = []
    for each in plans:
        cell = each.config.cell
        processes = [
            {
                "name": it.member.name,
                "role": it.member.role,
                "node": it.node,
                "gpus": it.member.cell.gpus.count,
            }
            | command(it.member.cell, it.launch)
            for it in each.placed
        ]
        listed.append(
            {"id": cell.id, **command(cell, each.launch), **({"processes": processes} if cell.roles else {})}
        )
    return inert_json(json.dumps(listed, indent=1))
