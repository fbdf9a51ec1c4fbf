import threading

import pytest

from servegate.gates.base import Case
from servegate.gates.perf import spec
from servegate.gates.perf.arrivals import drain_seconds
from servegate.gates.workloads.gate import _details
from servegate.loadgen.messages import ABANDONED, RequestRow

from support.points import RecordingWatch, run_point, server_problems
from support.project import until
from support.raw_server import scripted
from support.standin import serve

OBJECTIVE = {"ttft_ms": 60_000}


def test_an_overload_ends_early_and_is_no_fault_of_the_measurement(tmp_path, monkeypatch):
    monkeypatch.setattr(spec, "_RATE_STREAMS", 4)
    with serve(ttft_ms=500) as server:
        case = Case("perf", "w", rate=5000)
        perf = run_point(server.url, tmp_path, case=case, rate=[5000], requests=2000, objective=OBJECTIVE)
    assert perf.overload == "the requests in flight reached the limit of 4"
    assert (server_problems(perf), perf.failed_requests) == ([], 0)
    assert perf.abandoned_requests
    assert perf.metrics["attainment"] < 0.5
    assert "median_ttft_ms" not in perf.metrics


def test_a_server_that_works_off_abandoned_requests_has_not_stalled(tmp_path, monkeypatch):
    monkeypatch.setattr(spec, "_RATE_STREAMS", 4)
    watch, excused = RecordingWatch(), threading.Event()

    def ignore_hang_ups(exchange):
        """It has no counters, and is silent until the watchdog has been told to wait."""
        until(lambda: any("queue-draining" in text for text in watch.texts))
        beats = watch.beats
        until(lambda: watch.beats > beats + 2, 10)
        excused.set()
        exchange.stream()

    with scripted(ignore_hang_ups) as server:
        case = Case("perf", "w", rate=5000)
        perf = run_point(server.url, tmp_path, case=case, watch=watch, rate=[5000], requests=2000)
    assert (perf.abandoned_requests, excused.is_set()) == (4, True)


@pytest.mark.parametrize(
    ("answered", "abandoned", "seconds"), [(4, 0, 0), (4, 30, 30), (4, 4096, 3600), (0, 1, 3600)]
)
def test_the_wait_for_abandoned_requests_follows_the_servers_pace_and_ends(answered, abandoned, seconds):
    rows = [RequestRow(started=0, e2e_ms=500 * (at + 1)) for at in range(answered)]
    rows += [RequestRow(started=0, e2e_ms=9e6, error=ABANDONED, abandoned=True)] * abandoned
    assert drain_seconds(rows) == seconds


def test_a_search_in_which_everything_fails_says_why(tmp_path):
    with serve(fault="http_500") as server:
        case, search = Case("perf", "w", search=True), {"concurrency": [1, 2]}
        perf = run_point(server.url, tmp_path, case=case, search=search, objective=OBJECTIVE)
    assert (perf.search.capacity, perf.search.missed_at) == (0, 1)
    assert "HTTP 500" in perf.problems[0]


def test_the_defaults_do_not_grow_with_an_absurd_rate():
    load = spec.FixedLength(input=8, output=8, rate=[100_000])
    assert (load.requests_at(100_000), load.warmup_at(100_000), load.warmup_at(0.5)) == (100_000, 32, 1)


def test_failures_that_are_only_misses_are_explained(tmp_path):
    with serve(fault="http_500", fault_after=4) as server:
        perf = run_point(server.url, tmp_path, streams=1, objective=OBJECTIVE, at_least={"attainment": 0.5})
    assert server_problems(perf) == []
    assert perf.notes[0].startswith("2 of 6 requests failed; the first: HTTP 500")


def test_a_server_that_breaks_in_a_search_is_not_said_to_refuse_token_ids(tmp_path):
    with serve(fault="http_500", fault_after=6) as server:
        case, search = Case("perf", "w", search=True), {"concurrency": [1, 4]}
        perf = run_point(server.url, tmp_path, case=case, search=search, objective=OBJECTIVE, requests=20)
    assert "requests at concurrency 1 failed" in perf.problems[0]
    assert "token ids" not in perf.problems[0]


def test_a_capacity_with_a_limit_is_shown_once():
    figures = {"capacity": 7, "capacity_missed_at": 8}
    assert list(_details(figures)) == ["capacity 7 (8 misses the objective)"]
    assert list(_details(figures | {"capacity_limit": 4})) == ["concurrency 8 misses the objective"]
