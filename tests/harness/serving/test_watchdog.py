from itertools import count

import pytest

from servegate import clock
from servegate.record.activity import Counters
from servegate.runtimes.base import Exit
from servegate.serving.watchdog import advanced

from support.scripted import HANG, ScriptedInstance
from support.supervised import await_fault, check_for, quiet

FAULT = "Memory access fault by GPU node-4\n"
SHORT = {"stall": 1.5}
PATIENT = {"stall": 7.5}


def test_an_exit_ends_the_measurement_and_every_later_one(scenario, fast_clock):
    supervisor = scenario.ready()
    with supervisor.watch(quiet) as watch:
        scenario.engine.write(FAULT)
        scenario.engine.ended = Exit(134)
        fault = await_fault(watch, watch.beat)
    assert fault.signature == "gpu_memory_fault"
    with supervisor.watch(quiet) as watch:
        assert await_fault(watch) == supervisor.fault() == supervisor.settle() == fault


def test_a_sidecar_that_dies_is_a_crash(scenario, fast_clock):
    sidecar = ScriptedInstance(scenario.folder / "lmcache.log", "lmcache")
    with scenario.ready([sidecar, scenario.engine]).watch(quiet) as watch:
        sidecar.ended = Exit(0)
        assert "lmcache sidecar exited" in await_fault(watch).cause


def test_an_oom_kill_of_a_worker_is_a_crash_while_the_rest_lives(scenario, fast_clock):
    with scenario.ready().watch(quiet) as watch:
        scenario.engine.oom = True
        assert await_fault(watch).signature == "oom_kill"


def test_a_fatal_line_and_then_silence_is_a_crash_long_before_the_stall(scenario, fast_clock):
    with scenario.ready().watch(quiet) as watch:
        scenario.engine.write(FAULT)
        fault = await_fault(watch)
    assert (fault.verdict, fault.signature) == ("crashed", "gpu_memory_fault")


@pytest.mark.parametrize("attached", [True, False])
def test_a_port_that_closes_is_a_crash(scenario, fast_clock, attached):
    with scenario.ready([] if attached else None).watch(quiet, timed=False) as watch:
        scenario.server.go_away()
        fault = await_fault(watch)
    assert fault.verdict == "crashed"
    assert "went away" in fault.cause


def test_a_freeze_behind_healthy_probes_is_hung_and_its_state_is_saved(scenario):
    # By the real clock, since what is not saved within a few seconds is left out.
    scenario.server.routes["/metrics"] = (200, {"running": 2, "output_tokens": 7})
    scenario.engine.stacks = {41: "Thread 41: all_gather", 42: None}
    with scenario.ready(timeouts={"stall": 0.3}).watch(quiet) as watch:
        assert await_fault(watch).verdict == "hung"
    saved = {path.name: path.read_text() for path in (scenario.folder / "hang").iterdir()}
    assert saved.keys() == {"metrics.txt", "gpus.json", "stacks-server-41.txt"}
    assert "all_gather" in saved["stacks-server-41.txt"]
    assert scenario.server.asked.count("/health") == 1


def test_a_stall_is_found_when_the_metrics_hang_too(scenario, fast_clock):
    supervisor = scenario.ready(timeouts=SHORT)
    scenario.server.routes["/metrics"] = HANG
    with supervisor.watch(quiet) as watch:
        assert await_fault(watch).verdict == "hung"


def test_lines_that_the_server_outlived_are_not_blamed_for_a_later_hang(scenario, fast_clock):
    scenario.engine.write("torch.OutOfMemoryError, caught while tuning\n")
    with scenario.ready(timeouts=PATIENT).watch(quiet) as watch:
        scenario.engine.write(FAULT + "[aiter] using torch solution:0\n")
        check_for(watch, 7.5, watch.beat)
        fault = await_fault(watch)
    assert (fault.verdict, fault.signature) == ("hung", None)
    assert "aiter" not in fault.evidence
    assert "GEMM" not in fault.advice


def test_a_fatal_line_while_idle_is_put_to_the_test(scenario, fast_clock):
    supervisor = scenario.ready()
    with supervisor.watch(quiet, timed=False) as watch:
        scenario.engine.write(FAULT)
        check_for(watch, 5)
        scenario.server.routes["/v1/completions"] = HANG
        scenario.engine.write("hipErrorIllegalAddress\n")
        assert await_fault(watch).signature == "illegal_address"


def test_idle_time_is_no_stall(scenario, fast_clock):
    supervisor = scenario.ready(timeouts=PATIENT)
    clock.sleep(9)
    with supervisor.watch(quiet) as watch:
        check_for(watch, 1)
    assert supervisor.fault() is None


def test_a_long_prefill_with_no_tokens_is_no_stall(scenario, fast_clock):
    steps = count()
    scenario.server.routes["/metrics"] = lambda: (200, {"running": 1, "kv_use": next(steps) / 1000})
    supervisor = scenario.ready(timeouts=PATIENT)
    with supervisor.watch(quiet) as watch:
        check_for(watch, 11)
    assert supervisor.fault() is None


def test_a_users_test_stalls_only_with_requests_in_the_engine(scenario, fast_clock):
    scenario.server.routes["/metrics"] = (200, {"running": 0, "output_tokens": 7})
    with scenario.ready(timeouts=SHORT).watch(quiet, timed=False) as watch:
        check_for(watch, 4)
        scenario.server.routes["/metrics"] = (200, {"running": 1, "output_tokens": 7})
        assert await_fault(watch).verdict == "hung"


@pytest.mark.parametrize(
    ("change", "progress"),
    [
        ({"output_tokens": 6, "waiting": 3}, True),
        ({"prompt_tokens": 9}, True),
        ({"waiting": 3}, False),
        ({"prefix_queries": 9}, False),
        ({"running": 2, "prompt_tokens": 9, "kv_use": 0.2}, False),
        ({"running": 0, "kv_use": 0}, False),
    ],
)
def test_arrivals_and_departures_are_no_progress(change, progress):
    before = Counters(running=1, waiting=0, kv_use=0.1, prompt_tokens=5, output_tokens=5, prefix_queries=5)
    assert advanced(before, before.model_copy(update=change)) is progress


def test_settling_clears_a_server_that_answers_and_waits_for_one_that_is_dying(scenario, fast_clock):
    supervisor = scenario.ready()
    assert supervisor.settle() is None

    def die():
        scenario.engine.ended = Exit(1)
        return 500, ""

    scenario.server.routes["/v1/completions"] = die
    assert supervisor.settle().verdict == "crashed"


def test_a_server_that_is_stopped_after_close_has_not_crashed(scenario, fast_clock):
    supervisor = scenario.ready()
    supervisor.close()
    scenario.engine.ended = Exit(143)
    clock.sleep(1)
    assert supervisor.fault() is None


def test_a_bug_in_the_watchdog_is_internal(scenario, fast_clock):
    with scenario.ready().watch(quiet) as watch:
        scenario.engine.exit = lambda: 1 / 0
        assert await_fault(watch).verdict == "internal"
