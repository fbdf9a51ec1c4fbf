"""Starts and stops the engine's kernel profiler."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress

from servegate.client.client import Client
from servegate.client.endpoint import Endpoint, Watch
from servegate.client.reply import RequestError
from servegate.record.verdict import FaultError, Verdict, fault_error

# The engine writes every rank's trace before it answers a stop.
_PROFILE_SECONDS = {"start": 600, "stop": 3600}


@contextmanager
def profiling(endpoint: Endpoint, watch: Watch) -> Iterator[None]:
    """Traces the block's kernels, by the routes that vLLM, SGLang and ATOM share. Raises `FaultError`."""
    _call_profiler(endpoint, watch, "start")
    try:
        yield
    except Exception:
        # A profiler left running would slow whatever is measured next. Ctrl-C does not wait for it.
        with suppress(FaultError):
            _call_profiler(endpoint, watch, "stop")
        raise
    watch.progress("writing the kernel trace")
    _call_profiler(endpoint, watch, "stop")


def _call_profiler(endpoint: Endpoint, watch: Watch, action: str) -> None:
    path = f"/{action}_profile"
    try:
        Client(endpoint).command(path, watch, timeout=_PROFILE_SECONDS[action])
    except RequestError as error:
        watch.check()
        raise fault_error(
            Verdict.CONFIG if error.refused else Verdict.INVALID,
            f"the profiler did not {action}: {path}: {error}",
            evidence=endpoint.excerpt(error.evidence),
            advice="The engine must be started with its profiler on." if error.refused else "",
        ) from None
