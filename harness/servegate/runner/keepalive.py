"""Holds a kept server's lease after the run has ended, and stops the server when its time is up."""

import signal
import subprocess
import sys
import threading
import time
from pathlib import Path

from pydantic import BaseModel

from servegate.config.site import NodeSettings, Site
from servegate.node.owner import Owner
from servegate.node.preflight import detect
from servegate.node.vram import await_release
from servegate.runtimes.base import Found
from servegate.runtimes.orphans import KEEPALIVE, find_servers

_POLL_SECONDS = 5


class KeepAliveConfig(BaseModel):
    seconds: float
    grace: float
    release: float
    """Seconds for which the lease outlasts the server while its VRAM is still in use."""
    root: Path
    vram_before: dict[int, int | None]
    """Bytes, by the index of each leased GPU."""


def start(server: str, config: KeepAliveConfig, lock: int) -> Owner:
    """`lock` is the descriptor of the owner's lock, which the process holds by leaving it open."""
    process = subprocess.Popen(
        [sys.executable, "-m", KEEPALIVE, server, config.model_dump_json()],
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.DEVNULL,
        pass_fds=[lock],
        start_new_session=True,
        cwd="/",
    )
    assert process.stdout
    with process.stdout as ready:
        ready.readline()
    # It is meant to outlive us, which Popen would warn about.
    process.returncode = 0
    return Owner.of(process.pid)


def _keep(server: str, config: KeepAliveConfig) -> None:
    def parts() -> list[Found]:
        return [found for found in find_servers() if found.tag.server == server]

    dismissed = threading.Event()
    signal.signal(signal.SIGTERM, lambda *_: dismissed.set())
    print("ready", flush=True)
    deadline = time.monotonic() + config.seconds
    while (left := deadline - time.monotonic()) > 0 and any(part.running for part in parts()):
        if dismissed.wait(min(left, _POLL_SECONDS)):
            break
    for part in parts():
        part.stop(config.grace)
    if config.vram_before:
        source = detect(Site(node=NodeSettings(root=config.root)))
        gpus = [gpu for gpu in source.gpus() if gpu.index in config.vram_before]
        await_release(gpus, source, config.vram_before, config.release, interrupted=dismissed.is_set)


if __name__ == "__main__":
    _keep(sys.argv[1], KeepAliveConfig.model_validate_json(sys.argv[2]))
