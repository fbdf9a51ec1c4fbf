"""The HTTP client for every request to a server but those of the load generator and of an evaluation."""

import logging
import math
import re
import socket
import threading
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import Future
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import Any, TypeVar
from urllib.parse import urlsplit

import requests
import urllib3
from pydantic import JsonValue
from requests.adapters import HTTPAdapter

from servegate import clock
from servegate.client.endpoint import Endpoint, Watch
from servegate.client.reply import Reply, ReplyReader, RequestError
from servegate.client.tls import tls_context

Body = dict[str, JsonValue]
T = TypeVar("T")

logger = logging.getLogger(__name__)

# The watchdog names a hang long before; this only bounds the wait.
_GENERATION_SECONDS = 3600
_POLL = 0.2


class Client:
    """Sends requests to one server, from any thread. Each has a fresh connection, and none is retried."""

    def __init__(self, endpoint: Endpoint, headers: Mapping[str, str] | None = None) -> None:
        self.endpoint = endpoint
        self._headers = headers or endpoint.headers

    def complete(self, body: Body, watch: Watch) -> Reply:
        """Streams one greedy generation, and checks `watch` meanwhile. Raises `RequestError`."""
        body = streamed(self.greedy(body), self.endpoint)

        def stream() -> Reply:
            with self._post(route(body), body, _GENERATION_SECONDS + 1) as response:
                reader = ReplyReader(response.status_code)
                # iter_content would wait for the end of a stream that is not sent in chunks.
                while not reader.done and (data := response.raw.read1(65536, decode_content=True)):
                    if reader.feed(data):
                        watch.beat()
                return reader.finish()

        return run_watched(watch, stream, timeout=_GENERATION_SECONDS)

    def command(self, path: str, watch: Watch, *, timeout: float) -> None:
        """POSTs to a control route. No tokens flow meanwhile, so only `timeout` calls it too slow."""
        admin = replace(self.endpoint, api_key=self.endpoint.admin_key or self.endpoint.api_key)

        def post(url: str) -> None:
            with Client(replace(admin, url=url))._post(path, None, timeout + 1) as response:
                if (status := response.status_code) != 200:
                    raise RequestError(f"HTTP {status}", status=status, evidence=response.text)

        posts = [start_thread(partial(post, url)) for url in admin.workers or [admin.url]]
        run_watched(watch, lambda: [each.result() for each in posts], beat=True, timeout=timeout)

    def request(
        self, path: str, timeout: float, body: JsonValue = None, *, connect_timeout: float = 5
    ) -> requests.Response:
        """A GET, or a POST where there is a body. Not streamed, and raises as `requests` does."""
        timeouts = (min(timeout, connect_timeout), timeout)
        with self._send("GET" if body is None else "POST", path, json=body, timeout=timeouts) as response:
            return response

    def fetch(self, path: str, timeout: float = 3) -> str | None:
        """The body of a GET, or None unless it succeeds."""
        try:
            response = self.request(path, timeout)
        except requests.RequestException:
            return None
        text = response.content.decode(errors="replace")
        return self.endpoint.without_keys(text) if response.status_code == 200 else None

    def one_token(self, timeout: float) -> requests.Response:
        """Ask for one token, through chat where the server has no completions route."""
        body = self.greedy({"max_tokens": 1, "prompt": "Hello"})
        response = self.request(route(body), timeout, body)
        if response.status_code not in (404, 405, 501):
            return response
        body = self.greedy({"max_tokens": 1, **chat_body("Hello")})
        return self.request(route(body), timeout, body)

    def generates(self, timeout: float) -> bool:
        try:
            return bool(json_field(self.one_token(timeout), "choices"))
        except requests.RequestException:
            return False

    def connect_error(self) -> str | None:
        """Why the server's port cannot be reached. A slow answer is no error."""
        url = urlsplit(self.endpoint.url)
        port = url.port or (443 if url.scheme == "https" else 80)
        try:
            socket.create_connection((url.hostname, port), 1).close()
        except TimeoutError:
            return None
        except OSError as error:
            return error.strerror or str(error)
        return None

    def greedy(self, body: Body) -> Body:
        return {"model": self.endpoint.model, "temperature": 0, **body}

    @contextmanager
    def _post(self, path: str, body: Body | None, timeout: float) -> Iterator[requests.Response]:
        try:
            with self._send(
                "POST", path, json=body, timeout=timeout, stream=True, allow_redirects=False
            ) as response:
                yield response
        except (OSError, urllib3.exceptions.HTTPError) as error:
            raise RequestError.broken(error) from None

    @contextmanager
    def _send(self, method: str, path: str, **options: Any) -> Iterator[requests.Response]:
        url = self.endpoint.url + path
        with requests.Session() as session:
            # A site's proxy or .netrc must not come between the harness and its server.
            session.trust_env = False
            if url.lower().startswith("https:"):
                session.mount("https://", _TlsAdapter())
            with session.request(method, url, headers=self._headers, **options) as response:
                # Counters are read every second.
                if method != "GET":
                    logger.debug("%s %s: HTTP %d", method, urlsplit(url).path, response.status_code)
                yield response


class _TlsAdapter(HTTPAdapter):
    """Verifies a server against the authorities of `tls_context`."""

    def init_poolmanager(self, *args: Any, **settings: Any) -> None:
        super().init_poolmanager(*args, **settings, ssl_context=tls_context())

    def cert_verify(self, *args: Any, **settings: Any) -> None:
        """The context verifies, and holds the bundle that this would parse again for each connection."""


def route(body: Body) -> str:
    return "/v1/chat/completions" if "messages" in body else "/v1/completions"


def streamed(body: Body, endpoint: Endpoint) -> Body:
    body = {**body, "stream": True, "stream_options": {"include_usage": True}}
    return {name: value for name, value in body.items() if name not in endpoint.dialect.unsupported}


def chat_body(message: str) -> Body:
    return {"messages": [{"role": "user", "content": message}]}


def json_field(response: requests.Response, name: str) -> JsonValue:
    """A top-level field of a successful JSON reply."""
    try:
        body = response.json() if response.status_code == 200 else None
    except (ValueError, RecursionError):
        return None
    return body.get(name) if isinstance(body, dict) else None


def listed_models(response: requests.Response) -> dict[str, Body]:
    """The entries of a reply from /v1/models, by their ids."""
    listed = json_field(response, "data")
    entries = listed if isinstance(listed, list) else []
    return {str(entry.get("id")): entry for entry in entries if isinstance(entry, dict)}


def as_served(endpoint: Endpoint) -> Endpoint:
    """For a server that is not ours: `endpoint`, whose model is a repo, under the path that stands for it."""
    if not endpoint.dialect.named_by_path:
        return endpoint
    try:
        names = listed_models(Client(endpoint).request("/v1/models", timeout=30))
    except requests.RequestException:
        return endpoint
    if endpoint.model in names:
        return endpoint
    paths = (name for name in names if _is_copy_of(name, endpoint.model))
    return replace(endpoint, model=next(paths, endpoint.model))


def _is_copy_of(path: str, repo: str) -> bool:
    """Whether a folder is named after the repo, as in /models/NAME or the hub's models--OWNER--NAME."""
    path, repo = path.lower().rstrip("/"), repo.lower().rstrip("/")
    owner, _, name = repo.rpartition("/")
    if cached := re.search(r"/models--([^/]+)", path):
        return path == repo or cached[1] == repo.replace("/", "--")
    is_repo = path.count("/") == 1 and not path.startswith(("/", "."))
    return path == repo if is_repo else bool({name, f"{owner}_{name}"} & set(re.split(r"/|--|@", path)))


def start_thread(work: Callable[[], T]) -> Future[T]:
    """A daemon thread, unlike an executor's, cannot hold up the exit after Ctrl-C."""
    future: Future[T] = Future()

    def run() -> None:
        try:
            future.set_result(work())
        except BaseException as error:  # noqa: BLE001 - raised again by `result`
            future.set_exception(error)

    threading.Thread(target=run, name="servegate-background", daemon=True).start()
    return future


def run_watched(watch: Watch, work: Callable[[], T], *, beat: bool = False, timeout: float = math.inf) -> T:
    """Gives what `work` gives, unless `watch` raises first. With `beat`, the time spent is not a stall."""
    deadline = clock.monotonic() + timeout
    done = threading.Event()
    future = start_thread(work)
    future.add_done_callback(lambda _: done.set())
    while True:
        if beat:
            watch.beat()
        watch.check()
        if clock.wait(done, _POLL):
            return future.result()
        if clock.monotonic() > deadline:
            raise RequestError(f"no answer within {timeout:g} s")
