"""Real SGLang in a real container. A start takes over a minute, so these checks share three."""

import signal

import psutil
import pytest

from support.data import shared_data
from support.images import engine_image
from support.project import SERVEGATE, until
from support.protocol import assert_conforms, gate_cases
from support.real_engines import main_job, strike
from support.roles import by_test, midway, started
from support.runtimes import load_into_podman, podman

pytestmark = pytest.mark.engines

PROBES = "--cell-set=probes={logprobs: {}, cache: {length: 256}}"
"""All seven take too long on CPU: benchmarks/real_probes.py runs them."""
LONG = "--cell-set=perf.long={input: 16, output: 96, concurrency: [4], requests: 4, warmup: 0}"
"""A timeline has one sample a second, and on a fast machine `short` is over between two."""
OWN_NETWORK = ("unshare", "--net", "sh", "-c", 'ip link set lo up && exec "$@"', "sh")
PAIR = """
model: {name: smollm2, repo: HuggingFaceTB/SmolLM2-135M-Instruct}
cells:
  pair:
    extends: smollm2-sglang
    transport: mooncake_tcp
    roles:
      prefill: {}
      decode: {args: {--disaggregation-decode-retraction-backup: cpu_tensor}}
    timeouts: {stop: 10}
    accuracy: {gsm8k: null}
    perf:
      short: {concurrency: [4]}
      zz: {input: 32, output: 2, concurrency: [1], requests: 5000, warmup: 0}
"""


@pytest.fixture(scope="module")
def first(real):
    """Under Podman. The other starts, and all of vLLM's, are under Docker."""
    load_into_podman(engine_image("sglang"))
    run = main_job(real, "sglang", "--cell-runtime=podman", PROBES, LONG)
    return run, real.result("sglang"), real.log("sglang")


@pytest.fixture(scope="module")
def pair(real, first):
    """Its last point never ends, because the scheduler of the prefill worker is killed.

    Mooncake listens on every interface. So it has a network of its own, which Podman's containers share.
    """
    real.catalog.write_text(PAIR)
    flags = [
        "--cell-runtime=podman",
        f"--cell-image={engine_image('sglang')}",
        f"--cell-data={shared_data()}",
    ]
    alone = {"program": (*OWN_NETWORK, *SERVEGATE), "env": {"HF_HUB_OFFLINE": "1"}}
    with started(real, "run", *real.selection("pair"), *flags, **alone) as process:
        midway(real, "pair", process, 1200)
        log = real.results / real.id("pair") / "prefill.log"
        seen = log.stat().st_size
        until(lambda: b"Prefill batch" in log.read_bytes()[seen:], 300)
        (worker,) = podman("ps", "--filter=name=servegate-prefill", "--format={{.Pid}}").split()
        family = psutil.Process(int(worker)).children(recursive=True)
        next(each for each in family if "sglang::scheduler" in " ".join(each.cmdline())).kill()
    return by_test(real.finish(process), "pair"), real.result("pair")


def test_the_main_job_is_green_on_one_start(real, first):
    run, result, log = first
    cases = gate_cases(run)
    assert [case["test"] for case in cases] == [
        "arithmetic",
        "gsm8k",
        "short-c1",
        "short-c4",
        "long-c4",
        "probe-logprobs",
        "probe-cache",
    ]
    assert {case["gate"] for case in cases[5:]} == {"threshold"}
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
    (point,) = [outcome for outcome in first[1]["outcomes"] if outcome["test"] == "long-c4"]
    assert max(filter(None, point["activity"]["timeline"]["series"]["running"])) == 4


def test_it_speaks_as_the_stand_in_does(first):
    assert_conforms(first[0])


def test_a_frozen_scheduler_is_a_hang_with_stacks(real):
    flags = ("--cell-set=accuracy.arithmetic=null", "--cell-set=quick_check=false")
    run = strike(real, "sglang", "sglang::scheduler", signal.SIGSTOP, *flags, at_work="Decode batch")
    assert run.cases[-1]["verdict"] == "hung"
    real.assert_clean()
    assert any("Thread" in path.read_text() for path in real.results.glob("*/hang/*stacks*"))


def test_a_pair_behind_the_router_moves_kv_and_answers_as_a_plain_server_does(real, first, pair):
    cases, result = pair
    assert {test: case["verdict"] for test, case in cases.items() if test != "zz-c1"} == dict.fromkeys(
        ["kv_transfer", "arithmetic", "short-c4"], "passed"
    )
    proof = cases["kv_transfer"]
    assert (proof["gate"], float(proof["recomputed_tokens"]), float(proof["moved_mb"]) > 1) == (
        "threshold",
        0,
        True,
    )
    assert cases["arithmetic"]["score"] == by_test(first[0], "sglang")["arithmetic"]["score"]
    (point,) = [outcome for outcome in result["outcomes"] if outcome["test"] == "short-c4"]
    for tokens, counter in (("input_tokens", "prompt_tokens"), ("output_tokens", "output_tokens")):
        assert point["activity"]["counters"][counter] == point["perf"][tokens]
    assert not [note for note in result["notes"] if "rehearsal" in note]


def test_a_killed_scheduler_is_a_crash_that_names_the_signal_and_the_role(real, pair):
    case = pair[0]["zz-c1"]
    assert (case["verdict"], case["role"], "exit code -9" in case["evidence"]) == ("crashed", "prefill", True)
    assert real.model not in podman("ps", "-a", "--format={{.Labels}}")
    real.assert_clean()
    assert "killed by SIGKILL" in case.text
    assert "first traceback" not in case.text
