"""What a cell would do, worked out with no GPU, daemon or network."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from servegate.assets import weights
from servegate.backends.launch import PORTS, Launch
from servegate.catalog.cell import Cell
from servegate.config.site import Site
from servegate.gates.base import Case
from servegate.node.gpus import Gpu, GpuSource
from servegate.node.preflight import candidates
from servegate.registry import backend_for
from servegate.runtimes.base import LaunchConfig, Runtime, runtime_for

# Round guesses, good for ordering cells and for an order of magnitude. docs/ci.md states them.
_START_SECONDS = 120
_LOAD_GB_S = 1

_UNSEEN_GPU = Gpu(0, "amd", "", "", 0, "", (Path("/dev/kfd"), Path("/dev/dri")))


@dataclass(frozen=True)
class Plan:
    """One cell's."""

    runtime: Runtime
    config: LaunchConfig
    cases: Sequence[Case]

    @property
    def launch(self) -> Launch:
        return self.runtime.launch(self.config)

    @property
    def downloads(self) -> dict[str, float | None]:
        """The checkpoints that are not on this node, with their size in GB where the catalog gives it."""
        cell = self.config.cell
        return {
            each.repo: cell.model.size_gb if each.repo == cell.model.repo else None
            for each in backend_for(cell).checkpoints(cell)
            if not weights.find(each, self.config.site)
        }

    @property
    def seconds(self) -> float:
        return duration(self.config.cell, self.cases)


def plan(cell: Cell, cases: Sequence[Case], site: Site, source: GpuSource, forced: str | None = None) -> Plan:
    """Where this node's GPUs will not do, the commands name all of /dev/dri. A missing image is IMAGE."""
    fitting, runtime = candidates(cell, source, site), runtime_for(cell, forced, site).planned()
    fits = len(fitting) >= cell.gpus.count
    config = LaunchConfig(
        cell,
        site,
        ports=range(site.node.ports[0], site.node.ports[0] + PORTS),
        weights=[weights.expected(each, site) for each in backend_for(cell).checkpoints(cell)],
        node_gpus=len(source.gpus()) if fits else site.node.gpus or 0,
        gpus=fitting[: cell.gpus.count] if fits else [_UNSEEN_GPU] * runtime.isolated,
    )
    return Plan(runtime, config, cases)


def duration(cell: Cell, cases: Sequence[Case]) -> float:
    """Rough seconds from the server's start to its stop."""
    return _START_SECONDS + (cell.model.size_gb or 0) / _LOAD_GB_S + sum(case.seconds for case in cases)


def cost(cell: Cell, cases: Sequence[Case]) -> float:
    """Rough GPU seconds, by which the canary is chosen."""
    return duration(cell, cases) * max(cell.gpus.count, 0.5)
