"""Another node of the Slurm allocation, on which `srun` runs a `NodeDeployment` for us.

The two ends talk over the step's standard input and output, so nothing listens and nothing outlives the job.
"""

import logging
import math
import os
import subprocess
import sys
import threading
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future
from contextlib import closing, suppress
from dataclasses import dataclass, replace
from functools import partial
from itertools import count
from pathlib import Path
from queue import SimpleQueue
from typing import Any, TypeVar

from servegate import clock
from servegate.catalog.load import Entry
from servegate.catalog.roles import Member
from servegate.context import Context
from servegate.node.gpus import Reading
from servegate.node.vram import INTERRUPTED_RELEASE
from servegate.record.verdict import Fault, FaultError, Verdict
from servegate.runner import node_step
from servegate.runner.node_deployment import PROFILES
from servegate.runner.node_step import STOPPED, Answer, Call, Report, Setup, decode, encode
from servegate.runtimes.base import Exit

T = TypeVar("T")

_log = logging.getLogger(__name__)

_BEAT = 1
_OVERDUE = 2
"""Seconds without a report, after which no other process is blamed until this node's fate is known."""
_SILENCE = (15, 60)
"""The bounds on the seconds after which a node is lost. Between them it is the cell's `timeouts.stall`."""
_FIRST_REPORT = 300
_CLEAN_SECONDS = 30
_SRUN_ENV = {"SLURM_OVERLAP": "1", "SLURM_CPU_BIND": "none", "SLURM_LABELIO": "0"}
"""The job's own step, and other cells', share the node. The workers need all of its cores."""


class RemoteNode:
    """It has the methods of `NodeDeployment`. The first call starts the step, and `stop` ends it.

    The `first` node of a cell writes to the cell's folder. Of any other, only logs and profiles get there.
    """

    def __init__(
        self, entry: Entry, members: Sequence[Member], context: Context, name: str, first: bool
    ) -> None:
        assert entry.cell
        self.name = name
        self._context, self._timeouts = context, entry.cell.timeouts
        folder, silence = context.folder.resolve(), min(max(self._timeouts.stall, _SILENCE[0]), _SILENCE[1])
        own = folder if first else None
        self._setup = Setup(entry, members, context.options, name, own, folder / PROFILES, silence)
        self._step: _Step | None = None

    def __getattr__(self, method: str) -> Callable[..., Any]:
        if not self._step:
            self._step = _Step(
                self._srun("-c", f"from {node_step.__name__} import main; main()"), self._setup, self._context
            )
        return partial(self._step.call, None, method)

    def start(self, name: str, hidden: Mapping[str, str], secrets: Sequence[str]) -> list["RemoteInstance"]:
        assert self._step
        self._step.call(None, "start", name, hidden, secrets)
        return [RemoteInstance(name, self._context.folder / f"{name}.log", self._step)]

    def readings(self) -> Mapping[int, Reading]:
        return self._step.report.readings if self._step and not self._step.overdue() else {}

    def in_doubt(self) -> bool:
        """It may be about to turn out lost."""
        return bool(self._step and not self._step.lost and self._step.overdue())

    def dismiss(self) -> None:
        """Have it begin to stop."""
        if self._step:
            self._step.dismiss()

    def stop(self) -> Fault | None:
        step, self._step = self._step, None
        if not step:
            return None
        step.dismiss()
        try:
            with closing(step):
                fault: Fault | None = step.stopped.result()
        except FaultError as error:
            # Only now that the step is gone are its processes orphans.
            return self._clean(error.fault) if step.began else None
        return fault

    def _clean(self, lost: Fault) -> Fault | None:
        """After a step that has not stopped its processes itself. Docker's run outside the job."""
        seconds = _CLEAN_SECONDS + self._timeouts.stop + min(self._timeouts.release, INTERRUPTED_RELEASE)
        argv = self._srun("-m", "servegate", "clean", before=[f"--immediate={_CLEAN_SECONDS}"])
        try:
            subprocess.run(
                argv,
                env=os.environ | _SRUN_ENV,
                stdin=subprocess.DEVNULL,
                capture_output=True,
                timeout=seconds,
                check=True,
                start_new_session=True,
            )
        except (OSError, subprocess.SubprocessError):
            advice = f"Run `servegate clean` on {self.name}. The next run there does so too."
            return lost.model_copy(
                update={"cause": f"{lost.cause}, and could not be cleaned", "advice": advice}
            )
        return None

    def _srun(self, *words: str, before: Sequence[str] = ()) -> list[str]:
        python = self._context.options.site.slurm.python or sys.executable
        where = ["--nodes=1", "--ntasks=1", f"--nodelist={self.name}"]
        return ["srun", *where, "--export=ALL", "--job-name=servegate", *before, python, "-P", *words]


class _Step:
    """One `srun`. What it reports is kept, so that only `call` ever waits for it."""

    def __init__(self, argv: Sequence[str], setup: Setup, context: Context) -> None:
        self.report = Report()
        self.exits: dict[str, Exit] = {}
        self.began = False
        self.lost: Fault | None = None
        self.heard = clock.monotonic()
        self.stopped: Future[Any] = Future()
        self._name, self._silence, self._context = setup.name, setup.silence, context
        self._pending: dict[int, Future[Any]] = {STOPPED: self.stopped}
        self._numbers = count(STOPPED + 1)
        self._said: deque[str] = deque(maxlen=12)
        self._lock = threading.Lock()
        self._outbox: SimpleQueue[object] = SimpleQueue()
        try:
            # In a session of its own: Ctrl-C would make srun kill the step before it has stopped anything.
            self._process = subprocess.Popen(
                argv,
                env=os.environ | _SRUN_ENV,
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
                start_new_session=True,
            )
        except OSError as error:
            raise FaultError(self._fault(f"srun cannot be run: {error.strerror}")) from None
        self._outbox.put(setup)
        for work in (self._read, self._write, self._watch):
            threading.Thread(target=work, name=f"servegate-{setup.name}", daemon=True).start()

    def call(self, instance: str | None, method: str, *args: object, **named: object) -> Any:
        future: Future[Any] = Future()
        with self._lock:
            if self.lost:
                raise FaultError(self.lost)
            self._pending[number := next(self._numbers)] = future
        self._outbox.put(Call(number, instance, method, args, named))
        return future.result()

    def overdue(self) -> bool:
        return self.report.ending or clock.monotonic() - self.heard > _OVERDUE

    def dismiss(self) -> None:
        self._outbox.put(None)

    def close(self) -> None:
        with suppress(subprocess.TimeoutExpired):
            self._process.wait(0 if self.lost else 10)
        # srun then kills its step.
        self._process.terminate()
        with suppress(subprocess.TimeoutExpired):
            self._process.wait(5)
        self._process.kill()
        self._process.wait()

    def _write(self) -> None:
        """The end of its input tells the step to stop, and so does silence."""
        assert self._process.stdin
        with suppress(OSError), self._process.stdin as pipe:
            while (message := self._outbox.get()) is not None:
                pipe.write(encode(message))
                pipe.flush()

    def _watch(self) -> None:
        while self._process.poll() is None and not self.lost:
            self._outbox.put(())
            if (silent := clock.monotonic() - self.heard) > (self._silence if self.began else _FIRST_REPORT):
                self._lose(f"it has been silent for {silent:.0f} s")
            clock.sleep(_BEAT)

    def _read(self) -> None:
        assert self._process.stdout
        with self._process.stdout as pipe:
            for line in pipe:
                message = decode(line)
                if isinstance(message, Report):
                    self._take(message)
                elif isinstance(message, Answer):
                    self._answer(message)
                elif text := line.decode(errors="replace").strip():
                    _log.debug("%s: %s", self._name, text)
                    self._said.append(text)
        status = self._process.wait()
        self._lose(f"its Slurm step {'ended' if self.began else 'did not start'}, with status {status}")

    def _take(self, report: Report) -> None:
        self.heard, self.began = clock.monotonic(), True
        for name, data in report.logs.items():
            with suppress(OSError), (self._context.folder / Path(name).name).open("ab") as file:
                file.write(data)
        for note in report.notes:
            self._context.note(note)
        if report.progress:
            self._context.status.progress(f"{self._name}: {report.progress}")
        for name, ended in report.exits.items():
            self.exits.setdefault(name, replace(ended, at=ended.at + self.heard))
        self.report = report

    def _answer(self, answer: Answer) -> None:
        with self._lock:
            future = self._pending.pop(answer.number, None)
        if future and answer.fault:
            future.set_exception(FaultError(answer.fault))
        elif future:
            future.set_result(answer.value)

    def _lose(self, why: str) -> None:
        with self._lock:
            self.lost, pending, self._pending = self.lost or self._fault(why), self._pending, {}
        self.dismiss()
        for future in pending.values():
            future.set_exception(FaultError(self.lost))

    def _fault(self, why: str) -> Fault:
        cause = f"node {self._name} {'was lost' if self.began else 'cannot be used'}: {why}"
        advice = (
            "Check `scontrol show node`, and that the node has servegate, this folder and the results "
            "at the same paths."
        )
        said = [self._context.masker.text(line[:300]) for line in self._said]
        return Fault(
            verdict=Verdict.NODE,
            cause=cause,
            evidence="".join(said[-1:]),
            advice=advice,
            log_tail=said,
            host=self._name,
        )


@dataclass
class RemoteInstance:
    """A process on the other node, as its latest report has it. `log` is the copy on this one."""

    name: str
    log: Path
    step: _Step

    def exit(self) -> Exit | None:
        lost = Exit(None, lost=self.step.lost.cause, at=-math.inf) if self.step.lost else None
        return self.step.exits.get(self.name, lost)

    def oom_killed(self) -> bool:
        return self.name in self.step.report.oom_killed

    def run(self, argv: Sequence[str], timeout: float) -> str | None:
        return self._ask(None, "run", argv, timeout)

    def pids(self) -> list[int]:
        return self._ask([], "pids")

    def stop(self, grace: float) -> bool:
        return self._ask(False, "stop", grace)

    def _ask(self, otherwise: T, method: str, *args: object) -> T:
        with suppress(FaultError):
            otherwise = self.step.call(self.name, method, *args)
        return otherwise
