import pytest

from servegate.gates.perf.validity import bottleneck
from servegate.loadgen import worker
from servegate.loadgen.messages import ClientLoadStats, RequestRow


def judge(monkeypatch, *, ttft, e2e, requests, stalls, cpu=0.1):
    """Play requests one after another on a fake clock. `stalls` maps a tick's number to its lateness."""
    now = 0.0
    monkeypatch.setattr(worker, "monotonic", lambda: now)
    monkeypatch.setattr(worker, "process_time", lambda: now * cpu)
    meter, ticks = worker.LoopLag(), 0

    def wait(seconds):
        nonlocal now, ticks
        until = now + seconds
        while now < until:
            ticks += 1
            now += worker.TICK + stalls(ticks)
            meter.tick(now)
        return meter.timing_error(now) * 1000

    rows = []
    for _ in range(requests):
        row = RequestRow(started=now, e2e_ms=0)
        row.ttft_doubt_ms, row.ttft_ms = wait(ttft), (now - row.started) * 1000
        row.e2e_doubt_ms, row.e2e_ms = wait(e2e - ttft), (now - row.started) * 1000
        rows.append(row)
    return bottleneck(rows, [meter.load_stats()])


def test_a_punctual_client_has_nothing_to_say(monkeypatch):
    assert judge(monkeypatch, ttft=0.05, e2e=1, requests=4, stalls=lambda tick: 0) == ([], [])


def test_hiccups_in_a_small_quick_point_are_only_noted(monkeypatch):
    hiccups = {1: 0.08, 3: 0.15, 9: 0.03}
    problems, notes = judge(monkeypatch, ttft=0.001, e2e=0.02, requests=4, stalls=lambda n: hiccups.get(n, 0))
    assert problems == []
    assert "briefly held up" in notes[0]


def test_steady_jitter_beside_a_quick_server_is_no_problem(monkeypatch):
    assert judge(monkeypatch, ttft=0.002, e2e=0.05, requests=200, stalls=lambda tick: 0.004)[0] == []


def test_lag_that_is_small_beside_a_slow_engine_is_no_problem(monkeypatch):
    assert judge(monkeypatch, ttft=0.6, e2e=4, requests=8, stalls=lambda tick: 0.02) == ([], [])


def test_one_pause_in_a_long_point_is_no_problem(monkeypatch):
    assert judge(monkeypatch, ttft=0.5, e2e=9, requests=9, stalls=lambda tick: float(tick == 500))[0] == []


@pytest.mark.parametrize(
    ("stalls", "cpu", "why"),
    [
        (lambda tick: 0.008, 1.0, "100% of a core"),
        (lambda tick: 0.04, 0.2, "ran late"),
        (lambda tick: float(tick == 50), 0.1, "stood still for 1.0 s"),
    ],
)
def test_a_saturated_starved_or_stopped_client_is_a_problem(monkeypatch, stalls, cpu, why):
    (problem,), _ = judge(monkeypatch, ttft=0.05, e2e=2, requests=4, stalls=stalls, cpu=cpu)
    assert why in problem


@pytest.mark.parametrize("stamps", [True, False])
def test_a_client_without_the_kernels_stamps_says_so(stamps):
    stats = ClientLoadStats(1, 0.1, 0, 0, 0, 0, kernel_stamps=stamps)
    problems, notes = bottleneck([RequestRow(started=0, e2e_ms=100, ttft_ms=10)], [stats])
    assert (problems, ["no receive timestamps" in note for note in notes]) == ([], [] if stamps else [True])


@pytest.mark.parametrize(("doubt", "invalid"), [(20, True), (0, False)])
def test_late_sends_are_a_problem_unless_the_server_was_slow_to_connect(doubt, invalid):
    rows = [RequestRow(started=0, e2e_ms=900, ttft_ms=70, queued_ms=20, ttft_doubt_ms=doubt)] * 9
    problems, _ = bottleneck(rows, [ClientLoadStats(5, 0.3, 4, 9, 0, 0)])
    assert ["20 ms late" in problem for problem in problems] == [True] * invalid
