"""The harness's own requests to a server, as against those that it measures."""

import re
import socket
from dataclasses import replace
from typing import Any
from urllib.parse import urlsplit

import requests
from pydantic import JsonValue
from requests.adapters import HTTPAdapter

from servegate.client.endpoint import Endpoint
from servegate.client.tls import tls_context


class _Trusting(HTTPAdapter):
    def init_poolmanager(self, *args: Any, **settings: Any) -> None:
        super().init_poolmanager(*args, **settings, ssl_context=tls_context())


def session(url: str) -> requests.Session:
    """A site's proxy or .netrc must not come between the harness and its server."""
    direct = requests.Session()
    direct.trust_env = False
    if url.lower().startswith("https:"):
        direct.mount("https://", _Trusting())
    return direct


def request(endpoint: Endpoint, route: str, timeout: float, body: JsonValue = None) -> requests.Response:
    """A GET, or a POST where there is a body."""
    with session(endpoint.url) as direct:
        return direct.request(
            "GET" if body is None else "POST",
            endpoint.url + route,
            json=body,
            headers=endpoint.headers,
            timeout=(min(timeout, 5), timeout),
        )


def fetch(endpoint: Endpoint, route: str, timeout: float = 3) -> str | None:
    try:
        reply = request(endpoint, route, timeout)
    except requests.RequestException:
        return None
    return endpoint.without_keys(reply.content.decode(errors="replace")) if reply.status_code == 200 else None


def generate(endpoint: Endpoint, timeout: float) -> requests.Response:
    """Ask for one token, through chat where the server has no completions route."""
    body: dict[str, JsonValue] = {"model": endpoint.model, "max_tokens": 1, "temperature": 0}
    reply = request(endpoint, "/v1/completions", timeout, body | {"prompt": "Hello"})
    if reply.status_code in (404, 405, 501):
        body["messages"] = [{"role": "user", "content": "Hello"}]
        return request(endpoint, "/v1/chat/completions", timeout, body)
    return reply


def field(reply: requests.Response, name: str) -> JsonValue:
    """A top-level field of a successful JSON reply."""
    try:
        body = reply.json() if reply.status_code == 200 else None
    except (ValueError, RecursionError):
        return None
    return body.get(name) if isinstance(body, dict) else None


def as_served(endpoint: Endpoint, timeout: float = 30) -> Endpoint:
    """For a server that is not ours: `endpoint`, whose model is a repo, under the path that stands for it."""
    if not endpoint.dialect.named_by_path:
        return endpoint
    try:
        listed = field(request(endpoint, "/v1/models", timeout), "data")
    except requests.RequestException:
        return endpoint
    entries = listed if isinstance(listed, list) else []
    names = [str(entry.get("id")) for entry in entries if isinstance(entry, dict)]
    if endpoint.model in names:
        return endpoint
    return replace(
        endpoint, model=next((name for name in names if _holds(name, endpoint.model)), endpoint.model)
    )


def _holds(path: str, repo: str) -> bool:
    """Whether a folder is named after the repo, as in /models/NAME or the hub's models--OWNER--NAME."""
    path, repo = path.lower().rstrip("/"), repo.lower().rstrip("/")
    owner, _, name = repo.rpartition("/")
    if cached := re.search(r"/models--([^/]+)", path):
        return path == repo or cached[1] == repo.replace("/", "--")
    is_repo = path.count("/") == 1 and not path.startswith(("/", "."))
    return path == repo if is_repo else bool({name, f"{owner}_{name}"} & set(re.split(r"/|--|@", path)))


def generates(endpoint: Endpoint, timeout: float) -> bool:
    try:
        return bool(field(generate(endpoint, timeout), "choices"))
    except requests.RequestException:
        return False


def refusal(endpoint: Endpoint) -> str | None:
    """Why the server's port cannot be reached. A slow answer is no refusal."""
    url = urlsplit(endpoint.url)
    try:
        socket.create_connection(
            (url.hostname, url.port or (443 if url.scheme == "https" else 80)), 1
        ).close()
    except TimeoutError:
        return None
    except OSError as error:
        return error.strerror or str(error)
    return None
