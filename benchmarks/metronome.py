"""Builds and runs metronome.c, a streaming server that knows its own timing."""

import os
import resource
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

import requests
from children import child

SOURCE = Path(__file__).with_suffix(".c")
MODEL = "metronome"


@dataclass(frozen=True)
class Metronome:
    url: str
    pid: int

    def truth(self) -> dict[str, float]:
        """What it did since it was last asked."""
        with requests.Session() as session:
            session.trust_env = False
            return dict(session.get(f"{self.url}/truth", timeout=10).json())


@contextmanager
def metronome(ttft_ms: float, itl_ms: float) -> Iterator[Metronome]:
    """Pins the server to one core, and this process and its later children to another."""
    cores = os.sched_getaffinity(0)
    if len(cores) < 2:
        sys.exit("This needs two cores: one for the server and one for the client.")
    # The server and the peers inherit it, and need a file for each stream.
    _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))
    with tempfile.TemporaryDirectory() as folder:
        binary = Path(folder) / "metronome"
        try:
            subprocess.run(["cc", "-O2", "-o", binary, SOURCE], check=True, timeout=120)
        except (OSError, subprocess.SubprocessError) as error:
            sys.exit(f"Cannot compile {SOURCE}: {error}")
        with socket.create_server(("127.0.0.1", 0)) as probe:
            port = probe.getsockname()[1]
        with child([binary, port, ttft_ms, itl_ms]) as process:
            os.sched_setaffinity(process.pid, {min(cores)})
            os.sched_setaffinity(0, {max(cores)})
            server = Metronome(f"http://127.0.0.1:{port}", process.pid)
            for _ in range(100):
                with suppress(requests.ConnectionError):
                    server.truth()
                    break
                time.sleep(0.1)
            else:
                sys.exit("The metronome did not come up.")
            try:
                yield server
            finally:
                os.sched_setaffinity(0, cores)
