"""What the backends that are driven by flags have in common."""

import math
import re
from abc import abstractmethod
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cache
from typing import ClassVar

from pydantic import JsonValue, TypeAdapter
from ruamel.yaml import YAML

from servegate.backends.base import Backend, KvMemory
from servegate.backends.flags import Flags, same, words
from servegate.backends.launch import HOST, Checkpoint, Command, Placement
from servegate.backends.tiers import GB, GIB, KEPT_BY_SIDECAR, ranks, tensor_parallel
from servegate.bundled import FIXTURES
from servegate.catalog.cell import Cell
from servegate.catalog.spec import Spec


class Curve(Spec):
    lengths: dict[int, float]
    """Draft length to acceptance length."""


@cache
def curves() -> dict[str, Curve]:
    return TypeAdapter(dict[str, Curve]).validate_python(YAML(typ="safe").load(FIXTURES / "acceptance.yaml"))


Tier = Callable[[Cell, Placement, Command], None]
"""Adds an offload tier to a command."""

_STOCK_START_LIMIT = 600


@dataclass(frozen=True)
class ManagedFlag:
    """A flag that the harness sets itself."""

    value: JsonValue
    """None leaves the flag out."""
    fix: str
    """What to do instead of giving it in `args`."""
    agrees: JsonValue = None
    """What `args` may say all the same."""


class Engine(Backend):
    """A backend that is driven by flags, some of which the harness sets."""

    plain_flags = weights_on_gpu = True
    aliases: ClassVar[Mapping[str, str]] = {}
    """Other names of the flags that the harness sets or reads."""
    tiers: ClassVar[Mapping[str, Tier]] = {}
    start_limits: ClassVar[tuple[str, ...]] = ()
    """Variables with which the engine gives up on a slow start by itself, in seconds."""
    draft_flag = draft_revision_flag = ""
    """Those that name a draft's repo and its revision, where the engine has them."""
    pool_pattern = ""
    """Captures the GiB of one rank's KV pool in the log."""

    @abstractmethod
    def entry(self, cell: Cell, placement: Placement) -> tuple[str, ...]:
        """The words before the first flag."""

    @abstractmethod
    def managed_flags(self, cell: Cell, placement: Placement) -> dict[str, ManagedFlag]: ...

    def drafts(self, flags: Flags) -> tuple[Checkpoint, ...]:
        repo = flags.text(self.draft_flag)
        return (Checkpoint(repo, flags.text(self.draft_revision_flag)),) if repo else ()

    def place_drafts(self, flags: Flags, placement: Placement) -> None:
        """Point the flags that name a draft's repo at its folder."""
        if repo := flags.text(self.draft_flag):
            flags.set(self.draft_flag, placement.path(repo))

    def force(self, command: Command, length: float) -> None:
        """Inject an acceptance length. Reached only where `requested` gives a draft length."""

    def profile(self, command: Command, folder: str) -> None:
        """Turn on the profiler's routes, where the engine has them."""

    def flags(self, cell: Cell) -> Flags:
        return Flags(cell.args, self.aliases)

    def checkpoints(self, cell: Cell) -> tuple[Checkpoint, ...]:
        drafts = (draft for draft in self.drafts(self.flags(cell)) if draft.repo != cell.model.repo)
        return (*super().checkpoints(cell), *drafts)

    def command(self, cell: Cell, placement: Placement) -> Command:
        managed = self.managed_flags(cell, placement)
        flags = Flags(cell.args, self.aliases, abbreviable=tuple(managed))
        command = Command(self.entry(cell, placement), flags, dict(cell.env))
        manage(command, managed)
        if cell.timeouts.start > _STOCK_START_LIMIT:
            command.default_env(**dict.fromkeys(self.start_limits, str(math.ceil(cell.timeouts.start))))
        self.place_drafts(flags, placement)
        if cell.role and self.disaggregation:
            self.disaggregation.pair(
                cell, placement, command, lambda: self._offload(cell, placement, command)
            )
        else:
            self._offload(cell, placement, command)
        if cell.speculation and cell.speculation.forced:
            self._follow_curve(cell, cell.speculation.forced, command)
        if forced := self.forced(command):
            command.forced_acceptance = forced.length
        if placement.profile_dir:
            self.profile(command, placement.profile_dir)
        return command

    def _offload(self, cell: Cell, placement: Placement, command: Command) -> None:
        if cell.offload and cell.offload.tier in self.tiers:
            self.tiers[cell.offload.tier](cell, placement, command)
        elif cell.offload and cell.offloads:
            usable = ", ".join(dict.fromkeys(("none", *self.tiers)))
            message = f"{cell.backend} has no {cell.offload.tier} tier; use one of: {usable}"
            command.refuse("tier_backend", ("offload", "tier"), message)

    def _follow_curve(self, cell: Cell, name: str, command: Command) -> None:
        curve, drafted = curves().get(name), self.requested(cell).draft_length
        if curve is None:
            problem = f"there is no curve {name!r}; use one of: {', '.join(curves())}"
        elif drafted is None:
            problem = "the curve needs the number of draft tokens, which `args` does not give; add its flag"
        elif drafted not in curve.lengths:
            lowest, highest = min(curve.lengths), max(curve.lengths)
            problem = f"{name} has no draft length {drafted}; use {lowest} to {highest}"
        else:
            self.force(command, curve.lengths[drafted])
            return
        command.refuse("forced_curve", ("speculation", "forced"), problem)

    def tier_tokens(self, cell: Cell, memory: KvMemory) -> int:
        """By the tier's bytes against the pool's, or else against all of the VRAM."""
        if not (memory.pool and memory.host):
            return 0
        host_bytes = memory.host.allocated_gb * GB * (KEPT_BY_SIDECAR if memory.host.shared_memory else 1)
        sizes = re.findall(self.pool_pattern, memory.log) if self.pool_pattern else []
        gpu_bytes = max(map(float, sizes), default=0) * GIB * ranks(cell) or memory.vram_bytes
        return int(memory.pool * host_bytes / gpu_bytes) if gpu_bytes else 0


def manage(command: Command, managed: Mapping[str, ManagedFlag]) -> None:
    """Put the harness's own flags in the place of the cell's."""
    flags = command.flags
    for name, flag in managed.items():
        for key in flags.keys(name):
            if flag.agrees is None or not same(flags.value(key), flag.agrees):
                command.refuse("owned_flag", ("args", key), f"servegate sets {name} itself; {flag.fix}")
        flags.remove(name)
        if flag.value is not None:
            command.head += (name, *words(flag.value))


def managed_model(cell: Cell, value: str | None) -> ManagedFlag:
    """The weights' path or the served name, both of which `args` may give as the repo."""
    repo = cell.model.repo
    return ManagedFlag(value, f"it follows from model.repo ({repo}), so remove it", repo)


def managed_revision(cell: Cell, placement: Placement) -> ManagedFlag:
    # A snapshot's folder is one revision already.
    value = None if cell.model.repo in placement.weights else cell.model.revision
    return ManagedFlag(value, "set model.revision instead", cell.model.revision)


def managed_host(host: str = HOST) -> ManagedFlag:
    return ManagedFlag(host, f"servers listen on {HOST} only, so remove it", HOST)


def managed_port(port: int) -> ManagedFlag:
    return ManagedFlag(port, "each run picks free ports, so remove it")


def managed_size(cell: Cell) -> ManagedFlag:
    size = tensor_parallel(cell)
    fix = f"`gpus` makes it {size or 1}, so remove it, or change gpus.count or gpus.tensor_parallel"
    return ManagedFlag(size or None, fix, size or 1)
