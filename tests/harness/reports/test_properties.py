from pathlib import Path

import pytest

from servegate.record.activity import Activity, Counters
from servegate.record.result import Attempt
from servegate.record.verdict import Verdict
from servegate.reports.properties import properties

from support.results import HOSTILE, IMAGE, failed, fault, flipped, hostile, point, result, scored


def facts(outcome, **fields):
    return dict(properties(result(outcome, **fields), outcome, Path("results/cell")))


def test_a_score_keeps_its_precision_and_its_counts():
    found = facts(scored(1258 / 1319))
    assert float(found["score"]) == 1258 / 1319
    assert [found[name] for name in ("questions", "truncated", "empty")] == ["1319", "3", "1"]
    assert [found[name] for name in ("cell", "verdict", "gate", "image", "score_limit")] == [
        *("kimi_k3-vllm", "passed", "threshold", IMAGE, "0.93")
    ]


def test_a_point_has_every_promised_figure():
    outcome = point(8)
    found = facts(outcome)
    latencies = [
        f"{stat}_{name}_ms" for stat in ("mean", "median", "p99") for name in ("ttft", "tpot", "e2e")
    ]
    for name in ("output_tok_s", "total_tok_s", *latencies):
        assert float(found[name]) == outcome.perf.metrics[name]
    assert [found[name] for name in ("concurrency", "requests", "failed_requests")] == ["8", "80", "0"]


def test_an_error_has_the_common_properties_and_no_figure():
    found = facts(failed(), used={"image": None, "image_digest": None})
    assert {"cell", "verdict", "gate", "image", "repro", "cause", "evidence", "advice"} <= found.keys()
    assert not {"score", "questions", "requests", "marks"} & found.keys()


def test_a_figure_that_was_not_measured_is_absent():
    outcome = point()
    outcome.perf.metrics = {"output_tok_s": float("nan"), "mean_ttft_ms": 0.0}
    found = facts(outcome)
    assert not {"output_tok_s", "total_tok_s", "hit_rate", "acceptance_length"} & found.keys()
    assert found["mean_ttft_ms"] == "0.0"
    assert "score" not in facts(scored(0, questions=0))


def test_baselines_speculation_and_traces_add_their_figures():
    activity = Activity(counters=Counters(spec_steps=10, spec_accepted=15, spec_drafted=30))
    found = facts(scored(0.9, paired=flipped(), activity=activity))
    names = ("score_baseline", "drop", "drop_low", "drop_high", "lost", "gained", "acceptance_length")
    assert [float(found[name]) for name in names] == [0.95, 0.05, 0.036, 0.064, 80, 14, 2.5]
    replay = point()
    replay.perf.metrics["theoretical_hit_rate"] = 0.97
    replay.perf.comparable = False
    assert facts(replay)["theoretical_hit_rate"] == "0.97"
    assert "not comparable" in facts(replay)["marks"]


@pytest.mark.parametrize(
    ("outcome", "used", "marks"),
    [
        (scored(), {}, None),
        (scored(questions=200), {}, None),
        (scored(questions=50), {"overridden": ["accuracy.gsm8k.limit"]}, "shortened"),
        (point(), {}, "ungated"),
        (point(floor=1), {"forced_acceptance": 2.5}, "forced acceptance"),
        (scored(), {"image": "engine:latest"}, "unpinned image"),
    ],
)
def test_marks_say_what_a_figure_is_not(outcome, used, marks):
    assert facts(outcome, used=used).get("marks") == marks


def test_a_test_carries_only_its_own_earlier_tries():
    tries = [
        Attempt(test=test, fault=fault(Verdict.HUNG, f"in {test}"), host="n2") for test in ("gsm8k", "b")
    ]
    assert facts(scored(), attempts=tries)["attempts"] == "hung on n2: in gsm8k"


def test_names_are_unique_and_values_bounded():
    stored = hostile()
    stored.notes = [f"{at} {HOSTILE * 50}" for at in range(100)]
    stored.shutdown = fault(cause=HOSTILE * 1000)
    for outcome in stored.outcomes:
        pairs = properties(stored, outcome)
        assert len(dict(pairs)) == len(pairs)
        assert all(len(value) < 8000 and value.replace("\n", "").isprintable() for _, value in pairs)
