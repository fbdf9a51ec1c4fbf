"""Watches a ready server for the rest of its life, and judges it by progress alone."""

import json
import logging
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import Future, wait
from contextlib import contextmanager, suppress
from dataclasses import asdict, dataclass
from functools import partial
from pathlib import Path

from servegate import clock
from servegate.client.client import Client, start_thread
from servegate.client.endpoint import Endpoint
from servegate.diagnosis import log
from servegate.diagnosis.diagnosis import Diagnosis, first_exit
from servegate.node.gpus import Gpu, Reading
from servegate.record.activity import Counters
from servegate.record.store import write_atomically
from servegate.record.verdict import Fault, Verdict
from servegate.runtimes.base import Instance

logger = logging.getLogger(__name__)

Readings = Callable[[], Sequence[tuple[Gpu, Reading]]]
"""Gives those of all a cell's GPUs."""

SEE_HANG = "Its state at the time is in hang/, among the artifacts."

_WORK = ("output_tokens", "computed_tokens", "spec_steps")
_POLL = 0.2
_SAMPLE = 1.0
_SILENCE = 3.0
"""Seconds without progress that confirm a fatal line, and seconds that a port may stay closed."""
_IN_FLIGHT = 1.5
"""Tokens that arrive this soon after a fatal line may have been made before it."""
_HANG_SECONDS = 5
_HANG_PROCESSES = 32


class ProgressTracker:
    """When the server last made progress, going by tokens and by its counters."""

    def __init__(self, counter_lag: float) -> None:
        self.timer_start = clock.monotonic()
        """When progress was last noticed, or began to be expected."""
        self.worked_after = 0.0
        """The server is known to have worked after this."""
        self.counters = Counters()
        self.counters_at = 0.0
        self.counter_lag = counter_lag

    def beat(self) -> None:
        self.timer_start = self.worked_after = clock.monotonic()

    def reset_timer(self) -> None:
        """Nothing was asked of the server until now."""
        self.timer_start = clock.monotonic()

    def record(self, counters: Counters) -> None:
        if counters == Counters():
            return
        now = clock.monotonic()
        if advanced(self.counters, counters):
            # The work may have been done right after the previous reading, however old that is.
            self.timer_start = now
            self.worked_after = max(self.worked_after, self.counters_at - self.counter_lag)
        self.counters, self.counters_at = counters, now


def _in_engine(counters: Counters) -> float:
    return (counters.running or 0) + (counters.waiting or 0)


def advanced(before: Counters, after: Counters) -> bool:
    """Whether the engine did work between two readings."""

    def grew(earlier: float | None, later: float | None) -> bool:
        return earlier is not None and later is not None and later > earlier

    if any(grew(getattr(before, name), getattr(after, name)) for name in _WORK):
        return True
    # A long prefill shows only in these two, but a request that merely arrives may move them too.
    prefilled = grew(before.prompt_tokens, after.prompt_tokens) or grew(before.kv_use, after.kv_use)
    return prefilled and _in_engine(after) <= _in_engine(before)


@dataclass(frozen=True)
class WatchMode:
    """What the running test lets the watchdog expect."""

    timed: bool
    telemetry: bool


class Watchdog:
    """Sets `fault` once the server exits, logs a fatal line, closes its port or stalls.

    The thread that decides sends no request, so a server that hangs cannot hang it.
    """

    def __init__(
        self,
        endpoint: Endpoint,
        diagnoses: Sequence[Diagnosis],
        *,
        stall: float,
        read_counters: Callable[[], Counters],
        save_hang: Callable[[], None],
    ) -> None:
        self.tracker = ProgressTracker(endpoint.dialect.counter_lag)
        self.fault: Fault | None = None
        self._endpoint = endpoint
        self._client = Client(endpoint)
        self.diagnoses = diagnoses
        self._stall = stall
        self.read_counters = read_counters
        self._save_hang = save_hang
        self._mode: WatchMode | None = None
        self._ports: dict[Client, Diagnosis | None] = {self._client: diagnoses[-1] if diagnoses else None}
        self._refused: dict[Client, tuple[float, str] | None] = {}
        self._answered = 0.0
        """When the latest of our own generations that succeeded was sent."""
        self._log_at_progress = (0.0, 0)
        self._over = threading.Event()
        self._generation: Future[None] | None = None
        self._poller = self._every(_POLL, self.poll)

    def start(self) -> None:
        self._poller.start()
        self._every(_SAMPLE, self._poll_counters).start()
        self._every(_SAMPLE, self._check_port).start()

    def close(self) -> None:
        self._over.set()
        if self._poller.is_alive():
            self._poller.join(timeout=1)

    @contextmanager
    def expecting(self, mode: WatchMode) -> Iterator[None]:
        outer = self._mode
        self.tracker.reset_timer()
        self._mode = mode
        try:
            yield
        finally:
            self._mode = outer

    def settle(self) -> Fault | None:
        """Wait until the server has either shown a fault or answered again, for a few seconds."""
        start = clock.monotonic()
        if not clock.wait(self._over, _SAMPLE):
            self._try_generation()
        while self._answered < start and clock.monotonic() - start < 2 * _SILENCE:
            if clock.wait(self._over, _POLL / 4):
                break
        # An exit is certain, but its diagnosis may have a long log to read.
        if any(diagnosis.instance.exit() for diagnosis in self.diagnoses):
            clock.wait(self._over, 60)
        return self.fault

    def _every(self, seconds: float, step: Callable[[], None]) -> threading.Thread:
        def repeat() -> None:
            try:
                while not clock.wait(self._over, seconds):
                    step()
            except Exception as error:  # noqa: BLE001 - a watchdog that died in silence would hang the run
                cause = log.clip(f"the watchdog failed: {error!r}")
                self._set_fault(
                    Fault(
                        verdict=Verdict.INTERNAL,
                        cause=cause,
                        advice="This is a bug in servegate. Please report it.",
                    )
                )

        return threading.Thread(target=repeat, name="servegate-watchdog", daemon=True)

    def _set_fault(self, fault: Fault) -> None:
        if not self._over.is_set():
            logger.debug("fault: %s: %s", fault.verdict.value, self._endpoint.redact(fault.cause))
            self.fault = fault
            self._over.set()

    def _poll_counters(self) -> None:
        mode, silent = self._mode, clock.monotonic() - self.tracker.worked_after > _SAMPLE
        # Metrics cost the server time, so they are read only when tokens do not already tell.
        if mode and (mode.telemetry or not mode.timed or silent):
            self.tracker.record(self.read_counters())

    def _check_port(self) -> None:
        for client in self._ports:
            reason = client.connect_error()
            self._refused[client] = (
                (self._refused.get(client) or (clock.monotonic(), reason)) if reason else None
            )

    def _try_generation(self) -> None:
        def attempt() -> None:
            sent = clock.monotonic()
            if self._client.generates(2 * _SILENCE):
                self._answered = sent

        if self._generation is None or self._generation.done():
            self._generation = start_thread(attempt)

    def poll(self) -> None:
        """Look for a fault once."""
        if (
            fault := first_exit(self.diagnoses)
            or self._fatal_line()
            or self._port_closed()
            or self._stalled()
        ):
            self._conclude(fault)

    def _conclude(self, fault: Fault) -> None:
        if fault.verdict is Verdict.HUNG:
            self._save_hang()
        self._set_fault(fault)

    def _fatal_line(self) -> Fault | None:
        for diagnosis in self.diagnoses:
            scanner = diagnosis.scanner
            scanner.scan(_POLL)
            scanner.dismiss(
                lambda hit: hit.seen < max(self.tracker.worked_after - _IN_FLIGHT, self._answered)
            )
            if not scanner.hits:
                continue
            since = min(hit.seen for hit in scanner.hits)
            if self._mode and self._mode.timed:
                since = max(since, self.tracker.timer_start)
            else:
                # No client is reporting, so only a request of our own can clear the server.
                self._try_generation()
            if clock.monotonic() - since > _SILENCE:
                return diagnosis.fatal_line_fault()
        return None

    def _port_closed(self) -> Fault | None:
        for client, diagnosis in self._ports.items():
            refused = self._refused.get(client)
            if refused is None or clock.monotonic() - refused[0] < _SILENCE - _SAMPLE / 2:
                continue
            event = f"{diagnosis.who if diagnosis else 'the server'} at {client.endpoint.url} went away"
            advice = "Read the server's own log."
            if diagnosis:
                return diagnosis.explain(event, advice)
            return Fault(verdict=Verdict.CRASHED, cause=event, evidence=refused[1], advice=advice)
        return None

    def _stalled(self) -> Fault | None:
        mode, tracker = self._mode, self.tracker
        if mode is None or not (mode.timed or _in_engine(tracker.counters)):
            tracker.reset_timer()
        engine = self.diagnoses[-1] if self.diagnoses else None
        if engine and self._log_at_progress[0] != tracker.timer_start:
            self._log_at_progress = (tracker.timer_start, log.size(engine.instance.log))
        if clock.monotonic() - tracker.timer_start <= self._stall:
            return None
        cause = f"the server made no progress for {self._stall:g} s"
        evidence = "no token arrived, and the engine gave no counters"
        unseen = "a prefill"
        if tracker.counters_at > tracker.timer_start:
            running, waiting = tracker.counters.running or 0, tracker.counters.waiting or 0
            evidence = f"its counters stood still, with {running:g} requests running and {waiting:g} waiting"
            unseen = "one step"
        advice = f"{SEE_HANG} If {unseen} can take this long, raise timeouts.stall."
        return self._hang(cause, evidence, advice)

    def _hang(self, cause: str, evidence: str, advice: str) -> Fault:
        if self.diagnoses:
            return self.diagnoses[-1].hang(cause, evidence, advice, after=self._log_at_progress[1])
        return Fault(verdict=Verdict.HUNG, cause=cause, evidence=evidence, advice=advice)


def save_hang(
    folder: Path, metrics: Mapping[str, Endpoint], instances: Sequence[Instance], readings: Readings
) -> None:
    """Any of these may hang too, so they run side by side and the late ones are left behind.

    `metrics` has the servers whose metrics are kept, by the names of their files.
    """
    endpoint = next(iter(metrics.values()))
    deadline = clock.monotonic() + _HANG_SECONDS

    def save(name: str, read: Callable[[], str | None], mask: Callable[[str], str] = endpoint.redact) -> None:
        # A full disk must not hide the hang.
        with suppress(OSError):
            if text := read():
                write_atomically(folder / name, mask(text))

    def in_parallel(jobs: Sequence[Callable[[], None]]) -> None:
        wait([start_thread(job) for job in jobs], max(0, deadline - clock.monotonic()))

    def stacks(instance: Instance) -> None:
        def dump(pid: int) -> None:
            argv = ["py-spy", "dump", "--nonblocking", "--pid", str(pid)]
            save(f"stacks-{instance.name}-{pid}.txt", partial(instance.run, argv, _HANG_SECONDS - 1))

        in_parallel([partial(dump, pid) for pid in instance.pids()[:_HANG_PROCESSES]])

    def gpu_state() -> str:
        return json.dumps([{"index": gpu.index, **asdict(it)} for gpu, it in readings()], indent=2) + "\n"

    in_parallel(
        [
            *(partial(save, name, partial(Client(each).fetch, "/metrics")) for name, each in metrics.items()),
            partial(save, "gpus.json", gpu_state, mask=str),
            *(partial(stacks, instance) for instance in instances),
        ]
    )
