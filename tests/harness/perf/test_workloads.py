import json
import math

import pytest

from servegate.client.endpoint import Dialect
from servegate.gates.perf.calibration import calibrate
from servegate.record.verdict import FaultError, Verdict

from support.points import RecordingWatch, run_point, server_problems
from support.raw_server import scripted
from support.standin import serve

TRANSFORMERS = Dialect(
    token_ids=False, exact_length=lambda n: {"generation_config": json.dumps({"min_new_tokens": n})}
)


@pytest.mark.parametrize("api", ["completions", "chat"])
@pytest.mark.parametrize(
    ("engine", "dialect"),
    [("vllm", Dialect()), ("atom", Dialect(token_ids=False)), ("transformers", TRANSFORMERS)],
)
def test_lengths_are_exact_in_every_dialect(tmp_path, engine, dialect, api):
    with serve(engine) as server:
        perf = run_point(server.url, tmp_path, dialect=dialect, api=api, input=200, output=8)
    assert server_problems(perf) == []
    assert (perf.requests, perf.input_tokens, perf.output_tokens) == (6, 1200, 48)


def test_token_ids_without_warmup_send_the_requests_and_nothing_else(tmp_path):
    with scripted() as server:
        perf = run_point(server.url, tmp_path, dialect=Dialect(unsupported=frozenset({"stream_options"})))
    assert len(server.bodies) == 6
    for body in server.bodies:
        prompt = body.pop("prompt")
        assert len(prompt) == 64
        assert all(1000 <= id_ < 30_000 for id_ in prompt)
        assert body == {
            "model": "stand-in",
            "stream": True,
            "temperature": 0,
            "max_tokens": 4,
            "ignore_eos": True,
        }
    assert perf.requests_file == "perf/short-c2/requests.jsonl"
    rows = [json.loads(line) for line in (tmp_path / perf.requests_file).read_text().splitlines()]
    assert [(row["index"], row["output_tokens"], row["error"]) for row in rows] == [
        (n, 4, None) for n in range(6)
    ]


def test_only_the_measured_requests_are_inside_the_window(tmp_path):
    watch, inside = RecordingWatch(), []

    def script(exchange):
        inside.append(watch.inside)
        exchange.stream()

    with scripted(script) as server:
        perf = run_point(server.url, tmp_path, watch=watch, prompts="text", warmup=None, requests=None)
    assert perf.requests == 20
    assert inside == [False] * (len(inside) - 20) + [True] * 20
    assert "2/2 warm-up requests" in watch.texts
    assert watch.texts[-1] == "20/20 requests"


@pytest.mark.parametrize("prompts", ["token_ids", "text"])
def test_a_seed_repeats_the_lengths_and_never_a_prefix(tmp_path, prompts):
    ranges = {"input": {"min": 40, "max": 90}, "output": {"min": 2, "max": 9}}
    with scripted() as server:
        runs = [run_point(server.url, tmp_path, prompts=prompts, warmup=3, **ranges) for _ in range(2)]
    assert server_problems(runs[0]) == []
    assert (runs[0].input_tokens, runs[0].output_tokens) == (runs[1].input_tokens, runs[1].output_tokens)
    units = [body["prompt"].split() if prompts == "text" else body["prompt"] for body in server.bodies]
    assert len({tuple(each[:6]) for each in units}) == len(units)
    lengths = {len(each) for each in units[-6:]}
    assert len(lengths) > 1
    assert lengths <= set(range(40, 91))


def test_a_shared_prefix_is_shared_within_a_point_only(tmp_path):
    with scripted() as server:
        for _ in range(2):
            assert server_problems(run_point(server.url, tmp_path, shared_prefix=40, warmup=1)) == []
    prompts = [tuple(body["prompt"]) for body in server.bodies]
    assert len({prompt[:40] for prompt in prompts}) == len({prompt[:4] for prompt in prompts}) == 2
    assert len({prompt[40:44] for prompt in prompts}) == 14


@pytest.mark.parametrize(("slope", "offset"), [(1, 0), (1, 31), (1.25, 3), (2, 0), (5, 40)])
@pytest.mark.parametrize("length", [64, 8192])
def test_calibration_finds_slope_and_offset_in_a_few_probes(slope, offset, length):
    probes = []

    def count(words):
        probes.append(math.floor(words * slope) + offset)
        return probes[-1]

    scale = calibrate(count, length, length)
    assert len(probes) <= 5
    assert abs(count(scale.units(length)) - length) < slope


@pytest.mark.parametrize(
    ("count", "verdict"), [(lambda words: 7, Verdict.INVALID), (lambda words: words + 30, Verdict.CONFIG)]
)
def test_a_length_that_cannot_be_set_is_refused(count, verdict):
    with pytest.raises(FaultError) as caught:
        calibrate(count, 20, 20)
    assert caught.value.fault.verdict is verdict


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"prompts": "token_ids", "dialect": Dialect(token_ids=False)}, "takes only text"),
        ({"context": 67}, "68 tokens"),
        ({"api_key": "a\r\nb"}, "line break"),
    ],
)
def test_an_impossible_point_is_config_and_sends_nothing(tmp_path, settings, cause):
    with scripted() as server, pytest.raises(FaultError, match=cause) as caught:
        run_point(server.url, tmp_path, **settings)
    assert (caught.value.fault.verdict, server.bodies) == (Verdict.CONFIG, [])


def test_wrong_lengths_say_what_was_asked_and_got(tmp_path):
    with scripted(lambda exchange: exchange.stream(exchange.events(65, 2))) as server:
        inputs, outputs = server_problems(run_point(server.url, tmp_path))
    assert "input length: asked for 64 tokens, got 65" in inputs
    assert "output length: asked for 4 tokens, got 2" in outputs


def test_too_few_requests_for_the_concurrency_is_a_problem(tmp_path):
    with scripted() as server:
        perf = run_point(server.url, tmp_path, streams=8, requests=3)
    assert server_problems(perf) == ["concurrency 8 cannot be reached with 3 requests: raise `requests`"]
    assert perf.client["peak_concurrency"] <= 3


def test_the_protocol_is_the_one_that_stored_baselines_hold(tmp_path):
    with serve() as server:
        perf = run_point(server.url, tmp_path, input={"min": 32, "max": 64})
    assert perf.protocol == {
        "client": "servegate-1",
        "api": "completions",
        "prompts": "token_ids",
        "input": {"min": 32, "max": 64},
        "output": 4,
        "shared_prefix": 0,
        "requests": 6,
        "warmup": 0,
    }
