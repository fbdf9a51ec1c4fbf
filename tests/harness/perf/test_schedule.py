import threading
from contextlib import closing

import pytest

from servegate.gates.perf.validity import bottleneck, failures
from servegate.loadgen.pool import WorkerPool
from servegate.loadgen.prompts import RequestSpec, Target

from support.points import RecordingWatch
from support.raw_server import scripted, token


@pytest.fixture
def pool():
    with closing(WorkerPool(8, 1)) as pool:
        yield pool


def send(pool, server, count, *, watch=None, enough=None, units=8, **how):
    watch = watch or RecordingWatch()
    target = Target(server.url, {}, chat=False, token_ids=True, seed=0, nonce=0)
    specs = [RequestSpec(index, units, 4, units, 0, 0, {"max_tokens": 4}) for index in range(count)]
    pool.load(target, specs, watch, **how)
    return pool.run(watch, "requests", enough=enough)


def hang(exchange):
    exchange.stream([token()], end=False)


def test_requests_go_when_due_though_none_has_been_answered():
    together, due = threading.Barrier(5, timeout=60), [0.2, 0, 0.05, 0.05, 0.1]

    def script(exchange):
        together.wait()
        exchange.stream()

    with scripted(script) as server, closing(WorkerPool(6, 2)) as pool:
        result = send(pool, server, 5, due=due)
    assert (failures(result.rows, 5), result.overloaded) == ([], False)
    assert [row.started - result.rows[1].started for row in result.rows] == pytest.approx(due, abs=1e-6)
    assert all(0 <= row.queued_ms <= row.ttft_ms for row in result.rows)


def test_the_cap_ends_the_batch_in_every_worker():
    with scripted(hang) as server, closing(WorkerPool(4, 2)) as pool:
        result = send(pool, server, 6, due=[0, 0, 0, 0, 0.1, 1000])
    assert result.overloaded
    assert {(row.abandoned, row.error[:9]) for row in result.rows} == {(True, "abandoned")}
    assert len(result.rows) <= 4
    assert failures(result.rows, 6) == []


def test_one_pool_serves_steps_that_end_early(pool):
    def script(exchange):
        exchange.stream() if exchange.number < 3 or answering else hang(exchange)

    answering = False
    with scripted(script) as server:
        first = send(pool, server, 99, concurrency=2, enough=lambda rows: len(server.bodies) == 5)
        answering = True
        second = send(pool, server, 20, concurrency=8)
    assert (len(first.rows), sum(row.abandoned for row in first.rows), first.overloaded) == (5, 2, False)
    assert [(row.error, row.queued_ms) for row in second.rows] == [(None, None)] * 20


def test_a_wait_for_the_next_arrival_is_not_the_engines_silence(pool, monkeypatch):
    monkeypatch.setattr("servegate.loadgen.pool._QUIET_SECONDS", 1000)
    watch, beats = RecordingWatch(), []

    def enough(rows):
        beats.append(watch.beats)
        return watch.beats > beats[0] + 1

    with scripted() as server:
        assert send(pool, server, 1, due=[1000], watch=watch, enough=enough).rows == []


def test_an_overload_from_a_clients_own_arrears_is_the_clients_fault(pool, monkeypatch):
    monkeypatch.setattr("servegate.loadgen.pool._NOTICE_SECONDS", -60)
    with scripted(hang) as server:
        result = send(pool, server, 9, due=range(9))
    assert result.overloaded
    assert all(row.queued_ms > 50_000 for row in result.rows)
    assert "the load client was the bottleneck" in bottleneck(result.rows, result.load_stats)[0][0]


def test_a_rate_gives_up_on_a_server_that_fails_everything():
    with scripted(lambda exchange: exchange.whole(b"no", 500)) as server, closing(WorkerPool(99, 1)) as pool:
        result = send(pool, server, 10_000, due=[number / 200 for number in range(10_000)])
    assert 32 <= len(result.rows) < 10_000


def test_a_body_larger_than_the_sockets_buffer_arrives_whole(pool):
    with scripted() as server:
        (row,) = send(pool, server, 1, units=1_000_000).rows
    assert (row.error, row.input_tokens) == (None, 1_000_000)
