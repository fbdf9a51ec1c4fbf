"""The faulty proxy damages what meets its condition, and nothing else."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import requests

from support import damages
from support.asking import choice, choices, post, user
from support.faulty_proxy import faulty_proxy
from support.project import until
from support.standin import serve

TOOL = {"type": "function", "function": {"name": "weather", "parameters": {"properties": {"city": {}}}}}
WEATHER = {"messages": user("Oslo or Lima?"), "tools": [TOOL]}


@pytest.fixture(scope="module")
def engine():
    with serve(argv=["--tool-call-parser", "kimi_k3", "--enable-auto-tool-choice"], itl_ms=2) as server:
        yield server


def always(call):
    return True


def test_without_a_fault_replies_refusals_and_other_routes_pass_unchanged(engine):
    with faulty_proxy(engine.url) as proxy:
        assert choices(proxy, **WEATHER) == choices(engine, **WEATHER)
        assert choice(proxy, prompt=[11, 12]) == choice(engine, prompt=[11, 12])
        assert post(proxy, no_prompt=1).status_code == 400
        assert requests.get(f"{proxy.url}/v1/models", timeout=60).json()["data"][0]["id"] == engine.model


@pytest.mark.parametrize("dialect", ["vllm", "atom"])
def test_a_prompts_length_is_the_engines_own_count(dialect):
    with (
        serve(dialect) as server,
        faulty_proxy(server.url, lambda call: call.prompt_tokens > 1000, damages.bangs) as proxy,
    ):
        texts = [choice(proxy, prompt=" a" * tokens, max_tokens=4)["text"] for tokens in (200, 980, 1020)]
    assert ["!" in text for text in texts] == [False, False, True]


def test_a_repeat_an_extension_and_a_prefixs_age_are_told_apart(engine):
    seen, first = [], " one" * 512

    def note(call):
        seen.append((call.repeats, call.extends, call.hit_tokens > 500, call.hit_age > 2000))

    with faulty_proxy(engine.url, note) as proxy:
        for prompt in (first, first, " two" * 2000, first + " more"):
            choice(proxy, prompt=prompt)
    assert seen == [(0, 0, 0, 0), (1, 0, 1, 0), (0, 0, 0, 0), (0, 1, 1, 1)]


def test_a_fault_at_one_concurrency_spares_those_above_and_below(engine):
    def struck(streams):
        with (
            faulty_proxy(engine.url, lambda call: call.in_flight == 4, damages.empty) as proxy,
            ThreadPoolExecutor(streams) as pool,
        ):
            list(
                pool.map(lambda _: post(proxy, prompt="Hi", max_tokens=300, ignore_eos=True), range(streams))
            )
        return proxy.struck

    assert [struck(streams) for streams in (2, 4, 8)] == [0, 4, 0]


def test_arguments_are_cut_across_the_events_of_each_call(engine):
    with faulty_proxy(engine.url, lambda call: call.streamed, damages.cut_arguments(12)) as proxy:
        parts = [part for each in choices(proxy, **WEATHER) for part in each["delta"].get("tool_calls", [])]
        assert choice(proxy, **WEATHER) == choice(engine, **WEATHER)
    assert "".join(part["function"]["arguments"] for part in parts) == '{"city": "Os{"city": "Li'


@pytest.mark.parametrize(
    ("damage", "content"),
    [
        (damages.dropped_calls, ""),
        (damages.calls_as_text, "<|tool_call_begin|>functions.weather"),
        (damages.anothers_text, " 42"),
    ],
)
def test_a_call_is_lost_and_text_takes_its_place(engine, damage, content):
    with faulty_proxy(engine.url, lambda call: call.number == 1, damage) as proxy:
        choice(proxy, prompt="What is 17 + 25?")
        reply = choice(proxy, **WEATHER)
    assert "tool_calls" not in reply["message"]
    assert (reply["finish_reason"], (reply["message"]["content"] or "").partition(":")[0]) == (
        "stop",
        content,
    )


def test_logprobs_shift_in_decode_alone(engine):
    def first(server, **body):
        return choice(server, prompt="Hi there", logprobs=1, **body)["logprobs"]["token_logprobs"][1]

    with faulty_proxy(engine.url, always, damages.shifted_logprobs(0.5)) as proxy:
        assert first(proxy) == pytest.approx(first(engine) - 0.5)
        assert first(proxy, echo=True) == first(engine, echo=True)


def test_a_request_is_changed_or_refused_before_the_engine_has_it(engine):
    with faulty_proxy(engine.url, always, damages.changed(temperature=0)) as proxy:
        post(proxy, prompt="changed", temperature=1)
    with faulty_proxy(engine.url, always, damages.http_500) as proxy:
        assert post(proxy, prompt="refused").status_code == 500
    assert engine.requests()[-1] == {"prompt": "changed", "temperature": 0}


def test_a_crash_closes_the_port_and_a_hang_leaves_health_up(engine):
    with faulty_proxy(engine.url, always, damages.crash) as proxy:
        with pytest.raises(requests.ConnectionError):
            post(proxy, prompt="Hi")
        with pytest.raises(requests.ConnectionError):
            requests.get(f"{proxy.url}/health", timeout=60)
    with faulty_proxy(engine.url, always, damages.hang) as proxy:
        with pytest.raises(requests.Timeout):
            requests.post(f"{proxy.url}/v1/completions", json={"prompt": "Hi"}, timeout=1)
        assert requests.get(f"{proxy.url}/health", timeout=60).ok


@pytest.mark.parametrize("stream", [False, True])
def test_a_client_that_leaves_ends_its_request_in_the_engine(stream):
    body = {"prompt": "Hi", "max_tokens": 100_000, "ignore_eos": True, "stream": stream}
    with serve("sglang", itl_ms=2000) as server, faulty_proxy(server.url) as proxy:

        def running():
            return requests.get(f"{server.url}/v1/loads", timeout=60).json()["loads"][0]["num_running_reqs"]

        with pytest.raises(requests.RequestException):
            requests.post(f"{proxy.url}/v1/completions", json=body, timeout=0.5)
        assert len(server.requests()) == 1
        until(lambda: not running(), 20)
