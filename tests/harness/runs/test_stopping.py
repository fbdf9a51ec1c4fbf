"""How a server is stopped."""

import sys
from types import SimpleNamespace

import pytest
from docker.errors import APIError

from servegate.record.verdict import FaultError
from servegate.runtimes.docker import container
from servegate.runtimes.process_tree import ProcessInstance

from support.project import until

ENGINE = """
import signal, subprocess, sys, time
worker = subprocess.Popen(["sleep", "600"])
def stop(*_):
    time.sleep(0.5)
    print("worker", "lives" if worker.poll() is None else "crashed")
    sys.exit()
signal.signal(signal.SIGTERM, stop)
print("ready")
time.sleep(600)
"""


@pytest.mark.parametrize("wrapper", [[], ["sh", "-c", '"$@"; true', "-"]], ids=["bare", "under a shell"])
def test_an_engine_is_told_before_its_workers(tmp_path, wrapper):
    log = tmp_path / "server.log"
    instance = ProcessInstance("server", [*wrapper, sys.executable, "-c", ENGINE], {}, log)
    until(lambda: "ready" in log.read_text())
    assert instance.stop(60)
    assert (log.read_text().split("\n")[1], instance.pids()) == ("worker lives", [])


def test_a_wrapper_that_passes_nothing_on_does_not_get_its_engine_killed(tmp_path):
    log = tmp_path / "server.log"
    argv = ["sh", "-c", "trap : TERM; echo ready; sleep 600"]
    instance = ProcessInstance("server", argv, {}, log)
    until(lambda: len(instance.pids()) == 2)
    assert instance.stop(4)


def test_a_process_dumps_no_core(tmp_path):
    instance = ProcessInstance("server", ["sh", "-c", "sleep 0.5; ulimit -Hc"], {}, tmp_path / "server.log")
    until(instance.exit)
    assert instance.log.read_text() == "0\n"


def stuck(refusals):
    """Docker's words for a container whose process is still in the GPU's driver."""

    def refuse(**_):
        if refusals:
            refusals.pop()
            raise APIError("500", explanation="tried to kill container, but did not receive an exit event")

    return SimpleNamespace(name="servegate-server-1", stop=refuse, remove=refuse)


def test_a_container_that_is_slow_to_die_is_removed_again(monkeypatch):
    monkeypatch.setattr(container, "_RETRY_SECONDS", 0)
    assert container.stop_container(stuck(refusals := [1] * 4), 1, patience=60) is False
    assert refusals == []
    with pytest.raises(FaultError, match="could not remove") as raised:
        container.stop_container(stuck([1] * 4), 1, patience=0)
    assert raised.value.fault.verdict == "node"
