import asyncio
import ssl
import threading
import time
from time import monotonic

import pytest
import trustme
import uvloop

from servegate.loadgen import wire
from servegate.loadgen.stream import StreamTimer

from support.raw_server import scripted, token

LATE = 0.1


def read_late(*, secure=False, step=0):
    """A reply that is read `LATE` after it came. Gives the times around it, and what the wire made of it."""
    answered, ours, theirs = threading.Event(), None, None
    if secure:
        authority, ours = trustme.CA(), ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
        authority.configure_trust(ours)
        authority.issue_cert("127.0.0.1").configure_cert(theirs := ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER))

    def script(exchange):
        exchange.whole(b"hello")
        answered.set()

    async def ask(server):
        receiver, received = wire.Receiver(), asyncio.Queue()
        line = wire.Wire(server.address_family, receiver)
        await line.connect(server.server_address, ours, "127.0.0.1")
        line.listen(received.put_nowait, received.put_nowait)
        # The kernel takes a moment to begin stamping.
        for _ in range(10):
            receiver.sync()
            receiver.offset += step
            receiver.kernel_stamped()
            answered.clear()
            sent = line.write(b"POST / HTTP/1.1\r\nContent-Length: 2\r\n\r\n{}")
            assert answered.wait(60)
            time.sleep(LATE)
            reading = monotonic()
            assert (await received.get()).endswith(b"hello")
            if line.stamped or step or wire._SO_TIMESTAMPNS < 0:
                break
        line.close()
        return sent, line.at, reading, (line.stamped, receiver.kernel_stamped())

    with scripted(script, tls=theirs) as server:
        return uvloop.run(ask(server))


@pytest.mark.parametrize("secure", [False, True])
def test_bytes_that_are_read_late_keep_the_time_of_their_arrival(secure):
    sent, at, reading, stamped = read_late(secure=secure)
    assert stamped == (True, True)
    assert sent < at < reading


def test_without_stamps_the_time_is_that_of_reading(monkeypatch):
    monkeypatch.setattr(wire, "_SO_TIMESTAMPNS", -1)
    _, at, reading, stamped = read_late()
    assert (at >= reading, stamped) == (True, (False, False))


@pytest.mark.parametrize("step", [-3600, 3600])
def test_a_stamp_from_across_a_change_of_the_wall_clock_is_not_believed(step):
    _, at, reading, stamped = read_late(step=step)
    assert (reading <= at <= monotonic(), stamped) == (True, (False, False))


@pytest.mark.parametrize(
    ("before", "after", "crowded"),
    [
        (b"", b"", False),
        (b": ping\n\n", b"", False),
        (b"", token(), True),
        (b"", b": ping\n\n", True),
        (b"", token()[:9], True),
        (b"", token("", "length"), True),
    ],
)
def test_a_first_token_has_its_own_stamp_only_if_nothing_followed_it_in_the_read(before, after, crowded):
    reply = StreamTimer(4)
    reply.feed(before + token() + after, 1)
    reply.feed(token(), 2)
    assert (reply.first, reply.crowded) == (1, crowded)
