"""From a selection to the state in which a submission begins."""

import hashlib
import json
import shlex
import uuid
from argparse import Namespace
from collections.abc import Iterator, Sequence
from pathlib import Path

from servegate.catalog.load import Entry, catalog_files
from servegate.config.options import Options
from servegate.errors import InputError
from servegate.gates.base import Case
from servegate.record.store import set_aside
from servegate.record.verdict import FaultError, Verdict
from servegate.runner.preflight import require_sound
from servegate.runner.recorder import Recorder
from servegate.runner.selection import Chosen
from servegate.slurm.ending import settle
from servegate.slurm.request import JobRequest, requests
from servegate.slurm.state import State, Task


def new_state(chosen: Chosen, args: Namespace, options: Options) -> State:
    by_id = {entry.id: (entry, cases) for entry, cases in chosen}
    tasks = [_task(each, *by_id[each.cell], options) for each in requests(chosen, args, options.site)]
    asked = json.dumps([(task.request.model_dump(), task.blank.definition) for task in tasks])
    return State(key=hashlib.sha256(asked.encode()).hexdigest(), token=uuid.uuid4().hex[:8], tasks=tasks)


def begin(state: State, chosen: Chosen, results: Path) -> None:
    """No earlier result may pass for a job's own. A broken cell gets its verdict without a node."""
    entries = {entry.id: entry for entry, _ in chosen}
    for task in state.tasks:
        folder = results / task.request.cell
        set_aside(folder)
        try:
            require_sound(entries[task.request.cell])
        except FaultError as error:
            task.verdicts = [outcome.verdict for outcome in settle(task, folder, error.fault).outcomes]
    state.save(results)


def needed_paths(chosen: Chosen, args: Namespace, options: Options) -> Iterator[Path]:
    """What jobs read, of all that is here."""
    paths = [options.site.file, options.data, options.baselines, *options.site.signatures]
    paths += [path.absolute() for path in catalog_files(args.cell_catalog)]
    for cell in (entry.cell for entry, _ in chosen if entry.cell):
        if cell.overlay:
            given = [cell.overlay.dockerfile, *(each.path for each in cell.overlay.inputs.values())]
            paths += [cell.locate(path) for path in given if path]
    return (path for path in paths if path and path.exists())


def _task(request: JobRequest, entry: Entry, cases: Sequence[Case], options: Options) -> Task:
    recorder = Recorder(entry, options, [case.test for case in cases])
    if any(recorder.masker.command(word) != word for word in request.args):
        raise InputError("an option holds a secret, which would reach a job's script; export it instead")
    blank = recorder.masker.record(recorder.result)
    repro = shlex.join(["servegate", "submit", *request.args])
    blank.outcomes = [case.outcome(Verdict.CANCELLED).model_copy(update={"repro": repro}) for case in cases]
    return Task(request=request, blank=blank)
