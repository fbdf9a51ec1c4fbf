import json
import threading

import pytest

from servegate.client.endpoint import Endpoint
from servegate.gates.perf.profiler import profiling
from servegate.record.verdict import FaultError

from support.canned_replies import scripted
from support.quiet_watch import QuietWatch
from support.standin import serve


def traced(server, watch=None):
    return profiling(Endpoint(server.url, "stand-in", admin_key="admin-1"), watch or QuietWatch())


@pytest.mark.parametrize("dialect", ["vllm", "sglang", "atom"])
def test_a_trace_is_written_when_the_block_ends(dialect, tmp_path):
    argv = {
        "vllm": ["--profiler-config", json.dumps({"profiler": "torch", "torch_profiler_dir": str(tmp_path)})],
        "sglang": ["--admin-api-key", "admin-1"],
        "atom": ["--torch-profiler-dir", tmp_path],
    }[dialect]
    with (
        serve(dialect, argv=argv, env={"SGLANG_TORCH_PROFILER_DIR": str(tmp_path)}) as server,
        traced(server),
    ):
        assert not list(tmp_path.rglob("*.gz"))
    assert len(list(tmp_path.rglob("*.trace.json.gz"))) == 1


def test_an_engine_without_the_routes_is_a_fault_before_the_block():
    with serve() as server, pytest.raises(FaultError, match=r"did not start.*404") as raised, traced(server):
        pytest.fail("the block ran")
    assert raised.value.fault.verdict == "config"


def test_a_stop_that_fails_is_a_fault():
    with (
        scripted(lambda request: (500, b"disk full") if "stop" in request.path else b"") as server,
        pytest.raises(FaultError, match="did not stop") as raised,
        traced(server),
    ):
        pass
    assert raised.value.fault.evidence == "disk full"


def test_a_long_stop_is_not_taken_for_a_hang():
    written = threading.Event()
    watch = QuietWatch()
    with scripted(
        lambda request: b"" if "start" in request.path or written.wait(60) else (500, b"")
    ) as server:
        with traced(server, watch):
            before = watch.beats
            watch.check = lambda: written.set() if watch.beats > before + 2 else None
        assert written.is_set()


@pytest.mark.parametrize(
    ("error", "last"), [(ValueError, "/stop_profile"), (KeyboardInterrupt, "/start_profile")]
)
def test_an_error_stops_the_profiler_and_ctrl_c_does_not_wait_for_it(error, last):
    with scripted(lambda _: b"") as server, pytest.raises(error), traced(server):
        raise error
    assert server.requests[-1].path == last
