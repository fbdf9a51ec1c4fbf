import random

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from servegate.gates.accuracy.judgement import judge_accuracy
from servegate.gates.accuracy.spec import AccuracyTask
from servegate.gates.accuracy.threshold import should_stop_early
from servegate.record.activity import Counters

from support.measured import accuracy, answers


def stop(marks, threshold, task="gsm8k", **fields):
    """How many answers were taken, and the verdict on them."""
    spec, rows = AccuracyTask(task=task, threshold=threshold, **fields), answers(marks)
    count = next((n for n in range(len(rows)) if should_stop_early(spec, rows[:n], len(rows))), len(rows))
    judgement = judge_accuracy(
        spec,
        accuracy(rows[:count], planned=len(rows)),
        rows[:count],
        name="gsm8k",
        baseline=None,
        speculation=None,
        counters=Counters(),
        shortened=False,
    )
    return count, judgement.verdict


def shuffled(marks, seed=0):
    return "".join(random.Random(seed).sample(marks, len(marks)))


@pytest.mark.parametrize(("mark", "verdict"), [("x", "regressed"), ("t", "invalid"), ("e", "invalid")])
def test_a_plainly_broken_server_is_stopped_soon(mark, verdict):
    count, found = stop(mark * 1319, 0.93, concurrency=64)
    assert (count < 50, found) == (True, verdict)


def test_a_narrow_miss_finishes():
    assert stop(shuffled("." * 742 + "x" * 577), 0.58) == (1319, "regressed")


def test_wrong_answers_that_merely_came_back_first_stop_nothing():
    assert stop("x" * 40 + "." * 360, 0.9, concurrency=256) == (400, "passed")


def test_a_task_that_may_open_with_its_hardest_questions_stops_only_when_out_of_reach():
    assert stop("x" * 100 + "." * 300, 0.7, task="by_subject") == (400, "passed")
    assert stop("x" * 400, 0.7, task="by_subject") == (141, "regressed")


@pytest.mark.parametrize("fields", [{"threshold": None}, {"threshold": 0.9, "early_stop": False}])
def test_nothing_stops_without_a_threshold_or_when_turned_off(fields):
    assert stop("x" * 100, **fields)[0] == 100


@settings(max_examples=30)
@given(st.integers(0, 200), st.integers(0, 200), st.integers(1, 99), st.integers(0, 999))
def test_stopping_never_blames_the_engine_where_the_full_run_would_not(right, cut, threshold, seed):
    marks = shuffled(("." * right + "t" * cut).ljust(200, "x")[:200], seed)
    full, early = stop(marks, threshold / 100, early_stop=False)[1], stop(marks, threshold / 100)[1]
    assert early == full or (full, early) == ("regressed", "invalid")
