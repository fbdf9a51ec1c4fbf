"""The verdict on answers that loop, are cut off, are misread or are too few."""

import random

import pytest

from servegate.gates.accuracy.baseline import TaskBaseline
from servegate.gates.accuracy.judgement import judge_accuracy
from servegate.gates.accuracy.spec import AccuracyTask
from servegate.gates.accuracy.symptoms import Symptom, symptom_of
from servegate.gates.accuracy.threshold import should_stop_early
from servegate.gates.baseline import Baseline
from servegate.record.activity import Counters

from support.measured import PROTOCOL, accuracy, answers

BANGS = " She" + "!" * 255
LOOP = " First find the total. " + "0,1,1,0," * 32
KINDS = {
    "!": ("t", {"text": BANGS}),
    "l": ("t", {"text": LOOP}),
    "L": ("c", {"text": LOOP}),
    "r": ("t", {"text": "", "empty": True, "reasoning": LOOP}),
    "R": ("t", {"text": "", "empty": True, "reasoning": "Let me see. She has 16 eggs, and"}),
    "b": ("t", {"text": "", "empty": True}),
    "w": ("t", {"text": " She", "completion_tokens": 256}),
    "W": ("t", {"text": " She has", "completion_tokens": 2048}),
    "h": ("t", {"text": "She has 16 eggs and eats 3 of them, so that leaves her", "completion_tokens": 2048}),
    "$": ("x", {"text": "It is $1,200.00.", "extracted": "$1,200.00.", "target": "1200"}),
    "p": ("x", {"text": "Let us work through it.", "extracted": "[invalid]"}),
    "s": (".", {"past_stop": " Ann has 9 cups.\nAnswer: 987" * 9}),
    "o": (".", {"past_stop": " Ann has", "completion_tokens": 256, "finish_reason": "stop"}),
    "S": (".", {"past_stop": "\n"}),
}


def rows_of(marks):
    kinds = [KINDS.get(mark, (mark, {})) for mark in marks]
    plain = answers([mark for mark, _ in kinds])
    return [row.model_copy(update=fields) for row, (_, fields) in zip(plain, kinds, strict=True)]


def earlier(marks):
    task = TaskBaseline(protocol=PROTOCOL)
    task.add("0", rows_of(marks))
    return task


def judge(marks, threshold=None, run=None, *, shortened=False, stops_by_token=False, **fields):
    rows = rows_of(marks)
    return judge_accuracy(
        AccuracyTask(task="gsm8k", api="chat", threshold=threshold),
        accuracy(rows, **fields),
        rows,
        name="gsm8k",
        baseline=Baseline(cell="demo-a", accuracy={"gsm8k": earlier(run)}) if run else None,
        speculation=None,
        counters=Counters(),
        shortened=shortened,
        stops_by_token=stops_by_token,
    )


@pytest.mark.parametrize(
    ("marks", "verdict", "said"),
    [
        ("!" * 20, "regressed", "20 of 20 answers repeat one token"),
        ("b" * 20, "regressed", "blank output"),
        ("w" * 20, "regressed", "blank output"),
        ("W" * 20, "regressed", "blank output"),
        ("r" * 20, "regressed", "fall into a loop"),
        ("." * 33 + "t" + "l" * 6, "regressed", "6 of 40 answers fall into a loop"),
        ("." * 10 + "L" * 10, "regressed", "only with credit for broken output"),
        ("." * 16 + "e" * 4, "invalid", "4 of 20 answers are empty"),
        ("." * 16 + "$" * 4, "invalid", "the right number"),
        ("s" * 20, "regressed", "ignored the stop strings"),
    ],
)
def test_the_budget_is_not_blamed_for_what_more_room_would_not_mend(marks, verdict, said):
    judgement = judge(marks, 0.9)
    assert (judgement.verdict, said in judgement.reason) == (verdict, True), judgement.reason
    assert "max_tokens" not in judgement.reason + judgement.advice
    assert [marks[sample.index] for sample in judgement.samples] == [marks[-1]] * 3


@pytest.mark.parametrize("marks", ["R" * 20, "h" * 20, "c" * 20, "." * 17 + "ccx", "." * 15 + "ttttl"])
def test_sane_text_that_ran_out_of_room_is_invalid_even_where_it_got_credit(marks):
    judgement = judge(marks, 0.9)
    assert judgement.verdict == "invalid"
    assert "accuracy.gsm8k.max_tokens" in judgement.advice


@pytest.mark.parametrize(
    ("marks", "threshold"),
    [("." * 18 + "cc", 0.9), ("." * 18 + "lL", 0.9), ("l" * 8, None), ("l!xx" * 9, None), ("So" * 10, 0.9)],
)
def test_a_few_loops_or_cut_answers_are_no_red(marks, threshold):
    assert judge(marks, threshold).verdict == "passed"


@pytest.mark.parametrize("marks", ["!!!!", "bbbb", "l" * 19 + "."])
def test_an_engine_that_says_nothing_sane_needs_no_gate_to_fail(marks):
    assert judge(marks).verdict == "regressed"


def test_where_no_reasoning_can_hide_a_sentence_does_not_account_for_a_budget():
    assert symptom_of(rows_of("h")[0], AccuracyTask(task="gsm8k", api="completions")) is Symptom.BLANK


def test_an_ungated_score_says_how_much_of_it_was_cut_off():
    judgement = judge("cttx")
    assert judgement.verdict == "passed"
    assert judgement.notes == ["The score gives credit for 1 of 4 answers that were cut off."]


def test_a_baseline_is_not_met_by_answers_that_were_cut_off():
    assert judge("c" * 20, run="c" * 20).verdict == "invalid"
    assert judge("c" * 6 + "xx" + "." * 92, run="." * 100).verdict == "invalid"
    assert judge("c" * 10 + "." * 90, run="c" * 10 + "." * 90).verdict == "passed"


def test_a_drop_that_is_all_in_the_form_of_the_number_is_not_the_engines():
    assert judge("$" * 10 + "." * 90, run="." * 100).verdict == "invalid"


def test_a_stop_at_the_first_blank_line_is_pointed_to():
    for mark, verdict in ("p", "invalid"), ("x", "regressed"):
        judgement = judge(mark * 20, 0.9, protocol={"stop": ["\n\n"]})
        assert (judgement.verdict, "accuracy.gsm8k.stop" in judgement.advice) == (verdict, True)
    assert judge("p" * 20, 0.9, protocol={"stop": ["Question:"]}).verdict == "regressed"


def test_an_engine_that_matches_stops_by_token_may_run_past_them():
    judgement = judge("s" * 20, 0.9, stops_by_token=True)
    assert (judgement.verdict, "past a stop string" in judgement.notes[0]) == ("passed", True)


@pytest.mark.parametrize(
    ("marks", "threshold", "run", "expected"),
    [
        (".....xxx", 0.75, None, ("passed", "inconclusive")),
        ("." * 40 + "x" * 10, 0.9, None, ("passed", "inconclusive")),
        ("." * 39 + "x" * 11, 0.9, None, ("regressed", "threshold")),
        ("xxx", 0.9, None, ("regressed", "threshold")),
        ("xxx", 0.9, "." * 100, ("regressed", "threshold")),
        ("x." * 10, 0.9, "x." * 10 + "." * 80, ("passed", "inconclusive")),
        ("t." * 10, 0.9, None, ("invalid", "threshold")),
        ("c" * 20, 0.9, None, ("invalid", "threshold")),
    ],
)
def test_a_shortened_run_is_red_only_beyond_chance(marks, threshold, run, expected):
    judgement = judge(marks, threshold, run, shortened=True)
    assert (judgement.verdict, judgement.gate) == expected


def stopped_at(marks, threshold, **given):
    spec, rows = AccuracyTask(task="gsm8k", threshold=threshold), rows_of(marks)
    return next(
        (n for n in range(len(rows)) if should_stop_early(spec, rows[:n], len(rows), **given)), len(rows)
    )


def test_a_shortened_run_stops_early_only_where_it_would_end_red():
    for wrong in range(5, 30):
        marks = "".join(random.Random(wrong).sample("x" * wrong + "." * (50 - wrong), 50))
        count = stopped_at(marks, 0.9, shortened=True)
        early = judge(marks[:count], 0.9, shortened=True, planned=50)
        assert early.verdict == judge(marks, 0.9, shortened=True).verdict
        assert stopped_at(marks, 0.9, shortened=True, baseline=earlier(marks)) == 50
    assert count < 50


def test_garbage_stops_early_as_the_engines_fault():
    count = stopped_at("!" * 1319, 0.9)
    assert (count, judge("!" * count, 0.9, planned=1319).verdict) == (30, "regressed")
