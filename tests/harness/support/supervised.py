"""A supervisor over a scripted server."""

import json
import time
from dataclasses import dataclass, field

import pytest

from servegate import clock
from servegate.backends.base import Backend, Requested
from servegate.catalog.cell import Cell, Model
from servegate.client.endpoint import Dialect, Endpoint
from servegate.config.site import Site
from servegate.diagnosis.signatures import load_signatures
from servegate.record.activity import Counters
from servegate.record.verdict import FaultError
from servegate.serving.supervisor import Supervisor

from support.scripted import ScriptedInstance, scripted_server

SIGNATURES = load_signatures(Site())


@dataclass
class JsonBackend(Backend):
    """Reads /metrics as a JSON map of `Counters`."""

    asked: Requested = field(default_factory=Requested)
    settings: dict = field(default_factory=dict)

    def command(self, cell, placement):
        raise NotImplementedError

    def requested(self, cell):
        return self.asked

    def counters(self, cell, fetch):
        return Counters(**json.loads(fetch("/metrics") or "{}"))

    def effective(self, fetch, log):
        return dict(self.settings)


class Scenario:
    """A scripted server and its process, and the supervisors that a test puts over them."""

    def __init__(self, folder, server):
        self.folder = folder
        self.server = server
        self.engine = ScriptedInstance(folder / "server.log")
        self.supervisors = []

    def supervisor(
        self, instances=None, *, engine=None, dialect=None, key=None, gpus=(), source=None, **cell
    ):
        cell = {"backend": "vllm", "timeouts": {"start": 300, "stall": 300}} | cell
        supervisor = Supervisor(
            Cell(id="m-c", model=Model(name="m", repo="m"), **cell),
            engine or JsonBackend(),
            Endpoint(self.server.url, "m", dialect or Dialect(), key),
            [self.engine] if instances is None else instances,
            folder=self.folder,
            signatures=SIGNATURES,
            readings=lambda: [(gpu, source.reading(gpu)) for gpu in gpus],
        )
        self.supervisors.append(supervisor)
        return supervisor

    def ready(self, *args, **options):
        supervisor = self.supervisor(*args, **options)
        supervisor.await_ready(quiet)
        return supervisor

    def refused(self, *args, **options):
        with pytest.raises(FaultError) as raised:
            self.ready(*args, **options)
        return raised.value.fault


@pytest.fixture
def scenario(tmp_path):
    with scripted_server() as server:
        scenario = Scenario(tmp_path, server)
        yield scenario
        for supervisor in scenario.supervisors:
            supervisor.close()


def quiet(_text):
    pass


def await_fault(watch, step=lambda: None):
    """Check as a measurement does, until the watchdog raises."""
    deadline = time.monotonic() + 60
    while time.monotonic() < deadline:
        try:
            watch.check()
        except FaultError as error:
            return error.fault
        step()
        time.sleep(0.02)
    raise AssertionError("the watchdog found nothing")


def check_for(watch, seconds, step=lambda: None):
    """Check as a measurement does, for this long by `servegate.clock`."""
    deadline = clock.monotonic() + seconds
    while clock.monotonic() < deadline:
        step()
        watch.check()
        time.sleep(0.02)
