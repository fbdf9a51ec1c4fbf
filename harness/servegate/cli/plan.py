"""Show what a selection would run: cells, tests, downloads, a rough duration and the exact commands.

It needs no GPU, Docker or network. With no selection it shows all cells of --cell-catalog, or else all that
ship with servegate; the formats json and github, and --changed-since, then take both.

  servegate plan --cell-catalog=my_cells.yaml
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
from servegate.cli.run import OWN_TESTS, add_test_flags, own_path, refuse_catalog
from servegate.config.options import forced_runtime
from servegate.config.site import load_site
from servegate.errors import InputError
from servegate.gates.base import cases_of
from servegate.node.preflight import detect
from servegate.record.verdict import FaultError
from servegate.registry import backend_for
from servegate.runner.planning import Plan, plan
from servegate.runner.repro import shell
from servegate.runner.selection import Chosen, problems_of
from servegate.secrets import MASK, mask_urls
from servegate.slurm.request import JobRequest, requests
from servegate.text import counted, escaped, inert_json, inert_shell, listed

_COMMANDS_SHOWN = 8
"""For more cells than this, the table stands alone."""
_MATRIX_JOBS = 256
"""GitHub's limit."""


def add_flags(parser: argparse.ArgumentParser) -> None:
    """Those of `run` too, so that one selection serves plan, run and submit."""
    add_test_flags(parser)
    text = "only the cells that have changed since the git commit or branch REF"
    parser.add_argument("--changed-since", metavar="REF", help=text)
    parser.add_argument(
        "paths", nargs="*", type=_tests_path, metavar="PATH", help=f"your tests, as {OWN_TESTS}"
    )


def _tests_path(text: str) -> str:
    refuse_catalog(text)
    return own_path(text)


def configure(parser: argparse.ArgumentParser) -> None:
    add_flags(parser)
    formats = ("table", "commands", "json", "github")
    text = "commands is a shell script, and github a matrix for GitHub Actions; default: table"
    parser.add_argument("--format", choices=formats, default="table", help=text)


def selected(args: argparse.Namespace, *, everything: bool, own: bool = False) -> Chosen | None:
    """None where nothing is selected, and empty where none of the selected cells has changed."""
    args.own_tests, args.own_words = [*args.own_tests, *args.paths], {}
    if args.changed_since is not None or (args.own_tests and everything and not args.markexpr):
        _name_the_catalog(args, own=own)
    if args.own_tests:
        chosen = own_tests.selected(args)
    else:
        chosen = cells.selected(args, everything=everything, unread=not args.cell_alone, own=own)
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
    if idle := listed(entry.id for entry, cases in chosen if not cases and not cases_of(entry.cell)):
        remark(f"no job for {idle}, with no test to run; {OWN_TESTS}=PATH adds yours")
    return [(entry, cases) for entry, cases in chosen if cases]


def _name_the_catalog(args: argparse.Namespace, *, own: bool = False) -> None:
    """Where no cell is named, all are, so that -m only filters. Agentic cells stay opt-in."""
    names = positive_names(args.markexpr)
    if not args.cell and names <= filter_markers():
        entries = cells.catalog_of(args, own=own).entries.values()
        args.cell = [glob.escape(entry.id) for entry in entries if not entry.agentic or "agentic" in names]


def run(args: argparse.Namespace) -> int:
    if args.format == "github" and not args.markexpr:
        _name_the_catalog(args)
    for_reading = args.format in ("table", "commands") and args.changed_since is None
    chosen = selected(args, everything=True, own=for_reading)
    if chosen is None:
        return NOTHING_SELECTED
    site, forced = load_site(), forced_runtime(args)
    for line in cells.once_each((entry.id, str(it)) for entry, _ in chosen for it in problems_of(entry)):
        remark(line)
    for line in cells.once_each((it.id, text) for it, _ in chosen if it.cell for text in warnings(it.cell)):
        remark(f"warning: {line}")
    if args.format == "github":
        if not (chosen := with_tests(chosen)) and args.changed_since is None:
            return NOTHING_SELECTED
        print(matrix := _matrix(requests(chosen, args, site), {entry.id: entry for entry, _ in chosen}))
        if mask_urls(matrix) != matrix:
            remark(
                "warning: the matrix holds a password from a URL in your options; export that URL "
                "as a variable instead, and list its name under `secrets` in servegate.toml"
            )
        return int(any(entry.unread for entry, _ in chosen))
    asked = requests(chosen, args, site)
    by_id = {entry.id: (entry, cases) for entry, cases in chosen}
    ordered = [by_id[each.cell] for each in asked]
    source = detect(site)
    plans, refused = [], []
    for entry, cases in ordered:
        try:
            if entry.cell and not problems_of(entry):
                plans.append(plan(entry.cell, cases, site, source, forced))
        except FaultError as error:
            refused.append((entry.id, f"{error}. {error.fault.advice}"))
    for line in cells.once_each(refused):
        remark(line)
    if plans or args.format == "json":
        text = {"table": _table, "commands": _commands, "json": _json}[args.format](plans)
        print(masked := mask_urls(text))
        if masked != text:
            remark(f"a password in a URL is shown as {MASK}; a run gives the server the real one")
    if asked and asked[0].canary:
        remark(f"the canary is {asked[0].cell}: it runs first, and no other cell runs if it is red")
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
    noted = {each.config.cell.note: each.config.cell.id for each in reversed(plans)}
    blocks = ("\n".join(map(escaped, _plan_lines(each, noted))) for each in plans)
    return "\n\n".join([*blocks, total, *commands])


def _plan_lines(plan: Plan, noted: Mapping[str | None, str]) -> Iterator[str]:
    """`noted` has the first cell with each note."""
    cell = plan.config.cell
    gpus = f"{cell.gpus.count} x {' or '.join(cell.gpus.arch) or 'GPU'}" if cell.gpus.count else "no GPU"
    yield f"{cell.id}: {cell.backend}, {gpus}, roughly {_duration(plan.seconds)}"
    yield f"  markers  {' '.join(cell.markers)}"
    if cell.note:
        first = noted[cell.note]
        yield f"  note     {' '.join(cell.note.split()) if first == cell.id else f'as for {first}'}"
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

    rows = []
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
        rows.append(
            {"id": cell.id, **command(cell, each.launch), **({"processes": processes} if cell.roles else {})}
        )
    return inert_json(json.dumps(rows, indent=1))
