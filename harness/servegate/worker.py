"""A child process that cannot outlive the block that started it, nor this process."""

import os
import signal
import subprocess
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

from servegate.record.verdict import Fault, Verdict

# Python's preexec_fn would do this too, but is not safe beside threads. 1 is PR_SET_PDEATHSIG.
_TETHER = """
import ctypes, os, signal, sys
ctypes.CDLL(None).prctl(1, signal.SIGKILL)
if os.getppid() == int(sys.argv[1]):
    os.execv(sys.argv[2], sys.argv[2:])
"""


@contextmanager
def child(argv: Sequence[str]) -> Iterator[subprocess.Popen[str]]:
    """Its input is a pipe, and so is its output, errors included."""
    with subprocess.Popen(
        [sys.executable, "-I", "-S", "-c", _TETHER, str(os.getpid()), *argv],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        encoding="utf-8",
        errors="replace",
        start_new_session=True,
    ) as process:
        try:
            yield process
        finally:
            if process.returncode is None:
                with suppress(ProcessLookupError):
                    os.killpg(process.pid, signal.SIGKILL)
                process.wait()


EXIT_SECONDS = 5
_LAST_LINES = 12


def argv(module: str) -> list[str]:
    """`-P` keeps a file in the user's folder from standing in for a library."""
    return [sys.executable, "-P", "-m", module]


def environment() -> dict[str, str]:
    """The package may be on this process's path through pytest's `pythonpath` alone."""
    path = [str(Path(__file__).parents[1]), *filter(None, [os.environ.get("PYTHONPATH")])]
    return {**os.environ, "PYTHONPATH": os.pathsep.join(path)}


def death(process: subprocess.Popen[bytes], who: str, errors: Callable[[], bytes]) -> Fault:
    """For a client whose pipe closed before its work was done. It is never the engine's fault."""
    with suppress(subprocess.TimeoutExpired):
        process.wait(EXIT_SECONDS)
    status = process.returncode
    if status in (-signal.SIGKILL, -signal.SIGTERM):
        cause = f"{who} was killed by {signal.Signals(-status).name}"
        return Fault(verdict=Verdict.NODE, cause=cause, advice="The node may be out of memory: see dmesg.")
    lines = errors().decode(errors="replace").strip().splitlines()
    cause = f"{who} ended with status {status}"
    return Fault(verdict=Verdict.INTERNAL, cause=cause, evidence="\n".join(lines[-_LAST_LINES:]))
