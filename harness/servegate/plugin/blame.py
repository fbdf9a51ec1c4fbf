"""Whose fault the exception is that ended a user's own test, while the server lives."""

from contextlib import suppress
from operator import attrgetter
from traceback import walk_tb
from urllib.parse import urlsplit

import pytest

# By name, as a test may use any client: requests, urllib, httpx, openai or aiohttp.
_BROKEN_OFF = {
    "ConnectionResetError",
    "ConnectionAbortedError",
    "BadStatusLine",
    "IncompleteRead",
    "ChunkedEncodingError",
    "ProtocolError",
    "ReadError",
    "ReadTimeout",
    "ReadTimeoutError",
    "ServerDisconnectedError",
    "ClientPayloadError",
}
_UNREACHED = {"ConnectionError", "ConnectError", "APIConnectionError"}
"""These may come of a wrong address, so they count only where they name the server's."""
_CLIENTS = (
    *("socket.", "ssl.", "asyncio.streams.", "http.", "urllib.", "urllib3.", "requests."),
    *("httpx.", "httpx2.", "httpcore.", "httpcore2.", "openai.", "aiohttp.", "websockets."),
)
_DEPTH = 10


def is_assertion(error: BaseException) -> bool:
    if isinstance(error, BaseExceptionGroup):
        return any(map(is_assertion, error.exceptions))
    return isinstance(error, AssertionError | pytest.fail.Exception)


def is_servers(error: BaseException, url: str, depth: int = _DEPTH) -> bool:
    """Whether the server at `url` answered with a 5xx, broke off, or let the client time out."""
    if isinstance(error, BaseExceptionGroup):
        return any(is_servers(each, url, depth) for each in error.exceptions)
    asked = _first(error, "request.url", "request_info.url", "url")
    port = _port(str(asked)) if asked else None
    if port and port != _port(url):
        return False
    status = _first(error, "response.status_code", "status_code", "status")
    if isinstance(status, int) and 400 <= status < 600:
        return status >= 500
    names = {kind.__name__ for kind in type(error).__mro__}
    if names & _BROKEN_OFF or (port and names & _UNREACHED):
        return True
    if isinstance(error, TimeoutError) and _awaited_a_reply(error, depth):
        return True
    # Not `__context__`: a slip in an `except` block is still the test's.
    inner = (error.__cause__, getattr(error, "reason", None), *error.args)
    return depth > 0 and any(isinstance(e, BaseException) and is_servers(e, url, depth - 1) for e in inner)


def _awaited_a_reply(error: BaseException, depth: int) -> bool:
    """A test can time out on anything. asyncio gives the wait that it cancelled as the cause."""
    modules = (f"{frame.f_globals.get('__name__')}." for frame, _ in walk_tb(error.__traceback__))
    # A bare socket leaves no frame, only these words.
    if error.args == ("timed out",) or any(module.startswith(_CLIENTS) for module in modules):
        return True
    inner = error.__cause__ or (None if isinstance(error, Exception) else error.__context__)
    return depth > 0 and inner is not None and _awaited_a_reply(inner, depth - 1)


def _first(error: BaseException, *paths: str) -> object:
    for path in paths:
        # httpx raises RuntimeError for a request that is not set.
        with suppress(AttributeError, RuntimeError):
            if (value := attrgetter(path)(error)) is not None:
                return value
    return None


def _port(url: str) -> int | None:
    """One host has many names, so the port tells the server from another."""
    try:
        parts = urlsplit(url)
        return parts.port or {"http": 80, "https": 443}.get(parts.scheme)
    except ValueError:
        return None
