"""Every preflight check at once, for `servegate doctor`. It starts no server and waits for no GPU."""

import os
import tempfile
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

from servegate.accuracy.data import DataUnavailable, prepare_data
from servegate.backends.registry import backend_for
from servegate.catalog.accuracy import AccuracyTask
from servegate.catalog.cell import Cell
from servegate.catalog.load import Entry
from servegate.lifecycle.cases import Case
from servegate.lifecycle.deployment import Deployment
from servegate.lifecycle.interrupts import Interrupts
from servegate.lifecycle.options import Options
from servegate.lifecycle.planning import plan
from servegate.lifecycle.preflight import image_of, offline_faults, require_sound
from servegate.lifecycle.recorder import Recorder
from servegate.lifecycle.status import Display, Status
from servegate.lifecycle.supplies import Supplier, checkpoints, size_gb
from servegate.node import preflight, quiet, weights
from servegate.node.gpus import GpuSource, granted
from servegate.node.leases import locks_folder
from servegate.node.preflight import Finding
from servegate.record.verdict import Fault, FaultError
from servegate.runtimes.daemon import daemon
from servegate.runtimes.images import find_image, registry_digest
from servegate.runtimes.orphans import find_servers, orphans


def node_findings(options: Options, source: GpuSource) -> Iterator[Finding]:
    site = options.site
    if options.runtime != "process":
        yield _tried("daemon", _daemon)
    yield from preflight.host_findings(None, source, site, results=options.results, allocation=None)
    yield from preflight.vram_findings(granted(source.gpus(), os.environ), source, None)
    yield _tried("locks", lambda: str(locks_folder(site)))
    left = orphans(find_servers())
    text = "left by dead runs: " + (", ".join(found.tag.cell for found in left) or "none")
    yield Finding("orphans", not left, text, "`servegate clean` removes them.")


def cell_findings(
    entry: Entry, cases: Sequence[Case], options: Options, source: GpuSource
) -> Iterator[Finding]:
    site = options.site
    try:
        cell = require_sound(entry)
    except FaultError as error:
        yield _failed("catalog", error.fault)
        return
    yield from (_failed("catalog", fault) for fault in offline_faults(cell))
    yield (fit := preflight.fit(cell, source, site))
    if fit.ok:
        setup = plan(cell, cases, site, source, options.runtime).setup
        allocation, fraction = setup.launch.offload, backend_for(cell).requested(cell).memory_fraction
        host = preflight.host_findings(
            cell, source, site, results=options.results, allocation=allocation, runtime=options.runtime
        )
        vram = preflight.vram_findings(setup.gpus, source, fraction, balanced=cell.backend == "sglang")
        # The node's own section has shown those that pass.
        yield from (finding for finding in [*host, *vram] if not finding.ok)
    if (options.runtime or cell.runtime) == "docker" and cell.image:
        yield _tried("image", partial(_image, cell))
    for checkpoint in checkpoints(cell, options):
        yield weights.hub_finding(checkpoint, site, size_gb(cell, checkpoint))
    for case in cases:
        if case.kind == "accuracy":
            yield _tried(f"data {case.name}", partial(_data, cell.accuracy[case.name], options))


def rehearsal_findings(
    entry: Entry, options: Options, source: GpuSource, display: Display, interrupts: Interrupts, *, pull: bool
) -> Iterator[Finding]:
    """For a cell that is sound. Nothing is written among the results."""
    cell = require_sound(entry)
    if not cell.rehearse and not pull:
        return
    if quiet.wanted_quiet(options.site):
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
        yield Finding("rehearsal", True, ", ".join(rehearsal.passed))
    yield from map(_noted, rehearsal.notes)
    if rehearsal.components:
        yield Finding("components", True, ", ".join(map(" ".join, rehearsal.components.items())))


def _noted(text: str) -> Finding:
    return Finding("rehearsal", True, text, note=True)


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


def _tried(check: str, attempt: Callable[[], str]) -> Finding:
    try:
        return Finding(check, True, attempt())
    except FaultError as error:
        return _failed(check, error.fault)


def _failed(check: str, fault: Fault) -> Finding:
    text = f"{fault.cause}: {fault.evidence}" if fault.evidence else fault.cause
    return Finding(check, False, text, fault.advice, fault.verdict)
