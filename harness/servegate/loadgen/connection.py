"""The hot path: an HTTP connection that stamps the bytes it receives and leaves them for later."""

import asyncio
import socket
import ssl
from collections import deque
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from time import monotonic
from typing import Any
from urllib.parse import quote, urlsplit

import httptools

from servegate.client.tls import tls_context
from servegate.loadgen.prompts import RequestSpec, Target
from servegate.loadgen.stream import StreamTimer
from servegate.loadgen.wire import Receiver, Wire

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
    due: float | None = None
    sent: float = 0
    written: float = 0
    """When the last of the request left."""
    stamped: bool = False
    """The kernel timed all of the reply."""
    connect_seconds: float | None = None
    dispatch_seconds: float = 0
    """For how long this process kept it from being sent."""
    status: int = 0
    broken: str | None = None


class Backlog:
    """Stamped bytes that have yet to be read as events. `None` ends an exchange."""

    def __init__(self) -> None:
        self.pieces: deque[tuple[Exchange, float, bytes | None]] = deque()
        self.size = 0


class Connection:
    """Carries one request at a time, and puts the body of its reply in the backlog."""

    _ended: "asyncio.Future[float]"

    def __init__(self, wire: Wire, backlog: Backlog, setup_seconds: float) -> None:
        self.reusable = False
        self._setup_seconds: float | None = setup_seconds
        self._wire, self._backlog = wire, backlog
        self._parser = httptools.HttpResponseParser(self)
        self._exchange: Exchange | None = None
        self._framed = False
        wire.listen(self._received, self._lost)

    @property
    def open(self) -> bool:
        return self._wire.open

    def send(self, exchange: Exchange, request: bytes) -> "asyncio.Future[float]":
        """The future gives the time at which the response ended, well or badly."""
        self._exchange, exchange.connection = exchange, self
        self._framed = self.reusable = False
        self._ended = asyncio.get_running_loop().create_future()
        exchange.connect_seconds, self._setup_seconds = self._setup_seconds, None
        exchange.sent = self._wire.write(request)
        return self._ended

    def close(self) -> None:
        self._wire.close()

    def abandon(self, exchange: Exchange, why: str) -> None:
        if self._exchange is exchange:
            self._end(why, monotonic())
            self.close()

    def conclude(self, exchange: Exchange) -> None:
        """After `[DONE]`. A reply with neither a length nor chunks would end only if the server hung up."""
        if self._exchange is exchange and not self._framed:
            self._end(None)
            self.close()

    def _received(self, data: bytes) -> None:
        try:
            self._parser.feed_data(data)
        except (httptools.HttpParserError, httptools.HttpParserUpgrade) as error:
            self._end(f"the reply is not valid HTTP: {error}")
            self.close()

    def _lost(self, error: OSError | None) -> None:
        if self._exchange is None:
            return
        if error is None and self._exchange.status and not self._framed:
            self._end(None)
        else:
            when = "in the middle of its reply" if self._exchange.status else "without a reply"
            self._end(f"the server closed the connection {when}" + (f" ({error})" if error else ""))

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
            self._backlog.pieces.append((self._exchange, self._wire.at, body))
            self._backlog.size += len(body)

    def on_message_complete(self) -> None:
        if self._exchange is not None and self._exchange.status >= 200:
            self.reusable = self._exchange.status == 200 and self._parser.should_keep_alive()
            self._end(None)

    def _end(self, broken: str | None, at: float | None = None) -> None:
        if self._exchange is not None:
            exchange, self._exchange, wire = self._exchange, None, self._wire
            exchange.broken, exchange.written, exchange.stamped = broken, wire.written, wire.stamped
            self._backlog.pieces.append((exchange, at or wire.at, None))
            if not self._ended.cancelled():
                self._ended.set_result(at or wire.at)


class ConnectionPool:
    """Opens connections, and knows whether one can be used again.

    Some servers close a connection after each reply without saying so. A request sent into that gap is
    lost, and looks just like one that the server dropped, so sending it again could hide a failure.
    Hence no connection is used twice before one has been seen to stay open.
    """

    def __init__(self, target: Target, backlog: Backlog, receiver: Receiver) -> None:
        url = urlsplit(target.url)
        self._host = url.hostname or ""
        self._port = url.port or (443 if url.scheme == "https" else 80)
        self._tls = tls_context() if url.scheme == "https" else None
        self._backlog, self._receiver = backlog, receiver
        self._addresses: list[Any] = []
        self._keeps_alive = False
        self._keep_alive_probe: asyncio.Task[None] | None = None
        self._spares: deque[tuple[Connection, float]] = deque()
        """Idle connections and when each expires, the oldest first."""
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
        began, failure = monotonic(), OSError("the host has no address")
        async with asyncio.timeout(_CONNECT_TIMEOUT):
            self._addresses = self._addresses or await asyncio.get_running_loop().getaddrinfo(
                self._host, self._port, type=socket.SOCK_STREAM
            )
            for family, *_, address in self._addresses:
                with ExitStack() as unless_connected:
                    try:
                        wire = Wire(family, self._receiver)
                        unless_connected.callback(wire.close)
                        await wire.connect(address, self._tls, self._host)
                    except ssl.SSLError:
                        raise
                    except OSError as error:
                        failure = error
                        continue
                    unless_connected.pop_all()
                    self._receiver.keep_up()
                    return Connection(wire, self._backlog, monotonic() - began)
        raise failure

    async def stock(self, count: int) -> None:
        """Open connections until `count` are spare, or one fails. Whoever finds none tries again."""
        while self._spares and self._spares[0][1] < monotonic():
            self._spares.popleft()[0].close()
        missing = range(count - len(self._spares))
        waiting = iter(missing)

        async def open_some() -> None:
            with suppress(OSError):
                for _ in waiting:
                    self._spares.append((await self.connect(), monotonic() + _SPARE_SECONDS))

        await asyncio.gather(*(open_some() for _ in missing[:_CONNECTS_AT_ONCE]))

    async def open(self, slots: int) -> list[Connection | None]:
        """A connection for each concurrency slot. A slot left without one tries again when it starts."""
        # Many slots that all connect anew after their first reply would hold up each other's first tokens.
        await self.stock(2 * slots if slots > _FEW_SLOTS and self._keep_alive_probe is None else slots)
        return [self._spares.popleft()[0] if self._spares else None for _ in range(slots)]

    def spare(self) -> Connection | None:
        while self._spares and monotonic() < self._spares[-1][1]:
            if (connection := self._spares.pop()[0]).open:
                return connection
        return None

    async def after(self, connection: Connection) -> Connection | None:
        """What carries a slot's next request, now that `connection` has had its reply."""
        probe, outlasted = self._keep_alive_probe, self._spares and self._spares[-1][1] < monotonic()
        if connection.reusable and outlasted and probe and not probe.done():
            # Beside a reply that took seconds this wait is short, and spares all slots connecting at once.
            await asyncio.shield(probe)
        if connection.reusable and self._keeps_alive:
            return connection
        if (spare := self.spare()) and self._keep_alive_probe:
            self._retired.append(connection)  # Closing takes time too.
        else:
            self.release(connection)
        return spare

    def release(self, connection: Connection) -> None:
        if connection.reusable and self._keeps_alive:
            self._spares.append((connection, monotonic() + _SPARE_SECONDS))
        elif connection.reusable and self._keep_alive_probe is None:
            self._keep_alive_probe = asyncio.create_task(self._probe_keep_alive(connection))
        else:
            connection.close()

    async def close_idle(self) -> None:
        """End a batch with no connection open."""
        while self._spares:
            self._spares.pop()[0].close()
        while self._retired:
            self._retired.pop().close()
        if self._keep_alive_probe:
            await self._keep_alive_probe

    async def _probe_keep_alive(self, connection: Connection) -> None:
        # Twice, so that the socket is looked at in between even if this process was held up.
        await asyncio.sleep(_PROBE_SECONDS / 2)
        await asyncio.sleep(_PROBE_SECONDS / 2)
        self._keeps_alive = connection.open
        connection.close()
