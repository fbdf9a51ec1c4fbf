"""Calls the program of a runtime that has no daemon."""

import os
import subprocess
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager

import psutil

from servegate.record.verdict import Verdict, fault_error
from servegate.runtimes.process_tree import stop_processes

_SECONDS = 300
_GRACE_SECONDS = 10


class ProgramError(Exception):
    """It failed, with these as its last words."""

    def __init__(self, said: bytes) -> None:
        super().__init__(" ".join(b" ".join(said.splitlines()[-4:]).decode(errors="replace").split())[-600:])


def call(argv: Sequence[str], env: Mapping[str, str] = {}, timeout: float = _SECONDS) -> str:
    """Its standard output."""
    with _started(argv, env, subprocess.PIPE) as process:
        try:
            output, said = process.communicate(timeout=timeout)
        except subprocess.TimeoutExpired:
            raise ProgramError(f"{argv[0]} timed out after {timeout:g} s".encode()) from None
    if process.returncode:
        raise ProgramError(said or output)
    return output.decode(errors="replace")


def output_of(argv: Sequence[str]) -> Iterator[bytes]:
    """All that it prints, a line at a time, for however long it takes."""
    last: list[bytes] = []
    with _started(argv, {}, subprocess.STDOUT) as process:
        for line in process.stdout or ():
            last = [*last[-3:], line] if line.strip() else last
            yield line
        process.wait()
    if process.returncode:
        raise ProgramError(b"".join(last))


@contextmanager
def _started(argv: Sequence[str], env: Mapping[str, str], errors: int) -> Iterator[subprocess.Popen[bytes]]:
    try:
        process = subprocess.Popen(
            argv, env={**os.environ, **env}, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, stderr=errors
        )
    except OSError as error:
        advice = "Install it, or choose another runtime with --cell-runtime."
        raise fault_error(
            Verdict.NODE, f"{argv[0]} cannot be run", evidence=str(error), advice=advice
        ) from None
    with process:
        try:
            yield process
        finally:
            if process.poll() is None:
                parent = psutil.Process(process.pid)
                stop_processes([parent, *parent.children(recursive=True)], _GRACE_SECONDS)
