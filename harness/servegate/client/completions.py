"""The probes' requests, made aside so that the watchdog is heard while they wait."""

import threading
import time
from collections.abc import Callable
from concurrent.futures import Future, wait
from dataclasses import replace
from typing import TypeVar

import requests
import urllib3
from pydantic import JsonValue

from servegate.client import control
from servegate.client.endpoint import Endpoint, Watch
from servegate.client.reply import Reply, ReplyReader, RequestError, route, streamed

T = TypeVar("T")

_POLL_SECONDS = 0.2
# The watchdog names a hang long before; this only bounds the wait.
_GENERATION_SECONDS = 3600


def complete(endpoint: Endpoint, watch: Watch, body: dict[str, JsonValue]) -> Reply:
    """Streams one greedy generation: a chat where the body has `messages`. Raises `RequestError`."""
    request = streamed({"model": endpoint.model, "temperature": 0, **body}, endpoint.dialect)

    def read(response: requests.Response) -> Reply:
        reader = ReplyReader(response.status_code)
        # iter_content would wait for the end of a stream that is not sent in chunks.
        while not reader.done and (data := response.raw.read1(65536, decode_content=True)):
            if reader.feed(data):
                watch.beat()
        return reader.finish()

    return _aside(endpoint, route(body), request, read, _GENERATION_SECONDS, watch.check)


def command(endpoint: Endpoint, watch: Watch, path: str, *, timeout: float) -> str:
    """POSTs to a control route. No tokens flow meanwhile, so only `timeout` calls it too slow."""

    def read(response: requests.Response) -> str:
        if response.status_code != 200:
            status = response.status_code
            raise RequestError(f"HTTP {status}", status=status, evidence=response.text)
        return response.text

    def at_work() -> None:
        watch.beat()
        watch.check()

    as_admin = replace(endpoint, api_key=endpoint.admin_key or endpoint.api_key)
    return _aside(as_admin, path, None, read, timeout, at_work)


def _aside(
    endpoint: Endpoint,
    path: str,
    body: dict[str, JsonValue] | None,
    read: Callable[[requests.Response], T],
    timeout: float,
    tick: Callable[[], None],
) -> T:
    outcome: Future[T] = Future()

    def post() -> None:
        try:
            with (
                control.session(endpoint.url) as direct,
                direct.post(
                    endpoint.url + path,
                    json=body,
                    headers=endpoint.headers,
                    stream=True,
                    timeout=timeout + 1,
                    allow_redirects=False,
                ) as response,
            ):
                outcome.set_result(read(response))
        except (OSError, urllib3.exceptions.HTTPError) as error:
            evidence = f"{type(error).__name__}: {error}"
            outcome.set_exception(RequestError("the connection broke", evidence=evidence))
        except Exception as error:  # noqa: BLE001
            outcome.set_exception(error)

    # A daemon, unlike an executor's thread, cannot hold up the exit after Ctrl-C.
    threading.Thread(target=post, daemon=True).start()
    deadline = time.monotonic() + timeout
    tick()
    while not wait([outcome], _POLL_SECONDS).done:
        tick()
        if time.monotonic() > deadline:
            raise RequestError(f"no answer within {timeout:g} s")
    return outcome.result()
