"""Waits for a server or a sidecar to come up, and watches its processes all the while."""

import time
from collections.abc import Callable, Sequence

from servegate.backends.launch import Sidecar
from servegate.record.verdict import Fault, FaultError, Verdict
from servegate.runtimes.instance import Instance
from servegate.server import log
from servegate.server.diagnosis import Diagnosis
from servegate.server.endpoint import Endpoint
from servegate.server.probe import Probe
from servegate.server.signatures import Signatures

_POLL = 0.2
_LINGER = 3
"""Seconds for a process to exit, or to go on working after all, once it has logged a fatal line."""
_LOG_DELAY = 2


def await_sidecar(
    instance: Instance, sidecar: Sidecar, signatures: Signatures, progress: Callable[[str], None]
) -> None:
    await_probe(
        Probe(Endpoint(sidecar.ready_url, model="")),
        [Diagnosis(instance, signatures)],
        who=f"the {sidecar.name} sidecar",
        timeout=sidecar.start_timeout,
        advice=f"Read {instance.log.name}. A smaller offload budget starts sooner.",
        progress=progress,
    )


def await_probe(
    probe: Probe,
    diagnoses: Sequence[Diagnosis],
    *,
    who: str,
    timeout: float,
    advice: str,
    progress: Callable[[str], None],
    tick: Callable[[], None] = lambda: None,
) -> None:
    """Return once the probe has succeeded. The last of `diagnoses` is of the process that it asks."""
    deadline = time.monotonic() + timeout
    shown = None
    probe.start()
    try:
        while not probe.done.wait(_POLL):
            tick()
            _raise_if_lost(diagnoses)
            if time.monotonic() > deadline:
                cause, evidence = f"{who} was not ready after {timeout:g} s", f"last probe: {probe.state}"
                if diagnoses:
                    raise FaultError(diagnoses[-1].hang(cause, evidence, advice))
                raise FaultError(Fault(verdict=Verdict.HUNG, cause=cause, evidence=evidence, advice=advice))
            lines = log.tail(diagnoses[-1].instance.log, 1) if diagnoses else []
            if (status := lines[0] if lines else probe.state) != shown:
                progress(shown := status)
    finally:
        probe.done.set()
    _raise_if_dead(diagnoses)
    if isinstance(probe.error, FaultError) and diagnoses:
        probe.error.fault.log_tail = log.tail(diagnoses[-1].instance.log)
    if probe.error:
        raise probe.error


def require_log(instance: Instance, expected: Sequence[str]) -> None:
    """Proof that a feature is active. A container's log reaches the disk a moment late."""
    deadline = time.monotonic() + _LOG_DELAY
    while missing := [text for text in expected if not log.holds(instance.log, text)]:
        if time.monotonic() > deadline:
            fault = Fault(
                verdict=Verdict.CONFIG,
                cause=f"the server is ready, but its log lacks {', '.join(map(repr, missing))}",
                evidence=f"expect_log: {missing[0]!r} is not in {instance.log.name}",
                advice="The feature that this text proves is not active. Check the image, args and env.",
                deterministic=True,
                log_tail=log.tail(instance.log),
            )
            raise FaultError(fault)
        time.sleep(_POLL)


def _raise_if_dead(diagnoses: Sequence[Diagnosis]) -> None:
    for diagnosis in diagnoses:
        if fault := diagnosis.death():
            raise FaultError(fault)


def _raise_if_lost(diagnoses: Sequence[Diagnosis]) -> None:
    _raise_if_dead(diagnoses)
    for diagnosis in diagnoses:
        diagnosis.scanner.scan(_POLL)
        if diagnosis.is_lost(time.monotonic() - _LINGER):
            raise FaultError(diagnosis.lingering())
