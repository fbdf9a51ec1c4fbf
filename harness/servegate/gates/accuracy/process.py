"""The parent's end of the worker process."""

import contextlib
import os
import queue
import signal
import subprocess
import threading
from pathlib import Path
from typing import IO

from pydantic import BaseModel

from servegate import worker
from servegate.gates.accuracy.messages import LmEvalReport

_ENVIRONMENT = {
    "TQDM_DISABLE": "1",
    "HF_DATASETS_DISABLE_PROGRESS_BARS": "1",
    "HF_UPDATE_DOWNLOAD_COUNTS": "0",
    "HF_HUB_ETAG_TIMEOUT": "10",
    "HF_HUB_DOWNLOAD_TIMEOUT": "30",
    # Its only arithmetic is a mean, and starting a thread for each of a GPU node's cores is slow.
    "OPENBLAS_NUM_THREADS": "1",
}


class WorkerProcess:
    def __init__(self, log: Path) -> None:
        self._log = log
        self._lines: queue.SimpleQueue[bytes | None] = queue.SimpleQueue()
        with log.open("wb") as errors:
            self._process = subprocess.Popen(
                worker.argv("servegate.gates.accuracy.worker"),
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=errors,
                env=worker.environment() | _ENVIRONMENT,
                start_new_session=True,
            )
        assert self._process.stdin
        self._orders = self._process.stdin
        threading.Thread(target=self._read, args=(self._process.stdout,), daemon=True).start()

    def send(self, order: BaseModel) -> None:
        # A worker that is gone shows in `receive`, with its cause.
        with contextlib.suppress(BrokenPipeError):
            self._orders.write(order.model_dump_json().encode() + b"\n")
            self._orders.flush()

    def receive(self, timeout: float) -> LmEvalReport | None:
        try:
            line = self._lines.get(timeout=timeout)
        except queue.Empty:
            return None
        if line is None:
            return LmEvalReport(fault=worker.death(self._process, "lm-eval's process", self._log.read_bytes))
        return LmEvalReport.model_validate_json(line)

    def kill(self) -> None:
        if self._process.returncode is None:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(self._process.pid, signal.SIGKILL)
        with contextlib.suppress(BrokenPipeError):
            self._orders.close()
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._process.wait(worker.EXIT_SECONDS)

    def _read(self, reports: IO[bytes]) -> None:
        with reports:
            for line in reports:
                if line.endswith(b"\n"):
                    self._lines.put(line)
        self._lines.put(None)
