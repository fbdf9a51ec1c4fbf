"""A process that generates load. It imports little, and ends when its parent's socket closes."""

import asyncio
import gc
import os
import resource
import signal
import socket
import sys
import traceback
from collections import deque
from contextlib import suppress
from time import monotonic
from typing import Any

import uvloop

from servegate.loadgen.connection import Backlog, Connection, ConnectionPool, Exchange
from servegate.loadgen.lag import TICK, Lag
from servegate.loadgen.messages import CONNECT, GO, Batch, Report, pack, unpack
from servegate.loadgen.prompts import Prompts, RequestSpec
from servegate.loadgen.row import RequestRow
from servegate.loadgen.stream import StreamTimer

GIVE_UP_AFTER = 32
"""Failures in a row."""

_REPORT_SECONDS = 0.1
_SLICE_SECONDS = 0.0002
_MOST_BACKLOG = 32 << 20


class Worker:
    def __init__(self, parent: asyncio.StreamWriter) -> None:
        self._parent = parent
        self._loop = asyncio.get_running_loop()
        self._backlog = Backlog()
        self._report = Report()
        self._reported = 0.0
        self._lag = Lag()
        self._server: ConnectionPool | None = None
        self._requests: deque[tuple[RequestSpec, list[bytes | memoryview]]] = deque()
        self._lanes: list[Connection | None] = []
        self._failures = 0
        self._digesting = False
        self._tick()

    async def obey(self, order: object) -> None:
        if isinstance(order, Batch):
            self._load(order)
        elif order == CONNECT and self._server:
            self._lanes = await self._server.open(len(self._lanes))
        elif order == GO and self._server:
            await self._go(self._server)
        self._report.done = True
        self._send_report()

    def _load(self, batch: Batch) -> None:
        target = batch.target
        server = self._server = self._server or ConnectionPool(target, self._backlog)
        prompts = Prompts(
            token_ids=target.token_ids,
            chat=target.chat,
            seed=target.seed,
            nonce=target.nonce,
            longest=max((ask.units for ask in batch.asks), default=0),
        )
        self._requests = deque((ask, server.request(prompts.body(ask))) for ask in batch.asks)
        self._lanes = [None] * min(batch.lanes, len(batch.asks))
        self._failures = 0
        # Spares the measurement a collector's walk over all that was just built.
        gc.collect()
        gc.freeze()

    async def _go(self, server: ConnectionPool) -> None:
        self._lag = Lag()
        await asyncio.gather(*(self._lane(server, connection) for connection in self._lanes))
        self._report.strain = self._lag.strain()
        while self._backlog.pieces:
            await asyncio.sleep(TICK)
        await server.rest()

    async def _lane(self, server: ConnectionPool, connection: Connection | None) -> None:
        """One of the point's users, who asks again as soon as the reply has ended."""
        free: float | None = None
        while self._requests:
            ask, parts = self._requests.popleft()
            exchange = Exchange(ask, StreamTimer(ask.output), sent=monotonic())
            try:
                if connection is None or not connection.open:
                    connection, free = await server.connect(), None
                    if not connection.open:
                        raise ConnectionResetError("the server closed the connection at once")
            except OSError as error:
                exchange.broken = f"cannot connect: {str(error) or 'timed out'}"
                self._backlog.pieces.append((exchange, monotonic(), None))
                await asyncio.sleep(TICK)
                continue
            ended = connection.send(exchange, b"".join(parts))
            if free is not None:
                exchange.dispatch_seconds = exchange.sent - free
            free = await ended
            connection = server.after(connection)
        if connection:
            connection.close()

    def _tick(self) -> None:
        now = monotonic()
        self._loop.call_later(TICK, self._tick)
        self._lag.tick(now)
        if not self._digesting:
            self._digest()
        if now - self._reported > _REPORT_SECONDS:
            self._send_report()

    def _digest(self) -> None:
        """Read events for a short slice of time, then let the loop look at its sockets again."""
        backlog, pieces, report = self._backlog, self._backlog.pieces, self._report
        until = monotonic() + _SLICE_SECONDS
        while pieces and (monotonic() < until or backlog.size > _MOST_BACKLOG):
            exchange, at, data = pieces.popleft()
            if data is None:
                self._finish(exchange, at)
                continue
            backlog.size -= len(data)
            reply = exchange.reply
            reply.feed(data, at)
            if reply.error and exchange.connection:
                exchange.connection.abandon(exchange)
            elif reply.last == at:
                report.tokens_arrived = True
            if reply.done and exchange.connection:
                exchange.connection.conclude(exchange)
        self._digesting = bool(pieces)
        if pieces:
            self._loop.call_soon(self._digest)

    def _finish(self, exchange: Exchange, at: float) -> None:
        reply, ask, sent = exchange.reply, exchange.ask, exchange.sent
        reply.end(at, exchange.status, exchange.broken)
        last = at if reply.error or reply.last is None else reply.last
        row = RequestRow(
            started=sent,
            e2e_ms=(last - sent) * 1000,
            error=reply.error,
            index=ask.index,
            asked_input=ask.input,
            asked_output=ask.output,
            chunks=reply.chunks,
            opening_tokens=reply.opening_tokens(),
            finish_reason=reply.finish_reason,
            e2e_doubt_ms=(min(self._lag.doubt(last), last - sent) + exchange.dispatch_seconds) * 1000,
        )
        row.input_tokens, row.output_tokens = reply.usage or (0, 0)
        if exchange.connect_seconds is not None:
            row.connect_ms = exchange.connect_seconds * 1000
        if reply.first is not None:
            row.ttft_ms = (reply.first - sent) * 1000
            row.ttft_doubt_ms = min(self._lag.doubt(reply.first) * 1000, row.ttft_ms)
        self._report.rows.append(row)
        if reply.error is None:
            self._report.gaps_ms += reply.gaps_ms
        self._failures = self._failures + 1 if reply.error else 0
        if self._failures >= GIVE_UP_AFTER:
            self._requests.clear()

    def _send_report(self) -> None:
        if not self._parent.is_closing():
            self._parent.write(pack(self._report))
        self._report, self._reported = Report(), monotonic()


def _die(_loop: asyncio.AbstractEventLoop, context: dict[str, Any]) -> None:
    """asyncio would log a callback's error and carry on, with a request lost."""
    if error := context.get("exception"):
        traceback.print_exception(error)
        os._exit(1)


async def _serve(parent: socket.socket) -> None:
    asyncio.get_running_loop().set_exception_handler(_die)
    reader, writer = await asyncio.open_unix_connection(sock=parent)
    worker = Worker(writer)
    buffer = bytearray()
    async with asyncio.TaskGroup() as tasks:
        with suppress(ConnectionError):
            while data := await reader.read(1 << 20):
                buffer += data
                for order in unpack(buffer):
                    tasks.create_task(worker.obey(order))
        os._exit(0)


if __name__ == "__main__":
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))
    uvloop.run(_serve(socket.socket(fileno=int(sys.argv[1]))))
