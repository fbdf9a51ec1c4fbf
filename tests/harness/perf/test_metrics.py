import pytest

from servegate.gates.workloads.metrics import metrics, peak_concurrency
from servegate.gates.workloads.spec import METRICS
from servegate.loadgen.messages import RequestRow

ROWS = [
    RequestRow(
        started=10, ttft_ms=100, e2e_ms=1100, input_tokens=50, output_tokens=101, chunks=26, connect_ms=2
    ),
    RequestRow(started=11, ttft_ms=300, e2e_ms=3000, input_tokens=58, output_tokens=91),
]


def test_metrics_follow_their_definitions():
    found = metrics(ROWS, gpus=8, gaps_ms=[10, 20, 60])
    expected = {
        "mean_ttft_ms": 200,
        "p90_ttft_ms": 280,
        "mean_tpot_ms": 20,
        "user_tok_s": 50,
        "median_itl_ms": 20,
        "mean_itl_ms": 30,
        "median_e2e_ms": 2050,
        "output_tok_s": 48,
        "total_tok_s": 75,
        "output_tok_s_gpu": 6,
        "request_s": 0.5,
        "mean_connect_ms": 2,
        "error_rate": 0,
    }
    assert {name: found[name] for name in expected} == pytest.approx(expected)
    assert set(METRICS) - set(found) == {
        "theoretical_hit_rate",
        "hit_rate",
        "joules_per_token",
        "attainment",
        "goodput_s",
        "capacity",
    }
    assert set(found) <= set(METRICS)


def test_a_failure_improves_nothing():
    found = metrics([*ROWS, RequestRow(started=6, ttft_ms=1, e2e_ms=1, output_tokens=99, error="no")], gpus=0)
    assert (found["mean_ttft_ms"], found["output_tok_s"]) == (200, 24)


def test_what_is_unknown_is_absent():
    assert metrics([], gpus=1) == {}
    assert metrics([RequestRow(started=0, e2e_ms=5, error="no")], gpus=1) == {"error_rate": 1}
    one_token = RequestRow(started=0, ttft_ms=5, e2e_ms=6, output_tokens=1)
    one_chunk = RequestRow(started=0, ttft_ms=5, e2e_ms=6, output_tokens=9, chunks=1)
    found = metrics([one_token, one_chunk], gpus=0)
    assert not [name for name in found if any(part in name for part in ("tpot", "itl", "user", "gpu"))]


def test_requests_that_follow_each_other_are_not_concurrent():
    assert peak_concurrency([RequestRow(started=0, e2e_ms=1000), RequestRow(started=1, e2e_ms=1000)]) == 1
    assert peak_concurrency(ROWS) == 2
