"""Holds a kept server's lease after the run has ended, and stops the server when its time is up."""

import signal
import subprocess
import sys
import threading
import time

from servegate.node.owner import Owner
from servegate.runtimes.orphans import KEEPER, Found, find_servers

_POLL_SECONDS = 5


def start(server: str, seconds: float, grace: float) -> Owner:
    process = subprocess.Popen(
        [sys.executable, "-m", KEEPER, server, str(seconds), str(grace)],
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.DEVNULL,
        start_new_session=True,
        cwd="/",
    )
    assert process.stdout
    with process.stdout as ready:
        ready.readline()
    # It is meant to outlive us, which Popen would warn about.
    process.returncode = 0
    return Owner.of(process.pid)


def _keep(server: str, seconds: float, grace: float) -> None:
    def parts() -> list[Found]:
        return [found for found in find_servers() if found.tag.server == server]

    dismissed = threading.Event()
    signal.signal(signal.SIGTERM, lambda *_: dismissed.set())
    print("ready", flush=True)
    deadline = time.monotonic() + seconds
    while (left := deadline - time.monotonic()) > 0 and any(part.running for part in parts()):
        if dismissed.wait(min(left, _POLL_SECONDS)):
            break
    for part in parts():
        part.stop(grace)


if __name__ == "__main__":
    _keep(sys.argv[1], float(sys.argv[2]), float(sys.argv[3]))
