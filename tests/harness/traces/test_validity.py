"""On model-written records in AgentX's format."""

import json
from pathlib import Path

import pytest

from servegate.client.endpoint import Endpoint
from servegate.gates.traces import agentx, validity
from servegate.gates.traces.records import Tally, Traffic, read_records

BEGAN = 1000


def record(second, phase="profiling", error=None, **figures):
    figures = {
        "request_latency": 500,
        "time_to_first_token": 100,
        "input_sequence_length": 2000,
        "output_sequence_length": 5,
        "inter_chunk_latency": [100, 100, 100, 100],
    } | figures
    start = (BEGAN + second) * 10**9
    return {
        "metadata": {"benchmark_phase": phase, "request_start_ns": start, "request_end_ns": start + 10**8},
        "metrics": {} if error else {name: {"value": value, "unit": ""} for name, value in figures.items()},
        "error": error and {"code": 500, "message": error},
    }


@pytest.fixture
def judge(tmp_path):
    def judge(lines, *, summary=None, warmup=None, tokens=0, **profiled):
        (tmp_path / "profile_export.jsonl").write_text("".join(f"{json.dumps(line)}\n" for line in lines))
        (tmp_path / "profile_export_aiperf.json").write_text(json.dumps(summary or {}))
        tally = Tally(**{"sent": len(lines), "done": len(lines)} | profiled)
        traffic = Traffic(warmup or Tally(), tally, True, BEGAN, BEGAN + 100, BEGAN + tokens)
        return "; ".join(validity.problems(read_records(tmp_path), traffic, 100))

    return judge


def steady(until=100):
    return [record(second) for second in range(until)]


def test_only_profiled_requests_become_rows(tmp_path, judge):
    summary = {"theoretical_prefix_cache_hit": {"avg": 87.5}}
    judge([record(-5, "warmup"), record(1), record(2, error="boom")], summary=summary)
    records = read_records(tmp_path)
    assert [(row.tpot_ms, row.error) for row in records.rows] == [(100, None), (None, "500: boom")]
    assert (records.theoretical_hit_rate, len(records.gaps_ms)) == (0.875, 4)


def test_a_trace_that_plays_again_is_noted_beside_the_hit_rates(tmp_path, judge):
    def notes(*plays):
        lines = [record(1, phase) for phase, _, _ in plays]
        for line, (_, trace, play) in zip(lines, plays, strict=True):
            line["metadata"] |= {"conversation_id": trace, "x_correlation_id": play}
        judge(lines)
        return "".join(validity.notes(read_records(tmp_path), Traffic()))

    assert notes(("warmup", "a", "1"), ("profiling", "a", "1"), ("profiling", "b", "2")) == ""
    assert "1 of the traces played more than once" in notes(("warmup", "a", "1"), ("profiling", "a", "2"))


def test_up_to_a_tenth_of_the_requests_may_fail(judge):
    assert judge(steady(90) + [record(50, error="boom")] * 10) == ""
    assert "12 of 112 requests failed" in judge(steady() + [record(50, error="boom")] * 12)


def test_a_failed_warmup_is_a_problem(judge):
    assert "warm-up requests failed; the first: 500: x" in judge([], warmup=Tally(2, 1, 1, 0, "500: x"))


def test_overflows_count_though_agentx_drops_their_records(judge):
    assert "2 of 102 requests overflowed" in judge(steady(), sent=102, overflows=2)


def test_replies_that_dry_up_are_told_from_think_time_and_from_a_long_answer(judge):
    assert "stopped replying 60 s into" in judge(steady(60), sent=62, tokens=60)
    assert "stopped replying" in judge([*steady(60), record(80, error="boom")])
    assert judge(steady(60)) == ""
    assert judge(steady(60), sent=61, tokens=120) == ""


def test_no_reply_is_no_measurement(judge):
    assert "no request finished" in judge([])


def test_replies_cut_short_or_without_usage_are_problems(judge):
    assert "ignore_eos" in judge([record(99, osl_mismatch_diff_pct=-50)])
    assert "usage" in judge([record(99, output_sequence_length=None)])


def test_damaged_records_and_agentx_own_objections_are_problems(judge):
    summary = {"metadata": {"submission_invalid_reasons": ["unsafe_override", "run_cancelled"]}}
    assert judge([*steady(), {"metadata": {}}], summary=summary) == (
        "1 of AgentX's records cannot be read; AgentX calls the run invalid: run_cancelled"
    )


def test_the_server_owes_a_reply_only_while_a_request_is_out(tmp_path):
    traffic, events = Traffic(), tmp_path / "events.jsonl"

    def after(text):
        with events.open("a") as file:
            file.write(text)
        return traffic.follow(events), traffic.waiting

    assert after('{"event": "sent", "time": 1}\n{"event": "tok') == (False, True)
    assert after('ens", "time": 2}\n') == (True, True)
    assert after('{"event": "done", "time": 3}\n') == (True, False)


def test_only_a_short_or_local_run_overrides_the_scenario():
    def argv(traces, duration):
        endpoint = Endpoint("http://127.0.0.1:1", "m", api_key="sk-hush", context_length=4096)
        return agentx.arguments(endpoint, traces, benchmark_duration=duration, concurrency=8, random_seed=42)

    official = argv("corpus", 3600)
    assert {"--public-dataset=corpus", "--max-context-length=4096"} <= set(official)
    assert "--unsafe-override" not in official
    assert "sk-hush" not in " ".join(official)
    assert "--unsafe-override" in argv("corpus", 60)
    assert "--unsafe-override" in argv(Path("mine"), 3600)
