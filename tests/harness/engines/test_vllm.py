"""Real vLLM in a real container. A start takes minutes, so these checks share three."""

import json
import shutil
import signal
import sys
from pathlib import Path

import numpy as np
import psutil
import pytest

from support.data import CHECKOUT, shared_data
from support.images import docker, engine_image
from support.project import until
from support.traces import write_traces

pytestmark = pytest.mark.engines

ENDLESS = "{input: 32, output: 3000, concurrency: [1], requests: 50, warmup: 0}"
NOISE = 0.1
"""Of each tensor's own spread."""


@pytest.fixture(scope="module")
def first(real):
    """The main job, as a user types it in the checkout. Its scores become the baseline."""
    summary = real.root / "summary.md"
    flags = [f"--cell-image={engine_image('vllm')}", f"--cell-data={shared_data()}", f"--cell-results={real.results}"]
    process = real.start(
        *("-c", CHECKOUT / "pyproject.toml", CHECKOUT / "tests/accuracy", CHECKOUT / "tests/perf"),
        *("-m", "cpu_vllm", "-p", "no:cacheprovider", *flags),
        program=(sys.executable, "-m", "pytest"),
        env={"GITHUB_STEP_SUMMARY": str(summary)},
    )
    run = real.finish(process, timeout=1200)
    result, log = real.result("vllm"), real.log("vllm")
    real.servegate("baseline", "add", "results", "--to", "baselines")
    return run, result, log, summary.read_text()


def struck(real, how, *flags):
    """A run whose last point never ends, because the engine's worker gets the signal `how`."""
    changes = [
        "accuracy.gsm8k=null",
        "perf.short=null",
        f"perf.zz={ENDLESS}",
        "timeouts.stall=45",
        "timeouts.stop=10",
    ]
    process = real.start(
        *("run", "--cell=smollm2-vllm", f"--cell-image={engine_image('vllm')}", "--cell-baselines=baselines", *flags),
        *(f"--cell-set={change}" for change in changes),
    )

    def last_point_runs():
        assert process.poll() is None, process.stdout.read()
        result = real.result("vllm") if (real.results / "smollm2-vllm/result.json").exists() else {}
        return (
            "zz-c1" in result.get("planned", [])
            and not result["finished"]
            and len(result["outcomes"]) == len(result["planned"]) - 1
        )

    try:
        until(last_point_runs, 1200)
        seen = len(real.log("vllm"))
        until(lambda: "Running: 1 reqs" in real.log("vllm")[seen:], 120)
        (container,) = real.containers()
        family = psutil.Process(int(docker("inspect", "--format={{.State.Pid}}", container))).children(
            recursive=True
        )
        next(each for each in family if "VLLM::Worker" in " ".join(each.cmdline())).send_signal(how)
    except BaseException:
        process.terminate()
        real.finish(process)
        raise
    return real.finish(process)


@pytest.fixture(scope="module")
def rerun(real, first):
    traces = write_traces(real.root / "traces")
    workload = json.dumps({"traces": str(traces), "concurrency": [2], "duration": 60})
    return struck(real, signal.SIGSTOP, f"--cell-set=perf.agents={workload}"), real.result("vllm")


@pytest.fixture(scope="module")
def damaged(real, first):
    """The same checkpoint with seeded noise on its MLP weights."""
    folder = real.root / "damaged"
    shutil.copytree(Path(first[1]["used"]["argv"][2]), folder)
    data = bytearray((folder / "model.safetensors").read_bytes())
    start = 8 + int.from_bytes(data[:8], "little")
    random = np.random.default_rng(0)
    for name, tensor in json.loads(data[8:start]).items():
        if ".mlp." in name:
            low, high = tensor["data_offsets"]
            bfloat = np.frombuffer(data, np.uint16, (high - low) // 2, start + low)
            values = (bfloat.astype(np.uint32) << 16).view(np.float32)
            values += random.normal(0, NOISE * values.std(), values.size).astype(np.float32)
            bfloat[:] = values.view(np.uint32) >> 16
    (folder / "model.safetensors").chmod(0o644)
    (folder / "model.safetensors").write_bytes(data)
    changes = [f"model.repo={folder}", "model.revision=null", "accuracy.arithmetic.threshold=null"]
    return struck(real, signal.SIGKILL, *(f"--cell-set={change}" for change in changes))


def test_the_main_job_is_green_on_one_start(real, first):
    run, result, log, summary = first
    assert (run.status, [case["test"] for case in run.cases]) == (
        0,
        ["arithmetic", "gsm8k", "short-c1", "short-c4"],
    )
    assert {case["verdict"] for case in run.cases} == {"passed"}
    assert (run.cases[1]["questions"], run.cases[3]["failed_requests"]) == ("8", "0")
    assert (log.count("Application startup complete"), result["attempts"]) == (1, [])
    assert result["used"]["settings"]["context_length"] == 4096
    assert "smollm2-vllm" in summary.replace("\\", "")
    real.assert_clean()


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
