"""Check this node as a run would, without loading a model.

With a selection it also checks those cells: GPUs, free VRAM, image, weights, disk and data. Each cell whose
image or program is here gets a rehearsal: the engine reads its flags, config and tokenizer, but no weights.

  servegate doctor
  servegate doctor -m kimi_k3 --pull
"""

import argparse
import sys
import tempfile
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

from servegate import registry
from servegate.catalog.load import Entry
from servegate.cli import NOTHING_SELECTED, cells, remark
from servegate.config import flags
from servegate.config.options import Options
from servegate.config.site import Site
from servegate.errors import InputError
from servegate.gates.base import Case
from servegate.node import network, node_lock
from servegate.node.gpus import GpuSource
from servegate.node.host import check_host
from servegate.node.locks import locks_folder
from servegate.node.preflight import PreflightCheck, checkable, detect, fit
from servegate.node.vram import check_vram
from servegate.progress import Display, Status
from servegate.record.verdict import Fault, FaultError
from servegate.registry import backend_for
from servegate.runner import layout
from servegate.runner.deployment import Deployment
from servegate.runner.interrupts import Interrupts
from servegate.runner.planning import plan
from servegate.runner.preflight import check_node, check_weights, offline_faults, require_sound
from servegate.runner.recorder import Recorder
from servegate.runtimes.base import runtime_for
from servegate.runtimes.orphans import find_servers, orphans
from servegate.text import escaped

_REHEARSAL_NEEDS = ("catalog", "image", "weights")


def configure(parser: argparse.ArgumentParser) -> None:
    cells.add_flags(parser)
    flags.add_place_flags(parser.add_argument)
    text = "first pull the cells' images, build overlays and install packages"
    parser.add_argument("--pull", action="store_true", help=text)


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
    failed = _print_checks(_check_this_node(options, source))
    with interrupts.handled(), interrupts.allowed():
        for entry, cases in chosen:
            print(entry.id)
            own = _print_checks(_check_cell(entry, cases, options, source))
            if not own.intersection(_REHEARSAL_NEEDS):
                rehearsal = _check_rehearsal(entry, options, display, interrupts, pull=args.pull)
                own |= _print_checks(rehearsal)
            failed |= own
    if args.cell_catalog and not selecting:
        remark("no cell was checked; name a model with -m, or a cell with --cell")
    return 1 if failed else 0


def _print_checks(checks: Iterable[PreflightCheck]) -> set[str]:
    """Gives the checks that failed."""
    failed = set()
    for check in checks:
        state = "note" if check.note else "ok" if check.ok else check.verdict
        print(f"  {state:<8} {check.check}: {escaped(check.text)}", flush=True)
        if not check.ok:
            failed.add(check.check)
            if check.advice:
                print(f"{'':<11}{check.advice}")
    return failed


def _check_this_node(options: Options, source: GpuSource) -> Iterator[PreflightCheck]:
    site = options.site
    runtime = registry.runtime(options.runtime or site.runtime)
    yield from _tried("daemon", runtime.check_daemon)
    yield from check_host(
        None,
        source,
        site,
        results=options.results,
        allocation=None,
        isolated=not runtime.opens_gpus_as_user(),
    )
    yield from check_vram(checkable(source, site), source, None)
    yield from _tried("locks", lambda: str(locks_folder(site)))
    left = orphans(find_servers(), site)
    text = "left by dead runs: " + (", ".join(found.tag.cell for found in left) or "none")
    yield PreflightCheck("orphans", not left, text, "`servegate clean` removes them.")


def _check_cell(
    entry: Entry, cases: Sequence[Case], options: Options, source: GpuSource
) -> Iterator[PreflightCheck]:
    site = options.site
    try:
        cell = require_sound(entry)
    except FaultError as error:
        yield _failed("catalog", error.fault)
        return
    yield from (_failed("catalog", fault) for fault in offline_faults(cell, site, options.runtime))
    runtime, backend = runtime_for(cell, options.runtime, site), backend_for(cell)
    try:
        nodes = layout.nodes_of(cell, source, site)
    except FaultError:
        return
    share = layout.share(cell, max(nodes, key=layout.gpu_count)) if nodes[1:] else cell
    if nodes[1:]:
        yield from _tried("network", partial(_spans, len(nodes), site))
    yield (fits := fit(share, source, site))
    if fits.ok:
        planned = plan(cell, cases, site, source, options.runtime)
        host = check_node(runtime, source, site, options.results, planned.offload, share)
        fraction = backend.requested(cell).memory_fraction
        vram = check_vram(planned.config.gpus, source, fraction, balanced=backend.balances_vram)
        # The node's own section has shown those that pass.
        yield from (check for check in [*host, *vram] if not check.ok)
    yield from _tried("host files", runtime.check_node)
    yield from _tried("image", runtime.check_image)
    yield from check_weights(cell, options)
    for case in cases:
        if case.gate:
            yield from _tried(f"data {case.name}", partial(case.gate.check_inputs, cell, case, options))


def _check_rehearsal(
    entry: Entry, options: Options, display: Display, interrupts: Interrupts, *, pull: bool
) -> Iterator[PreflightCheck]:
    """For a cell that is sound. Nothing is written among the results."""
    cell = require_sound(entry)
    if not cell.rehearse and not pull:
        return
    if node_lock.exclusive_wanted(options.site):
        yield _noted("left out, as another run is measuring performance on this node")
        return
    with tempfile.TemporaryDirectory(prefix="servegate-") as folder:
        options = replace(options, results=Path(folder))
        context = Recorder(entry, options, []).context(Status(entry.id, display, {}))
        context.folder.mkdir()
        deployment = None
        try:
            deployment = Deployment(entry, context, interrupts)
            if deployment.nodes:
                deployment.check()
                yield PreflightCheck("nodes", True, ", ".join(deployment.nodes))
            if not deployment.obtain(fetch=pull):
                yield _noted("left out, as its image or packages are not here; --pull fetches them")
                return
            rehearsal = deployment.rehearse(wait=False)
        except FaultError as error:
            yield _failed("nodes" if error.fault.host else "rehearsal", error.fault)
            return
        finally:
            with interrupts.allowed(False):
                if deployment:
                    deployment.stop()
    if rehearsal.fault:
        yield _failed("rehearsal", rehearsal.fault)
    elif rehearsal.passed:
        yield PreflightCheck("rehearsal", True, ", ".join(rehearsal.passed))
    yield from map(_noted, rehearsal.notes)
    if rehearsal.components:
        yield PreflightCheck("components", True, ", ".join(map(" ".join, rehearsal.components.items())))


def _spans(nodes: int, site: Site) -> str:
    layout.require_interface(site, nodes)
    return f"it spans {nodes} nodes, of which this one would listen at {network.address(site)}"


def _noted(text: str) -> PreflightCheck:
    return PreflightCheck("rehearsal", True, text, note=True)


def _tried(check: str, attempt: Callable[[], str | None]) -> list[PreflightCheck]:
    try:
        return [PreflightCheck(check, True, text)] if (text := attempt()) else []
    except FaultError as error:
        return [_failed(check, error.fault)]


def _failed(check: str, fault: Fault) -> PreflightCheck:
    text = f"{fault.cause}: {fault.evidence}" if fault.evidence else fault.cause
    return PreflightCheck(check, False, text, fault.advice, fault.verdict)
