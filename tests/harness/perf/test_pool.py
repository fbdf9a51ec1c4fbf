import subprocess
import sys
import threading
import time
from contextlib import suppress

import psutil
import pytest

from servegate.gates.perf import point
from servegate.loadgen.pool import processes_for, usable_cores
from servegate.record.verdict import FaultError, Verdict

from support.points import RecordingWatch, run_point, server_problems, workers
from support.raw_server import scripted, token


@pytest.mark.parametrize(
    ("concurrency", "cores", "processes"), [(4, 128, 1), (512, 1, 1), (512, 2, 1), (512, 4, 2), (512, 128, 4)]
)
def test_processes_follow_the_concurrency_and_leave_cores_to_the_engine(concurrency, cores, processes):
    assert processes_for(concurrency, cores) == processes


def test_a_cpu_quota_limits_the_cores(tmp_path):
    (tmp_path / "half").write_text("50000 100000\n")
    (tmp_path / "none").write_text("max 100000\n")
    assert usable_cores(tmp_path / "half") == 1
    assert usable_cores(tmp_path / "none") == len(psutil.Process().cpu_affinity())


def test_several_processes_hold_the_concurrency_together(tmp_path, monkeypatch):
    monkeypatch.setattr(point, "processes_for", lambda concurrency, cores: 3)
    together = threading.Barrier(7, timeout=60)

    def script(exchange):
        together.wait()
        exchange.stream()

    with scripted(script) as server:
        perf = run_point(server.url, tmp_path, streams=7, requests=21, shared_prefix=20, warmup=7)
    assert server_problems(perf) == []
    assert (perf.requests, perf.client["processes"], perf.client["peak_concurrency"]) == (21, 3, 7)
    assert len({tuple(body["prompt"][:20]) for body in server.bodies}) == 1
    assert len({tuple(body["prompt"][20:24]) for body in server.bodies}) == 28
    assert workers() == []


def test_a_stopped_client_makes_the_point_invalid_and_spares_the_engine(tmp_path):
    watch, beats = RecordingWatch(), []

    def script(exchange):
        if exchange.number == 0:
            (worker,) = workers()
            worker.suspend()
            before, deadline = watch.beats, time.monotonic() + 30
            while watch.beats < before + 5 and time.monotonic() < deadline:
                time.sleep(0.05)
            beats.append(watch.beats - before)
            worker.resume()
        exchange.stream()

    with scripted(script) as server:
        perf = run_point(server.url, tmp_path, watch=watch)
    assert beats[0] >= 5
    assert perf.failed_requests == 0
    assert "the load client was the bottleneck" in perf.problems[0]


@pytest.mark.parametrize(("piece", "alive"), [(b": ping\n\n", False), (token(), True)])
def test_only_tokens_tell_the_watchdog_that_the_engine_lives(tmp_path, monkeypatch, piece, alive):
    monkeypatch.setattr("servegate.loadgen.pool._QUIET_SECONDS", 60)
    watch, beats = RecordingWatch(), []

    def pieces(exchange):
        checks = []
        watch.on_check = lambda: checks.append(watch.beats)
        while len(checks) < 5 or (alive and checks[-1] == checks[1]):
            yield piece
            time.sleep(0.02)
        beats.append(checks[-1] - checks[1])
        yield from exchange.events()

    with scripted(lambda exchange: exchange.stream(pieces(exchange))) as server:
        run_point(server.url, tmp_path, watch=watch, streams=1, requests=1)
    assert bool(beats[0]) is alive


def test_an_interrupt_leaves_no_worker(tmp_path):
    def interrupt():
        if server.bodies:
            raise KeyboardInterrupt

    with scripted(lambda exchange: None) as server, pytest.raises(KeyboardInterrupt):
        run_point(server.url, tmp_path, watch=RecordingWatch(on_check=interrupt))
    assert workers() == []


def test_a_killed_worker_is_not_the_engines_fault(tmp_path):
    with scripted(lambda exchange: workers()[0].kill()) as server, pytest.raises(FaultError) as caught:
        run_point(server.url, tmp_path, streams=1)
    assert caught.value.fault.verdict is Verdict.NODE


def test_a_worker_ends_with_its_parent():
    code = (
        "from servegate.loadgen.pool import WorkerPool; pool = WorkerPool(1, 1); print(flush=True); input()"
    )
    with subprocess.Popen(
        [sys.executable, "-c", code], stdin=subprocess.PIPE, stdout=subprocess.PIPE
    ) as parent:
        parent.stdout.readline()
        (worker,) = psutil.Process(parent.pid).children()
        parent.kill()
    deadline = time.monotonic() + 60
    with suppress(psutil.NoSuchProcess):
        while worker.status() != psutil.STATUS_ZOMBIE:
            assert time.monotonic() < deadline, "the worker lives on"
            time.sleep(0.05)
