"""Waits for a server or a sidecar to come up, and watches its processes all the while."""

import threading
import time
from collections.abc import Callable, Sequence

import requests

from servegate.backends.launch import ProcessSpec
from servegate.client import control
from servegate.client.endpoint import Endpoint
from servegate.diagnosis import log
from servegate.diagnosis.diagnosis import Diagnosis
from servegate.diagnosis.log import clip
from servegate.diagnosis.signatures import Signatures
from servegate.record.verdict import Fault, FaultError, Verdict, fault_error
from servegate.runtimes.base import Instance

_PAUSE = 0.2
_HEALTH_TIMEOUT = 30
"""SGLang's /health generates a token, and takes 20 s to say that it could not."""
_UNREACHABLE = 2
_FAILING = 30
_BUSY = (408, 425, 429, 502, 503, 504)


class Probe:
    """Repeats `attempt` until it succeeds, raises, or is cancelled."""

    def __init__(self, endpoint: Endpoint) -> None:
        self.endpoint = endpoint
        self.state = "no probe has been sent"
        self.error: Exception | None = None
        self.done = threading.Event()

    def start(self) -> None:
        threading.Thread(target=self._repeat, name="servegate-probe", daemon=True).start()

    def attempt(self) -> bool:
        return self._ask("GET", "", _HEALTH_TIMEOUT).status_code == 200

    def unreachable(self, error: requests.RequestException) -> None:
        waited = isinstance(error, requests.ReadTimeout)
        self.state = f"{self.state.partition(': ')[0]}: {'timed out' if waited else _reason(error)}"

    def _repeat(self) -> None:
        try:
            while not self.done.is_set():
                try:
                    if self.attempt():
                        return
                except requests.RequestException as error:
                    self.unreachable(error)
                self.done.wait(_PAUSE)
        except Exception as error:  # noqa: BLE001 - raised again by the waiting thread
            self.error = error
        finally:
            self.done.set()

    def _ask(self, method: str, route: str, timeout: float) -> requests.Response:
        name = f"{method} {route or self.endpoint.url}"
        if not self.state.startswith(name):
            self.state = f"{name}: no answer yet"
        return self._note(name, control.request(self.endpoint, route, timeout))

    def _note(self, name: str, reply: requests.Response) -> requests.Response:
        text = self.endpoint.redact(reply.content[:4096].decode(errors="replace"))
        self.state = clip(f"{name}: HTTP {reply.status_code} {text}")
        return reply


class EngineProbe(Probe):
    """Health, the right model, and one real token."""

    def __init__(
        self, endpoint: Endpoint, *, attached: bool, custom: bool, timeout: float, mark: Callable[[], None]
    ) -> None:
        """`mark` is called just before each generation."""
        super().__init__(endpoint)
        self.context_length: int | None = None
        self._attached = attached
        self._users_own = attached or custom
        self._timeout = timeout
        self._mark = mark
        self._last_answer = time.monotonic()
        self._first_failure: float | None = None

    def attempt(self) -> bool:
        health = self._ask("GET", "/health", _HEALTH_TIMEOUT)
        self._last_answer = time.monotonic()
        # A gateway may hide the route, and a stranger will not have it. The next probes tell.
        if health.status_code not in (200, 401, 403, 404, 405, 501):
            return False
        return (not self.endpoint.dialect.lists_model or self._lists_model()) and self._generates()

    def unreachable(self, error: requests.RequestException) -> None:
        super().unreachable(error)
        if isinstance(error, requests.ReadTimeout) or not self._attached:
            return
        if time.monotonic() - self._last_answer > _UNREACHABLE:
            advice = "Start the server first, or correct --cell-url."
            raise self._failure(Verdict.CONFIG, f"cannot connect to {self.endpoint.url}", advice)

    def _lists_model(self) -> bool:
        reply = self._ask("GET", "/v1/models", _HEALTH_TIMEOUT)
        self._check_key(reply)
        listed = control.field(reply, "data")
        if listed == [] or reply.status_code in (*_BUSY, 500):
            return False
        entries = listed if isinstance(listed, list) else []
        models = {str(entry.get("id")): entry for entry in entries if isinstance(entry, dict)}
        if self.endpoint.model not in models:
            raise self._wrong_model_error(list(models))
        length = models[self.endpoint.model].get("max_model_len")
        self.context_length = length if isinstance(length, int) and length > 0 else None
        return True

    def _generates(self) -> bool:
        self._mark()
        self.state = "a 1-token generation: no answer yet"
        reply = self._note("a 1-token generation", control.generate(self.endpoint, self._timeout))
        self._check_key(reply)
        if control.field(reply, "choices"):
            return True
        if reply.status_code in _BUSY:
            return False
        if 400 <= reply.status_code < 500:
            advice = "Check that it serves the OpenAI API, and that the cell's backend and model.repo fit it."
            raise self._failure(Verdict.CONFIG, "the server refuses a plain 1-token request", advice)
        self._first_failure = self._first_failure or time.monotonic()
        if time.monotonic() - self._first_failure > _FAILING:
            advice = "Read the server's log for the error behind this reply."
            raise self._failure(Verdict.CRASHED, "the server is up but fails every generation", advice)
        return False

    def _check_key(self, reply: requests.Response) -> None:
        if reply.status_code in (401, 403):
            cause = (
                "the server refuses the API key" if self.endpoint.api_key else "the server wants an API key"
            )
            advice = "Put the key in SERVEGATE_API_KEY, or in the variable that api_key_env names."
            raise self._failure(Verdict.CONFIG, cause, advice)

    def _wrong_model_error(self, models: list[str]) -> FaultError:
        serves = clip(self.endpoint.redact(", ".join(models[:5]))) or "no list of models"
        cause = f"wrong model on the port: {self.endpoint.url} serves {serves}, not {self.endpoint.model}"
        if self._users_own:
            return self._failure(Verdict.CONFIG, cause, "Make model.repo and the server's served name agree.")
        advice = (
            "Another server holds the port. Find it with `ss -ltnp`, or move node.ports in servegate.toml."
        )
        return self._failure(Verdict.NODE, cause, advice)

    def _failure(self, verdict: Verdict, cause: str, advice: str) -> FaultError:
        return fault_error(verdict, cause, evidence=self.state, advice=advice)


def _reason(error: BaseException) -> str:
    """The innermost error: requests wraps it three times."""
    while inner := error.__cause__ or error.__context__:
        error = inner
    return clip(error.strerror if isinstance(error, OSError) and error.strerror else str(error))


_POLL = 0.2
_LINGER = 3
"""Seconds for a process to exit, or to go on working after all, once it has logged a fatal line."""
_LOG_DELAY = 2


def await_sidecar(
    instance: Instance, sidecar: ProcessSpec, signatures: Signatures, progress: Callable[[str], None]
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
