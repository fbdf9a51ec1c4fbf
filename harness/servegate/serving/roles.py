"""Starts a cell's workers and router in their order, and supervises them as one server."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Self

from servegate import clock
from servegate.backends.disaggregation import Disaggregation, combined
from servegate.backends.flags import integer
from servegate.backends.metrics import known
from servegate.catalog.cell import Cell
from servegate.catalog.roles import DECODE, PREFILL
from servegate.client.client import Client, start_thread
from servegate.diagnosis import log
from servegate.diagnosis.signatures import Signatures
from servegate.record.activity import Counters
from servegate.record.verdict import FaultError, Verdict, fault_error
from servegate.registry import backend_for
from servegate.serving.readiness import EngineProbe, await_probe, require_log
from servegate.serving.role_watchdog import Processes, RolesWatchdog
from servegate.serving.supervisor import SLOW, RoleProcess, Supervisor, changed
from servegate.serving.watchdog import Readings, save_hang

_LEAST_FOR_ROUTER = 60
"""Seconds that the router has, however much of `timeouts.start` the workers have taken."""


class _WorkerProbe(EngineProbe):
    def generates(self) -> bool:
        """A worker cannot be asked on its own."""
        return True


class _RouterProbe(EngineProbe):
    """A router is healthy before it has any worker, and serves before it has all."""

    backend: Disaggregation
    workers: int

    def generates(self) -> bool:
        if not super().generates():
            return False
        count = self.backend.known_workers(self._client.fetch)
        self.state = f"the router has {count} of the {self.workers} workers"
        return count is None or count >= self.workers


class RolesSupervisor(Supervisor):
    """Requests go to the router. Counters and settings come from the workers."""

    backend: Disaggregation
    _watchdog: RolesWatchdog

    def __init__(
        self, cell: Cell, processes: Processes, folder: Path, signatures: Signatures, readings: Readings
    ) -> None:
        *workers, router = processes.all
        urls = tuple(worker.endpoint.url for worker in workers)
        endpoint = replace(router.endpoint, workers=urls, admin_key=workers[0].endpoint.admin_key)
        self._processes = processes
        super().__init__(
            cell,
            backend_for(cell),
            endpoint,
            [each.instance for each in processes.all],
            folder=folder,
            signatures=signatures,
            readings=readings,
        )
        self.workers = workers
        self._left = cell.timeouts.start

    def _make_watchdog(self, hang: Path, signatures: Signatures) -> RolesWatchdog:
        metrics = {f"metrics-{each.member.name}.txt": each.endpoint for each in self._processes.all[:-1]}
        return RolesWatchdog(
            self.endpoint,
            self._processes,
            stall=self.cell.timeouts.stall,
            read_counters=self.counters,
            save_hang=lambda: save_hang(hang, metrics, self._instances, self._gpu_readings),
        )

    @classmethod
    def start(
        cls,
        cell: Cell,
        start_workers: Sequence[Callable[[], RoleProcess]],
        start_router: Callable[[], RoleProcess],
        *,
        folder: Path,
        signatures: Signatures,
        readings: Readings,
        in_doubt: Callable[[], bool],
        progress: Callable[[str], None],
        tick: Callable[[], None],
    ) -> Self:
        """The workers load side by side. It returns once they are up and the router has been started."""
        backend, began = backend_for(cell), clock.monotonic()
        assert isinstance(backend, Disaggregation)
        router = [start_router()] if backend.router_first(cell) else []
        workers = [start() for start in start_workers]
        processes = Processes([*workers, *router], signatures, in_doubt)
        for worker, diagnosis in zip(workers, processes.diagnoses, strict=False):
            timeout = cell.timeouts.start
            probe = _WorkerProbe(
                worker.endpoint, attached=False, custom=False, timeout=timeout, before_generation=tick
            )
            others = [each for each in processes.diagnoses if each is not diagnosis]
            with _blamed(processes, probe, worker):
                await_probe(
                    probe,
                    [*others, diagnosis],
                    who=diagnosis.who,
                    timeout=timeout,
                    advice=SLOW,
                    progress=partial(_say, progress, worker.member.name),
                    tick=tick,
                    since=began,
                )
            worker.settings.update(known(context_length=probe.context_length))
        if len(names := {worker.endpoint.model for worker in workers}) > 1:
            cause = f"the workers serve the model under different names: {', '.join(sorted(names))}"
            raise fault_error(
                Verdict.CONFIG, cause, advice="Keep the weights at the same path on every node."
            )
        if not router:
            processes.add(start_router())
        supervisor = cls(cell, processes, folder, signatures, readings)
        supervisor._left = round(max(began + cell.timeouts.start - clock.monotonic(), _LEAST_FOR_ROUTER))
        return supervisor

    def counters(self) -> Counters:
        read = [(each.member.role, start_thread(partial(_counters, each))) for each in self.workers]
        return combined(
            *([future.result() for its, future in read if its == role] for role in (PREFILL, DECODE))
        )

    def require_all(self) -> None:
        if fault := self._watchdog.require_health(self.cell.timeouts.stall):
            raise FaultError(fault)

    def _await_token(
        self, before: Callable[[], None], progress: Callable[[str], None], tick: Callable[[], None]
    ) -> int | None:
        probe = _RouterProbe(
            self.endpoint, attached=False, custom=False, timeout=self._left, before_generation=before
        )
        probe.backend, probe.workers = self.backend, len(self.workers)
        try:
            await_probe(
                probe,
                self._diagnoses,
                who="the router",
                timeout=self._left,
                advice=SLOW,
                progress=progress,
                tick=tick,
            )
        except FaultError as error:
            fault = (
                self._processes.first_cause(error.fault) if error.fault.role or probe.error else error.fault
            )
            if fault.verdict is Verdict.HUNG:
                cause = f"no token came through the router in {self._left:g} s"
                fault = self._processes.hang(cause, f"last probe: {probe.state}", SLOW)
            raise FaultError(fault) from None
        require_log([worker.instance for worker in self.workers], self.cell.expect_log, self.endpoint.redact)
        return None

    def _read_settings(self, listed: int | None) -> None:
        for worker in self.workers:
            cell, backend = worker.member.cell, backend_for(worker.member.cell)
            told = backend.effective(Client(worker.endpoint).fetch, log.ends(worker.instance.log))
            worker.settings.update(told | worker.settings)
            differences = changed(backend.requested(cell), worker.settings)
            self.changed_settings |= {f"{cell.role}.{name}": each for name, each in differences.items()}
        prefill, decode = self.workers[0].settings, self.workers[-1].settings
        lengths = filter(None, (integer(each.get("context_length")) for each in (prefill, decode)))
        of_the_cache = {name: prefill.get(name) for name in ("prefix_caching", "kv_pool_tokens")}
        self.settings = known(**{**decode, **of_the_cache, "context_length": min(lengths, default=None)})


def _counters(worker: RoleProcess) -> Counters:
    return backend_for(worker.member.cell).counters(worker.member.cell, Client(worker.endpoint).fetch)


def _say(progress: Callable[[str], None], name: str, text: str) -> None:
    progress(f"{name}: {text}")


@contextmanager
def _blamed(processes: Processes, probe: EngineProbe, worker: RoleProcess) -> Iterator[None]:
    try:
        yield
    except FaultError as error:
        if error is probe.error:
            error.fault.role, error.fault.host = worker.member.role, worker.node
        raise FaultError(processes.first_cause(error.fault) if error.fault.role else error.fault) from None
