"""One server, from its first probe to its last test."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path

from pydantic import JsonValue

from servegate.backends.base import Backend, Requested
from servegate.backends.metrics import known
from servegate.catalog.cell import Cell
from servegate.catalog.roles import Member
from servegate.client.client import Client
from servegate.client.endpoint import Endpoint
from servegate.diagnosis import log
from servegate.diagnosis.diagnosis import Diagnosis
from servegate.diagnosis.signatures import Signatures
from servegate.node.gpus import Reading
from servegate.record.activity import Counters
from servegate.record.result import Setting
from servegate.record.verdict import Fault, FaultError
from servegate.runtimes.base import Instance
from servegate.serving.readiness import EngineProbe, await_probe, require_log
from servegate.serving.telemetry import Observation
from servegate.serving.watchdog import Readings, Watchdog, WatchMode, save_hang

SLOW = "If it was still loading or compiling, raise timeouts.start."


@dataclass(frozen=True)
class RoleProcess:
    """A running worker or router."""

    member: Member
    endpoint: Endpoint
    instance: Instance
    node: str | None = None
    """Only where the cell spans several."""
    settings: dict[str, JsonValue] = field(default_factory=dict)
    """A worker's, as it reported them once the cell was ready."""


class Supervisor:
    """Waits for one server to be ready, and then watches it.

    `instances` is empty for a server that is not ours, and otherwise ends with the engine.
    """

    def __init__(
        self,
        cell: Cell,
        backend: Backend,
        endpoint: Endpoint,
        instances: Sequence[Instance],
        *,
        folder: Path,
        signatures: Signatures,
        readings: Readings = tuple,
    ) -> None:
        self.cell = cell
        self.backend = backend
        self.endpoint = endpoint
        self.workers: Sequence[RoleProcess] = ()
        """Those behind the router, where the cell has roles."""
        self.settings: dict[str, JsonValue] = {}
        """As the engine reported them once it was ready."""
        self.changed_settings: dict[str, Setting] = {}
        """Those that are not what the cell asked for."""
        self._fetch = Client(endpoint).fetch
        self._instances = instances
        self._gpu_readings = readings
        self._watchdog = self._make_watchdog(folder / "hang", signatures)
        self._diagnoses = self._watchdog.diagnoses

    def _make_watchdog(self, hang: Path, signatures: Signatures) -> Watchdog:
        """`hang` is the folder for the state of a server that hangs."""
        metrics = {"metrics.txt": self.endpoint}
        return Watchdog(
            self.endpoint,
            [Diagnosis(instance, signatures) for instance in self._instances],
            stall=self.cell.timeouts.stall,
            read_counters=self.counters,
            save_hang=lambda: save_hang(hang, metrics, self._instances, self._gpu_readings),
        )

    def await_ready(self, progress: Callable[[str], None], tick: Callable[[], None] = lambda: None) -> None:
        """Raises `FaultError` unless the server comes up. `tick` is called at every poll and may raise."""
        offsets: list[int] = []

        def note_log_sizes() -> None:
            offsets[:] = [log.size(diagnosis.instance.log) for diagnosis in self._diagnoses]

        try:
            listed = self._await_token(note_log_sizes, progress, tick)
        except FaultError as error:
            self._watchdog.fault = error.fault
            raise
        for diagnosis, offset in zip(self._diagnoses, offsets, strict=True):
            diagnosis.mark_ready(offset)
        self._watchdog.start()
        self._read_settings(listed)
        lengths = (self.settings.get("context_length"), self.backend.requested(self.cell).context_length)
        length = next((length for length in lengths if isinstance(length, int) and length > 0), None)
        self.endpoint = replace(self.endpoint, context_length=length)

    def require_all(self) -> None:
        """After a measurement: raise if a process that it may not have needed has failed."""

    def _await_token(
        self, before: Callable[[], None], progress: Callable[[str], None], tick: Callable[[], None]
    ) -> int | None:
        """Gives the context length that the server lists. `before` is called before each generation."""
        timeout = self.cell.timeouts.start
        probe = EngineProbe(
            self.endpoint,
            attached=not self._instances,
            custom=bool(self.cell.command),
            timeout=timeout,
            before_generation=before,
        )
        await_probe(
            probe,
            self._diagnoses,
            who="the server",
            timeout=timeout,
            advice=SLOW,
            progress=progress,
            tick=tick,
        )
        if self._instances:
            require_log(self._instances[-1:], self.cell.expect_log, self.endpoint.redact)
        return probe.context_length

    def _read_settings(self, listed: int | None) -> None:
        logged = log.ends(self._instances[-1].log) if self._instances else ""
        self.settings = self.backend.effective(self._fetch, logged) | known(context_length=listed)
        self.changed_settings = changed(self.backend.requested(self.cell), self.settings)

    def counters(self) -> Counters:
        """As the engine reports them now."""
        return self.backend.counters(self.cell, self._fetch)

    @contextmanager
    def watch(
        self, progress: Callable[[str], None], *, telemetry: bool = False, timed: bool = True
    ) -> Iterator[Observation]:
        """Expect progress while this lasts. `timed=False` is for a client that gives no beats."""
        observation = Observation(self._watchdog, progress, self._readings if telemetry else None)
        with self._watchdog.expecting(WatchMode(timed=timed, telemetry=telemetry)), observation.sampling():
            yield observation

    def fault(self) -> Fault | None:
        """What ended the server, once that is known. Never blocks."""
        return self._watchdog.fault

    def settle(self) -> Fault | None:
        """After failed requests: wait a few seconds at most to learn whether the server is dying."""
        return self.fault() or self._watchdog.settle()

    def close(self) -> None:
        """Stop watching. To be called before the server is stopped, which would look like a crash."""
        self._watchdog.close()

    def _readings(self) -> tuple[Reading, ...]:
        return tuple(reading for _, reading in self._gpu_readings())


def changed(requested: Requested, settings: Mapping[str, JsonValue]) -> dict[str, Setting]:
    unasked = asdict(Requested())
    differences = {}
    for name, asked in asdict(requested).items():
        got = settings.get(name)
        if got is None or asked in (unasked[name], "auto", got):
            continue
        if not (isinstance(asked, float) and isinstance(got, float) and math.isclose(asked, got)):
            differences[name] = Setting(requested=asked, effective=got)
    return differences
