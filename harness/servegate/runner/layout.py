"""Which of a cell's processes run on which node."""

import os
import socket
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Self

from servegate.backends.launch import Address, Launch
from servegate.catalog.cell import Cell
from servegate.catalog.roles import DECODE, ONE_NODE, Member, members
from servegate.config.site import NAME, Site
from servegate.node.gpus import Gpu, GpuSource
from servegate.node.hostlist import hostnames
from servegate.node.preflight import candidates, detect
from servegate.record.verdict import Fault, FaultError, Verdict, fault_error
from servegate.runtimes.base import LaunchConfig, Runtime

_USUAL_GPUS = 8


@dataclass(frozen=True)
class Placed:
    """One member of a cell, with what its node has given it."""

    member: Member
    address: Address
    launch: Launch
    shell: str
    """The same launch, for bash."""
    gpus: Sequence[Gpu]
    image_digest: str | None
    node: str | None
    """Only where the cell spans several."""

    @classmethod
    def of(
        cls,
        member: Member,
        runtime: Runtime,
        config: LaunchConfig,
        digest: str | None = None,
        node: str | None = None,
    ) -> Self:
        shell = runtime.shell(replace(config, jit_cache=None, profile_dir=None))
        return cls(member, config.address, runtime.launch(config), shell, config.gpus, digest, node)


def main_launch(placed: Sequence[Placed]) -> Launch:
    """That of the server which writes the replies."""
    return next((each for each in placed if each.member.role == DECODE), placed[-1]).launch


def node_gpus(site: Site) -> int:
    """Of a node that cannot be looked at."""
    return site.node.gpus or _USUAL_GPUS


def pack(cell: Cell, gpus: int) -> list[list[Member]]:
    """Onto nodes with so many GPUs, the largest workers first. The router is on the first node."""
    *workers, last = everyone = members(cell)
    nodes: list[list[Member]] = [[]]
    for worker in sorted(workers, key=lambda each: -each.cell.gpus.count):
        if (count := worker.cell.gpus.count) > gpus:
            cause = f"roles.{worker.role}.gpus: {count} GPUs are more than a node's {gpus}; {ONE_NODE}"
            advice = f"Use more workers with fewer GPUs each, or correct node.gpus in {NAME}."
            raise FaultError(Fault(verdict=Verdict.CONFIG, cause=cause, advice=advice, role=worker.role))
        if all(gpu_count(node) + count > gpus for node in nodes):
            nodes.append([])
        next(node for node in nodes if gpu_count(node) + count <= gpus).append(worker)
    nodes[0].append(last)
    return [sorted(node, key=everyone.index) for node in nodes]


def nodes_of(cell: Cell, source: GpuSource, site: Site) -> list[list[Member]]:
    """On the site's nodes, or on this one if it is larger."""
    return pack(cell, max(len(candidates(cell, source, site)) if cell.roles else 0, node_gpus(site)))


def gpu_count(node: Sequence[Member]) -> int:
    return sum(member.cell.gpus.count for member in node)


def share(cell: Cell, node: Sequence[Member]) -> Cell:
    """The cell as one node's checks and leases see it."""
    return cell.model_copy(update={"gpus": cell.gpus.model_copy(update={"count": gpu_count(node)})})


def this_node() -> str:
    """As Slurm names it."""
    return os.environ.get("SLURMD_NODENAME") or socket.gethostname().partition(".")[0]


def spread(cell: Cell, site: Site) -> dict[str, list[Member]]:
    """Over the nodes of the allocation that we are in. Empty where the cell is to run on this node alone."""
    if not cell.roles or (here := len(candidates(cell, detect(site), site))) >= cell.gpus.count:
        return {}
    nodes, me = pack(cell, max(here, node_gpus(site))), this_node()
    names = sorted(hostnames(os.environ.get("SLURM_JOB_NODELIST")), key=lambda name: (name != me, name))
    # The job may have been given only some of each node's GPUs.
    if me in names and here >= max(role.gpus.count for role in cell.roles.of_workers.values()):
        nodes = pack(cell, here)
    if not 1 < len(nodes) <= len(names):
        return {}
    require_interface(site, len(nodes))
    return dict(zip(names, nodes, strict=False))


def require_interface(site: Site, nodes: int) -> None:
    if nodes > 1 and not site.node.interface:
        cause = f"{site.file or NAME}: node.interface: is needed for a cell that spans {nodes} nodes"
        advice = 'Name the network interface between the nodes, as in interface = "eth0" under [node].'
        raise fault_error(Verdict.CONFIG, cause, advice=advice)
