"""Waits for a server or a sidecar to come up, and watches its processes all the while."""

import logging
import threading
from collections.abc import Callable, Sequence

import requests

from servegate import clock
from servegate.backends.launch import ProcessSpec
from servegate.client.client import Client, json_field, listed_models
from servegate.client.endpoint import Endpoint
from servegate.diagnosis import log
from servegate.diagnosis.diagnosis import Diagnosis, first_exit
from servegate.diagnosis.signatures import Signatures
from servegate.record.verdict import Fault, FaultError, Verdict, fault_error
from servegate.runtimes.base import Instance

logger = logging.getLogger(__name__)

_POLL = 0.2
_HEALTH_TIMEOUT = 30
"""SGLang's /health generates a token, and takes 20 s to say that it could not."""
_UNREACHABLE = 2
"""Seconds that a server which is not ours may refuse connections."""
_FAILING = 30
"""Seconds that a healthy server may fail every generation."""
_EXIT_GRACE = 3
"""Seconds for a process to exit, or to go on working after all, once it has logged a fatal line."""
_LOG_DELAY = 2
_BUSY = (408, 425, 429, 502, 503, 504)


class HealthProbe:
    """Polls a URL from a thread, until `attempt` succeeds or raises, or `done` is set."""

    def __init__(self, endpoint: Endpoint) -> None:
        self.endpoint = endpoint
        self.state = "no probe has been sent"
        self.error: Exception | None = None
        self.done = threading.Event()
        self._client = Client(endpoint)
        self._request = self._outcome = ""

    def start(self) -> None:
        threading.Thread(target=self._repeat, name="servegate-probe", daemon=True).start()

    def attempt(self) -> bool:
        return self._get("").status_code == 200

    def unreachable(self, error: requests.RequestException) -> None:
        outcome = "timed out" if isinstance(error, requests.ReadTimeout) else _reason(error)
        self._set_state(self._request, outcome)

    def _repeat(self) -> None:
        try:
            while not self.done.is_set():
                try:
                    if self.attempt():
                        return
                except requests.RequestException as error:
                    self.unreachable(error)
                clock.wait(self.done, _POLL)
        except Exception as error:  # noqa: BLE001 - raised again by the waiting thread
            self.error = error
        finally:
            self.done.set()

    def _get(self, route: str) -> requests.Response:
        name = f"GET {route or self.endpoint.url}"
        if name != self._request:
            self._set_state(name, "no answer yet")
        return self._note(self._client.request(route, _HEALTH_TIMEOUT))

    def _note(self, reply: requests.Response) -> requests.Response:
        body = reply.content[:4096].decode(errors="replace")
        self._set_state(self._request, f"HTTP {reply.status_code}", body)
        return reply

    def _set_state(self, request: str, outcome: str, body: str = "") -> None:
        if (request, outcome) != (self._request, self._outcome):
            logger.debug("probe: %s: %s", request, outcome)
        self._request, self._outcome = request, outcome
        self.state = log.clip(f"{request}: {outcome} {self.endpoint.redact(body)}")


class EngineProbe(HealthProbe):
    """Polls an engine until it is healthy, serves the right model, and generates one token."""

    def __init__(
        self,
        endpoint: Endpoint,
        *,
        attached: bool,
        custom: bool,
        timeout: float,
        before_generation: Callable[[], None],
    ) -> None:
        super().__init__(endpoint)
        self.context_length: int | None = None
        self._attached = attached
        self._user_named_model = attached or custom
        self._timeout = timeout
        self._before_generation = before_generation
        self._last_answer = clock.monotonic()
        self._first_failure: float | None = None

    def attempt(self) -> bool:
        health = self._get("/health")
        self._last_answer = clock.monotonic()
        # A gateway may hide the route, and another program will not have it. The next probes tell.
        if health.status_code not in (200, 401, 403, 404, 405, 501):
            return False
        return (not self.endpoint.dialect.lists_model or self._lists_model()) and self.generates()

    def unreachable(self, error: requests.RequestException) -> None:
        super().unreachable(error)
        if isinstance(error, requests.ReadTimeout) or not self._attached:
            return
        if clock.monotonic() - self._last_answer > _UNREACHABLE:
            advice = "Start the server first, or correct --cell-url."
            raise self._failure(Verdict.CONFIG, f"cannot connect to {self.endpoint.url}", advice)

    def _lists_model(self) -> bool:
        reply = self._get("/v1/models")
        self._check_key(reply)
        if json_field(reply, "data") == [] or reply.status_code in (*_BUSY, 500):
            return False
        models = listed_models(reply)
        if self.endpoint.model not in models:
            raise self._wrong_model_error(list(models))
        length = models[self.endpoint.model].get("max_model_len")
        self.context_length = length if isinstance(length, int) and length > 0 else None
        return True

    def generates(self) -> bool:
        self._before_generation()
        self._set_state("a 1-token generation", "no answer yet")
        reply = self._note(self._client.one_token(self._timeout))
        self._check_key(reply)
        if json_field(reply, "choices"):
            return True
        if reply.status_code in _BUSY:
            return False
        if 400 <= reply.status_code < 500:
            advice = "Check that it serves the OpenAI API, and that the cell's backend and model.repo fit it."
            raise self._failure(Verdict.CONFIG, "the server refuses a plain 1-token request", advice)
        self._first_failure = self._first_failure or clock.monotonic()
        if clock.monotonic() - self._first_failure > _FAILING:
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
        serves = log.clip(self.endpoint.redact(", ".join(models[:5]))) or "no list of models"
        cause = f"wrong model on the port: {self.endpoint.url} serves {serves}, not {self.endpoint.model}"
        if self._user_named_model:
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
    return log.clip(error.strerror if isinstance(error, OSError) and error.strerror else str(error))


def await_sidecar(
    instance: Instance, sidecar: ProcessSpec, signatures: Signatures, progress: Callable[[str], None]
) -> None:
    await_probe(
        HealthProbe(Endpoint(sidecar.ready_url, model="")),
        [Diagnosis(instance, signatures)],
        who=f"the {sidecar.name} sidecar",
        timeout=sidecar.start_timeout,
        advice=f"Read {instance.log.name}. A smaller offload budget starts sooner.",
        progress=progress,
    )


def await_probe(
    probe: HealthProbe,
    diagnoses: Sequence[Diagnosis],
    *,
    who: str,
    timeout: float,
    advice: str,
    progress: Callable[[str], None],
    tick: Callable[[], None] = lambda: None,
    since: float | None = None,
) -> None:
    """Return once the probe has succeeded. The last of `diagnoses` is of the process that it asks.

    `timeout` counts from `since`, or from now.
    """
    deadline = (clock.monotonic() if since is None else since) + timeout
    shown = None
    probe.start()
    try:
        while not clock.wait(probe.done, _POLL):
            tick()
            _raise_if_failed(diagnoses)
            if clock.monotonic() > deadline:
                cause, evidence = f"{who} was not ready after {timeout:g} s", f"last probe: {probe.state}"
                if diagnoses:
                    raise FaultError(diagnoses[-1].hang(cause, evidence, advice))
                raise fault_error(Verdict.HUNG, cause, evidence=evidence, advice=advice)
            if (status := _status(probe, diagnoses, who)) != shown:
                progress(shown := status)
    finally:
        probe.done.set()
    if fault := first_exit(diagnoses):
        raise FaultError(fault)
    if isinstance(probe.error, FaultError) and diagnoses:
        probe.error.fault.log_tail = log.tail(diagnoses[-1].instance.log)
    if probe.error:
        raise probe.error
    logger.debug("%s is ready", who)


def _status(probe: HealthProbe, diagnoses: Sequence[Diagnosis], who: str) -> str:
    """Not the probe's state where there is a log: a healthy start refuses connections for minutes."""
    if not diagnoses:
        return f"waiting for {who} to be ready ({probe.state})"
    return (
        "".join(log.tail(diagnoses[-1].instance.log, 1)) or f"waiting for {who}, which has logged nothing yet"
    )


def require_log(instances: Sequence[Instance], expected: Sequence[str], mask: Callable[[str], str]) -> None:
    """Proof that a feature is active, in any of their logs. A container's reaches the disk a moment late."""
    deadline, logs = clock.monotonic() + _LOG_DELAY, [instance.log for instance in instances]

    def logged(text: str) -> bool:
        # A log has had its secrets masked, and the text may hold one.
        return any(log.holds(path, each) for path in logs for each in {text, mask(text)})

    while missing := [text for text in expected if not logged(text)]:
        if clock.monotonic() > deadline:
            fault = Fault(
                verdict=Verdict.CONFIG,
                cause=f"the server is ready, but its log lacks {', '.join(map(repr, missing))}",
                evidence=f"expect_log: {missing[0]!r} is not in {' or '.join(path.name for path in logs)}",
                advice="The feature that this text proves is not active. Check the image, args and env.",
                deterministic=True,
                log_tail=log.tail(logs[-1]),
            )
            raise FaultError(fault)
        clock.sleep(_POLL)


def _raise_if_failed(diagnoses: Sequence[Diagnosis]) -> None:
    if fault := first_exit(diagnoses):
        raise FaultError(fault)
    for diagnosis in diagnoses:
        diagnosis.scanner.scan(_POLL)
        if diagnosis.has_fatal_line(clock.monotonic() - _EXIT_GRACE):
            raise FaultError(diagnosis.fatal_line_fault())
