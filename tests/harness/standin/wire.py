"""Just enough HTTP/1.1: keep-alive, and chunked event streams."""

import asyncio
import json
from contextlib import closing, suppress
from http import HTTPStatus
from urllib.parse import parse_qsl, urlsplit

HOST = "127.0.0.1"


class Exchange:
    """One request, and the means to answer it."""

    def __init__(self, head, reader, writer):
        first, *lines = head.decode("latin-1").rstrip().split("\r\n")
        self.method, target, _ = first.split(" ")
        url = urlsplit(target)
        self.path, self.query = url.path, dict(parse_qsl(url.query))
        self.headers = {name.lower(): value.strip() for name, _, value in (x.partition(":") for x in lines)}
        self.body = b""
        self._reader, self._writer = reader, writer

    @property
    def abandoned(self):
        return self._reader.at_eof() or self._writer.is_closing()

    def send(self, content, status=200):
        """Answers with text, or with anything else as JSON."""
        plain = isinstance(content, str)
        body = (content if plain else json.dumps(content)).encode()
        kind = "text/plain; charset=utf-8" if plain else "application/json"
        self._writer.write(_head(status, kind, f"content-length: {len(body)}") + body)

    def open_stream(self):
        self._writer.write(_head(200, "text/event-stream; charset=utf-8", "transfer-encoding: chunked"))

    def write(self, chunks):
        self._writer.write(chunks)

    def events(self, events, *, last=False):
        frames = [f"data: {x if isinstance(x, str) else json.dumps(x)}\n\n".encode() for x in events]
        chunks = b"".join(b"%x\r\n%s\r\n" % (len(frame), frame) for frame in frames)
        self._writer.write(chunks + b"0\r\n\r\n" * last)


async def listen(port, handle, host=HOST):
    """Serves `await handle(exchange)`. asyncio sets TCP_NODELAY itself."""

    async def connection(reader, writer):
        with closing(writer), suppress(ConnectionError, asyncio.IncompleteReadError):
            while True:
                exchange = Exchange(await reader.readuntil(b"\r\n\r\n"), reader, writer)
                if exchange.method == "PRI":  # SGLang's router tries gRPC first.
                    return
                exchange.body = await reader.readexactly(int(exchange.headers.get("content-length", 0)))
                await handle(exchange)
                await writer.drain()
                if exchange.headers.get("connection", "").lower() == "close":
                    return

    return await asyncio.start_server(connection, host, port, backlog=2048)


async def call(host, port, route, body=None):
    """Sends one request, and gives the status and the connection. The reply's body ends where that does."""
    reader, writer = await asyncio.open_connection(host, port)
    data = b"" if body is None else json.dumps(body).encode()
    writer.write(
        f"{route} HTTP/1.1\r\nconnection: close\r\ncontent-length: {len(data)}\r\n\r\n".encode() + data
    )
    try:
        return int((await reader.readuntil(b"\r\n\r\n")).split()[1]), reader, writer
    except BaseException:
        writer.close()
        raise


def _head(status, kind, framing):
    return (
        f"HTTP/1.1 {status} {HTTPStatus(status).phrase}\r\ncontent-type: {kind}\r\n{framing}\r\n\r\n".encode()
    )
