"""When a condition counts as worse than its control."""

import random

import pytest
from scipy.stats import fisher_exact

from servegate.gates.probes.ladder import Condition, Grade, Ladder, Trial, chance
from servegate.gates.probes.plan import requests_at


def condition(label, size, wrong):
    """`wrong` says of each question in turn whether it is missed."""
    return Condition(
        label, lambda: [Trial(Grade.WRONG if wrong() else Grade.RIGHT, {}, "") for _ in range(size)], 8
    )


def reds(control_share, share, runs, size=5):
    luck, count = random.Random(0), 0
    for _ in range(runs):
        ladder, control = Ladder(), condition("control", 16, lambda: luck.random() < control_share)
        count += ladder.holds(control) and ladder.fails(
            condition("rung", size, lambda: luck.random() < share), control
        )
    return count / runs


@pytest.mark.parametrize(("own", "control"), [((5, 5), (0, 16)), ((3, 40), (2, 128)), ((0, 5), (3, 16))])
def test_the_chance_is_fishers(own, control):
    table = [[wrong, asked - wrong] for wrong, asked in (own, control)]
    assert chance(own, control) == pytest.approx(fisher_exact(table, alternative="greater").pvalue)


@pytest.mark.parametrize("share", [0.02, 0.15])
def test_a_model_that_slips_at_random_is_hardly_ever_red(share):
    assert reds(share, share, 4000) <= 0.001


def test_a_fault_that_spoils_half_of_the_replies_is_caught():
    assert reds(0.02, 0.5, 300) > 0.9


def test_8_percent_wrong_is_caught_among_the_many_answers_of_a_high_concurrency():
    assert reds(0, 0.08, 100, requests_at(256)) > 0.9


@pytest.mark.parametrize(("in_control", "in_rung", "red"), [(0, 1, False), (0, 2, True), (1, 2, False)])
def test_two_corrupt_replies_are_red_where_the_control_has_none(in_control, in_rung, red):
    def with_corrupt(label, count):
        grades = iter([Grade.CORRUPT, *[Grade.RIGHT] * 39] * count)
        return Condition(label, lambda: [Trial(next(grades, Grade.RIGHT), {}, "") for _ in range(16)], 8)

    ladder, control = Ladder(), with_corrupt("control", in_control)
    assert ladder.holds(control)
    assert ladder.fails(with_corrupt("rung", in_rung), control) is red


@pytest.mark.parametrize(("spare", "red"), [(0, False), (8, True)])
def test_spare_batches_find_a_second_corrupt_reply(spare, red):
    grades = iter([Grade.CORRUPT, *[Grade.RIGHT] * 39] * 2)
    rung = Condition("rung", lambda: [Trial(next(grades), {}, "") for _ in range(4)], 4, spare=spare)
    ladder, control = Ladder(), condition("control", 16, lambda: False)
    assert ladder.holds(control)
    assert ladder.fails(rung, control) is red


def test_a_server_that_the_condition_broke_does_not_excuse_it():
    answers = iter([False] * 18)
    control, rung = (
        condition(label, size, lambda: next(answers, True)) for label, size in (("a", 16), ("b", 5))
    )
    ladder = Ladder()
    assert ladder.holds(control)
    assert ladder.fails(rung, control)
    assert str(control.step()) == "a 16/16"
