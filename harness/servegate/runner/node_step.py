"""The program of a Slurm step that runs a cell's processes on one node, and the messages that it exchanges.

It stops them when its input ends or falls silent, and at any signal that ends a run.
"""

import base64
import binascii
import os
import pickle
import signal
import sys
import tempfile
import threading
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from queue import SimpleQueue
from typing import BinaryIO

from servegate import clock
from servegate.catalog.load import Entry
from servegate.catalog.roles import Member
from servegate.client.client import start_thread
from servegate.config.options import Options
from servegate.config.site import load_site
from servegate.diagnosis import log
from servegate.node.gpus import Reading
from servegate.progress import Display, Status
from servegate.record.verdict import Fault
from servegate.runner import faults
from servegate.runner.interrupts import Interrupts
from servegate.runner.node_deployment import NodeDeployment
from servegate.runner.recorder import Recorder
from servegate.runtimes.base import Exit

STOPPED = 0
"""The number of the last answer, which no call asks for."""

_MARK = b"servegate step: "
_REPORT_SECONDS = 0.25


@dataclass(frozen=True)
class Setup:
    """The first message to a step."""

    entry: Entry
    members: Sequence[Member]
    options: Options
    name: str
    folder: Path | None
    """The cell's, if this node is to write to it."""
    profiles: Path
    silence: float
    """Seconds after which each end gives the other up."""


@dataclass(frozen=True)
class Call:
    """Of a method of the node's deployment, or of one of its instances."""

    number: int
    instance: str | None
    method: str
    args: Sequence[object]
    named: Mapping[str, object]


@dataclass(frozen=True)
class Answer:
    number: int
    value: object = None
    fault: Fault | None = None


@dataclass(frozen=True)
class Report:
    """Sent several times a second. Logs, notes and progress are what is new since the last."""

    logs: Mapping[str, bytes] = field(default_factory=dict)
    notes: Sequence[str] = ()
    progress: str = ""
    exits: Mapping[str, Exit] = field(default_factory=dict)
    """Their times count from now, as the nodes' clocks differ."""
    oom_killed: Sequence[str] = ()
    readings: Mapping[int, Reading] = field(default_factory=dict)
    ending: bool = False
    """The step is stopping the processes itself."""


def encode(message: object) -> bytes:
    """As a line of its own: srun holds back a part of one, and mixes in lines of Slurm's."""
    return b"\n" + _MARK + base64.b64encode(pickle.dumps(message)) + b"\n"


def decode(line: bytes) -> object:
    """None for any other line, and for one that the step's death has cut short."""
    with suppress(binascii.Error, pickle.UnpicklingError, EOFError):
        return pickle.loads(base64.b64decode(line[len(_MARK) :])) if line.startswith(_MARK) else None
    return None


class _Program:
    def __init__(self, setup: Setup, scratch: Path, output: BinaryIO) -> None:
        self._setup, self._output = setup, output
        self._interrupts = Interrupts()
        # The site file may name each node's own folders.
        options = replace(setup.options, site=load_site(), results=scratch)
        self._recorder = Recorder(setup.entry, options, [])
        self._logs = self._recorder.folder
        self._logs.mkdir()
        status = Status(setup.entry.id, Display(sys.stderr, live=False), {})
        status.progress = partial(setattr, self, "_progress")
        context = replace(self._recorder.context(status), folder=setup.folder or self._logs)
        self._node = NodeDeployment(
            setup.entry, setup.members, context, self._interrupts, setup.name, self._logs, setup.profiles
        )
        self._calls: SimpleQueue[Call] = SimpleQueue()
        self._sending = threading.RLock()
        self._sent: dict[Path, int] = {}
        self._noted = 0
        self._readings: Mapping[int, Reading] = {}
        self._progress = ""
        self._heard = clock.monotonic()

    def run(self) -> None:
        with self._interrupts.handled():
            start_thread(self._listen)
            start_thread(self._keep_reporting)
            with suppress(KeyboardInterrupt), self._interrupts.allowed():
                while not self._interrupts.signal:
                    call = self._calls.get()
                    self._answer(call.number, partial(self._do, self._node, call))
            self._answer(STOPPED, self._node.stop)

    def _do(self, target: object, call: Call) -> object:
        value = getattr(target, call.method)(*call.args, **call.named)
        return None if call.method == "start" else value

    def _answer(self, number: int, work: Callable[[], object]) -> None:
        try:
            answer = Answer(number, work())
        except Exception as error:  # noqa: BLE001 - our own bugs get a verdict too
            answer = Answer(number, fault=faults.fault_of(error, self._recorder))
        while self._report():
            pass
        self._send(answer)

    def _listen(self) -> None:
        for line in sys.stdin.buffer:
            self._heard, call = clock.monotonic(), decode(line)
            if isinstance(call, Call) and call.instance:
                # These may hang with the process that they ask about.
                instance = next(each for each in self._node.instances if each.name == call.instance)
                start_thread(partial(self._answer, call.number, partial(self._do, instance, call)))
            elif isinstance(call, Call):
                self._calls.put(call)
        self._end()

    def _keep_reporting(self) -> None:
        start_thread(self._await_silence)
        start_thread(self._read_gpus)
        while True:
            if not self._report():
                clock.sleep(_REPORT_SECONDS)

    def _await_silence(self) -> None:
        """Apart from the reports, which block once nobody takes them."""
        while clock.monotonic() - self._heard < self._setup.silence:
            clock.sleep(1)
        self._end()

    def _read_gpus(self) -> None:
        """Apart from the reports too, as a GPU that hangs may hold up a reading."""
        while True:
            self._readings = self._node.readings()
            clock.sleep(1)

    def _end(self) -> None:
        signal.pthread_kill(threading.main_thread().ident or 0, signal.SIGTERM)

    def _report(self) -> bool:
        """Whether there is more of a log to send."""
        with self._sending:
            ending, instances = bool(self._interrupts.signal), list(self._node.instances)
            # Before the logs, which are complete once there is an exit.
            exits = {each.name: ended for each in instances if (ended := each.exit()) and not ending}
            logs, more = {}, False
            for path in (*self._logs.glob("*.log"), *self._logs.glob(faults.TRACEBACK)):
                data = log.read(path, self._sent.get(path, 0), log.CHUNK)
                self._sent[path] = self._sent.get(path, 0) + len(data)
                more |= len(data) == log.CHUNK
                logs[path.name] = data
            notes, now = self._recorder.result.notes[self._noted :], clock.monotonic()
            progress, self._progress, self._noted = self._progress, "", self._noted + len(notes)
            self._send(
                Report(
                    logs,
                    notes,
                    progress,
                    {}
                    if more
                    else {name: replace(ended, at=ended.at - now) for name, ended in exits.items()},
                    [each.name for each in instances if not ending and each.oom_killed()],
                    self._readings,
                    ending,
                )
            )
            return more

    def _send(self, message: object) -> None:
        with self._sending, suppress(OSError):
            self._output.write(encode(message))
            self._output.flush()


def main() -> None:
    setup = next(each for each in map(decode, sys.stdin.buffer) if isinstance(each, Setup))
    with tempfile.TemporaryDirectory(prefix="servegate-") as scratch:
        _Program(setup, Path(scratch), sys.stdout.buffer).run()
    # A thread may still be reading the standard input, which the interpreter's own exit does not survive.
    os._exit(0)
