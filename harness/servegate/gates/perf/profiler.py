"""Captures a kernel trace through the routes that vLLM, SGLang and ATOM share."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress

from servegate.client.client import Client
from servegate.client.endpoint import Endpoint, Watch
from servegate.client.reply import RequestError, excerpt
from servegate.record.verdict import FaultError, Verdict, fault_error

_START_SECONDS = 600
# The engine writes every rank's trace before it answers.
_STOP_SECONDS = 3600


@contextmanager
def profiling(endpoint: Endpoint, watch: Watch) -> Iterator[None]:
    """Traces what the server does inside the block. Raises `FaultError` where it cannot."""
    _call(endpoint, watch, "start", _START_SECONDS)
    try:
        yield
    except Exception:
        # A profiler left running would slow whatever is measured next. Ctrl-C does not wait for it.
        with suppress(FaultError):
            _call(endpoint, watch, "stop", _STOP_SECONDS)
        raise
    watch.progress("writing the kernel trace")
    _call(endpoint, watch, "stop", _STOP_SECONDS)


def _call(endpoint: Endpoint, watch: Watch, action: str, timeout: float) -> None:
    path = f"/{action}_profile"
    try:
        Client(endpoint).command(path, watch, timeout=timeout)
    except RequestError as error:
        watch.check()
        raise fault_error(
            Verdict.CONFIG if error.refused else Verdict.INVALID,
            f"the profiler did not {action}: {path}: {error}",
            evidence=excerpt(error.evidence, endpoint),
            advice="The engine must be started with its profiler on." if error.refused else "",
        ) from None
