from servegate.gates.base import Case
from servegate.gates.perf import spec

from support.points import run_point, server_problems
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


def test_a_search_in_which_everything_fails_says_why(tmp_path):
    with serve(fault="http_500") as server:
        case, search = Case("perf", "w", search=True), {"concurrency": [1, 2]}
        perf = run_point(server.url, tmp_path, case=case, search=search, objective=OBJECTIVE)
    assert (perf.search.capacity, perf.search.missed_at) == (0, 1)
    assert "HTTP 500" in perf.problems[0]
