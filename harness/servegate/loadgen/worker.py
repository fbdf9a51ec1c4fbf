"""A process that generates load. It imports little."""

import asyncio
import gc
import os
import resource
import signal
import traceback
from array import array
from bisect import bisect_right
from collections import deque
from time import monotonic, process_time
from typing import Any

import uvloop

from servegate.loadgen.connection import Backlog, Connection, ConnectionPool, Exchange
from servegate.loadgen.messages import CONNECT, GO, Batch, ClientLoadStats, Report, RequestRow
from servegate.loadgen.prompts import Prompts, RequestSpec
from servegate.loadgen.stream import StreamTimer
from servegate.worker import Channel

GIVE_UP_AFTER = 32
"""Failures in a row."""

TICK = 0.005
_JITTER = 0.010
_FROZEN = 0.100
_REPORT_SECONDS = 0.1
_SLICE_SECONDS = 0.0002
_MOST_BACKLOG = 32 << 20


class LoopLag:
    """How late a timer of period `TICK` fires. Bytes wait unread for about as long."""

    def __init__(self) -> None:
        self._ticks = array("d", [monotonic()])
        self._lags = array("d", [0])
        self._cpu = process_time()

    def tick(self, now: float) -> None:
        self._lags.append(max(0, now - self._ticks[-1] - TICK))
        self._ticks.append(now)

    def timing_error(self, at: float) -> float:
        """For how long bytes that were stamped `at` may have been waiting."""
        before = max(0, bisect_right(self._ticks, at) - 1)
        return max(self._lags[before], at - self._ticks[before] - TICK)

    def load_stats(self) -> ClientLoadStats:
        self.tick(monotonic())
        seconds = self._ticks[-1] - self._ticks[0]
        return ClientLoadStats(
            seconds=seconds,
            cpu=(process_time() - self._cpu) / seconds,
            mean_lag_ms=1000 * sum(self._lags) / (len(self._lags) - 1),
            max_lag_ms=1000 * max(self._lags),
            lost_seconds=sum(lag for lag in self._lags if lag > _JITTER),
            frozen_seconds=sum(lag for lag in self._lags if lag > _FROZEN),
        )


class LoadGenerator:
    """Sends the batches that the parent gives it, and reports how each request went."""

    def __init__(self, parent: Channel) -> None:
        self._parent = parent
        self._loop = asyncio.get_running_loop()
        self._backlog = Backlog()
        self._report = Report()
        self._reported = 0.0
        self._lag = LoopLag()
        self._server: ConnectionPool | None = None
        self._requests: deque[tuple[RequestSpec, list[bytes | memoryview]]] = deque()
        self._connections: list[Connection | None] = []
        self._failures = 0
        self._parsing = False
        self._tick()

    async def execute(self, command: object) -> None:
        if isinstance(command, Batch):
            self._load(command)
        elif command == CONNECT and self._server:
            self._connections = await self._server.open(len(self._connections))
        elif command == GO and self._server:
            await self._go(self._server)
        self._report.done = True
        self._send_report()

    def _load(self, batch: Batch) -> None:
        server = self._server = self._server or ConnectionPool(batch.target, self._backlog)
        prompts = Prompts(batch.target, longest=max((spec.units for spec in batch.specs), default=0))
        self._requests = deque((spec, server.request(prompts.body(spec))) for spec in batch.specs)
        self._connections = [None] * min(batch.concurrency, len(batch.specs))
        self._failures = 0
        # Spares the measurement a collector's walk over all that was just built.
        gc.collect()
        gc.freeze()

    async def _go(self, server: ConnectionPool) -> None:
        self._lag = LoopLag()
        await asyncio.gather(*(self._run_slot(server, connection) for connection in self._connections))
        self._report.load_stats.append(self._lag.load_stats())
        while self._backlog.pieces:
            await asyncio.sleep(TICK)
        await server.close_idle()

    async def _run_slot(self, server: ConnectionPool, connection: Connection | None) -> None:
        """One concurrency slot: it sends the next request as soon as the last reply has ended."""
        free: float | None = None
        while self._requests:
            spec, parts = self._requests.popleft()
            exchange = Exchange(spec, StreamTimer(spec.output), sent=monotonic())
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
        if not self._parsing:
            self._parse_backlog()
        if now - self._reported > _REPORT_SECONDS:
            self._send_report()
        self._parent.flush()

    def _parse_backlog(self) -> None:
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
        self._parsing = bool(pieces)
        if pieces:
            self._loop.call_soon(self._parse_backlog)

    def _finish(self, exchange: Exchange, at: float) -> None:
        reply, spec, sent = exchange.reply, exchange.spec, exchange.sent
        reply.end(at, exchange.status, exchange.broken)
        last = at if reply.error or reply.last is None else reply.last
        row = RequestRow(
            started=sent,
            e2e_ms=(last - sent) * 1000,
            error=reply.error,
            index=spec.index,
            asked_input=spec.input,
            asked_output=spec.output,
            chunks=reply.chunks,
            opening_tokens=reply.opening_tokens(),
            finish_reason=reply.finish_reason,
            e2e_doubt_ms=(min(self._lag.timing_error(last), last - sent) + exchange.dispatch_seconds) * 1000,
        )
        row.input_tokens, row.output_tokens = reply.usage or (0, 0)
        if exchange.connect_seconds is not None:
            row.connect_ms = exchange.connect_seconds * 1000
        if reply.first is not None:
            row.ttft_ms = (reply.first - sent) * 1000
            row.ttft_doubt_ms = min(self._lag.timing_error(reply.first) * 1000, row.ttft_ms)
        self._report.rows.append(row)
        if reply.error is None:
            self._report.gaps_ms += reply.gaps_ms
        self._failures = self._failures + 1 if reply.error else 0
        if self._failures >= GIVE_UP_AFTER:
            self._requests.clear()

    def _send_report(self) -> None:
        self._parent.send(self._report)
        self._report, self._reported = Report(), monotonic()


def _exit_on_error(_loop: asyncio.AbstractEventLoop, context: dict[str, Any]) -> None:
    """asyncio would log a callback's error and carry on, with a request lost."""
    if error := context.get("exception"):
        traceback.print_exception(error)
        os._exit(1)


async def _serve(parent: Channel) -> None:
    loop, readable = asyncio.get_running_loop(), asyncio.Event()
    loop.set_exception_handler(_exit_on_error)
    loop.add_reader(parent.socket, readable.set)
    generator = LoadGenerator(parent)
    while True:
        readable.clear()
        # Before waiting: the first command may have been read along with the worker's own start.
        while command := parent.receive(0):
            await generator.execute(command)
        await readable.wait()


def generate_load(parent: Channel) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))
    # A parent that is slow to read must not hold up the measurement.
    parent.socket.setblocking(False)
    uvloop.run(_serve(parent))
