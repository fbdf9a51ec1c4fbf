"""Keeps a few jobs queued until every cell has a verdict. Where and when they run is up to Slurm."""

import hashlib
import json
import math
import shlex
import time
import uuid
from argparse import Namespace
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from servegate.catalog.load import Entry, catalog_files
from servegate.config.options import Options
from servegate.config.site import Site
from servegate.errors import InputError
from servegate.gates.base import Case
from servegate.node.hostlist import hostnames
from servegate.record.result import Attempt, Result
from servegate.record.store import last_attempt, read_result, set_aside
from servegate.record.verdict import Fault, FaultError, Verdict, fault_error
from servegate.reports.rows import Row, rows_of
from servegate.reports.status import tally
from servegate.runner import layout
from servegate.runner.interrupts import Interrupts
from servegate.runner.preflight import require_sound
from servegate.runner.recorder import Recorder
from servegate.runner.selection import Chosen
from servegate.slurm.cluster import ENDED, Cluster, JobListing, SlurmError
from servegate.slurm.request import JobRequest, requests
from servegate.slurm.script import FILE_POLLS, WARNING_SIGNAL, AuxiliaryJobs, Script
from servegate.slurm.state import FOLDER, LOST, Job, State, Task, earlier_runs, job_fault, store_result

INTERRUPTED = Fault(verdict=Verdict.CANCELLED, cause="the submission was interrupted")

_UNREACHABLE = ("unable to contact", "failed to connect", "timed out", "did not answer")
_BEYOND_LIMITS = ("PartitionTimeLimit", "PerJob", "PerJobLimit")
"""How the reasons end for which Slurm takes a job and never starts it."""
_MAY_STILL_WRITE = ("COMPLETED", "FAILED", "NODE_FAIL", "")
"""Files arrive late, and the job of a node that was only marked down is still stopping."""
_KILL_SECONDS = 8
"""Spur lists a job as cancelled at once, and kills it 5 s later. Until then its server is no orphan."""
_SLACK_SECONDS = 60
_SIGNALLED = 128
_SILENT_POLLS = 60
"""Without an answer from the controller, before we give up."""
_STUCK_SECONDS = 900
"""For a job that Slurm is ending, which it cannot do while a process hangs in the GPU's driver."""


@dataclass
class _PollState:
    """What the polls of one job have shown, of which nothing need outlive this process."""

    shown: str = ""
    stopping: float | None = None
    late: int = 0
    cancelled: float | None = None
    give_up: float = math.inf


class Submission:
    """Queues and polls the jobs of a `State`, and tries another node after a node's fault."""

    def __init__(
        self, state: State, cluster: Cluster, site: Site, results: Path, say: Callable[[str], None]
    ) -> None:
        self.state = state
        self._cluster = cluster
        self._site = site
        self._results = results
        self._say = say
        self._auxiliary = AuxiliaryJobs(cluster, site, results / FOLDER, say)
        self._poll_states: dict[str, _PollState] = {}
        self._called_off: Fault | None = None
        self._silent = 0

    def drive(self, interrupts: Interrupts, *, exit_first: bool = False) -> None:
        while True:
            if noted := interrupts.signal:
                self.call_off(INTERRUPTED)
            self._poll()
            parallel = self._max_jobs(exit_first)
            for task in self.state.tasks:
                if not (task.done or task.job or interrupts.signal) and len(self.state.active) < parallel:
                    self._queue(task)
            if all(task.done for task in self.state.tasks):
                break
            until = time.monotonic() + self._site.slurm.poll
            while interrupts.signal == noted and time.monotonic() < until:
                time.sleep(0.05)
        for script in self._auxiliary.cleaning:
            with suppress(KeyboardInterrupt), interrupts.allowed():
                self._auxiliary.await_clean(script)

    def call_off(self, why: Fault) -> None:
        self._called_off = self._called_off or why
        for task in self.state.tasks:
            if task.job:
                task.job.called_off = task.job.called_off or self._called_off
            elif not task.done:
                self._finish(task, store_result(task, self._folder(task), self._called_off))
        self.state.save(self._results)

    def rows(self) -> list[Row]:
        return [row for task in self.state.tasks for row in self._rows(task, read_result(self._folder(task)))]

    def _rows(self, task: Task, result: Result) -> list[Row]:
        runs = [*earlier_runs(task, result, self._folder(task)), (result, self._folder(task))]
        return [row for run in runs for row in rows_of(*run)]

    def _max_jobs(self, exit_first: bool) -> int:
        """How many jobs there may be, after what the ended ones mean for the others."""
        if self._called_off:
            return 0
        tasks = self.state.tasks
        # A canary that was skipped has shown nothing, so the next cell takes its place.
        unskipped = (task for task in tasks if set(task.verdicts) != {Verdict.SKIPPED})
        canary = next(unskipped, None) if tasks[0].request.canary else None
        if exit_first and (red := next((task for task in tasks if task.red), None)):
            cause = f"{red.request.cell} was red, and -x is set"
        elif canary and canary.red:
            cause = f"the canary {canary.request.cell} was red"
        else:
            return 1 if canary and not canary.done else self._site.slurm.max_parallel
        self.call_off(Fault(verdict=Verdict.CANCELLED, cause=cause))
        return 0

    def _queue(self, task: Task) -> None:
        request, config = task.request, self._site.slurm
        name = f"servegate-{request.cell}-{self.state.token}-{len(task.avoid) + 1}"
        script = self._script(name)
        script.write_run([*request.args, f"--cell-results={self._results}"], self._site)
        minutes = min(request.minutes, config.max_minutes or request.minutes)
        warning = min(request.stop_seconds + _SLACK_SECONDS, minutes * 60 // 4, 65535)
        wants, signal = [f"--time={minutes}"], f"B:{WARNING_SIGNAL}@{warning}"
        wants += ["--exclusive"] if request.exclusive or not config.gres else []
        task.older = last_attempt(self._folder(task))
        task.job = job = Job(name=name, queued=time.time())
        self.state.save(self._results)
        try:
            job.id = self._cluster.queue(
                script.path, wants, gpus=request.gpus, nodes=request.nodes, avoid=task.avoid, signal=signal
            )
        except SlurmError as error:
            # One that timed out may be queued all the same; the next polls tell.
            job.refusal = str(error)
        self.state.save(self._results)

    def _poll(self) -> None:
        if not (active := self.state.active):
            return
        try:
            listings = self._cluster.listings([job.name for _, job in active])
        except SlurmError as error:
            self._silent += 1
            if self._silent == 1:
                self._say(f"Slurm does not answer; still trying: {error}")
            if self._silent < _SILENT_POLLS:
                return
            advice = "The jobs may still run. The same command reattaches; `submit --cancel` stops them."
            cause = "Slurm does not answer"
            raise fault_error(Verdict.NODE, cause, evidence=str(error), advice=advice) from error
        self._silent = 0
        for task, job in active:
            self._follow(task, job, listings.get(job.name))
        self.state.save(self._results)

    def _follow(self, task: Task, job: Job, listing: JobListing | None) -> None:
        polls, notes = self._poll_states.setdefault(job.name, _PollState()), self._script(job.name).notes()
        job.id = listing.id if listing else job.id or notes.job
        job.node = notes.node or (listing.node if listing else "") or job.node
        job.state = listing.state if listing else job.state if job.state in ENDED else ""
        if not job.id and not _refused(job) and polls.late < FILE_POLLS:
            # A busy controller, or the `sbatch` of a submitter that died, may yet queue it.
            polls.late += 1
        # Slurm lists some of the jobs that it refused, as failed.
        elif not job.id or (_refused(job) and job.state in ENDED and not job.node):
            self._never_queued(task, job)
        elif listing and listing.state not in ENDED and time.monotonic() < polls.give_up:
            self._follow_live(task, job, listing, polls)
        elif notes.status is None and job.state in _MAY_STILL_WRITE and polls.late < FILE_POLLS:
            polls.late += 1
        elif notes.job and notes.status is None and job.state == "CANCELLED":
            polls.cancelled = polls.cancelled or time.monotonic()
            if time.monotonic() - polls.cancelled > _KILL_SECONDS:
                self._conclude(task, job)
        else:
            self._conclude(task, job)

    def _follow_live(self, task: Task, job: Job, listing: JobListing, polls: _PollState) -> None:
        polls.late = 0
        place = f" on {job.node}" if job.node else f" ({listing.reason})" if listing.reason != "None" else ""
        if (line := f"{task.request.cell}: job {job.id} {listing.state.lower()}{place}") != polls.shown:
            polls.shown = line
            self._say(line)
        if listing.state == "PENDING":
            job.called_off = job.called_off or self._pending_fault(job, listing)
        overdue = False
        if job.called_off and listing.state != "COMPLETING":
            polls.stopping = polls.stopping or time.monotonic()
            overdue = time.monotonic() - polls.stopping > task.request.stop_seconds + _SLACK_SECONDS
            # If this has no effect, the next poll asks again.
            self._cluster.cancel(job.id, graceful=listing.state == "RUNNING" and not overdue)
        if overdue or listing.state == "COMPLETING":
            polls.give_up = min(polls.give_up, time.monotonic() + _STUCK_SECONDS)

    def _pending_fault(self, job: Job, listing: JobListing) -> Fault | None:
        # With several partitions, the reason is that of only one.
        if listing.reason.endswith(_BEYOND_LIMITS) and "," not in listing.partition:
            cause = f"Slurm job {job.id} asks for more than its partition, QoS or account allows"
            advice = "For a limit on time, set slurm.max_minutes in servegate.toml."
            return Fault(verdict=Verdict.CONFIG, cause=cause, evidence=listing.reason, advice=advice)
        if time.time() - job.queued > self._site.slurm.queue_wait:
            cause = f"Slurm job {job.id} got no node within slurm.queue_wait"
            return Fault(verdict=Verdict.NODE, cause=cause, evidence=listing.reason)
        return None

    def _never_queued(self, task: Task, job: Job) -> None:
        """Without a refusal, an earlier submitter died before it called `sbatch`: the cell waits again."""
        task.job = None
        del self._poll_states[job.name]
        fault = job.called_off
        if job.refusal:
            # A second job differs from the first only in the nodes that it may have.
            verdict = Verdict.CONFIG if _refused(job) and not task.avoid else Verdict.NODE
            advice = "Check the cell's gpus, and [slurm] in servegate.toml, against `sinfo`."
            fault = Fault(verdict=verdict, cause="Slurm refused the job", evidence=job.refusal, advice=advice)
        if fault:
            self._finish(task, store_result(task, self._folder(task), fault))

    def _conclude(self, task: Task, job: Job) -> None:
        script = self._script(job.name)
        notes, fault = script.notes(), job_fault(job, script)
        result = store_result(task, self._folder(task), fault, job=job, failed=notes.status != 0)
        task.job = None
        failed = [(each.test, each.fault) for each in result.outcomes if each.fault and each.verdict.red]
        node, gpus = job.node, min(task.request.gpus, 1)
        if task.request.nodes > 1:
            nodes, down = hostnames(notes.nodes), set()
            with suppress(SlurmError):
                down = self._cluster.down() & nodes
            node = next((why.host for _, why in failed if why.host), min(down, default=node))
            # The steps on the other nodes may have been killed with the job, or before they were done.
            unclean = notes.status is None or notes.status > _SIGNALLED or notes.stopped or result.shutdown
            for each in sorted(nodes) if unclean else ():
                self._auxiliary.clean(f"{job.name}-clean-{each}", each, gpus=gpus, wait=each not in down)
        elif notes.node and notes.status is None and job.state not in LOST:
            self._auxiliary.clean(f"{job.name}-clean", notes.node, gpus=gpus)
        if not self._worth_another_node(task, job, node, result):
            self._finish(task, result)
            return
        self._say(f"{task.request.cell}: a fault of node {node}: {failed[0][1].cause}; trying another node")
        folder = set_aside(self._folder(task))
        task.attempts += [Attempt(test=test, fault=why, host=node, folder=folder) for test, why in failed]
        task.avoid.append(node)
        self.state.save(self._results)

    def _worth_another_node(self, task: Task, job: Job, node: str, result: Result) -> bool:
        """Never where another red verdict stands, which a second try could wash out."""
        spent = len(task.avoid) >= self._site.slurm.retries
        node_failed = any(outcome.verdict is Verdict.NODE for outcome in result.outcomes)
        if spent or job.called_off or not node or not node_failed:
            return False
        if any(row.verdict.red and row.verdict is not Verdict.NODE for row in self._rows(task, result)):
            return False
        try:
            return self._cluster.nodes_besides([*task.avoid, node]) >= task.request.nodes
        except SlurmError:
            return True

    def _finish(self, task: Task, result: Result) -> None:
        task.verdicts = [row.verdict for row in self._rows(task, result)]
        self.state.save(self._results)
        cause = next((each.cause for each in result.outcomes if each.verdict.red), "")
        self._say(f"{task.request.cell}: {tally(task.verdicts)}{cause and ': '}{cause}")

    def _folder(self, task: Task) -> Path:
        return self._results / task.request.cell

    def _script(self, name: str) -> Script:
        return Script(self._results / FOLDER / f"{name}.sh")


def _refused(job: Job) -> bool:
    """Whether the controller itself said no."""
    return bool(job.refusal) and not any(sign in job.refusal.lower() for sign in _UNREACHABLE)


def new_state(chosen: Chosen, args: Namespace, options: Options) -> State:
    by_id = {entry.id: (entry, cases) for entry, cases in chosen}
    tasks = [_task(each, *by_id[each.cell], options) for each in requests(chosen, args, options.site)]
    asked = json.dumps([(task.request.model_dump(), task.blank.definition) for task in tasks])
    return State(key=hashlib.sha256(asked.encode()).hexdigest(), token=uuid.uuid4().hex[:8], tasks=tasks)


def begin(state: State, chosen: Chosen, results: Path, site: Site) -> None:
    """No earlier result may pass for a job's own. A broken cell gets its verdict without a node."""
    entries = {entry.id: entry for entry, _ in chosen}
    for task in state.tasks:
        folder = results / task.request.cell
        set_aside(folder)
        try:
            cell = require_sound(entries[task.request.cell])
            layout.require_interface(site, len(layout.pack(cell, layout.node_gpus(site))))
        except FaultError as error:
            task.verdicts = [outcome.verdict for outcome in store_result(task, folder, error.fault).outcomes]
    state.save(results)


def needed_paths(chosen: Chosen, args: Namespace, options: Options) -> Iterator[Path]:
    """What jobs read, of all that is here."""
    paths = [options.site.file, options.data, options.baselines, *options.site.signatures]
    paths += [path.absolute() for path in catalog_files(args.cell_catalog)]
    paths += [Path(test.partition("::")[0]).absolute() for test in args.own_tests]
    for cell in (entry.cell for entry, _ in chosen if entry.cell):
        paths += map(cell.locate, cell.inputs)
    return (path for path in paths if path and path.exists())


def _task(request: JobRequest, entry: Entry, cases: Sequence[Case], options: Options) -> Task:
    recorder = Recorder(entry, options, [case.test for case in cases])
    if any(recorder.masker.command(word) != word for word in request.args):
        raise InputError(
            "an option holds a secret, which would be written to the job's script; "
            "export it as a variable, and list the name under `secrets` in servegate.toml"
        )
    blank = recorder.masker.record(recorder.result)
    repro = shlex.join(["servegate", "submit", *request.args])
    blank.outcomes = [case.outcome(Verdict.CANCELLED).model_copy(update={"repro": repro}) for case in cases]
    return Task(request=request, blank=blank)
