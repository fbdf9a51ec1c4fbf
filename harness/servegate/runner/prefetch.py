"""Fetches the next cell's image and weights while this cell's server loads and answers questions.

It is a process of its own so that it can end at once before a perf measurement, this run's or another's.
Both kinds of download resume. Errors are left for the next cell to meet and explain.
"""

import json
import os
import subprocess
import sys
import threading
import time
from contextlib import suppress

from servegate.assets import weights
from servegate.catalog.cell import Cell
from servegate.catalog.dump import definition, from_definition
from servegate.config.options import Options
from servegate.config.site import Site
from servegate.node import node_lock
from servegate.node.gpu_fit import detect, fit
from servegate.record.verdict import FaultError
from servegate.registry import backend_for
from servegate.runtimes.docker.images import find_image, obtain_image


class Prefetch:
    def __init__(self, cell: Cell | None, options: Options) -> None:
        self._cell = cell
        self._options = options
        self._process: subprocess.Popen[str] | None = None

    def start(self) -> None:
        """Only the first call does anything."""
        cell, self._cell, site = self._cell, None, self._options.site
        if cell is None or not fit(cell, detect(site), site).ok:
            return
        image = cell.image if (self._options.runtime or cell.runtime) != "process" else None
        with suppress(FaultError):
            image = None if not image or find_image(image) else image
            if image or not all(weights.find(each, site) for each in backend_for(cell).checkpoints(cell)):
                self._spawn(json.dumps([definition(cell), site.model_dump(mode="json"), image]))

    def stop(self) -> None:
        self._cell = None
        if self._process:
            self._process.kill()
            self._process.communicate()
            self._process = None

    def _spawn(self, job: str) -> None:
        self._process = subprocess.Popen(
            [sys.executable, "-P", "-m", __name__],
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            text=True,
            start_new_session=True,
        )
        assert self._process.stdin
        with suppress(BrokenPipeError):
            print(job, file=self._process.stdin, flush=True)


def _fetch_next(cell: Cell, site: Site, image: str | None) -> None:
    def unseen(_text: str) -> None:
        pass

    with suppress(FaultError), node_lock.shared(site, unseen):
        threading.Thread(target=_give_way, args=(site,), daemon=True).start()
        if image:
            obtain_image(image, unseen)
        for checkpoint in backend_for(cell).checkpoints(cell):
            weights.fetch(checkpoint, site, unseen)


def _give_way(site: Site) -> None:
    """A measurement would wait hours for this download, and every loaded server behind it in the line."""
    while not node_lock.exclusive_wanted(site):
        time.sleep(1)
    os._exit(1)


def _end_with_parent() -> None:
    while os.read(0, 1):
        pass
    os._exit(1)


if __name__ == "__main__":
    cell_data, site_data, image_reference = json.loads(sys.stdin.readline())
    threading.Thread(target=_end_with_parent, daemon=True).start()
    _fetch_next(from_definition(cell_data), Site.model_validate(site_data), image_reference)
