"""Removes the servers whose owner has died."""

import logging
from collections.abc import Callable

import psutil

from servegate import registry
from servegate.config.site import Site
from servegate.node.owner import Owner
from servegate.node.owner_lock import alive, kept_by_me
from servegate.record.verdict import FaultError
from servegate.runtimes.base import Found

KEEPALIVE = "servegate.runner.keepalive"
"""The module that holds a kept server. Its first argument is the server's id, which every user can read."""

_KEEPALIVE_COMMANDS = (["-m", KEEPALIVE], ["-m", "servegate.lifecycle.keeper"])
"""A server may have been kept by an earlier release, which had the second name."""


def keepalives() -> dict[str, psutil.Process]:
    """By the id of the server that each keeps."""
    commands = ((process, process.info["cmdline"] or []) for process in psutil.process_iter(["cmdline"]))
    return {argv[3]: process for process, argv in commands if argv[1:3] in _KEEPALIVE_COMMANDS and argv[3:]}


def find_servers(*, containers: bool = True) -> list[Found]:
    """A machine with no daemon has no containers; a cell that needs one says so itself."""
    found = []
    for name in registry.registered("runtimes"):
        try:
            runtime = registry.runtime(name)
            found += runtime.servers() if containers or not runtime.isolated else []
        except Exception as error:  # noqa: BLE001 - a cell on another runtime is not to blame for it
            logging.getLogger(__name__).debug("the servers of %s cannot be listed: %r", name, error)
    return found


def orphans(servers: list[Found], site: Site) -> list[Found]:
    # Owners first: a run starts the keep-alive process before it ends.
    ownerless = [found for found in servers if _ask(alive, found, site) is False]
    kept = keepalives() if ownerless else {}
    return [found for found in ownerless if found.tag.server not in kept]


def unjudged(servers: list[Found], site: Site) -> list[Found]:
    """Those of whose owner nothing can be told from here."""
    return [found for found in servers if _ask(alive, found, site) is None]


def my_kept(servers: list[Found], site: Site) -> list[Found]:
    """Those that this user keeps, whether or not the keep-alive process can be seen from here."""
    return [found for found in servers if _ask(kept_by_me, found, site)]


def sweep(site: Site, progress: Callable[[str], None], *, containers: bool = True) -> int:
    """Stops the orphans, and gives their number. One that will not go raises, after the others have gone."""
    found = orphans(find_servers(containers=containers), site)
    stuck = []
    for orphan in found:
        progress(f"removing the {orphan.what} that a dead run of {orphan.tag.cell} left")
        try:
            orphan.stop(orphan.tag.grace_seconds)
        except FaultError as error:
            stuck.append(error)
    if stuck:
        raise stuck[0]
    return len(found)


def _ask(question: Callable[[Owner, Site], bool | None], found: Found, site: Site) -> bool | None:
    try:
        return question(Owner.parse(found.tag.owner), site)
    except ValueError:
        return None
