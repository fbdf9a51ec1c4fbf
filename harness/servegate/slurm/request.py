"""What one cell asks for when it runs as a job of its own, in Slurm or in a CI matrix."""

import glob
import math
from argparse import Namespace
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from servegate.catalog.load import Entry
from servegate.catalog.overrides import Override
from servegate.catalog.roles import members
from servegate.config.site import Site
from servegate.gates.base import Case, cases_of
from servegate.node.vram import INTERRUPTED_RELEASE
from servegate.record import Record
from servegate.record.verdict import FaultError
from servegate.runner import layout
from servegate.runner.planning import cost, duration
from servegate.runner.selection import Chosen, problems_of
from servegate.text import shown

# Round guesses, which docs/ci.md states. The watchdog finds hangs, so a limit errs on the long side.
_FETCH_SECONDS = 3600
_DOWNLOAD_GB_S = 0.2
_MARGIN = 3
_BROKEN_MINUTES = 10

_VALUES = ("image", "runtime", "data", "url", "baselines", "retries", "repeat")
_SWITCHES = ("strict", "require_gate", "profile", "alone")
_DEFAULTS = {"retries": 0, "repeat": 1}


class JobRequest(Record):
    """The command line and the resources of one cell's job."""

    cell: str
    args: list[str]
    """For `servegate run`: this cell alone, with the selection's filters and flags."""
    gpus: int = 0
    """On each node."""
    nodes: int = 1
    minutes: int = _BROKEN_MINUTES
    exclusive: bool = False
    stop_seconds: int = 0
    """How long a run that is told to end may take to do so."""
    canary: bool = False


def requests(chosen: Chosen, args: Namespace, site: Site) -> list[JobRequest]:
    """With `--cell-canary`, the cheapest first and the broken last, where they hold up no other."""
    ordered = sorted(chosen, key=lambda each: _cost(*each)) if args.cell_canary else chosen
    made = [_request(entry, cases, args, site) for entry, cases in ordered]
    if args.cell_canary and made and math.isfinite(_cost(*ordered[0])):
        made[0].canary = True
    return made


def _cost(entry: Entry, cases: Sequence[Case]) -> float:
    return cost(entry.cell, cases) if entry.cell and not problems_of(entry) else math.inf


def _request(entry: Entry, cases: Sequence[Case], args: Namespace, site: Site) -> JobRequest:
    cell, words = entry.cell, _run_args(entry, cases, args)
    if cell is None:
        return JobRequest(cell=entry.id, args=words)
    limits, nodes = cell.timeouts, [members(cell)]
    # A worker that is too large gets its verdict without a job.
    with suppress(FaultError):
        nodes = layout.pack(cell, layout.node_gpus(site))
    fetching = _FETCH_SECONDS + (cell.model.size_gb or 0) / _DOWNLOAD_GB_S
    tests = duration(cell, cases) - duration(cell, [])
    run = limits.start + _MARGIN * tests + limits.stall + limits.stop + 2 * limits.release
    timed = any(case.gate and case.gate.timed for case in cases) and not site.node.share_during_perf
    return JobRequest(
        cell=entry.id,
        args=words,
        gpus=max(map(layout.gpu_count, nodes)),
        nodes=len(nodes),
        minutes=math.ceil((fetching + args.cell_repeat * (1 + args.cell_retries) * run) / 60),
        # A host tier takes memory that Slurm does not see, as Docker starts it outside the job.
        exclusive=timed or cell.offloads,
        stop_seconds=math.ceil(limits.stop + min(limits.release, INTERRUPTED_RELEASE)),
    )


def _run_args(entry: Entry, cases: Sequence[Case], args: Namespace) -> list[str]:
    words = [f"--cell={glob.escape(entry.id)}"]
    # Passed on as it is, -m would name the model's other cells too.
    if entry.id in args.own_words:
        words += args.own_words[entry.id]
    elif list(cases) != cases_of(entry.cell):
        words += [f"--cell-test={case.test}" for case in cases]
    # Paths are relative, as a matrix is planned in one runner's workspace and run in another's.
    words += [f"--cell-catalog={shown(path)}" for path in args.cell_catalog]
    words += [f"--cell-set={text}" for text in args.cell_set if _applies(text, entry)]
    for name in _VALUES:
        if (value := getattr(args, f"cell_{name}")) != _DEFAULTS.get(name):
            words.append(f"--cell-{name}={shown(value) if isinstance(value, Path) else value}")
    return words + [f"--cell-{name}".replace("_", "-") for name in _SWITCHES if getattr(args, f"cell_{name}")]


def _applies(text: str, entry: Entry) -> bool:
    """A run refuses a `--cell-set` that changes none of its cells."""
    key = Override.parse(text).key
    return entry.cell is None or any(f"{each}.".startswith(f"{key}.") for each in entry.overridden)
