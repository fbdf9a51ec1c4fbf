import math
from collections import Counter

import pytest
from hypothesis import given
from hypothesis import strategies as st

from servegate.catalog.cell import Speculation
from servegate.gates.accuracy.baseline import FLIPS_EACH_WAY, Pair, TaskBaseline, p_value
from servegate.gates.accuracy.judgement import judge_accuracy
from servegate.gates.accuracy.spec import AccuracyTask
from servegate.gates.baseline import Baseline
from servegate.record.activity import Counters

from support.measured import PROTOCOL, accuracy, answers

HEALTHY = "." * 190 + "x" * 10


def judge(marks, threshold=None, runs=(), speculation=None, counters=None, shortened=False, **fields):
    task = TaskBaseline(protocol=PROTOCOL)
    for number, run in enumerate(runs):
        task.add(str(number), answers(run))
    rows = answers(marks)
    return judge_accuracy(
        AccuracyTask(task="gsm8k", threshold=threshold),
        accuracy(rows, **fields),
        rows,
        name="gsm8k",
        baseline=Baseline(cell="demo-a", accuracy={"gsm8k": task}) if runs else None,
        speculation=speculation,
        counters=counters or Counters(),
        shortened=shortened,
    )


def outcome(judgement):
    return judgement.verdict, judgement.gate


@pytest.mark.parametrize(
    ("right", "total", "threshold"), [(742, 1319, 742 / 1319), (186, 200, 0.93), (7, 100, 0.07)]
)
def test_a_threshold_is_inclusive_and_one_answer_fewer_misses_it(right, total, threshold):
    assert outcome(judge(("." * right).ljust(total, "x"), threshold)) == ("passed", "threshold")
    assert outcome(judge(("." * (right - 1)).ljust(total, "x"), threshold)) == ("regressed", "threshold")


def test_only_a_miss_of_the_baseline_takes_it_that_something_changed():
    assert "If an earlier run met this limit" in judge("." * 100 + "x" * 100, 0.9).advice
    assert "has changed since the baseline" in judge("." * 100 + "x" * 100, runs=[HEALTHY]).advice


def test_a_narrow_miss_shows_enough_digits_to_see_it():
    assert (
        "0.562547 is below the threshold of 0.562548" in judge(("." * 742).ljust(1319, "x"), 0.562548).reason
    )


def test_a_pass_shows_its_truncated_and_empty_answers():
    judgement = judge("." * 95 + "tttee", 0.9)
    assert judgement.verdict == "passed"
    assert "3 truncated, 2 empty" in judgement.reason


@pytest.mark.parametrize("excuse", ["t" * 10, "e" * 10, "tttttteeee"])
def test_a_miss_that_cut_or_empty_answers_could_explain_is_invalid(excuse):
    judgement = judge("." * 80 + excuse + "x" * 10, 0.9)
    assert judgement.verdict == "invalid"
    assert ("accuracy.gsm8k.max_tokens" in judgement.reason) == ("t" in excuse)


@pytest.mark.parametrize("marks", ["." * 80 + "t" * 9 + "x" * 11, "c" * 80 + "x" * 20])
def test_a_miss_that_they_cannot_explain_is_regressed(marks):
    assert judge(marks, 0.9).verdict == "regressed"


@pytest.mark.parametrize("threshold", [None, 0, 0.5])
def test_all_answers_empty_is_never_a_pass(threshold):
    assert judge("e" * 20, threshold).verdict == "invalid"


def test_with_nothing_to_hold_it_to_a_score_is_ungated():
    assert outcome(judge("xx.")) == ("passed", "none")


def test_a_shortened_run_can_miss_a_threshold_but_not_clear_it():
    assert outcome(judge("." * 50, 0.9, shortened=True)) == ("passed", "inconclusive")
    assert outcome(judge("x" * 50, 0.9, shortened=True)) == ("regressed", "threshold")
    assert outcome(judge("." * 50, 0.9, shortened=True, total=50)) == ("passed", "threshold")


def test_a_shortened_run_is_compared_on_the_same_questions():
    judgement = judge("." * 50, 0.9, [HEALTHY], shortened=True)
    assert outcome(judgement) == ("passed", "baseline")
    assert (judgement.paired.questions, judgement.paired.before) == (50, 1)
    assert "cannot clear" in judgement.reason


@pytest.mark.parametrize("threshold", [None, 0.5])
def test_a_run_that_stopped_early_never_passes(threshold):
    assert judge("." * 50, threshold, planned=100).verdict == "invalid"


def test_seven_losses_are_a_regression_and_six_are_not():
    assert outcome(judge("x" * 6 + HEALTHY[6:], 0.5, [HEALTHY])) == ("passed", "baseline")
    judgement = judge("x" * 7 + HEALTHY[7:], 0.5, [HEALTHY])
    assert outcome(judgement) == ("regressed", "baseline")
    assert judgement.checks[1].value < judgement.checks[1].limit < judgement.checks[1].reference
    paired = judgement.paired
    assert (paired.lost, paired.gained, paired.p_value) == (7, 0, pytest.approx(0.5**7))
    assert 0 < paired.interval[0] < paired.drop == pytest.approx(7 / 200)
    assert paired.interval[1] > paired.drop
    assert (paired.flips[3].before, paired.flips[3].after) == ("It is 3", "It is -1 [read as -1]")


def test_an_unchanged_run_says_what_drop_it_could_have_seen():
    paired = judge(HEALTHY, runs=[HEALTHY]).paired
    assert (paired.drop, paired.detectable) == (0, 7 / 200)
    assert paired.interval[0] < 0 < paired.interval[1]


@given(st.integers(0, 60), st.integers(0, 60), st.integers(1, 5))
def test_the_test_is_mcnemars_against_one_run_and_no_looser_against_more(lost, gained, runs):
    tally = Counter({Pair(runs, runs, False): lost, Pair(0, runs, True): gained, Pair(runs, runs, True): 9})
    exact = sum(math.comb(lost + gained, count) for count in range(gained + 1)) / 2 ** (lost + gained)
    assert p_value(tally) == pytest.approx(exact) or (runs > 1 and p_value(tally) > exact)


def test_baseline_runs_of_different_lengths_each_count_where_they_asked():
    judgement = judge("." * 30, runs=["x" * 10, "." * 20])
    assert (judgement.paired.questions, judgement.paired.before) == (20, 0.75)


def test_flips_are_bounded_in_number():
    paired = judge("x" * 190 + "." * 10, runs=[HEALTHY]).paired
    assert (paired.lost, paired.gained, len(paired.flips)) == (190, 10, FLIPS_EACH_WAY + 10)


def test_a_rise_in_truncation_is_the_engines_doing_whatever_the_threshold_says():
    for marks in ("t" * 50 + HEALTHY[50:], "c" * 50 + HEALTHY[50:]):
        judgement = judge(marks, 0.9, [HEALTHY])
        assert outcome(judgement) == ("regressed", "baseline")
        assert "50 of 200 answers were truncated" in judgement.reason


def test_truncation_that_the_baseline_shares_stays_invalid():
    marks = "t" * 50 + HEALTHY[50:]
    assert outcome(judge(marks, 0.9, [marks])) == ("invalid", "threshold")


def test_a_drop_that_is_all_empty_answers_is_invalid():
    assert outcome(judge("e" * 20 + HEALTHY[20:], runs=[HEALTHY])) == ("invalid", "baseline")
    assert outcome(judge("e" + "x" * 19 + HEALTHY[20:], runs=[HEALTHY])) == ("regressed", "baseline")


@pytest.mark.parametrize(("threshold", "gate"), [(None, "inconclusive"), (0.1, "threshold")])
def test_another_protocol_is_named_and_never_compared(threshold, gate):
    judgement = judge("x" * 100 + HEALTHY[100:], threshold, [HEALTHY], protocol=PROTOCOL | {"shots": 3})
    assert (*outcome(judgement), judgement.paired) == ("passed", gate, None)
    assert "shots: 5 -> 3" in judgement.notes[0]


def test_a_baseline_too_small_to_show_any_drop_is_inconclusive():
    assert outcome(judge("xxxx", runs=["...."])) == ("passed", "inconclusive")


@pytest.mark.parametrize(
    ("floors", "accepted", "verdict"),
    [
        (Speculation(min_length=2.5), 150, "passed"),
        (Speculation(min_length=2.5), 149, "regressed"),
        (Speculation(min_length=2.5), 0, "regressed"),
        (Speculation(min_rate=0.6), 150, "regressed"),
        (Speculation(min_length=2.5), None, "invalid"),
        (Speculation(), None, "passed"),
        (None, None, "passed"),
    ],
)
def test_acceptance_fails_only_a_floor_that_is_declared(floors, accepted, verdict):
    counters = Counters(spec_steps=100, spec_drafted=300, spec_accepted=accepted)
    assert judge(HEALTHY, 0.9, speculation=floors, counters=counters).verdict == verdict


def test_acceptance_without_a_floor_is_shown():
    checks = judge(HEALTHY, counters=Counters(spec_steps=10, spec_accepted=20)).checks
    assert [(check.metric, check.gate, check.value) for check in checks] == [("acceptance_length", "none", 3)]
