"""A process that generates load. It imports little."""

import asyncio
import gc
import math
import os
import resource
import signal
import traceback
from array import array
from bisect import bisect_right
from collections.abc import Coroutine, Iterator
from time import monotonic, process_time
from typing import Any

import uvloop

from servegate.loadgen.connection import Backlog, Connection, ConnectionPool, Exchange
from servegate.loadgen.messages import (
    ABANDONED,
    CONNECT,
    STOP,
    Batch,
    ClientLoadStats,
    Go,
    Report,
    RequestRow,
)
from servegate.loadgen.prompts import Prompts, RequestSpec
from servegate.loadgen.stream import StreamTimer
from servegate.loadgen.wire import Receiver
from servegate.worker import Channel

GIVE_UP_AFTER = 32
"""Failures in a row."""

TICK = 0.005
_JITTER = 0.010
_FROZEN = 0.100
_REPORT_SECONDS = 0.1
_SLICE_SECONDS = 0.0002
_MOST_BACKLOG = 32 << 20
_SENDS_AT_ONCE = 128
_OBJECTS_BETWEEN_COLLECTIONS = 100_000
# At a rate, a request's connection is opened this long before it is due.
_LEAD_SECONDS = 0.5

Request = tuple[RequestSpec, list[bytes | memoryview]]


class LoopLag:
    """How late a timer of period `TICK` fires. Bytes wait unread for about as long."""

    def __init__(self, start: float = math.inf) -> None:
        """A `start` that has passed counts as a lag."""
        self._ticks = array("d", [min(start, monotonic())])
        self._lags = array("d", [0])
        self._cpu = process_time()

    def tick(self, now: float) -> None:
        self._lags.append(max(0, now - self._ticks[-1] - TICK))
        self._ticks.append(now)

    def timing_error(self, at: float) -> float:
        """For how long bytes that were stamped `at` may have been waiting."""
        before = max(0, bisect_right(self._ticks, at) - 1)
        return max(self._lags[before], at - self._ticks[before] - TICK)

    def load_stats(self, kernel_stamps: bool = True) -> ClientLoadStats:
        self.tick(monotonic())
        seconds = self._ticks[-1] - self._ticks[0]
        return ClientLoadStats(
            seconds=seconds,
            cpu=(process_time() - self._cpu) / seconds,
            mean_lag_ms=1000 * sum(self._lags) / (len(self._lags) - 1),
            max_lag_ms=1000 * max(self._lags),
            lost_seconds=sum(lag for lag in self._lags if lag > _JITTER),
            frozen_seconds=sum(lag for lag in self._lags if lag > _FROZEN),
            kernel_stamps=kernel_stamps,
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
        self._receiver = Receiver()
        self._server: ConnectionPool | None = None
        self._requests: Iterator[Request] = iter(())
        self._due: list[float] | None = None
        self._slots = 0
        self._connections: list[Connection | None] = []
        self._tasks: set[asyncio.Task[None]] = set()
        self._in_flight = self._failures = 0
        self._parsing = self._awaiting_due = False
        self._alarm = asyncio.Event()
        self._loop.add_signal_handler(signal.SIGALRM, self._alarm.set)
        self._tick()

    async def execute(self, command: object) -> None:
        if isinstance(command, Batch):
            self._load(command)
        elif command == CONNECT and self._server and self._due:
            await self._server.stock(min(self._slots, bisect_right(self._due, _LEAD_SECONDS)))
        elif command == CONNECT and self._server:
            self._connections = await self._server.open(self._slots)
        elif isinstance(command, Go) and self._server and self._slots:
            await self._go(self._server, command.at)
        # Spares the measurement a collector's walk over all that was just built.
        gc.freeze()
        self._report.done = True
        self._send_report()

    def stop(self) -> None:
        """Send no more, and abandon what is in flight."""
        self._requests = iter(())
        for task in self._tasks:
            task.cancel()

    def _load(self, batch: Batch) -> None:
        server = self._server = self._server or ConnectionPool(batch.target, self._backlog, self._receiver)
        prompts = Prompts(batch.target, longest=max((spec.units for spec in batch.specs), default=0))
        requests = ((spec, server.request(prompts.body(spec))) for spec in batch.specs)
        # At a rate there is time to encode each request while it is not yet due.
        self._requests = requests if batch.due else iter(list(requests))
        self._due, self._slots = batch.due, min(batch.concurrency, len(batch.specs))
        self._in_flight = self._failures = 0
        gc.unfreeze()
        gc.collect()

    async def _go(self, server: ConnectionPool, start: float) -> None:
        if self._due:
            self._lag = LoopLag(start)
            self._spawn(self._keep_schedule(server, start, self._due))
        else:
            self._lag = LoopLag()
            self._spawn(self._start_slots(server))
        while self._tasks:
            await asyncio.wait(self._tasks)
        self._report.load_stats.append(self._lag.load_stats(self._receiver.kernel_stamped()))
        while self._connections:
            if connection := self._connections.pop():
                connection.close()
        while self._backlog.pieces:
            await asyncio.sleep(TICK)
        await server.close_idle()

    def _spawn(self, work: Coroutine[None, None, None]) -> asyncio.Task[None]:
        task = self._loop.create_task(work)
        self._tasks.add(task)
        task.add_done_callback(self._reap)
        return task

    def _reap(self, task: asyncio.Task[None]) -> None:
        self._tasks.discard(task)
        if not task.cancelled():
            task.result()  # An error here ends the process.

    async def _start_slots(self, server: ConnectionPool) -> None:
        began = monotonic()
        for number in range(1, self._slots + 1):
            self._spawn(self._run_slot(server, began))
            if number % _SENDS_AT_ONCE == 0:
                await asyncio.sleep(0)  # First tokens must be read before second ones take their stamps.

    async def _run_slot(self, server: ConnectionPool, free: float) -> None:
        """One concurrency slot: it sends the next request as soon as the last reply has ended."""
        connection = self._connections.pop()
        try:
            while request := next(self._requests, None):
                connection, free = await self._send(server, connection, request, free)
                if connection:
                    connection = await server.after(connection)
                else:
                    await asyncio.sleep(TICK)
        finally:
            if connection:
                connection.close()

    async def _keep_schedule(self, server: ConnectionPool, start: float, due: list[float]) -> None:
        """Send each request when it is due, until one finds the cap reached."""
        stocking = self._spawn(self._keep_stocked(server, start, due))
        for number, seconds in enumerate(due):
            # Lets those before it leave, and replies be read. Arrears go many at a time.
            if (
                monotonic() < start + seconds
                or number % _SENDS_AT_ONCE == 0
                or self._in_flight >= self._slots
            ):
                await asyncio.sleep(0)
            if not (request := next(self._requests, None)):
                break
            await self._sleep_until(start + seconds)
            if self._in_flight >= self._slots:
                self._report.overloaded = True
                self.stop()
                break
            self._in_flight += 1
            self._spawn(self._send_due(server, request, start + seconds))
        stocking.cancel()

    async def _sleep_until(self, moment: float) -> None:
        """By a signal: the loop's timers count whole milliseconds, which would show in every latency."""
        self._awaiting_due = True
        try:
            while (left := moment - monotonic()) > 0:
                self._alarm.clear()
                signal.setitimer(signal.ITIMER_REAL, left)
                await self._alarm.wait()
        finally:
            self._awaiting_due = False

    async def _keep_stocked(self, server: ConnectionPool, start: float, due: list[float]) -> None:
        while True:
            now = monotonic() - start
            soon = bisect_right(due, now + _LEAD_SECONDS) - bisect_right(due, now - TICK)
            await server.stock(min(self._slots, soon))
            await asyncio.sleep(_LEAD_SECONDS / 20)

    async def _send_due(self, server: ConnectionPool, request: Request, due: float) -> None:
        used, _ = await self._send(server, server.spare(), request, due)
        self._in_flight -= 1
        if used:
            server.release(used)

    async def _send(
        self, server: ConnectionPool, connection: Connection | None, request: Request, ready: float
    ) -> tuple[Connection | None, float]:
        """Carry a request that could have gone at `ready`. Gives the connection used, and when it ended."""
        self._receiver.keep_up()  # First tokens must be read before second ones take their stamps.
        spec, parts = request
        exchange = Exchange(spec, StreamTimer(spec.output), due=ready if self._due else None)
        began = exchange.sent = monotonic()
        connecting = 0.0
        try:
            if connection is None or not connection.open:
                connection = await server.connect()
                now = monotonic()
                connecting = max(0, now - began - self._lag.timing_error(now))
            ended = connection.send(exchange, b"".join(parts))
            exchange.dispatch_seconds = exchange.sent - ready - connecting
            return connection, await ended
        except OSError as error:
            self._end_unsent(exchange, f"cannot connect: {str(error) or 'timed out'}")
            return None, monotonic()
        except asyncio.CancelledError:
            if exchange.connection:
                exchange.connection.abandon(exchange, ABANDONED)
                exchange.connection.close()
            else:
                exchange.dispatch_seconds = began - ready
                self._end_unsent(exchange, ABANDONED)
            raise

    def _end_unsent(self, exchange: Exchange, why: str) -> None:
        exchange.broken = why
        self._backlog.pieces.append((exchange, monotonic(), None))

    def _tick(self) -> None:
        now = monotonic()
        self._loop.call_later(TICK, self._tick)
        self._lag.tick(now)
        self._receiver.sync()
        self._report.alive |= self._awaiting_due and not self._in_flight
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
                exchange.connection.abandon(exchange, reply.error)
            elif reply.last == at:
                report.alive = True
            if reply.done and exchange.connection:
                exchange.connection.conclude(exchange)
        self._parsing = bool(pieces)
        if pieces:
            self._loop.call_soon(self._parse_backlog)

    def _finish(self, exchange: Exchange, at: float) -> None:
        reply, spec, sent, error = exchange.reply, exchange.spec, exchange.sent, self._lag.timing_error
        reply.end(at, exchange.status, exchange.broken)
        started = exchange.due or sent
        last = at if reply.error or reply.last is None else reply.last
        writing = min(error(exchange.written), max(0, exchange.written - sent))
        row = RequestRow(
            started=started,
            e2e_ms=(last - started) * 1000,
            error=reply.error,
            index=spec.index,
            asked_input=spec.input,
            asked_output=spec.output,
            chunks=reply.chunks,
            opening_tokens=reply.opening_tokens(),
            finish_reason=reply.finish_reason,
            # The last token is in doubt on any clock, as the end of the stream follows it.
            e2e_doubt_ms=(min(error(last) + writing, last - sent) + exchange.dispatch_seconds) * 1000,
            abandoned=reply.error == ABANDONED,
        )
        row.input_tokens, row.output_tokens = reply.usage or (0, 0)
        if exchange.connect_seconds is not None:
            row.connect_ms = exchange.connect_seconds * 1000
        if exchange.due:
            row.queued_ms = (sent - started) * 1000
            row.ttft_doubt_ms = exchange.dispatch_seconds * 1000
        if reply.first is not None:
            row.ttft_ms = (reply.first - started) * 1000
            reading = 0 if exchange.stamped and not reply.crowded else error(reply.first)
            row.ttft_doubt_ms += min(reading + writing, reply.first - sent) * 1000
        self._report.rows.append(row)
        if reply.error is None:
            self._report.gaps_ms += reply.gaps_ms
        self._failures = self._failures + 1 if reply.error else 0
        if self._failures >= GIVE_UP_AFTER:
            self._requests = iter(())

    def _send_report(self) -> None:
        self._parent.send(self._report)
        self._report, self._reported = Report(), monotonic()


def _exit_on_error(_loop: asyncio.AbstractEventLoop, context: dict[str, Any]) -> None:
    """asyncio would log a callback's error and carry on, with a request lost."""
    if error := context.get("exception"):
        traceback.print_exception(error)
        os._exit(1)


async def _serve(parent: Channel) -> None:
    loop, commands = asyncio.get_running_loop(), asyncio.Queue[object]()
    loop.set_exception_handler(_exit_on_error)
    generator = LoadGenerator(parent)

    def listen() -> None:
        while command := parent.receive(0):
            if command == STOP:
                generator.stop()
            else:
                commands.put_nowait(command)

    loop.add_reader(parent.socket, listen)
    listen()  # The first command may have been read along with the worker's own start.
    while True:
        await generator.execute(await commands.get())


def generate_load(parent: Channel) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))
    # The backlog is many small objects, for which the collector would stop the loop again and again.
    gc.set_threshold(_OBJECTS_BETWEEN_COLLECTIONS)
    # A parent that is slow to read must not hold up the measurement.
    parent.socket.setblocking(False)
    uvloop.run(_serve(parent))
