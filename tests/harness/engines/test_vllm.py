"""Real vLLM in a real container. A start takes minutes, so these checks share three."""

import json
import signal

import pytest

from support.protocol import assert_conforms, gate_cases
from support.real_engines import main_job, strike, with_noise
from support.traces import write_traces

pytestmark = pytest.mark.engines

PROBES = "--cell-set=probes={sampling: {}, logprobs: {}}"
"""All seven take too long on CPU: benchmarks/real_probes.py runs them."""
NOISE = 0.1


@pytest.fixture(scope="module")
def first(real):
    """Its scores become the baseline."""
    summary = real.root / "summary.md"
    run = main_job(real, "vllm", PROBES, env={"GITHUB_STEP_SUMMARY": str(summary)})
    result, log = real.result("vllm"), real.log("vllm")
    real.servegate("baseline", "add", "results", "--to", "baselines")
    return run, result, log, summary.read_text()


def struck(real, how, *flags):
    flags = ("--cell-baselines=baselines", *flags)
    return strike(real, "vllm", "VLLM::Worker", how, *flags, at_work="Running: 1 reqs")


@pytest.fixture(scope="module")
def rerun(real, first):
    traces = write_traces(real.root / "traces")
    workload = json.dumps({"traces": str(traces), "concurrency": [2], "duration": 60})
    return struck(real, signal.SIGSTOP, f"--cell-set=perf.agents={workload}"), real.result("vllm")


@pytest.fixture(scope="module")
def damaged(real, first):
    folder = with_noise(first[1]["used"]["argv"][2], real.root / "damaged", NOISE)
    changes = [f"model.repo={folder}", "model.revision=null", "accuracy.arithmetic.threshold=null"]
    return struck(real, signal.SIGKILL, *(f"--cell-set={change}" for change in changes))


def test_the_main_job_is_green_on_one_start(real, first):
    run, result, log, summary = first
    cases = gate_cases(run)
    assert [case["test"] for case in cases] == [
        "arithmetic",
        "gsm8k",
        "short-c1",
        "short-c4",
        "probe-sampling",
        "probe-logprobs",
    ]
    assert {case["gate"] for case in cases[4:]} == {"threshold"}
    assert ({case["verdict"] for case in cases}, run.status) == ({"passed"}, 0)
    assert (cases[1]["questions"], cases[3]["failed_requests"]) == ("8", "0")
    assert result["used"]["components"].keys() >= {"vllm", "torch", "transformers"}
    assert not [note for note in result["notes"] if "rehearsal" in note]
    assert (log.count("Application startup complete"), result["attempts"]) == (1, [])
    assert result["used"]["settings"]["context_length"] == 4096
    assert "smollm2-vllm" in summary.replace("\\", "")
    real.assert_clean()


def test_it_speaks_as_the_stand_in_does(first):
    assert_conforms(first[0])


def test_a_baseline_passes_its_own_rerun(rerun):
    case = rerun[0].cases[0]
    assert (case["test"], case["verdict"], case["gate"]) == ("arithmetic", "passed", "baseline")


def test_the_hit_rate_of_agent_traces_is_near_the_theoretical_one(rerun):
    case = rerun[0].cases[1]
    assert (case["test"], case["verdict"]) == ("agents-c2", "passed")
    assert float(case["hit_rate"]) == pytest.approx(float(case["theoretical_hit_rate"]), abs=0.15)


def test_a_frozen_worker_is_a_hang_with_stacks(real, rerun):
    assert rerun[0].cases[-1]["verdict"] == "hung"
    assert any("Thread" in path.read_text() for path in real.results.glob("**/hang/*stacks*"))
    real.assert_clean()


def test_slightly_damaged_weights_regress_against_the_baseline(damaged):
    case = damaged.cases[0]
    assert (case["verdict"], case["gate"]) == ("regressed", "baseline")
    assert float(case["score"]) > 0.2


def test_a_killed_worker_is_a_crash_that_cites_the_first_cause(real, damaged):
    case = damaged.cases[-1]
    assert (case["verdict"], "died unexpectedly" in case["evidence"]) == ("crashed", True)
    real.assert_clean()
