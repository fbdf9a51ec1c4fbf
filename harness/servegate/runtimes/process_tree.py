"""Starts, finds and stops a process together with all that it starts."""

import ctypes
import json
import os
import resource
import signal
import subprocess
import sys
import threading
import time
import uuid
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path

import psutil

from servegate import clock
from servegate.record.verdict import Verdict, fault_error
from servegate.runtimes import log_pump
from servegate.runtimes.base import Exit

MARK = "SERVEGATE_PROCESS"
"""Every process of a server inherits this variable, so it can be found after it has left the session."""
SUPPORT = "SERVEGATE_SUPPORT"
"""A process with this variable serves the others their files, so it gets no signal until they have gone."""

_DRAIN_SECONDS = 2
_PR_SET_CHILD_SUBREAPER = 36


class ProcessInstance:
    """A running process and its descendants. `env` is added to ours, and a None in it removes a variable."""

    def __init__(
        self,
        name: str,
        argv: Sequence[str],
        env: Mapping[str, str | None],
        log: Path,
        secrets: Sequence[str] = (),
    ) -> None:
        self.name = name
        self.log = log
        self._mark = uuid.uuid4().hex
        merged = {**os.environ, "PYTHONUNBUFFERED": "1", **env, MARK: self._mark}
        self._env = {key: value for key, value in merged.items() if value is not None}
        self._exit: Exit | None = None
        log.touch()
        try:
            self._process = subprocess.Popen(
                argv,
                env=self._env,
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
                start_new_session=True,
                # A process whose parent ends then stays below the server, where it can be found.
                preexec_fn=partial(ctypes.CDLL(None).prctl, _PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0),
            )
        except UnicodeEncodeError as error:
            raise fault_error(
                Verdict.CONFIG,
                f"this locale's {error.encoding} cannot hold a character of the cell's command, args or env",
                evidence=f"the character is U+{ord(error.object[error.start]):04X}",
                advice="Run with a UTF-8 locale, such as LC_ALL=C.UTF-8.",
            ) from None
        except (OSError, ValueError) as error:
            raise fault_error(
                Verdict.CONFIG,
                f"cannot run {argv[0]!r}",
                evidence=str(error),
                advice="Install the engine here, correct the cell's `command`, or use a container.",
            ) from None
        self.pid = self._process.pid
        # A GPU fault dumps tens of GB for each rank.
        with suppress(OSError):
            resource.prlimit(self._process.pid, resource.RLIMIT_CORE, (0, 0))
        assert self._process.stdout
        with self._process.stdout as output:
            self._pipe = f"pipe:[{os.fstat(output.fileno()).st_ino}]"
            self._pump = subprocess.Popen(
                [sys.executable, "-I", "-S", log_pump.__file__, str(log)],
                env={**os.environ, log_pump.SECRETS: json.dumps(list(secrets))},
                stdin=output,
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,
                start_new_session=True,
            )
        self._waiter = threading.Thread(target=self._await_exit, daemon=True)
        self._waiter.start()

    def _await_exit(self) -> None:
        code, at = self._process.wait(), clock.monotonic()
        # A child that lives on holds the pipe open.
        with suppress(subprocess.TimeoutExpired):
            self._pump.wait(_DRAIN_SECONDS)
        self._exit = replace(self.ending(code), at=at)

    def ending(self, code: int) -> Exit:
        return Exit(code if code >= 0 else 128 - code, lost=self._log_trouble())

    def await_end(self) -> None:
        """Give a process that is ending, and its log, the time to do so."""
        self._waiter.join(_DRAIN_SECONDS + 1)
        with suppress(subprocess.TimeoutExpired):
            self._pump.wait(_DRAIN_SECONDS)

    def _log_trouble(self) -> str | None:
        errno = self._pump.poll() or 0
        return f"cannot write {self.log}: {os.strerror(errno)}" if errno > 0 else None

    def exit(self) -> Exit | None:
        if self._exit is None and (trouble := self._log_trouble()):
            return Exit(None, lost=trouble)
        return self._exit

    def oom_killed(self) -> bool:
        """The kernel tells this of a container only."""
        return False

    def run(self, argv: Sequence[str], timeout: float) -> str | None:
        try:
            done = subprocess.run(argv, env=self._env, capture_output=True, timeout=timeout, check=True)
        except (OSError, subprocess.SubprocessError):
            return None
        return done.stdout.decode(errors="replace")

    def pids(self) -> list[int]:
        return [process.pid for process in self._family() if SUPPORT not in process_env(process)]

    def stop(self, grace: float) -> bool:
        graceful = stop_processes(self._family(), grace)
        # Whatever was forked while the others were going down.
        stop_processes(self._family(), 0)
        self.await_end()
        return graceful

    def _family(self) -> list[psutil.Process]:
        return marked_processes(MARK, self._mark, sessions={self._process.pid}, pipe=self._pipe)


def process_env(process: psutil.Process) -> dict[str, str]:
    try:
        return process.environ()
    except (psutil.Error, OSError):
        return {}


def marked_processes(
    variable: str, value: str, *, sessions: set[int] | None = None, pipe: str | None = None
) -> list[psutil.Process]:
    """Those that have this variable or write to `pipe`, the sessions that they lead, and all descendants.

    Engines retitle their workers, which wipes the environment that /proc shows.
    """
    everyone = [process for process in psutil.process_iter() if _running(process)]
    found = {
        process.pid
        for process in everyone
        if process_env(process).get(variable) == value or (pipe and _writes_to(process, pipe))
    }
    leaders = found | (sessions or set())
    found |= {process.pid for process in everyone if _session(process) in leaders}
    parents = {process.pid: _parent(process) for process in everyone}
    while children := {pid for pid, parent in parents.items() if parent in found} - found:
        found |= children
    return [process for process in everyone if process.pid in found]


def stop_processes(processes: Sequence[psutil.Process], grace: float) -> bool:
    """Terminate them, and kill what is left after `grace` seconds. False if any had to be killed.

    An engine takes a worker that ends before it for a crash. So a process is signalled only once its parent
    has gone, or after half the time, since a wrapper may pass nothing on.
    """
    everyone, processes = processes, [each for each in processes if SUPPORT not in process_env(each)]
    began, untold = time.monotonic(), set(processes)
    # A stopped process cannot act on a SIGTERM.
    _send(processes, signal.SIGCONT)
    try:
        while alive := {process.pid: process for process in processes if _running(process)}:
            waited = time.monotonic() - began
            due = [each for each in untold if waited >= grace / 2 or _parent(each) not in alive]
            _send(due, signal.SIGTERM)
            untold.difference_update(due)
            if waited >= grace:
                return False
            time.sleep(0.02)
        return True
    finally:
        _send(everyone, signal.SIGKILL)
        _await_end(everyone, 10)


def _send(processes: Sequence[psutil.Process], number: signal.Signals) -> None:
    for process in processes:
        with suppress(psutil.Error):
            process.send_signal(number)


def _parent(process: psutil.Process) -> int | None:
    try:
        return process.ppid()
    except psutil.Error:
        return None


def _writes_to(process: psutil.Process, pipe: str) -> bool:
    try:
        return any(str(Path(f"/proc/{process.pid}/fd/{number}").readlink()) == pipe for number in (1, 2))
    except OSError:
        return False


def _await_end(processes: Sequence[psutil.Process], seconds: float) -> None:
    deadline = time.monotonic() + seconds
    while any(map(_running, processes)) and time.monotonic() < deadline:
        time.sleep(0.02)


def _running(process: psutil.Process) -> bool:
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.Error:
        return False


def _session(process: psutil.Process) -> int | None:
    try:
        return os.getsid(process.pid)
    except OSError:
        return None
