import multiprocessing
import os
import time

import pytest

from servegate.node.preflight import detect

from support.gpu_tree import GpuTree

DEADLINE = 60


@pytest.fixture(autouse=True)
def _no_grants(monkeypatch):
    for name in list(os.environ):
        if name.endswith("_VISIBLE_DEVICES") or name.startswith("SLURM_"):
            monkeypatch.delenv(name)


@pytest.fixture
def tree(tmp_path):
    return GpuTree(tmp_path / "node")


@pytest.fixture
def site(tree):
    return tree.site(lease_wait=DEADLINE)


@pytest.fixture
def source(site):
    return detect(site)


@pytest.fixture
def gpus(source):
    return source.gpus()


class Run:
    """`body(say, pause)` in a process of its own. `pause` waits for `proceed`."""

    def __init__(self, body):
        context = multiprocessing.get_context("fork")
        self._pipe, theirs = context.Pipe()
        self.process = context.Process(target=body, args=(theirs.send, theirs.recv))
        self.process.start()
        theirs.close()

    def hear(self):
        assert self._pipe.poll(DEADLINE)
        return self._pipe.recv()

    def until(self, start):
        """The next message that starts with this text."""
        while not (message := self.hear()).startswith(start):
            pass
        return message

    def proceed(self):
        self._pipe.send(None)

    def kill(self):
        self.process.kill()
        self.process.join()


@pytest.fixture
def start():
    runs = []

    def start(body):
        runs.append(Run(body))
        return runs[-1]

    yield start
    for run in runs:
        run.kill()


@pytest.fixture
def eventually():
    def eventually(condition):
        deadline = time.monotonic() + DEADLINE
        while not condition():
            assert time.monotonic() < deadline
            time.sleep(0.02)

    return eventually
