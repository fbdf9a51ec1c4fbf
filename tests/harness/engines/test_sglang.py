"""Real SGLang in a real container. A start takes over a minute, so these checks share three."""

import signal

import pytest

from support.images import engine_image
from support.protocol import assert_conforms, gate_cases
from support.real_engines import main_job, strike
from support.runtimes import load_into_podman, podman

pytestmark = pytest.mark.engines

PROBES = "--cell-set=probes={logprobs: {}, cache: {length: 256}}"
"""All seven take too long on CPU: benchmarks/real_probes.py runs them."""


@pytest.fixture(scope="module")
def first(real):
    """Under Podman. The other starts, and all of vLLM's, are under Docker."""
    load_into_podman(engine_image("sglang"))
    run = main_job(real, "sglang", "--cell-runtime=podman", PROBES)
    return run, real.result("sglang"), real.log("sglang")


def struck(real, how):
    flags = ("--cell-set=accuracy.arithmetic=null", "--cell-set=quick_check=false")
    run = strike(real, "sglang", "sglang::scheduler", how, *flags, at_work="Decode batch")
    real.assert_clean()
    return run.cases[-1]


def test_the_main_job_is_green_on_one_start(real, first):
    run, result, log = first
    cases = gate_cases(run)
    assert [case["test"] for case in cases] == [
        "arithmetic",
        "gsm8k",
        "short-c1",
        "short-c4",
        "probe-logprobs",
        "probe-cache",
    ]
    assert {case["gate"] for case in cases[4:]} == {"threshold"}
    assert ({case["verdict"] for case in cases}, run.status) == ({"passed"}, 0)
    assert (log.count("The server is fired up"), result["attempts"]) == (1, [])
    assert result["used"]["components"]["sglang"] == result["used"]["settings"]["version"]
    assert not [note for note in result["notes"] if "rehearsal" in note or "SIGTERM" in note]
    assert (result["used"]["runtime"], real.model in podman("ps", "-a", "--format={{.Labels}}")) == (
        "podman",
        False,
    )
    real.assert_clean()


def test_its_log_ends_with_no_crash(first):
    end = first[2].partition("SIGTERM received")[2]
    assert "Gracefully exiting" in end
    assert not [word for word in ("crashed", "SIGQUIT", "Traceback") if word in end]


def test_a_points_timeline_shows_its_requests(first):
    (point,) = [outcome for outcome in first[1]["outcomes"] if outcome["test"] == "short-c4"]
    assert max(filter(None, point["activity"]["timeline"]["series"]["running"])) == 4


def test_it_speaks_as_the_stand_in_does(first):
    assert_conforms(first[0])


def test_a_frozen_scheduler_is_a_hang_with_stacks(real):
    assert struck(real, signal.SIGSTOP)["verdict"] == "hung"
    assert any("Thread" in path.read_text() for path in real.results.glob("*/hang/*stacks*"))


def test_a_killed_scheduler_is_a_crash_that_names_the_signal(real):
    case = struck(real, signal.SIGKILL)
    assert (case["verdict"], "exit code -9" in case["evidence"]) == ("crashed", True)
    assert "killed by SIGKILL" in case.text
    assert "first traceback" not in case.text
