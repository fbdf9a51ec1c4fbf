"""The hot path: an HTTP connection that stamps the bytes it receives and leaves them for later."""

import asyncio
from collections import deque
from contextlib import suppress
from dataclasses import dataclass
from time import monotonic
from typing import cast
from urllib.parse import quote, urlsplit

import httptools

from servegate.client.tls import tls_context
from servegate.loadgen.prompts import RequestSpec, Target
from servegate.loadgen.stream import StreamTimer

_CONNECT_TIMEOUT = 30
_CONNECTS_AT_ONCE = 64
_PROBE_SECONDS = 0.1
_FEW_SLOTS = 16
# Below the engines' shortest idle timeout, so that a spare is not closed just as it is used.
_SPARE_SECONDS = 4


@dataclass(slots=True, eq=False)
class Exchange:
    """A request in flight."""

    spec: RequestSpec
    reply: StreamTimer
    connection: "Connection | None" = None
    sent: float = 0
    connect_seconds: float | None = None
    dispatch_seconds: float = 0
    status: int = 0
    broken: str | None = None


class Backlog:
    """Stamped bytes that have yet to be read as events. `None` ends an exchange."""

    def __init__(self) -> None:
        self.pieces: deque[tuple[Exchange, float, bytes | None]] = deque()
        self.size = 0


class Connection(asyncio.Protocol):
    """Carries one request at a time, and puts the body of its reply in the backlog."""

    _transport: asyncio.Transport
    _ended: "asyncio.Future[float]"

    def __init__(self, backlog: Backlog) -> None:
        self.open = True
        self.reusable = False
        self.setup_seconds: float | None = None
        self._backlog = backlog
        self._parser = httptools.HttpResponseParser(self)
        self._exchange: Exchange | None = None
        self._now = 0.0
        self._framed = False

    def send(self, exchange: Exchange, request: bytes) -> "asyncio.Future[float]":
        """The future gives the time at which the response ended, well or badly."""
        self._exchange, exchange.connection = exchange, self
        self._framed = self.reusable = False
        self._ended = asyncio.get_running_loop().create_future()
        exchange.connect_seconds, self.setup_seconds = self.setup_seconds, None
        exchange.sent = monotonic()
        self._transport.write(request)
        return self._ended

    def close(self) -> None:
        self.open = False
        self._transport.abort()

    def abandon(self, exchange: Exchange) -> None:
        if self._exchange is exchange:
            self.close()

    def conclude(self, exchange: Exchange) -> None:
        """After `[DONE]`. A reply with neither a length nor chunks would end only if the server hung up."""
        if self._exchange is exchange and not self._framed:
            self._end(None)
            self.close()

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)

    def data_received(self, data: bytes) -> None:
        self._now = monotonic()
        try:
            self._parser.feed_data(data)
        except (httptools.HttpParserError, httptools.HttpParserUpgrade) as error:
            self._end(f"the reply is not valid HTTP: {error}")
            self.close()

    def eof_received(self) -> None:
        self.open = False

    def connection_lost(self, exc: Exception | None) -> None:
        self.open, self._now = False, monotonic()
        if self._exchange is None:
            return
        if exc is None and self._exchange.status and not self._framed:
            self._end(None)
        else:
            when = "in the middle of its reply" if self._exchange.status else "without a reply"
            self._end(f"the server closed the connection {when}" + (f" ({exc})" if exc else ""))

    def on_message_begin(self) -> None:
        if self._exchange is None:
            self.close()  # Such as a 408 to a connection that sat idle.

    def on_header(self, name: bytes, _value: bytes) -> None:
        self._framed |= name.lower() in (b"content-length", b"transfer-encoding")

    def on_headers_complete(self) -> None:
        if self._exchange is not None:
            self._exchange.status = self._parser.get_status_code()

    def on_body(self, body: bytes) -> None:
        if self._exchange is not None:
            self._backlog.pieces.append((self._exchange, self._now, body))
            self._backlog.size += len(body)

    def on_message_complete(self) -> None:
        if self._exchange is not None and self._exchange.status >= 200:
            self.reusable = self._exchange.status == 200 and self._parser.should_keep_alive()
            self._end(None)

    def _end(self, broken: str | None) -> None:
        if self._exchange is not None:
            exchange, self._exchange = self._exchange, None
            exchange.broken = broken
            self._backlog.pieces.append((exchange, self._now, None))
            self._ended.set_result(self._now)


class ConnectionPool:
    """Opens connections, and knows whether one can be used again.

    Some servers close a connection after each reply without saying so. A request sent into that gap is
    lost, and looks just like one that the server dropped, so sending it again could hide a failure.
    Hence no connection is used twice before one has been seen to stay open.
    """

    def __init__(self, target: Target, backlog: Backlog) -> None:
        url = urlsplit(target.url)
        self._host = url.hostname or ""
        self._port = url.port or (443 if url.scheme == "https" else 80)
        self._tls = tls_context() if url.scheme == "https" else None
        self._backlog = backlog
        self._keeps_alive = False
        self._keep_alive_probe: asyncio.Task[None] | None = None
        self._spares: list[Connection] = []
        self._spares_expire = 0.0
        self._retired: list[Connection] = []
        route = "chat/completions" if target.chat else "completions"
        headers = {
            "Host": url.netloc.rpartition("@")[2],
            "User-Agent": "servegate",
            "Accept": "text/event-stream",
            "Accept-Encoding": "identity",
            "Content-Type": "application/json",
            **target.headers,
        }
        lines = [f"POST {quote(url.path.rstrip('/'), safe='/%:@')}/v1/{route} HTTP/1.1"]
        self._head = "\r\n".join(lines + [f"{name}: {value}" for name, value in headers.items()]).encode()

    def request(self, body: list[bytes | memoryview]) -> list[bytes | memoryview]:
        return [self._head, b"\r\nContent-Length: %d\r\n\r\n" % sum(map(len, body)), *body]

    async def connect(self) -> Connection:
        """Raises `OSError`."""
        began = monotonic()
        async with asyncio.timeout(_CONNECT_TIMEOUT):
            _, connection = await asyncio.get_running_loop().create_connection(
                lambda: Connection(self._backlog), self._host, self._port, ssl=self._tls
            )
        connection.setup_seconds = monotonic() - began
        return connection

    async def open(self, slots: int) -> list[Connection | None]:
        """A connection for each concurrency slot. A slot left without one tries again when it starts."""
        # Many slots that all connect anew after their first reply would hold up each other's first tokens.
        spares = slots if slots > _FEW_SLOTS and self._keep_alive_probe is None else 0
        opened: list[Connection] = []
        waiting = iter(range(slots + spares))

        async def open_some() -> None:
            with suppress(OSError):
                for _ in waiting:
                    opened.append(await self.connect())

        self._spares_expire = monotonic() + _SPARE_SECONDS
        await asyncio.gather(*(open_some() for _ in range(_CONNECTS_AT_ONCE)))
        self._spares = opened[slots:]
        return [*opened[:slots], *[None] * (slots - len(opened))]

    def after(self, connection: Connection) -> Connection | None:
        """What carries a slot's next request, now that `connection` has had its reply."""
        if connection.reusable and self._keeps_alive:
            return connection
        spare = self._spares.pop() if self._spares and monotonic() < self._spares_expire else None
        if connection.reusable and self._keep_alive_probe is None:
            self._keep_alive_probe = asyncio.create_task(self._probe_keep_alive(connection))
        elif spare:
            self._retired.append(connection)  # Closing takes time too.
        else:
            connection.close()
        return spare

    async def close_idle(self) -> None:
        """End a batch with no connection open."""
        for connection in (*self._spares, *self._retired):
            connection.close()
        self._spares, self._retired = [], []
        if self._keep_alive_probe:
            await self._keep_alive_probe

    async def _probe_keep_alive(self, connection: Connection) -> None:
        # Twice, so that the socket is looked at in between even if this process was held up.
        await asyncio.sleep(_PROBE_SECONDS / 2)
        await asyncio.sleep(_PROBE_SECONDS / 2)
        self._keeps_alive = connection.open
        connection.close()
