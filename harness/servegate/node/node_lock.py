"""Keeps other cells' work off the node while performance is measured.

Sections are admitted in the order of arrival. Never nest them, and never wait for a lease inside one.
"""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager

from servegate.config.site import Site
from servegate.node.leases import locks_folder
from servegate.node.locks import Waiting
from servegate.node.queue import QueueEntry, QueueSlot, describe_holder

_ALONE = "alone"


def shared(site: Site, progress: Callable[[str], None]) -> AbstractContextManager[None]:
    """Load that may run beside other load: a download, a start-up, an accuracy task."""
    return _section(site, progress, QueueEntry(who=describe_holder("a cell at work"), wants=[]))


def exclusive(site: Site, progress: Callable[[str], None]) -> AbstractContextManager[None]:
    """A measurement. A site that shares the node still keeps off the measurements of one that does not."""
    wants = [] if site.node.share_during_perf else [_ALONE]
    return _section(site, progress, QueueEntry(who=describe_holder("a perf measurement"), wants=wants))


def exclusive_wanted(site: Site) -> bool:
    """Whether a measurement has the node or waits for it, so that work that can be put off should end."""
    ticket = QueueEntry(who=describe_holder("a look at the line"), wants=[])
    with QueueSlot(locks_folder(site), "quiet", ticket, site.node.lease_wait) as place, place.turn() as ahead:
        return any(_ALONE in other.wants for other in ahead)


@contextmanager
def _section(site: Site, progress: Callable[[str], None], ticket: QueueEntry) -> Iterator[None]:
    waiting = Waiting(site.node.lease_wait, progress)
    with QueueSlot(locks_folder(site), "quiet", ticket, site.node.lease_wait) as place:
        while True:
            with place.turn() as ahead:
                rivals = [other.who for other in ahead if _ALONE in (*ticket.wants, *other.wants)]
                ticket.admitted = not rivals
            if ticket.admitted:
                break
            waiting.pause(f"{', '.join(rivals)} to end")
        yield
