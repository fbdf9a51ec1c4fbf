"""What the processes that measure a server share: how one starts, and what its end means."""

import os
import signal
import subprocess
import sys
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from servegate.record.verdict import Fault, Verdict

EXIT_SECONDS = 5
_LAST_LINES = 12


def argv(module: str) -> list[str]:
    """`-P` keeps a file in the user's folder from standing in for a library."""
    return [sys.executable, "-P", "-m", module]


def environment() -> dict[str, str]:
    """The package may be on this process's path through pytest's `pythonpath` alone."""
    path = [str(Path(__file__).parents[2]), *filter(None, [os.environ.get("PYTHONPATH")])]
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
