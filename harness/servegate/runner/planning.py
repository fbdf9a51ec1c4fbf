"""What a cell would do, worked out with no GPU, daemon or network."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import count, islice
from pathlib import Path

from servegate.assets import weights
from servegate.backends.launch import HOST, Launch, port_count
from servegate.catalog.cell import Cell
from servegate.catalog.roles import ROUTER, members
from servegate.config.site import Site
from servegate.gates.base import Case
from servegate.node.gpus import Gpu, GpuSource
from servegate.node.preflight import candidates
from servegate.record.result import Allocation
from servegate.registry import backend_for
from servegate.runner import layout
from servegate.runner.layout import Placed, main_launch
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
    """Of the whole cell, with the GPUs of one node."""
    cases: Sequence[Case]
    placed: Sequence[Placed]

    @property
    def launch(self) -> Launch:
        return main_launch(self.placed)

    @property
    def offload(self) -> Allocation | None:
        return self.placed[0].launch.offload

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
    nodes = layout.nodes_of(cell, source, site)
    most = max(map(layout.gpu_count, nodes))
    fits = len(fitting) >= most
    whole = LaunchConfig(
        cell,
        site,
        ports=(),
        weights=[weights.expected(each, site) for each in backend_for(cell).checkpoints(cell)],
        node_gpus=len(source.gpus()) if fits else site.node.gpus or 0,
        gpus=fitting[:most] if fits else [_UNSEEN_GPU] * runtime.isolated,
    )
    configs, names = {}, {}
    for number, node in enumerate(nodes, 1):
        ports, gpus, name = (
            count(site.node.ports[0]),
            iter(whole.gpus),
            f"NODE{number}" if nodes[1:] else None,
        )
        for member in node:
            own = list(islice(gpus, member.cell.gpus.count)) if fits else whole.gpus
            names[member.name], configs[member.name] = (
                name,
                replace(
                    whole,
                    cell=member.cell,
                    ports=list(islice(ports, port_count(member.cell))),
                    gpus=() if member.role == ROUTER else own,
                    host=f"{name}_ADDRESS" if name else HOST,
                ),
            )
    peers = [configs[member.name].address for member in members(cell)]
    placed = []
    for member in members(cell):
        config, its = replace(configs[member.name], peers=peers), runtime
        if member.cell.image != cell.image:
            its = runtime_for(member.cell, forced, site).planned()
        placed.append(Placed.of(member, its, config, node=names[member.name]))
    return Plan(runtime, whole, cases, placed)


def duration(cell: Cell, cases: Sequence[Case]) -> float:
    """Rough seconds from the server's start to its stop."""
    return _START_SECONDS + (cell.model.size_gb or 0) / _LOAD_GB_S + sum(case.seconds for case in cases)


def cost(cell: Cell, cases: Sequence[Case]) -> float:
    """Rough GPU seconds, by which the canary is chosen."""
    return duration(cell, cases) * max(cell.gpus.count, 0.5)
