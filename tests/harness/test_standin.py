"""The stand-in is as strict and as odd as the engines, or the tests that lean on it prove nothing."""

import json
import os
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import requests
from prometheus_client.parser import text_string_to_metric_families

from support.data import shared_data
from support.standin import engine_env, free_port, read_lines, serve

SUM = "Question: What is 17 + 25? Answer:"
TIER_FLAGS = {
    "vllm": ["--kv_offloading_backend", "native", "--kv_offloading_size", "8"],
    "sglang": ["--enable-metrics", "--enable-hierarchical-cache"],
    "atom": ["--kv-transfer-config", '{"kv_connector": "lmcache_offload"}'],
}
HOST_HITS = {
    "vllm": ("vllm:external_prefix_cache_hits_total", {}),
    "sglang": ("sglang:cached_tokens_total", {"cache_source": "host"}),
    "atom": ("atom:lmcache_loaded_tokens_total", {}),
}


def post(server, timeout=60, **body):
    route = "chat/completions" if "messages" in body else "completions"
    return requests.post(f"{server.url}/v1/{route}", json={"model": server.model, **body}, timeout=timeout)


def stream(server, **body):
    frames = [frame.removeprefix("data: ") for frame in post(server, stream=True, **body).text.split("\n\n")]
    return [frame if frame == "[DONE]" else json.loads(frame) for frame in frames if frame]


def get(server, route):
    return requests.get(server.url + route, timeout=60)


def metric(server, name, labels=None):
    families = text_string_to_metric_families(get(server, "/metrics").text)
    samples = [sample for family in families for sample in family.samples if sample.name == name]
    (value,) = [sample.value for sample in samples if (labels or {}).items() <= sample.labels.items()]
    return value


def user(text):
    return [{"role": "user", "content": text}]


@pytest.mark.parametrize(
    ("command", "status", "message"),
    [
        ("vllm serve . --max-num-seq 4", 2, "error: unrecognized arguments: --max-num-seq"),
        ("vllm serve . --compilation-config {mode:3}", 2, "--compilation-config"),
        ("vllm serve no/weights", 1, "no/weights is not a local folder"),
        ("sglang serve --model-path . --kv-cache-dtype fp8", 2, "invalid choice: 'fp8'"),
        ("python3 -m sglang.launch_server --model-path . --tp 8", 2, "unrecognized arguments: --tp 8"),
        ("python -m atom.entrypoints.openai_server --model . --method dspark --draft-model x", 1, "x is not"),
        ("python -m atom.entrypoints.openai_server --served-model-name m", 2, "unrecognized arguments"),
        ("python -m atom.entrypoints.openai_server --enable-prefix-caching", 2, "unrecognized arguments"),
    ],
)
def test_a_bad_command_is_refused_as_the_engine_would(command, status, message):
    done = subprocess.run(command.split(), env=engine_env(), capture_output=True, text=True, timeout=60)
    assert done.returncode == status
    assert message in done.stderr


def test_vllm_opens_with_a_role_and_sends_usage_only_on_request():
    with serve(argv=["--reasoning-parser", "kimi_k3"]) as server:
        *events, done = stream(server, messages=user("What is 50 - 8?"))
        assert post(server, prompt=[11, 12, 13]).json()["usage"]["prompt_tokens"] == 3
        assert server.requests()[1]["prompt"] == [11, 12, 13]
    deltas = [event["choices"][0]["delta"] for event in events]
    assert deltas[0] == {"role": "assistant", "content": ""}
    assert "reasoning" in deltas[1]
    assert "".join(delta.get("content", "") for delta in deltas) == "42"
    assert done == "[DONE]"
    assert not any("usage" in event for event in events)


def test_atom_has_raw_finish_reasons_and_lacks_the_newer_routes():
    with serve("atom") as server:
        *events, usage, _ = stream(server, prompt="Hello", max_tokens=40, ignore_eos=True)
        assert post(server, prompt=[11, 12]).status_code == 422
        assert get(server, "/metrics").status_code == 404
    assert [event["choices"][0]["finish_reason"] for event in events[-2:]] == ["max_tokens", "stop"]
    assert usage["usage"]["completion_tokens"] == 40


def test_atom_matches_a_stop_string_by_its_tokens_and_streams_it():
    def text(events):
        return "".join(event["choices"][0]["text"] for event in events[:-2])

    with serve("atom") as server:
        free = text(stream(server, prompt="Hello"))
        word = free.split()[0]
        assert text(stream(server, prompt="Hello", stop=[word])) == free
        assert text(stream(server, prompt="Hello", stop=[f" {word}"])) == f" {word}"
        assert post(server, prompt="Hello", stop=[word]).json()["choices"][0]["text"] == " "


def test_atoms_chat_holds_its_text_back_and_goes_silent_at_kimis_markers():
    def chunks(server):
        events = stream(server, messages=user("Hello"), max_tokens=100, ignore_eos=True)[1:-3]
        return [event["choices"][0]["delta"]["content"] for event in events]

    with serve("atom") as plain, serve("atom", "kimi") as kimi:
        assert len(chunks(plain)[0]) > 100
        (whole,) = chunks(kimi)
    assert whole.startswith("Let me think.<|close|>think<|sep|>")


def test_transformers_rejects_unknown_fields_and_never_says_done():
    with serve("transformers") as server:
        assert post(server, prompt="Hello", ignore_eos=True).status_code == 422
        last = stream(server, prompt="Hello", max_tokens=40, generation_config='{"min_new_tokens": 40}')[-1]
    assert (last["model"], last["usage"]["completion_tokens"]) == ("stand-in@main", 40)


def test_sglang_lists_its_model_before_it_is_healthy():
    with serve("sglang", fault="never_ready") as server:
        for _ in range(1200):
            try:
                assert get(server, "/v1/models").status_code == 200
                break
            except requests.ConnectionError:
                time.sleep(0.05)
        assert get(server, "/health").status_code == 503


def test_recorded_answers_come_back_whole_within_the_stock_budget():
    path = shared_data("gsm8k", "answers_175b_verification.jsonl")
    row = max(read_lines(path), key=lambda row: len(row["solution"]))
    prompt = f"Question: What is 1 + 1?\nAnswer: 2\n\nQuestion: {row['question']}\nAnswer:"
    with serve(answers=path) as server:
        whole = post(server, prompt=prompt, max_tokens=256, stop=["Question:"]).json()
        cut = post(server, messages=user(prompt), max_tokens=8).json()
    assert whole["choices"][0]["text"].strip() == row["solution"]
    assert whole["usage"]["completion_tokens"] < 256
    assert cut["choices"][0]["finish_reason"] == "length"


@pytest.mark.parametrize(("dialect", "tier"), [("vllm", ""), ("sglang", ""), ("atom", ""), ("vllm", "off")])
def test_a_prompt_pushed_out_of_the_gpu_hits_the_host_tier_unless_that_is_off(dialect, tier):
    with serve(dialect, argv=TIER_FLAGS[dialect], pool=256, metrics=1, tier=tier) as server:
        for word in (" red", " red", " blue"):
            post(server, prompt=word * 300)
        post(server, prompt=" red" * 200)
        assert metric(server, *HOST_HITS[dialect]) == (0 if tier else 32 + 192)


def test_speculative_counters_give_the_set_acceptance_length():
    flags = ["--speculative-config", '{"method": "mtp", "num_speculative_tokens": 3}']
    with serve(argv=flags, accept=2.5) as server:
        post(server, prompt="Hello", max_tokens=101, ignore_eos=True)
        accepted = metric(server, "vllm:spec_decode_num_accepted_tokens_total")
        assert 1 + accepted / metric(server, "vllm:spec_decode_num_drafts_total") == 2.5


def test_128_streams_each_get_all_their_tokens():
    with serve(itl_ms=5) as server, ThreadPoolExecutor(128) as pool:
        lengths = pool.map(
            lambda n: len(stream(server, prompt=[n], max_tokens=20, ignore_eos=True)), range(128)
        )
        assert set(lengths) == {21}


def test_a_frozen_server_stays_healthy():
    with serve(fault="freeze", fault_after=1) as server:
        assert post(server, prompt=SUM).json()["choices"][0]["text"] == " 42"
        with pytest.raises(requests.Timeout):
            post(server, prompt=SUM, timeout=0.3)
        assert get(server, "/health").status_code == 200


def test_an_error_event_comes_under_http_200():
    with serve(fault="error_event") as server:
        *_, error, done = stream(server, prompt="Hello")
    assert (error["error"]["code"], done) == (500, "[DONE]")


def test_a_fault_can_strike_the_first_start_alone(tmp_path):
    starts = tmp_path / "starts"
    settings = {"fault": "flood", "flood_mb": 0.1, "fault_line": "boom", "fault_once": tmp_path / "once"}
    with serve(starts=starts, **settings) as server:
        with pytest.raises(requests.ConnectionError):
            post(server, prompt=SUM)
        assert server.process.wait(60) == 1
        assert b"\xff\xfe" in server.log.read_bytes()
        assert server.log.read_bytes().endswith(b"boom\n")
    with serve(starts=starts, **settings) as server:
        assert post(server, prompt=SUM).ok
    assert [line["event"] for line in read_lines(starts)] == ["start", "stop", "start"]


def test_a_tool_is_called_where_a_parser_is_set():
    schema = {"properties": {"city": {"type": "string"}}}
    tools = [{"type": "function", "function": {"name": "weather", "parameters": schema}}]
    with serve("sglang", argv=["--tool-call-parser", "kimi_k3"]) as server:
        (choice,) = post(server, messages=user("Is it raining?"), tools=tools).json()["choices"]
    assert choice["finish_reason"] == "tool_calls"
    assert choice["message"]["tool_calls"][0]["function"] == {
        "name": "weather",
        "arguments": '{"city": "Paris"}',
    }


def test_the_profiler_writes_a_trace(tmp_path):
    with serve("atom", argv=["--torch-profiler-dir", tmp_path]) as server:
        requests.post(f"{server.url}/start_profile", timeout=60)
        traces = requests.post(f"{server.url}/stop_profile", timeout=60).json()["traces"]
    assert [trace["trace_dir"] for trace in traces] == [
        str(file.parent) for file in tmp_path.glob("rank_0/*.gz")
    ]


def test_the_lmcache_sidecar_answers_its_health_check_and_stops_on_sigterm():
    port = free_port()
    command = f"lmcache server --port {free_port()} --http-port {port} --l1-size-gb 1".split()
    with subprocess.Popen(command, env=engine_env(parent=os.getpid()), stdout=subprocess.PIPE) as sidecar:
        try:
            assert b"is running" in sidecar.stdout.readline()
            assert requests.get(f"http://127.0.0.1:{port}/healthcheck", timeout=60).ok
            sidecar.terminate()
            assert sidecar.wait(60) == 0
        finally:
            sidecar.kill()
