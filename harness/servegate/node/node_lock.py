"""A readers-writer lock that keeps other cells' work off the node while performance is measured.

It is granted in the order of arrival. Never take it twice, and never wait for a lease while holding it.
"""

import logging
import math
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager

from servegate.config.site import Site
from servegate.node.locks import QueueEntry, describe_holder, locks_folder, read_queue, wait_in_queue

logger = logging.getLogger(__name__)

# As every release spells them on disk.
_QUEUE, _EXCLUSIVE = "quiet", "alone"


def shared(site: Site, cell: str, progress: Callable[[str], None]) -> AbstractContextManager[None]:
    """Load that may run beside other load: a download, a start-up, an accuracy task."""
    return _hold(site, progress, f"the work of {cell}", [])


def exclusive(site: Site, cell: str, progress: Callable[[str], None]) -> AbstractContextManager[None]:
    """A measurement. A site that shares the node still keeps off the measurements of one that does not."""
    wants = [] if site.node.share_during_perf else [_EXCLUSIVE]
    return _hold(site, progress, f"the perf measurement of {cell}", wants)


def exclusive_wanted(site: Site) -> bool:
    """Whether a measurement has the node or waits for it, so that work that can be put off should end."""
    with read_queue(locks_folder(site) / _QUEUE, site) as entries:
        return any(_EXCLUSIVE in entry.wants and entry.is_ahead_of(math.inf) for entry in entries)


@contextmanager
def _hold(site: Site, progress: Callable[[str], None], label: str, wants: list[str]) -> Iterator[None]:
    entry, mode = QueueEntry(who=describe_holder(label), wants=wants), "exclusive" if wants else "shared"

    def attempt(ahead: list[QueueEntry]) -> str | None:
        blockers = [other.who for other in ahead if _EXCLUSIVE in (*wants, *other.wants)]
        entry.admitted = not blockers
        return f"{', '.join(blockers)} to end" if blockers else None

    logger.debug("asking for the node lock (%s)", mode)
    with wait_in_queue(locks_folder(site) / _QUEUE, entry, site, progress, attempt):
        logger.debug("got the node lock (%s)", mode)
        try:
            yield
        finally:
            logger.debug("releasing the node lock (%s)", mode)
