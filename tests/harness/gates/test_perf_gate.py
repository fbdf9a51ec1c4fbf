import pytest

from servegate.gates.baseline import Baseline
from servegate.gates.offload.gate import judge_offload
from servegate.gates.offload.proof import OffloadProof
from servegate.gates.perf.spec import FixedLength
from servegate.gates.traces.spec import Traces
from servegate.gates.workloads.band import Noise
from servegate.gates.workloads.judgement import judge_perf
from servegate.gates.workloads.measurement import PointBaseline
from servegate.record.activity import Counters

from support.measured import METRICS, perf

STEADY = (0.998, 0.999, 1, 1.001, 1.002)
NOISY = (0.8, 0.9, 1, 1.1, 1.2)


def baseline(*factors):
    runs = {str(n): {name: value * f for name, value in METRICS.items()} for n, f in enumerate(factors)}
    point = PointBaseline(protocol=perf().conditions_on(["MI355X"], None), runs=runs)
    return Baseline(cell="demo-a", perf={"short-c4": point})


def judge(measured, stored=None, counters=None, conditions=None, **spec):
    return judge_perf(
        FixedLength(input=128, output=64, **spec),
        measured,
        test="short-c4",
        points=1,
        baseline=stored,
        counters=counters or Counters(),
        conditions=measured.conditions_on(**{"gpu_models": ["MI355X"], "forced": None} | (conditions or {})),
    )


def outcome(judgement):
    return judgement.verdict, judgement.gate


@pytest.mark.parametrize(
    ("limits", "expected"),
    [
        ({}, ("passed", "none")),
        ({"at_least": {"output_tok_s": 1000}, "at_most": {"median_ttft_ms": 50}}, ("passed", "threshold")),
        ({"at_least": {"output_tok_s": 1000.01}}, ("regressed", "threshold")),
        ({"at_most": {"median_ttft_ms": {4: 49.99, 8: 100}}}, ("regressed", "threshold")),
        ({"at_least": {"output_tok_s": {8: 5000}}}, ("passed", "none")),
        ({"at_most": {"joules_per_token": 1}}, ("invalid", "threshold")),
    ],
)
def test_limits_are_inclusive_and_follow_the_concurrency(limits, expected):
    assert outcome(judge(perf(), **limits)) == expected


@pytest.mark.parametrize("flaw", [{"failed_requests": 1}, {"problems": ["the client was saturated"]}])
def test_a_flawed_point_is_invalid_before_any_other_gate(flaw):
    judgement = judge(perf({"output_tok_s": 1}, **flaw), baseline(1), at_least={"output_tok_s": 500})
    assert [check.verdict for check in judgement.checks] == [judgement.verdict] == ["invalid"]


def test_a_trace_replay_tolerates_the_errors_and_hits_that_its_driver_does():
    judgement = judge_perf(
        Traces(traces="weka"),
        perf(failed_requests=1, agentic=True),
        test="agent-c4",
        points=1,
        conditions={},
        baseline=None,
        counters=Counters(prefix_hits=5000),
    )
    assert judgement.verdict == "passed"


@pytest.mark.parametrize(
    ("counters", "spec", "verdict"),
    [
        ({"prefix_hits": 40}, {}, "passed"),
        ({"prefix_hits": 40 * 16}, {}, "invalid"),
        ({"prefix_hits": 40 * 32}, {"api": "chat"}, "passed"),
        ({"prefix_hits": 40 * 112}, {"api": "chat"}, "invalid"),
        ({"prefix_hits": 40 * 64}, {"shared_prefix": 64}, "passed"),
        ({"prefix_hits": 640, "preemptions": 5}, {}, "passed"),
    ],
)
def test_prefix_hits_that_the_workload_cannot_explain_are_invalid(counters, spec, verdict):
    assert judge(perf(), counters=Counters(**counters), **spec).verdict == verdict


@pytest.mark.parametrize(
    ("metrics", "verdict"),
    [
        ({"output_tok_s": 975, "median_ttft_ms": 51, "median_tpot_ms": 10.2}, "passed"),
        ({"output_tok_s": 965}, "regressed"),
        ({"median_ttft_ms": 52}, "regressed"),
        ({"median_tpot_ms": 10.4}, "regressed"),
    ],
)
def test_however_steady_the_baseline_a_drop_must_reach_three_percent(metrics, verdict):
    assert outcome(judge(perf(metrics), baseline(*STEADY), at_least={"output_tok_s": 1})) == (
        verdict,
        "baseline",
    )


def test_one_run_gives_a_stated_fixed_band_that_a_chart_can_draw():
    judgement = judge(perf({"output_tok_s": 900}), baseline(1))
    assert outcome(judgement) == ("passed", "baseline")
    assert "fixed band 10%" in judgement.reason
    check = judgement.checks[0]
    assert (check.value, check.limit, check.reference) == pytest.approx((900, 900, 1000))
    assert judge(perf({"output_tok_s": 899}), baseline(1)).verdict == "regressed"


def test_a_second_run_does_not_blind_the_gate():
    assert judge(perf({"output_tok_s": 850}), baseline(1, 1.01)).verdict == "regressed"


def test_noise_too_large_to_tell_is_said_but_hides_no_collapse():
    judgement = judge(perf({"output_tok_s": 850}), baseline(*NOISY))
    assert outcome(judgement) == ("passed", "inconclusive")
    assert "noise too large to tell" in judgement.reason
    assert judge(perf({"output_tok_s": 100}), baseline(*NOISY)).verdict == "regressed"


def test_points_that_move_together_count_as_one_measure_of_the_noise():
    point = dict(zip("abcde", NOISY, strict=True))
    assert Noise.pooled([point] * 8).degrees == pytest.approx(4)
    assert Noise.pooled([point, dict(zip("edcba", NOISY, strict=True))]).degrees == 8


def test_a_clear_gain_is_reported():
    judgement = judge(perf({"output_tok_s": 1200}), baseline(*STEADY))
    assert judgement.verdict == "passed"
    assert "clear gain: output_tok_s 1200 is 20.0% above" in judgement.notes[0]


@pytest.mark.parametrize(
    ("other", "named"),
    [
        ({"gpu_models": ["MI350X"]}, "gpu_model"),
        ({"gpu_models": ["MI355X"] * 8}, "gpu_count"),
        ({"forced": 2.5}, "forced_acceptance"),
    ],
)
def test_other_conditions_are_named_and_never_compared(other, named):
    judgement = judge(perf({"output_tok_s": 1}), baseline(1), conditions=other)
    assert outcome(judgement) == ("passed", "inconclusive")
    assert f"{named}: " in judgement.notes[0]


@pytest.mark.parametrize(
    ("fields", "verdict"),
    [
        ({}, "passed"),
        ({"host_hits": 0}, "regressed"),
        ({"host_hits": 0, "stored_tokens": 9900, "tier_tokens": 9900}, "regressed"),
        ({"host_hits": 0, "stored_tokens": 9900, "tier_tokens": 9899}, "invalid"),
        ({"host_hits": 0, "stored_tokens": 9900, "tier_tokens": 0, "answers_held": 3}, "invalid"),
        ({"stored_tokens": 9900, "tier_tokens": 0}, "passed"),
        ({"stored_tokens": 9900, "tier_tokens": 0, "answers_held": 3}, "regressed"),
        ({"answers_held": 3}, "regressed"),
        ({"host_hits": None}, "invalid"),
        ({"host_hits": 0, "problems": ["the prompts never left the GPU"]}, "invalid"),
    ],
)
def test_an_offload_tier_must_hit_and_keep_the_answers(fields, verdict):
    proof = {"prompts": 4, "pushed_tokens": 9000, "host_hits": 512, "answers_held": 4} | fields
    assert judge_offload(OffloadProof(**proof)).verdict == verdict
