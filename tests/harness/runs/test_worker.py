"""The child process that lm-eval, the load client and the downloads run in."""

import logging
import os
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress
from pathlib import Path

import psutil
import pytest

from servegate.record.verdict import FaultError
from servegate.worker import Worker

from support import worker_functions
from support.project import until

LARGER_THAN_A_SOCKET = bytes(4 << 20)


@pytest.fixture(autouse=True)
def importable(monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(Path(worker_functions.__file__).parents[1]), prepend=os.pathsep)


def ended(process):
    with suppress(psutil.NoSuchProcess):
        return process.status() == psutil.STATUS_ZOMBIE
    return True


def test_a_stopped_worker_blocks_neither_send_nor_receive():
    with closing(Worker("echo", worker_functions.echo)) as worker:
        process = psutil.Process(worker.receive(60))
        process.suspend()
        worker.send(LARGER_THAN_A_SOCKET)
        assert worker.receive(0.05) is None
        process.resume()
        assert worker.receive(60) == LARGER_THAN_A_SOCKET


def test_half_a_message_does_not_block_receive():
    with closing(Worker("half", worker_functions.stop_in_a_message, LARGER_THAN_A_SOCKET)) as worker:
        process = psutil.Process(worker.receive(60))
        until(lambda: process.status() == psutil.STATUS_STOPPED)
        assert worker.receive(0.05) is None
        process.resume()
        assert worker.receive(60) == LARGER_THAN_A_SOCKET


def test_it_outlives_the_thread_that_started_it():
    def start():
        worker = Worker("echo", worker_functions.echo)
        worker.receive(60)
        return worker

    with ThreadPoolExecutor() as threads:
        started = threads.submit(start)
    with closing(started.result()) as worker:
        time.sleep(0.1)
        worker.send("still here")
        assert worker.receive(60) == "still here"


def test_a_crash_is_a_fault_after_the_last_message():
    with closing(Worker("the crasher", worker_functions.crash)) as worker:
        assert worker.receive(60) == "last"
        with pytest.raises(FaultError, match="the crasher ended with status 1") as raised:
            worker.receive(60)
    assert raised.value.fault.verdict == "internal"
    assert raised.value.fault.evidence.endswith("ValueError: on purpose")


def test_arguments_stay_out_of_argv_the_environment_and_the_log(caplog):
    caplog.set_level(logging.DEBUG, "servegate.worker")
    with closing(Worker("echo", worker_functions.echo, "s3cret")) as worker:
        process = psutil.Process(worker.receive(60))
        assert "s3cret" not in f"{process.cmdline()} {process.environ()}"
    assert caplog.messages == [f"started echo, pid {process.pid}", f"killed echo, pid {process.pid}"]


def test_a_file_in_the_working_folder_does_not_replace_a_library(tmp_path, monkeypatch):
    (tmp_path / "pickle.py").write_text("raise SystemExit(3)")
    monkeypatch.chdir(tmp_path)
    with closing(Worker("echo", worker_functions.echo)) as worker:
        assert psutil.Process(worker.receive(60)).cwd() == str(tmp_path)


@pytest.mark.parametrize("end", ["close", "kill"])
def test_a_stopped_worker_and_its_children_end_with_the_parent_or_on_close(end):
    code = (
        "from servegate.worker import Worker; from support.worker_functions import start_a_child;"
        "worker = Worker('w', start_a_child); print(worker.receive(), flush=True);"
        "input(); worker.close(); input()"
    )
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", code], bufsize=0, **pipes) as parent:
        try:
            grandchild = psutil.Process(int(parent.stdout.readline()))
            worker = grandchild.parent()
            worker.suspend()
            if end == "kill":
                parent.kill()
            else:
                parent.stdin.write(b"\n")
            until(lambda: ended(worker) and ended(grandchild), 20)
        finally:
            parent.kill()


def test_a_load_worker_imports_no_heavy_library():
    code = "import sys, servegate.loadgen.worker; print(*sys.modules)"
    modules = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert not {"pydantic", "numpy"} & set(modules)
