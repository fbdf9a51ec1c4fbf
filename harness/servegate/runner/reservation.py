"""What a cell holds of the node: GPUs with free memory, ports, and a JIT cache."""

from collections.abc import Callable
from contextlib import ExitStack, suppress
from pathlib import Path

from servegate.catalog.cell import Cell
from servegate.config.site import Site
from servegate.node import leases
from servegate.node.gpus import Gpu, GpuSource
from servegate.node.jit_cache import jit_cache
from servegate.node.leases import Lease
from servegate.node.preflight import PreflightCheck, candidates
from servegate.node.vram import await_idle, check_vram
from servegate.record.verdict import FaultError
from servegate.registry import backend_for
from servegate.runtimes.orphans import sweep


class Reservation:
    """Taken for one start, and given back with `release`, or at the end of `held`.

    `cell` counts the GPUs of all its processes on this node, and `ports` their ports.
    """

    def __init__(
        self,
        cell: Cell,
        site: Site,
        source: GpuSource,
        progress: Callable[[str], None],
        ports: int,
        host: str,
    ) -> None:
        self.lease: Lease | None = None
        self._cell = cell
        self._site = site
        self._source = source
        self._progress = progress
        self._fraction = backend_for(cell).requested(cell).memory_fraction
        self._ports, self._host = ports, host
        self._jit_caches: dict[str, Path] = {}
        self.held = ExitStack()
        """Gives everything back when it ends. After an error the JIT cache counts as damaged."""

    @property
    def gpus(self) -> tuple[Gpu, ...]:
        return self.lease.gpus if self.lease else ()

    @property
    def complete(self) -> bool:
        return self.lease is not None and len(self.gpus) == self._cell.gpus.count

    def take_what_is_free(self) -> None:
        """Without waiting: the ports, and the GPUs too if all of them are free and idle now."""
        count = self._cell.gpus.count
        with suppress(FaultError):
            self._acquire(count, wait=False)
        # Room for the cell is not enough: the rest may be a live server's.
        if not (self.lease and all(each.ok for each in check_vram(self.gpus, self._source, None))):
            self._acquire(0)

    def take(self, *, containers: bool) -> list[PreflightCheck]:
        """Wait for the GPUs, unless they are held already, and then for their memory. Gives its state."""
        self._remove_orphans(containers)
        if not self.complete:
            self._acquire(self._cell.gpus.count)
        # A lock dies with its holder, whose server does not: it may have died while we waited.
        if not all(map(self._clean, self.gpus)):
            self._remove_orphans(containers)
        return await_idle(
            self.gpus,
            self._source,
            self._fraction,
            balanced=backend_for(self._cell).balances_vram,
            timeout=self._cell.timeouts.release,
            progress=self._progress,
        )

    def jit_cache(self, image: str, process: str) -> Path:
        if process not in self._jit_caches:
            self._jit_caches[process] = self.held.enter_context(jit_cache(self._site, image))
        return self._jit_caches[process]

    def release(self) -> None:
        self.held.close()
        self.lease, self._jit_caches = None, {}

    def _acquire(self, count: int, *, wait: bool = True) -> None:
        self.release()
        self.lease = lease = leases.acquire(
            self._site,
            label=self._cell.id,
            candidates=candidates(self._cell, self._source, self._site),
            count=count,
            ports=self._ports,
            progress=self._progress,
            usable=self._clean,
            wait=wait,
            in_a_row=bool(self._cell.roles),
            host=self._host,
        )
        self.held.callback(lease.release)

    def _clean(self, gpu: Gpu) -> bool:
        return all(check.ok for check in check_vram([gpu], self._source, self._fraction))

    def _remove_orphans(self, containers: bool) -> None:
        # One that will not go is this cell's trouble only if it holds VRAM, which is checked afterwards.
        with suppress(FaultError):
            sweep(self._site, self._progress, containers=containers)
