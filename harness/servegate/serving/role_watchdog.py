"""Tells which of a cell's workers and router failed first, since one's failure soon makes others fail."""

import math
import re
import signal
import threading
from collections.abc import Callable, Sequence
from functools import partial

import requests

from servegate import clock
from servegate.client.client import Client, start_thread
from servegate.client.endpoint import Endpoint
from servegate.diagnosis.diagnosis import Diagnosis
from servegate.diagnosis.signatures import Signatures
from servegate.record.activity import Counters
from servegate.record.verdict import Fault, Verdict
from servegate.registry import backend_for
from servegate.serving.supervisor import RoleProcess
from servegate.serving.watchdog import SEE_HANG, Watchdog

_POLL = 0.2
_NEWS_SECONDS = 2.5
"""After one failure, for the news of an earlier one: a log is drained before its exit is told."""
_KILL_HEAD_START = 1
"""Seconds. A kill is told later than a line of a log is, and never follows from another role's failure."""
_AT_ONCE = 0.5
"""Seconds. On a busy node, failures that are this close may be told in either order."""
_LOST_PEER = re.compile(r"(?i)transfer\b.* failed|(?:closed|reset) by peer|connection refused|broken ?pipe")
_HEALTH_SECONDS = 25
"""SGLang takes 20 s to say that it cannot generate."""
_ODD_ONE_SECONDS = 5
"""Enough to tell the only process that is silent, once all others have answered."""
_STOOD_STILL = 10
"""Seconds without progress before a crash, after which a frozen peer is looked for."""


class Processes:
    """The workers, and the router last. `in_doubt` tells whether a node may be about to turn out lost."""

    def __init__(
        self, processes: Sequence[RoleProcess], signatures: Signatures, in_doubt: Callable[[], bool]
    ) -> None:
        self.all: list[RoleProcess] = []
        self.diagnoses: list[Diagnosis] = []
        self._signatures, self._in_doubt = signatures, in_doubt
        for process in processes:
            self.add(process)

    def add(self, process: RoleProcess) -> None:
        who = process.member.title + (f" on {process.node}" if process.node else "")
        self.all.append(process)
        self.diagnoses.append(
            Diagnosis(process.instance, self._signatures, who, process.member.role, process.node)
        )

    def first_cause(self, seen: Fault) -> Fault:
        """The earliest exit or fatal line of any process, or else the fault that was `seen`."""
        clock.sleep(_NEWS_SECONDS)
        self.await_nodes()
        times = {each: _failed_at(each) for each in self.diagnoses}
        if (earliest := min(times.values())) == math.inf:
            return seen
        close = (each for each in sorted(times, key=times.__getitem__) if times[each] <= earliest + _AT_ONCE)
        faults = (each.exit_fault() or each.fatal_line_fault() for each in close)
        return min(faults, key=lambda fault: bool(_LOST_PEER.search(f"{fault.cause} {fault.evidence}")))

    def await_nodes(self) -> None:
        while self._in_doubt():
            clock.sleep(_POLL)

    def hang(self, cause: str, evidence: str, advice: str) -> Fault:
        """Of the process that does not answer when it is asked on its own."""
        if silent := self.silent(_HEALTH_SECONDS, generate=True):
            return silent[0].hang(f"{silent[0].who} does not answer, and {cause}", evidence, advice)
        cause += (
            ", though each process answers on its own: the KV transfer or the router's queue stands still"
        )
        advice = f"Read the workers' logs, and check the transport's devices and variables. {advice}"
        return Fault(verdict=Verdict.HUNG, cause=cause, evidence=evidence, advice=advice)

    def silent(
        self,
        seconds: float,
        *,
        generate: bool = False,
        over: threading.Event | None = None,
        but: str | None = None,
    ) -> list[Diagnosis]:
        """Those that are not healthy within this time, `but` for one role.

        `generate` is for a cell that has failed already. It asks each worker for a token too, as /health may
        not reach the engine, and any answer will do.
        """
        began, done, over = clock.monotonic(), threading.Event(), over or threading.Event()

        def ask(process: RoleProcess) -> None:
            client = Client(process.endpoint)
            while not done.is_set():
                try:
                    if client.request("/health", _HEALTH_SECONDS).ok or process is self.all[-1]:
                        if generate and _may_be_asked(process):
                            client.one_token(seconds)
                        return
                except requests.RequestException:
                    pass
                clock.wait(done, 1)

        asked = {
            diagnosis: start_thread(partial(ask, process))
            for diagnosis, process in zip(self.diagnoses, self.all, strict=True)
            if diagnosis.role != but
        }
        try:
            while silent := [diagnosis for diagnosis, future in asked.items() if not future.done()]:
                limit = _ODD_ONE_SECONDS if generate and len(silent) == 1 else seconds
                if clock.monotonic() - began > limit or clock.wait(over, _POLL / 4):
                    break
            return silent
        finally:
            done.set()


def _may_be_asked(process: RoleProcess) -> bool:
    pairing = backend_for(process.member.cell).disaggregation
    return pairing is not None and pairing.alone(process.member.cell) is not None


def _failed_at(diagnosis: Diagnosis) -> float:
    diagnosis.scanner.scan(_POLL)
    times = [hit.seen for hit in diagnosis.scanner.hits]
    if ended := diagnosis.instance.exit():
        killed = ended.oom_killed or ended.code == 128 + signal.SIGKILL
        times.append(ended.at - killed * _KILL_HEAD_START)
    elif diagnosis.instance.oom_killed():
        times.append(-math.inf)
    return min(times, default=math.inf)


class RolesWatchdog(Watchdog):
    """A router's own word on its workers counts for nothing: it reports a dead one as healthy."""

    def __init__(
        self,
        endpoint: Endpoint,
        processes: Processes,
        *,
        stall: float,
        read_counters: Callable[[], Counters],
        save_hang: Callable[[], None],
    ) -> None:
        super().__init__(
            endpoint, processes.diagnoses, stall=stall, read_counters=read_counters, save_hang=save_hang
        )
        self._processes = processes
        self._ports = {
            Client(process.endpoint): diagnosis
            for process, diagnosis in zip(processes.all, processes.diagnoses, strict=True)
        }
        self._unhealthy: tuple[Diagnosis, float] | None = None
        self._concluding = threading.Event()

    def settle(self) -> Fault | None:
        """A request may have failed because a worker gave up waiting for its frozen peer."""
        return super().settle() or self.require_health(min(self._stall, _HEALTH_SECONDS))

    def require_health(self, seconds: float) -> Fault | None:
        """The fault, unless every process is healthy within this time."""
        if silent := self._processes.silent(seconds, over=self._concluding):
            # Only the thread that polls may diagnose.
            self._unhealthy = silent[0], seconds
        while (silent or self._concluding.is_set()) and not clock.wait(self._over, _POLL):
            pass
        return self.fault

    def _stalled(self) -> Fault | None:
        if self._unhealthy:
            diagnosis, seconds = self._unhealthy
            evidence = f"its /health did not succeed in {seconds:g} s"
            return diagnosis.hang(f"{diagnosis.who} does not answer", evidence, SEE_HANG)
        return super()._stalled()

    def _hang(self, cause: str, evidence: str, advice: str) -> Fault:
        self._concluding.set()
        # Before the questions, which move the counters.
        self._save_hang()
        self._save_hang = lambda: None
        return self._processes.hang(cause, evidence, advice)

    def _conclude(self, fault: Fault) -> None:
        self._concluding.set()
        idle = clock.monotonic() - self.tracker.timer_start
        if fault.verdict is Verdict.HUNG:
            self._processes.await_nodes()
            lost = (
                each.exit_fault() for each in self.diagnoses if (end := each.instance.exit()) and end.lost
            )
            fault = next(filter(None, lost), fault)
        else:
            fault = self._processes.first_cause(fault)
        if fault.verdict is Verdict.CRASHED and idle > _STOOD_STILL:
            fault = self._frozen_before(fault, idle) or fault
        super()._conclude(fault)

    def _frozen_before(self, crash: Fault, idle: float) -> Fault | None:
        """A worker may crash once it has waited long enough for a frozen peer."""
        silent = self._processes.silent(_HEALTH_SECONDS, but=crash.role)
        if not (frozen := next((each for each in silent if _failed_at(each) == math.inf), None)):
            return None
        evidence = f"there was no progress for {idle:.0f} s, and then: {crash.cause}"
        return frozen.hang(f"{frozen.who} does not answer", evidence, SEE_HANG)
