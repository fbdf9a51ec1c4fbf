"""Run each selected cell as a Slurm job, and end with one junit file, one summary and pytest's status.

  servegate submit -m kimi_k3 --cell-strict
  servegate submit --changed-since origin/main --cell-canary
  servegate submit -m kimi_k3 --own-tests=tests

The compute nodes must see servegate, this folder and the results folder at the same paths.
A signal cancels the jobs. If this command is killed, the same command reattaches to them.
Account, partition and the like come from [slurm] in servegate.toml.
"""

import argparse
import os
import shutil
import time
from collections.abc import Sequence
from contextlib import AbstractContextManager, suppress
from pathlib import Path

from filelock import FileLock, Timeout

from servegate.cli import INTERRUPTED, NOTHING_SELECTED, plan
from servegate.config.options import Options
from servegate.errors import InputError
from servegate.record.store import write_atomically
from servegate.record.verdict import Verdict, fault_error
from servegate.reports.ci import annotations, append_summary
from servegate.reports.junit import to_xml
from servegate.reports.rows import Row
from servegate.reports.stale import JUNIT, backup_path, clear_stale_mark
from servegate.reports.status import exit_status, incidents
from servegate.reports.terminal import table
from servegate.runner.interrupts import Interrupts
from servegate.runner.selection import Chosen
from servegate.slurm import submission
from servegate.slurm.cluster import ENDED, Cluster, SlurmError
from servegate.slurm.script import AuxiliaryJobs
from servegate.slurm.state import FOLDER, State
from servegate.text import counted, inert, printable, shown


def configure(parser: argparse.ArgumentParser) -> None:
    plan.add_flags(parser)
    add = parser.add_argument
    add("-x", "--exitfirst", action="store_true", help="cancel the other cells once one is red")
    add("--junitxml", metavar="FILE", type=Path, help="default: junit.xml in the results folder")
    add("--no-probe", action="store_true", help="skip the short job that checks that a node sees your files")
    add("--cancel", action="store_true", help="cancel a killed submit's jobs, and collect their results")


def run(args: argparse.Namespace) -> int:
    if args.cell_url or args.cell_keep:
        raise InputError("a Slurm job cannot take --cell-url or --cell-keep; use `servegate run`")
    options, interrupts = Options.for_testing(args), Interrupts()
    args.junitxml = args.junitxml or options.results / JUNIT
    if args.cancel:
        return _cancel(args, options, interrupts)
    chosen = plan.selected(args, everything=False)
    if chosen == []:
        clear_stale_mark(options.results)
        return 0
    chosen = plan.with_tests(chosen or [])
    if not chosen:
        _say("no test is selected")
        return NOTHING_SELECTED
    cluster = Cluster(options.site)
    with _lock(options.results), interrupts.handled():
        with interrupts.allowed():
            state = _state(chosen, args, options, cluster)
        jobs = submission.Submission(state, cluster, options.site, options.results, _say)
        jobs.drive(interrupts, exit_first=args.exitfirst)
        rows = _gather(jobs, args.junitxml, options.results)
        _show(rows)
    return INTERRUPTED if interrupts.signal else exit_status(rows)


def _cancel(args: argparse.Namespace, options: Options, interrupts: Interrupts) -> int:
    if State.load(options.results):
        with _lock(options.results), interrupts.handled():
            if state := State.load(options.results):
                cluster = Cluster(options.site)
                jobs = submission.Submission(state, cluster, options.site, options.results, _say)
                jobs.call_off(submission.INTERRUPTED)
                jobs.drive(interrupts)
                _gather(jobs, args.junitxml, options.results)
                return 0
    print(f"no unfinished submission in {shown(options.results)}")
    return 0


def _state(chosen: Chosen, args: argparse.Namespace, options: Options, cluster: Cluster) -> State:
    state, earlier = submission.new_state(chosen, args, options), State.load(options.results)
    if earlier and earlier.key == state.key:
        _say(f"reattaching to {counted(len(earlier.active), 'job')} of an earlier submit")
        return earlier
    if earlier and (live := _live_jobs(earlier, cluster)):
        raise InputError(
            f"{shown(options.results)} belongs to other cells or flags, whose jobs still run "
            f"({', '.join(live)}); repeat that command to reattach, stop them with --cancel, "
            "or give another --cell-results=DIR"
        )
    if not args.no_probe and any(entry.cell for entry, _ in chosen):
        AuxiliaryJobs(cluster, options.site, options.results / FOLDER, _say).probe(
            f"servegate-probe-{state.token}",
            list(submission.needed_paths(chosen, args, options)),
            # Some sites refuse a job without a GPU.
            gpus=int(all(task.request.gpus for task in state.tasks)),
        )
    args.junitxml.unlink(missing_ok=True)
    submission.begin(state, chosen, options.results, options.site)
    return state


def _live_jobs(state: State, cluster: Cluster) -> list[str]:
    try:
        listings = cluster.listings([job.name for _, job in state.active]) if state.active else {}
    except SlurmError as error:
        raise fault_error(Verdict.NODE, "Slurm does not answer", evidence=str(error)) from None
    return [listing.id for listing in listings.values() if listing.state not in ENDED]


def _lock(results: Path) -> AbstractContextManager[object]:
    try:
        return FileLock(results / FOLDER / ".lock").acquire(timeout=0)
    except Timeout:
        raise InputError(
            f"another submit is using {shown(results)}; stop it, or give another --cell-results=DIR"
        ) from None


def _gather(jobs: submission.Submission, junit: Path, results: Path) -> list[Row]:
    rows = jobs.rows()
    write_atomically(junit, to_xml(rows))
    backup_path(junit).unlink(missing_ok=True)
    clear_stale_mark(results, {row.cell for row in rows})
    jobs.state.finished = True
    jobs.state.save(results)
    return rows


def _show(rows: Sequence[Row]) -> None:
    if path := os.environ.get("GITHUB_STEP_SUMMARY"):
        append_summary(Path(path), rows)
    for first, *_ in incidents(row for row in rows if row.red and row.verdict is not Verdict.CANCELLED):
        print(f"\n{inert(first.detail)}")
    print(f"\n{table(rows, shutil.get_terminal_size().columns)}")
    for line in annotations(rows) if os.environ.get("GITHUB_ACTIONS") == "true" else ():
        print(line)


def _say(text: str) -> None:
    # A terminal that has gone must not keep the jobs from being cancelled.
    with suppress(OSError):
        print(inert(f"{time.strftime('%H:%M:%S')} {printable(text)}"), flush=True)
