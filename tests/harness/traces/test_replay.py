"""The real AgentX against the stand-in. It is installed into the default cache on first use."""

import json
from contextlib import contextmanager
from types import SimpleNamespace
from unittest import mock

import psutil
import pytest

from servegate.catalog.cell import Cell, Model
from servegate.client.endpoint import Endpoint
from servegate.config.options import Options
from servegate.config.site import Site
from servegate.gates.base import Case
from servegate.gates.traces import corpus, tap
from servegate.gates.traces.replay import Replay
from servegate.gates.traces.spec import Traces
from servegate.record.verdict import FaultError, Verdict, fault_error
from servegate.registry import backend_for
from servegate.runtimes.process_tree import process_env
from servegate.serving.supervisor import Supervisor

from support.data import shared_data
from support.standin import serve
from support.supervised import SIGNATURES, quiet
from support.traces import write_traces

TOKENIZER = "HuggingFaceTB/SmolLM2-135M-Instruct"


def cell_of(**fields):
    return Cell(**{"id": "m-c", "model": Model(name="m", repo="m"), "backend": "vllm"} | fields)


def replay_of(folder, traces, cell, *, duration=15, tokenizer=TOKENIZER):
    spec = Traces(traces=str(traces), duration=duration)
    context = SimpleNamespace(options=Options(Site(), seed=42), folder=folder)
    return Replay(spec, Case("traces", "t", 2), cell, context, tokenizer)


@contextmanager
def replaying(folder, traces, *, duration=15, stall=60, key=None, **settings):
    """Gives a function that runs the replay, and its watch."""
    cell = cell_of(timeouts={"stall": stall})
    replay = replay_of(folder, traces, cell, duration=duration)
    replay.prepare(quiet)
    with serve(model="m", api_key=key, **settings) as server:
        endpoint = Endpoint(server.url, "m", api_key=key)
        supervisor = Supervisor(
            cell,
            backend_for(cell),
            endpoint,
            [],
            folder=folder,
            signatures=SIGNATURES,
        )
        try:
            supervisor.await_ready(quiet)
            with supervisor.watch(quiet) as watch:
                yield (lambda: replay.run(supervisor.endpoint, watch)), watch
        finally:
            supervisor.close()
    me = str(psutil.Process().pid)
    assert [process for process in psutil.process_iter() if process_env(process).get(tap.PARENT) == me] == []


@pytest.mark.parametrize(
    ("fields", "message"),
    [({"backend": "transformers"}, "ignore_eos"), ({"args": {"--max-model-len": 512}}, "no trace fits")],
)
def test_a_replay_that_cannot_work_is_refused_before_anything_is_installed(tmp_path, fields, message):
    with pytest.raises(FaultError, match=message):
        replay_of(tmp_path, write_traces(tmp_path / "traces"), cell_of(**fields)).prepare(quiet)


def test_a_corpus_dropped_traces_are_still_known_after_a_crash_in_the_run_that_built_it(tmp_path):
    logs = iter(["weka trace selection: scanned 393, rejected_by_maxctx 0 (...)", "dataset cache HIT"])

    @contextmanager
    def running(_argv, scratch, output, **_):
        output.write_text(next(logs))
        (scratch / tap.EVENTS).write_text('{"event": "sent", "time": 1}\n')
        yield process

    process, watch = mock.Mock(), mock.Mock()
    replay = replay_of(tmp_path, corpus.CORPORA[0], cell_of(), duration=3600, tokenizer=str(tmp_path))
    endpoint = Endpoint("http://127.0.0.1:1", "m", context_length=4096)
    with mock.patch("servegate.gates.traces.replay.AgentX") as tool:
        tool.return_value.configure_mock(cache=tmp_path, running=running)
        replay.prepare(quiet)
    process.exit.return_value = None
    watch.check.side_effect = fault_error(Verdict.CRASHED, "it died")
    with pytest.raises(FaultError, match="it died"):
        replay.run(endpoint, watch)
    process.exit.return_value = mock.Mock(code=0, lost=None)
    perf = replay.run(endpoint, mock.Mock())
    assert (perf.protocol["dropped_traces"], perf.comparable) == (0, True)


@pytest.mark.engines
def test_real_traces_replay_through_think_time_longer_than_the_stall_limit(tmp_path):
    with replaying(tmp_path, shared_data("traces", "weka"), stall=6, key="sk-hush", context=60000) as (
        run,
        _,
    ):
        perf = run()
    assert (perf.problems, perf.comparable, perf.client["dropped_traces"]) == ([], False, 2)
    summary = json.loads((tmp_path / "perf/t-c2/profile_export_aiperf.json").read_text())
    assert perf.requests == summary["request_count"]["avg"]
    # On a busy machine a reply may be read in one piece. AgentX counts that as 0, and we leave it out.
    rows = map(json.loads, (tmp_path / "perf/t-c2/requests.jsonl").read_text().splitlines())
    timed, theirs = sum(row["tpot_ms"] is not None for row in rows), summary["inter_token_latency"]
    assert perf.metrics["mean_tpot_ms"] * timed == pytest.approx(theirs["avg"] * perf.requests)
    assert perf.output_tokens == summary["output_sequence_length"]["sum"]
    assert not any(b"sk-hush" in file.read_bytes() for file in tmp_path.rglob("*") if file.is_file())


@pytest.mark.engines
def test_the_measured_hit_rate_lies_near_the_theoretical_one(tmp_path):
    with replaying(tmp_path, write_traces(tmp_path / "traces")) as (run, watch):
        perf = run()
    counters = watch.activity().counters
    assert (perf.problems, perf.metrics["error_rate"]) == ([], 0)
    assert counters.output_tokens == perf.output_tokens
    assert counters.hit_rate == pytest.approx(perf.metrics["theoretical_hit_rate"], abs=0.1)


@pytest.mark.engines
def test_a_failed_warmup_is_no_pass(tmp_path):
    with replaying(tmp_path, write_traces(tmp_path / "traces"), fault="http_500", fault_after=1) as (run, _):
        assert "warm-up requests failed" in run().problems[0]


@pytest.mark.engines
@pytest.mark.parametrize("stall", [4, 50], ids=["while agentx waits", "after it has given up"])
def test_a_frozen_engine_is_hung(tmp_path, stall):
    traces = write_traces(tmp_path / "traces")
    with (
        replaying(tmp_path, traces, duration=10, stall=stall, fault="freeze", fault_after=28) as (run, _),
        pytest.raises(FaultError) as raised,
    ):
        run()
    assert raised.value.fault.verdict == "hung"


@pytest.mark.engines
def test_a_tokenizer_that_cannot_be_loaded_is_found_before_the_server_starts(tmp_path):
    replay = replay_of(tmp_path, write_traces(tmp_path / "traces"), cell_of(), tokenizer=str(tmp_path))
    with pytest.raises(FaultError, match="cannot load the tokenizer"):
        replay.prepare(quiet)
