"""A faster clock in the place of `servegate.clock`."""

import time

import pytest

from servegate import clock


def speed_up(monkeypatch, factor):
    """Time passes `factor` times as fast, on every thread. Sockets' timeouts stay as they are.

    So does any pause of a busy machine: multiply each limit that the test must not reach by `factor` too.
    """
    start = time.monotonic()
    monkeypatch.setattr(clock, "monotonic", lambda: start + (time.monotonic() - start) * factor)
    monkeypatch.setattr(clock, "sleep", lambda seconds: time.sleep(seconds / factor))
    monkeypatch.setattr(clock, "wait", lambda event, seconds: event.wait(seconds / factor))


@pytest.fixture
def fast_clock(monkeypatch):
    speed_up(monkeypatch, 5)
