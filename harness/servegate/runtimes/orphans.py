"""Marks our servers with their owner, and removes those whose owner has died."""

import os
import re
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import partial

import psutil

from servegate.node.owner import Owner
from servegate.record.verdict import FaultError
from servegate.runtimes.docker.container import stop_container
from servegate.runtimes.docker.daemon import daemon
from servegate.runtimes.process import marked_processes, process_env, stop_processes

KEEPALIVE = "servegate.runner.keepalive"
"""The module that holds a kept server. Its first argument is the server's id, which every user can read."""

_KEEPALIVE_COMMANDS = (["-m", KEEPALIVE], ["-m", "servegate.lifecycle.keeper"])
"""A server may have been kept by an earlier release, which had the second name."""
_GRACE_SECONDS = 60
_FIELDS = ("server", "cell", "owner", "grace")


@dataclass(frozen=True)
class Tag:
    server: str
    """Unique to one start, and shared by an engine and its sidecars."""
    cell: str
    owner: str
    grace: str = ""
    """The cell's `timeouts.stop`, which a server of an earlier release does not carry."""

    @property
    def labels(self) -> dict[str, str]:
        return {f"servegate.{key}": value for key in _FIELDS if (value := getattr(self, key))}

    @property
    def env(self) -> dict[str, str]:
        return {f"SERVEGATE_{key.upper()}": value for key in _FIELDS if (value := getattr(self, key))}

    @property
    def grace_seconds(self) -> float:
        return float(self.grace) if re.fullmatch(r"[0-9]+(\.[0-9]+)?", self.grace) else _GRACE_SECONDS


@dataclass(frozen=True)
class Found:
    tag: Tag
    what: str
    stop: Callable[[float], bool]
    running: bool = True


def find_containers() -> list[Found]:
    with daemon("list containers") as client:
        containers = client.containers.list(
            all=True, filters={"label": "servegate.owner"}, ignore_removed=True
        )
    return [
        Found(
            Tag(*(container.labels.get(f"servegate.{key}", "") for key in _FIELDS)),
            f"container {container.name}",
            partial(stop_container, container),
            container.status == "running",
        )
        for container in containers
    ]


def find_processes() -> list[Found]:
    tags = set()
    for process in psutil.process_iter():
        env = process_env(process)
        if "SERVEGATE_OWNER" in env and process.pid != os.getpid():
            tags.add(Tag(*(env.get(f"SERVEGATE_{key.upper()}", "") for key in _FIELDS)))
    return [Found(tag, "processes", partial(_stop_marked, tag.server)) for tag in tags if tag.server]


def _stop_marked(server: str, grace: float) -> bool:
    return stop_processes(marked_processes("SERVEGATE_SERVER", server), grace)


def keepalives() -> dict[str, psutil.Process]:
    """By the id of the server that each keeps."""
    commands = ((process, process.info["cmdline"] or []) for process in psutil.process_iter(["cmdline"]))
    return {argv[3]: process for process, argv in commands if argv[1:3] in _KEEPALIVE_COMMANDS and argv[3:]}


def find_servers(*, containers: bool = True) -> list[Found]:
    """A machine with no daemon has no containers; a cell that needs one says so itself."""
    found = find_processes()
    with suppress(FaultError):
        found += find_containers() if containers else []
    return found


def orphans(servers: list[Found]) -> list[Found]:
    # Owners first: a run starts the keep-alive process before it ends.
    ownerless = [found for found in servers if not _alive(found.tag.owner)]
    kept = keepalives() if ownerless else {}
    return [found for found in ownerless if found.tag.server not in kept]


def sweep(progress: Callable[[str], None], *, containers: bool = True) -> int:
    """Stops the orphans, and gives their number. One that will not go raises, after the others have gone."""
    found = orphans(find_servers(containers=containers))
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


def _alive(owner: str) -> bool:
    try:
        return Owner.parse(owner).alive()
    except ValueError:
        return True
