"""One server, from its first probe to its last test."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import asdict, replace
from pathlib import Path

from pydantic import JsonValue

from servegate.backends.base import Backend, Requested
from servegate.catalog.cell import Cell
from servegate.client.client import Client
from servegate.client.endpoint import Endpoint
from servegate.diagnosis import log
from servegate.diagnosis.diagnosis import Diagnosis
from servegate.diagnosis.signatures import Signatures
from servegate.node.gpus import Gpu, GpuSource, Reading
from servegate.record.activity import Counters
from servegate.record.result import Setting
from servegate.record.verdict import Fault, FaultError
from servegate.runtimes.base import Instance
from servegate.serving.readiness import EngineProbe, await_probe, require_log
from servegate.serving.telemetry import Observation
from servegate.serving.watchdog import Watchdog, WatchMode, save_hang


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
        gpus: Sequence[Gpu],
        source: GpuSource,
    ) -> None:
        self.cell = cell
        self.backend = backend
        self.endpoint = endpoint
        self.settings: dict[str, JsonValue] = {}
        """As the engine reported them once it was ready."""
        self.changed_settings: dict[str, Setting] = {}
        """Those that are not what the cell asked for."""
        self._fetch = Client(endpoint).fetch
        self._engine = instances[-1] if instances else None
        self._gpus = gpus
        self._source = source
        self._diagnoses = [Diagnosis(instance, signatures) for instance in instances]
        self._watchdog = Watchdog(
            endpoint,
            self._diagnoses,
            stall=cell.timeouts.stall,
            read_counters=self.counters,
            save_hang=lambda: save_hang(folder / "hang", endpoint, instances, gpus, source),
        )

    def await_ready(self, progress: Callable[[str], None], tick: Callable[[], None] = lambda: None) -> None:
        """Raises `FaultError` unless the server comes up. `tick` is called at every poll and may raise."""
        offsets: list[int] = []

        def note_log_sizes() -> None:
            offsets[:] = [log.size(diagnosis.instance.log) for diagnosis in self._diagnoses]

        timeout = self.cell.timeouts.start
        probe = EngineProbe(
            self.endpoint,
            attached=not self._engine,
            custom=bool(self.cell.command),
            timeout=timeout,
            before_generation=note_log_sizes,
        )
        try:
            await_probe(
                probe,
                self._diagnoses,
                who="the server",
                timeout=timeout,
                advice="If it was still loading or compiling, raise timeouts.start.",
                progress=progress,
                tick=tick,
            )
            if self._engine:
                require_log(self._engine, self.cell.expect_log)
        except FaultError as error:
            self._watchdog.fault = error.fault
            raise
        for diagnosis, offset in zip(self._diagnoses, offsets, strict=True):
            diagnosis.mark_ready(offset)
        self._watchdog.start()
        logged = log.ends(self._engine.log) if self._engine else ""
        self.settings = self.backend.effective(self._fetch, logged)
        requested = self.backend.requested(self.cell)
        lengths = (probe.context_length, self.settings.get("context_length"), requested.context_length)
        length = next((length for length in lengths if isinstance(length, int) and length > 0), None)
        self.endpoint = replace(self.endpoint, context_length=length)
        if probe.context_length:
            self.settings["context_length"] = probe.context_length
        self.changed_settings = _changed(requested, self.settings)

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
        return tuple(self._source.reading(gpu) for gpu in self._gpus)


def _changed(requested: Requested, settings: Mapping[str, JsonValue]) -> dict[str, Setting]:
    unasked = asdict(Requested())
    differences = {}
    for name, asked in asdict(requested).items():
        got = settings.get(name)
        if got is None or asked in (unasked[name], "auto", got):
            continue
        if not (isinstance(asked, float) and isinstance(got, float) and math.isclose(asked, got)):
            differences[name] = Setting(requested=asked, effective=got)
    return differences
