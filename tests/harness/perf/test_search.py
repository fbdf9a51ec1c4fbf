from itertools import pairwise
from statistics import fmean, stdev

import pytest

from servegate.gates.perf.arrivals import backlog, due_times, hopeless
from servegate.gates.perf.search import Trial, search
from servegate.gates.workloads.objective import attained, meets
from servegate.gates.workloads.spec import Objective
from servegate.loadgen.messages import RequestRow

OBJECTIVE = Objective(ttft_ms=100, tpot_ms=10)


def row(index=0, ttft=50, **fields):
    return RequestRow(index, ttft + 50, ttft, **{"output_tokens": 11, "index": index} | fields)


def step(streams, slow, full=False):
    trial, rows = Trial(streams, OBJECTIVE, None, full=full), []
    while len(rows) < trial.planned and not trial.enough(rows):
        rows.append(RequestRow(len(rows) // streams, 600, 590 if slow(len(rows)) else 50, index=len(rows)))
    return trial.step(rows)


def find(capacity, low=1, high=512, limits=()):
    return search(low, high, lambda streams, full: step(streams, lambda _: streams > capacity, full), limits)


@pytest.mark.parametrize(
    ("request_", "inside"),
    [
        (row(ttft=100), True),
        (row(ttft=101), False),
        (row(output_tokens=5), False),
        (row(error="HTTP 500"), False),
        (RequestRow(0, 90, 90, output_tokens=11, chunks=1), True),
    ],
)
def test_a_request_must_meet_every_limit(request_, inside):
    assert meets(request_, OBJECTIVE) is inside


def test_a_slow_reply_in_one_piece_does_not_slip_past_tpot():
    assert not meets(RequestRow(0, 900, 900, output_tokens=11, chunks=1), Objective(tpot_ms=10))


def test_a_request_that_never_ended_is_a_miss():
    found = attained([row(), row(), row(error="gone")], OBJECTIVE, asked=4, window=2)
    assert found == {"attainment": 0.5, "goodput_s": 1}


@pytest.mark.parametrize("capacity", [1, 2, 7, 23, 48, 300, 511])
def test_the_bracket_holds_the_capacity(capacity):
    found = find(capacity)
    assert found.capacity <= capacity < found.missed_at <= max(found.capacity + 1, 1.04 * found.capacity)
    assert [each for each in found.steps if each.concurrency == found.capacity][-1].full


@pytest.mark.parametrize(("capacity", "bracket"), [(3, (0, 4)), (4, (4, 5)), (64, (64, None))])
def test_the_ends_of_the_range(capacity, bracket):
    found = find(capacity, 4, 64)
    assert (found.capacity, found.missed_at) == bracket


def test_a_floor_is_never_missed_for_lack_of_resolution():
    assert [find(floor, limits=[floor]).capacity for floor in range(200, 208)] == list(range(200, 208))


def test_one_stall_hides_no_capacity():
    stalls = iter([True])

    def run(streams, full):
        stalled = next(stalls, False)
        return step(streams, lambda _: stalled or streams > 100, full)

    assert search(1, 512, run).capacity >= 97


def test_plain_steps_are_short_and_the_first_burst_is_not_counted():
    passed, failed = step(32, lambda index: index < 32), step(32, lambda _: True)
    assert (passed.passed, failed.passed) == (True, False)
    assert max(passed.sent, failed.sent) <= 64


def test_fast_replies_alone_do_not_pass_a_step():
    rows = [row(index, ttft=1) for index in range(80) if index != 17]
    assert not Trial(8, OBJECTIVE, None, full=False).enough(rows)


@pytest.mark.parametrize(("burstiness", "scatter"), [(1, 1), (0.25, 2), (100, 0.1)])
def test_arrivals_keep_the_rate_and_follow_the_seed(burstiness, scatter):
    due = due_times(4, burstiness, 5000, seed=1)
    gaps = [later - earlier for earlier, later in pairwise(due)]
    assert fmean(gaps) == pytest.approx(0.25)
    assert stdev(gaps) == pytest.approx(0.25 * scatter, rel=0.1)
    assert due == due_times(4, burstiness, 5000, seed=1) != due_times(4, burstiness, 5000, seed=2)


def queue(load, seed, burstiness=1, count=200):
    """One request a second, at a server that takes `load` seconds for each."""
    free, rows = 0, []
    for due in due_times(1, burstiness, count, seed):
        free = max(free, due) + load
        rows.append(RequestRow(due, 1000 * (free - due), 1000 * (free - due)))
    return rows


@pytest.mark.parametrize("burstiness", [1, 0.25])
def test_a_busy_queue_is_no_overload_and_a_growing_one_is(burstiness):
    assert not any(backlog(queue(0.95, seed, burstiness), 1, burstiness) for seed in range(100))
    assert all(hopeless(queue(2.5, seed, burstiness), 1, burstiness) for seed in range(100))


def test_a_stray_miss_below_a_stall_hides_no_capacity():
    stalls = iter([True])

    def run(streams, full):
        stalled = next(stalls, False)
        return step(streams, lambda index: stalled or streams > 100 or index == streams + 1, full)

    assert search(1, 512, run).capacity >= 97


def test_a_few_misses_do_not_cost_a_full_step():
    found = step(50, lambda index: index % 50 == 10)
    assert (found.passed, found.full) == (True, False)


def test_the_step_that_closes_the_bracket_is_run_once():
    assert [each.full for each in find(48, 32, 48).steps] == [True]


def test_a_failure_far_worse_than_the_step_below_is_checked():
    flukes = {53}

    def run(streams, full):
        fluke = streams in flukes and not flukes.clear()
        return step(streams, lambda index: fluke or streams > 60 or index % 100 == 99, full)

    assert search(44, 64, run).capacity >= 58
    assert not flukes
