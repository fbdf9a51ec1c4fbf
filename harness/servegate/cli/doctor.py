"""Check this node as a run would, without loading a model.

With a selection it also checks those cells: fit, free VRAM, image, weights, disk and data. Each cell whose
image or program is here is rehearsed: the engine judges its flags, and loads its config and tokenizer.

  servegate doctor
  servegate doctor -m kimi_k3 --pull
"""

import argparse
import os
import sys
import tempfile
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

from servegate.assets import weights
from servegate.backends.registry import backend_for
from servegate.catalog.cell import Cell
from servegate.catalog.load import Entry
from servegate.cli import NOTHING_SELECTED, cells
from servegate.config import flags
from servegate.config.options import Options
from servegate.errors import InputError
from servegate.gates.accuracy.data import DataUnavailable, prepare_data
from servegate.gates.accuracy.spec import AccuracyTask
from servegate.gates.base import Case
from servegate.node import node_lock
from servegate.node.gpu_fit import detect, fit
from servegate.node.gpus import GpuSource, granted
from servegate.node.host import check_host
from servegate.node.leases import locks_folder
from servegate.node.preflight import PreflightCheck
from servegate.node.vram import check_vram
from servegate.progress import Display, Status
from servegate.record.verdict import Fault, FaultError
from servegate.runner.deployment import Deployment
from servegate.runner.interrupts import Interrupts
from servegate.runner.planning import plan
from servegate.runner.preflight import image_of, offline_faults, require_sound
from servegate.runner.recorder import Recorder
from servegate.runner.supplies import Supplier, checkpoints, size_gb
from servegate.runtimes.docker.daemon import daemon
from servegate.runtimes.docker.images import find_image, registry_digest
from servegate.runtimes.orphans import find_servers, orphans
from servegate.text import escaped, inert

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
    failed = _print_checks(check_node(options, source))
    with interrupts.handled(), interrupts.allowed():
        for entry, cases in chosen:
            print(entry.id)
            own = _print_checks(check_cell(entry, cases, options, source))
            if not own.intersection(_REHEARSAL_NEEDS):
                own |= _print_checks(
                    check_rehearsal(entry, options, source, display, interrupts, pull=args.pull)
                )
            failed |= own
    return 1 if failed else 0


def _print_checks(findings: Iterable[PreflightCheck]) -> set[str]:
    """Gives the checks that failed."""
    failed = set()
    for finding in findings:
        state = "note" if finding.note else "ok" if finding.ok else finding.verdict
        print(f"  {state:<8} {finding.check}: {inert(escaped(finding.text))}", flush=True)
        if not finding.ok:
            failed.add(finding.check)
            if finding.advice:
                print(f"{'':<11}{finding.advice}")
    return failed


def check_node(options: Options, source: GpuSource) -> Iterator[PreflightCheck]:
    site = options.site
    if options.runtime != "process":
        yield _tried("daemon", _daemon)
    yield from check_host(None, source, site, results=options.results, allocation=None)
    yield from check_vram(granted(source.gpus(), os.environ), source, None)
    yield _tried("locks", lambda: str(locks_folder(site)))
    left = orphans(find_servers())
    text = "left by dead runs: " + (", ".join(found.tag.cell for found in left) or "none")
    yield PreflightCheck("orphans", not left, text, "`servegate clean` removes them.")


def check_cell(
    entry: Entry, cases: Sequence[Case], options: Options, source: GpuSource
) -> Iterator[PreflightCheck]:
    site = options.site
    try:
        cell = require_sound(entry)
    except FaultError as error:
        yield _failed("catalog", error.fault)
        return
    yield from (_failed("catalog", fault) for fault in offline_faults(cell))
    yield (fits := fit(cell, source, site))
    if fits.ok:
        setup = plan(cell, cases, site, source, options.runtime).setup
        allocation, fraction = setup.launch.offload, backend_for(cell).requested(cell).memory_fraction
        host = check_host(
            cell, source, site, results=options.results, allocation=allocation, runtime=options.runtime
        )
        vram = check_vram(setup.gpus, source, fraction, balanced=cell.backend == "sglang")
        # The node's own section has shown those that pass.
        yield from (finding for finding in [*host, *vram] if not finding.ok)
    if (options.runtime or cell.runtime) == "docker" and cell.image:
        yield _tried("image", partial(_image, cell))
    for checkpoint in checkpoints(cell, options):
        yield weights.check_hub(checkpoint, site, size_gb(cell, checkpoint))
    for case in cases:
        if case.kind == "accuracy":
            yield _tried(f"data {case.name}", partial(_data, cell.accuracy[case.name], options))


def check_rehearsal(
    entry: Entry, options: Options, source: GpuSource, display: Display, interrupts: Interrupts, *, pull: bool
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
        recorder, status = Recorder(entry, options, []), Status(entry.id, display, {})
        recorder.folder.mkdir()
        supplier = Supplier(cell, options, recorder, status)
        deployment = Deployment(cell, options, recorder, status, source, interrupts)
        try:
            supplies = supplier.fetch_engine() if pull else supplier.find_engine()
            if not supplies:
                yield _noted("left out, as its image or packages are not here; --pull fetches them")
            if not (supplies and supplies.can_rehearse(cell)):
                return
            require_sound(entry, supplies.image.env if supplies.image else {})
            supplies.weights = supplier.fetch_weights(small=True)
            rehearsal = deployment.rehearse(supplies, wait=False)
        except FaultError as error:
            yield _failed("rehearsal", error.fault)
            return
        finally:
            with interrupts.allowed(False):
                deployment.stop()
    if rehearsal.fault:
        yield _failed("rehearsal", rehearsal.fault)
    elif rehearsal.passed:
        yield PreflightCheck("rehearsal", True, ", ".join(rehearsal.passed))
    yield from map(_noted, rehearsal.notes)
    if rehearsal.components:
        yield PreflightCheck("components", True, ", ".join(map(" ".join, rehearsal.components.items())))


def _noted(text: str) -> PreflightCheck:
    return PreflightCheck("rehearsal", True, text, note=True)


def _daemon() -> str:
    with daemon("give its version") as client:
        return f"Docker {client.version()['Version']}"


def _image(cell: Cell) -> str:
    reference = image_of(cell)
    if find_image(reference):
        return f"{reference} is here"
    registry_digest(reference)
    return f"{reference} can be pulled"


def _data(task: AccuracyTask, options: Options) -> str:
    try:
        return prepare_data(task, data_dir=options.data, site=options.site, progress=lambda _: None).origin
    except DataUnavailable as error:
        if not task.optional:
            raise
        return f"{error}; this task is optional"


def _tried(check: str, attempt: Callable[[], str]) -> PreflightCheck:
    try:
        return PreflightCheck(check, True, attempt())
    except FaultError as error:
        return _failed(check, error.fault)


def _failed(check: str, fault: Fault) -> PreflightCheck:
    text = f"{fault.cause}: {fault.evidence}" if fault.evidence else fault.cause
    return PreflightCheck(check, False, text, fault.advice, fault.verdict)
