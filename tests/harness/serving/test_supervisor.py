"""The supervisor at its real pace, over a real process and each engine's own backend."""

import sys
from contextlib import contextmanager, suppress

import pytest
import requests

from servegate.catalog.cell import Cell, Model
from servegate.client.client import Client
from servegate.client.endpoint import Endpoint
from servegate.registry import backend_for
from servegate.runtimes.process_tree import ProcessInstance
from servegate.serving.supervisor import Supervisor

from support.canned_replies import scripted
from support.standin import STANDIN, free_port, settings_env
from support.supervised import SIGNATURES, await_fault, quiet


@contextmanager
def supervised(folder, dialect, stall=60, **settings):
    cell = Cell(id="m-c", model=Model(name="m", repo="m"), backend=dialect, timeouts={"stall": stall})
    backend, port = backend_for(cell), free_port()
    argv = [
        sys.executable,
        str(STANDIN),
        "--dialect",
        dialect,
        "--port",
        str(port),
        "--served-model-name",
        "m",
    ]
    engine = ProcessInstance("server", argv, settings_env(**settings), folder / "server.log")
    endpoint = Endpoint(f"http://127.0.0.1:{port}", "m", backend.dialect)
    supervisor = Supervisor(cell, backend, endpoint, [engine], folder=folder, signatures=SIGNATURES)
    try:
        supervisor.await_ready(quiet)
        yield supervisor
    finally:
        supervisor.close()
        engine.stop(0)


def ask(endpoint):
    with suppress(requests.RequestException):
        Client(endpoint).request("/v1/completions", 0.5, {"model": "m", "prompt": "Hi", "max_tokens": 8})


@pytest.mark.parametrize("dialect", ["vllm", "sglang", "atom", "transformers"])
def test_each_dialect_comes_up(tmp_path, dialect):
    with supervised(tmp_path, dialect) as supervisor:
        assert Client(supervisor.endpoint).generates(60)
        assert supervisor.fault() is None


@pytest.mark.parametrize("routes", [("/v1/completions", "/v1/chat/completions"), ("/v1/chat/completions",)])
def test_the_one_token_probe_is_greedy(routes):
    with scripted(lambda request: b'{"choices": [{}]}' if request.path in routes else (404, b"")) as server:
        assert Client(Endpoint(server.url, "m")).generates(60)
    assert {request.body["temperature"] for request in server.requests} == {0}


def test_a_crash_in_a_reply_is_explained_by_its_line(tmp_path):
    settings = {"fault": "crash", "fault_after": 1, "fault_line": "HIP error: hipErrorIllegalAddress"}
    with supervised(tmp_path, "vllm", **settings) as supervisor:
        ask(supervisor.endpoint)
        assert supervisor.settle().signature == "illegal_address"


def test_a_frozen_engine_is_hung_though_requests_keep_arriving(tmp_path):
    with (
        supervised(tmp_path, "vllm", stall=2.5, fault="freeze", fault_after=1) as supervisor,
        supervisor.watch(quiet) as watch,
    ):
        assert await_fault(watch, lambda: ask(supervisor.endpoint)).verdict == "hung"
    assert "vllm:num_requests_running" in (tmp_path / "hang" / "metrics.txt").read_text()
