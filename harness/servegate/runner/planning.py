"""What a cell would do, worked out with no GPU, daemon or network."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from servegate.assets import weights
from servegate.backends.launch import PORTS
from servegate.backends.registry import backend_for
from servegate.catalog.cell import Cell
from servegate.config.site import Site
from servegate.gates.base import Case
from servegate.gates.perf.spec import Range
from servegate.gates.traces.spec import Traces
from servegate.node.gpu_fit import candidates
from servegate.node.gpus import Gpu, GpuSource
from servegate.runner.commands import LaunchConfig
from servegate.runtimes.docker.overlay import REPOSITORY

# Round guesses, good for ordering cells and for an order of magnitude. docs/ci.md states them.
_START_SECONDS = 120
_LOAD_GB_S = 1
_SECONDS_PER_TOKEN = 0.04
_PREFILL_TOK_S = 8000
_QUESTIONS = 1319
_ANSWER_TOKENS = 512
_TRACE_WARMUP_SECONDS = 1200

_UNSEEN_GPU = Gpu(0, "amd", "", "", 0, "", (Path("/dev/kfd"), Path("/dev/dri")))


@dataclass(frozen=True)
class Plan:
    setup: LaunchConfig
    cases: Sequence[Case]

    @property
    def downloads(self) -> dict[str, float | None]:
        """The checkpoints that are not on this node, with their size in GB where the catalog gives it."""
        cell = self.setup.cell
        return {
            each.repo: cell.model.size_gb if each.repo == cell.model.repo else None
            for each in backend_for(cell).checkpoints(cell)
            if not weights.find(each, self.setup.site)
        }

    @property
    def seconds(self) -> float:
        return duration(self.setup.cell, self.cases)


def plan(
    cell: Cell, cases: Sequence[Case], site: Site, source: GpuSource, runtime: str | None = None
) -> Plan:
    """Where this node's GPUs will not do, the commands name all of /dev/dri. A missing image is IMAGE."""
    fitting = candidates(cell, source)
    fits, runtime = len(fitting) >= cell.gpus.count, runtime or cell.runtime
    contained = runtime == "docker" or (runtime == "auto" and bool(cell.image))
    image = f"{REPOSITORY}:{cell.id}" if cell.overlay else cell.image or "IMAGE"
    setup = LaunchConfig(
        cell,
        site,
        ports=range(site.node.ports[0], site.node.ports[0] + PORTS),
        weights=[weights.expected(each, site) for each in backend_for(cell).checkpoints(cell)],
        node_gpus=len(source.gpus()) if fits else site.node.gpus or 0,
        gpus=fitting[: cell.gpus.count] if fits else [_UNSEEN_GPU] * contained,
        image=image if contained else None,
    )
    return Plan(setup, cases)


def duration(cell: Cell, cases: Sequence[Case]) -> float:
    """Rough seconds from the server's start to its stop."""
    return (
        _START_SECONDS + (cell.model.size_gb or 0) / _LOAD_GB_S + sum(_seconds(cell, case) for case in cases)
    )


def cost(cell: Cell, cases: Sequence[Case]) -> float:
    """Rough GPU seconds, by which the canary is chosen."""
    return duration(cell, cases) * max(cell.gpus.count, 0.5)


def _seconds(cell: Cell, case: Case) -> float:
    if case.kind == "accuracy":
        task = cell.accuracy[case.name]
        rounds = math.ceil(min(task.limit or _QUESTIONS, _QUESTIONS) / task.concurrency)
        return rounds * min(task.max_tokens, _ANSWER_TOKENS) * _SECONDS_PER_TOKEN
    if case.kind != "perf" or not case.concurrency:
        return _START_SECONDS
    load = cell.perf[case.name]
    if isinstance(load, Traces):
        return load.duration + min(load.duration, _TRACE_WARMUP_SECONDS)
    warmup = case.concurrency if load.warmup is None else load.warmup
    requests = (load.requests or 10 * case.concurrency) + warmup
    decode = math.ceil(requests / case.concurrency) * _longest(load.output) * _SECONDS_PER_TOKEN
    return decode + requests * _longest(load.input) / _PREFILL_TOK_S


def _longest(length: int | Range) -> int:
    return length.max if isinstance(length, Range) else length
