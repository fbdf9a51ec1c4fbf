"""The time as the harness's waits and deadlines see it.

Call these through the module, as in `clock.monotonic()`, so that a test can replace them.
"""

from threading import Event
from time import monotonic, sleep

__all__ = ["monotonic", "sleep", "wait"]


def wait(event: Event, seconds: float) -> bool:
    """Whether the event was set within that time."""
    return event.wait(seconds)
