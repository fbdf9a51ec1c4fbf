"""Fetches the next cell's image and weights while this cell's server loads and answers questions.

It is a process of its own so that it can end at once before a perf measurement, this run's or another's.
Both kinds of download resume. Errors are left for the next cell to meet and explain.
"""

import os
import threading
import time
from contextlib import suppress
from typing import Any

from servegate.assets import weights
from servegate.catalog.cell import Cell
from servegate.catalog.dump import definition, from_definition
from servegate.config.options import Options
from servegate.config.site import Site
from servegate.node import node_lock
from servegate.node.preflight import detect, fit
from servegate.record.verdict import FaultError
from servegate.registry import backend_for
from servegate.runtimes.base import Download, runtime_for
from servegate.worker import Channel, Worker


class Prefetch:
    """The background download for one cell, if it lacks anything."""

    def __init__(self, cell: Cell | None, options: Options) -> None:
        self._cell = cell
        self._options = options
        self._worker: Worker | None = None

    def start(self) -> None:
        """Only the first call does anything."""
        cell, self._cell, site = self._cell, None, self._options.site
        if cell is None:
            return
        with suppress(FaultError):
            runtime = runtime_for(cell, self._options.runtime, site)
            if not (runtime.launches and fit(cell, detect(site), site).ok):
                return
            image = runtime.download()
            if image or not all(weights.find(each, site) for each in backend_for(cell).checkpoints(cell)):
                self._worker = Worker("the prefetch", _fetch_next, definition(cell), site, image)

    def stop(self) -> None:
        self._cell = None
        if self._worker:
            self._worker.close()


def _fetch_next(
    _parent: Channel, cell_definition: dict[str, Any], site: Site, image: Download | None
) -> None:
    def no_progress(_text: str) -> None:
        pass

    cell = from_definition(cell_definition)
    with suppress(FaultError), node_lock.shared(site, cell.id, no_progress):
        threading.Thread(target=_exit_for_measurement, args=(site,), daemon=True).start()
        if image:
            image(no_progress)
        for checkpoint in backend_for(cell).checkpoints(cell):
            weights.fetch(checkpoint, site, no_progress)


def _exit_for_measurement(site: Site) -> None:
    """A measurement would wait hours for this download, and every loaded server behind it in the line."""
    while not node_lock.exclusive_wanted(site):
        time.sleep(1)
    os._exit(1)
