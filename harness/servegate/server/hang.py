"""Saves what helps to explain a hang, while the server is still there."""

import json
import threading
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import asdict
from functools import partial
from pathlib import Path

from servegate.node.gpus import Gpu, GpuSource
from servegate.record.store import write_atomically
from servegate.runtimes.instance import Instance
from servegate.server import control
from servegate.server.endpoint import Endpoint

_SECONDS = 5
_PROCESSES = 32


def save_hang(
    folder: Path, endpoint: Endpoint, instances: Sequence[Instance], gpus: Sequence[Gpu], source: GpuSource
) -> None:
    """Any of these may hang too, so they run side by side and the late ones are left behind."""
    deadline = time.monotonic() + _SECONDS

    def save(name: str, read: Callable[[], str | None], mask: Callable[[str], str] = endpoint.redact) -> None:
        # A full disk must not hide the hang.
        with suppress(OSError):
            if text := read():
                write_atomically(folder / name, mask(text))

    def side_by_side(jobs: Sequence[Callable[[], None]]) -> None:
        threads = [threading.Thread(target=job, name="servegate-hang", daemon=True) for job in jobs]
        for thread in threads:
            thread.start()
        for thread in threads:
            thread.join(max(0, deadline - time.monotonic()))

    def stacks(instance: Instance) -> None:
        def dump(pid: int) -> None:
            argv = ["py-spy", "dump", "--nonblocking", "--pid", str(pid)]
            save(f"stacks-{instance.name}-{pid}.txt", partial(instance.run, argv, _SECONDS - 1))

        side_by_side([partial(dump, pid) for pid in instance.pids()[:_PROCESSES]])

    def gpu_state() -> str:
        readings = [{"index": gpu.index, **asdict(source.reading(gpu))} for gpu in gpus]
        return json.dumps(readings, indent=2) + "\n"

    side_by_side(
        [
            partial(save, "metrics.txt", partial(control.fetch, endpoint, "/metrics")),
            partial(save, "gpus.json", gpu_state, mask=str),
            *(partial(stacks, instance) for instance in instances),
        ]
    )
