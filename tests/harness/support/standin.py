"""Starts the stand-in server. Its settings are listed in tests/harness/standin/__main__.py."""

import json
import os
import socket
import subprocess
import sys
import tempfile
import time
from contextlib import contextmanager
from dataclasses import dataclass, fields
from pathlib import Path

from standin.settings import Settings

STANDIN = Path(__file__).resolve().parents[1] / "standin"


@dataclass
class StandIn:
    url: str
    port: int
    model: str
    process: subprocess.Popen
    log: Path
    record: Path

    def requests(self):
        """The bodies of the generation requests so far."""
        return read_lines(self.record)

    def await_started(self, timeout=60):
        deadline = time.monotonic() + timeout
        while not (b"Starting server on" in self.log.read_bytes() and _listening(self.port)):
            if self.process.poll() is not None or time.monotonic() > deadline:
                raise RuntimeError(f"the stand-in did not start:\n{self.log.read_text(errors='replace')}")
            time.sleep(0.02)


def read_lines(path):
    """The entries of a STANDIN_RECORD or STANDIN_STARTS file."""
    return [json.loads(line) for line in path.read_text().splitlines()] if path.exists() else []


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def settings_env(**settings):
    """`ttft_ms=5` as `STANDIN_TTFT_MS=5`."""
    if unknown := settings.keys() - {field.name for field in fields(Settings)}:
        raise TypeError(f"the stand-in has no setting {sorted(unknown)}")
    return {
        f"STANDIN_{name.upper()}": str(int(value) if isinstance(value, bool) else value)
        for name, value in settings.items()
        if value is not None
    }


def engine_env(**settings):
    """The variables under which an engine's own command starts the stand-in."""
    path = [str(STANDIN / "bin"), str(Path(sys.executable).parent), os.environ.get("PATH", os.defpath)]
    return {"PATH": os.pathsep.join(path), "PYTHONPATH": str(STANDIN / "modules"), **settings_env(**settings)}


@contextmanager
def serve(dialect="vllm", model="stand-in", *, argv=(), env=None, port=None, wait=None, **settings):
    """A running stand-in, with `argv` as its engine flags.

    It is ready on entry, unless `wait` is false or the settings delay or break its start.
    """
    if wait is None:
        wait = not settings.get("start_s") and settings.get("fault") not in ("exit_start", "never_ready")
    port = port or free_port()
    command = [sys.executable, STANDIN, "--dialect", dialect, "--port", port, "--served-model-name", model]
    with tempfile.TemporaryDirectory(prefix="standin-") as folder:
        log = Path(folder, "server.log")
        settings = {"record": Path(folder, "requests.jsonl"), "parent": os.getpid(), **settings}
        with log.open("wb") as output:
            process = subprocess.Popen(
                [str(word) for word in (*command, *argv)],
                env={**os.environ, **settings_env(**settings), **(env or {})},
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=subprocess.STDOUT,
            )
        try:
            server = StandIn(f"http://127.0.0.1:{port}", port, model, process, log, Path(settings["record"]))
            if wait:
                server.await_started()
            yield server
        finally:
            process.kill()
            process.wait()


def _listening(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0
