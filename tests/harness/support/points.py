"""Runs a perf point under a watch that records what it is told."""

import time
from contextlib import contextmanager
from types import SimpleNamespace
from unittest import mock

import psutil

from servegate.catalog.cell import Cell, Model
from servegate.client.endpoint import Dialect, Endpoint
from servegate.config.options import Options
from servegate.config.site import Site
from servegate.gates.base import Case
from servegate.gates.perf.point import Point
from servegate.gates.perf.spec import FixedLength
from servegate.registry import backend_for


class RecordingWatch:
    def __init__(self, on_check=lambda: None, on_measuring=lambda: None):
        self.on_check, self.on_measuring = on_check, on_measuring
        self.beats, self.texts, self.inside = 0, [], False
        self.deadline = time.monotonic() + 120

    def beat(self):
        self.beats += 1

    def check(self):
        assert time.monotonic() < self.deadline, "the point hangs"
        self.on_check()

    def progress(self, text):
        self.texts.append(text)

    @contextmanager
    def measuring(self):
        self.on_measuring()
        self.inside = True
        yield
        self.inside = False


def run_point(
    url, folder, *, streams=2, case=None, watch=None, dialect=None, api_key=None, context=None, **spec
):
    spec = FixedLength(**{"input": 64, "output": 4, "requests": 6, "warmup": 0} | spec)
    dialect = dialect or Dialect()
    cell = Cell(id="m-c", model=Model(name="m", repo="m"), backend="vllm")
    run = SimpleNamespace(options=Options(Site(), seed=7), folder=folder)
    with mock.patch.object(type(backend_for(cell)), "dialect", dialect):
        point = Point(spec, case or Case("perf", "short", streams), cell, run)
    try:
        point.prepare()
        return point.run(Endpoint(url, "stand-in", dialect, api_key, context), watch or RecordingWatch())
    finally:
        point.close()


def workers(parent=None):
    children = psutil.Process(parent).children()
    return [
        child
        for child in children
        if child.status() != "zombie" and "servegate.loadgen.worker" in child.cmdline()
    ]


def server_problems(perf):
    """Without the client's complaints about itself, which are true on an overloaded test machine."""
    return [problem for problem in perf.problems if "load client" not in problem]
