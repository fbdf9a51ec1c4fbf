"""What the stand-in leaves for tests to read: its log, and the STARTS and RECORD files."""

import json
import os
import time
from pathlib import Path

from standin.wire import HOST


def log(line):
    print(line, flush=True)


def append(path, value):
    """Adds one JSON line in one write, so that many servers can share the file."""
    if path:
        with Path(path).open("ab", buffering=0) as file:
            file.write(json.dumps(value).encode() + b"\n")


class Journal:
    def __init__(self, path, *, port, model, host=HOST, role=None):
        self.path = path
        self.facts = {"pid": os.getpid(), "port": port, "model": model, "gpus": _visible_gpus()}
        self.facts |= {"host": host, "role": role}
        self._note("start")

    def exit(self, status):
        """Ends the process at once, with its connections as they are."""
        self._note("stop")
        os._exit(status)

    def _note(self, event):
        append(self.path, {"event": event, "time": time.time(), **self.facts})


def _visible_gpus():
    for name in ("ROCR_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES", "CUDA_VISIBLE_DEVICES"):
        if os.environ.get(name):
            return os.environ[name].split(",")
    return sorted(node.name for node in Path("/dev/dri").glob("renderD*"))


def clock(settings, event):
    append(settings.clock, {"event": event, "time": time.time()})
