"""What servegate takes for granted of vLLM and of SGLang, written as a user's own tests.

test_dialects.py runs this file against the stand-in, and engines/ runs it against the real engines.
Where the two disagree, the stand-in is wrong. Both are started with a context of 4096 tokens.
"""

import json
import time
import uuid
from concurrent.futures import ThreadPoolExecutor

import pytest
import requests

from servegate.client.client import Client
from servegate.client.endpoint import Endpoint
from servegate.registry import backend_for
from servegate.serving import watchdog

CONTEXT = 4096
COUNTING = "Go on counting: one, two, three, four,"
HELLO = [{"role": "user", "content": "Hello"}]


class Engine:
    def __init__(self, server):
        self.server, self.backend = server, backend_for(server.cell)
        self.endpoint = Endpoint(server.url, server.model, self.backend.dialect)

    def pick(self, **by_engine):
        return by_engine[self.server.cell.backend]

    def get(self, route):
        return requests.get(self.server.url + route, timeout=120)

    def post(self, route=None, **body):
        route = route or ("/v1/chat/completions" if "messages" in body else "/v1/completions")
        body = {"model": self.server.model, "temperature": 0, **body}
        return requests.post(self.server.url + route, json=body, timeout=300)

    def events(self, **body):
        frames = [frame.removeprefix("data: ") for frame in self.post(stream=True, **body).text.split("\n\n")]
        assert frames[-2:] == ["[DONE]", ""]
        return [json.loads(frame) for frame in frames[:-2]]

    def fetch(self, route):
        return Client(self.endpoint).fetch(route, timeout=30)

    def counters(self):
        return self.backend.counters(self.server.cell, self.fetch)

    def growth(self, *bodies):
        """Of the counters, which may trail a reply by a moment."""
        time.sleep(0.3)
        before = self.counters()
        for body in bodies:
            self.post(**body).raise_for_status()
        time.sleep(0.3)
        return self.counters().since(before)


@pytest.fixture
def engine(server):
    return Engine(server)


def fresh_ids(count):
    return [10 + byte for _ in range(count // 16 + 1) for byte in uuid.uuid4().bytes][:count]


def test_a_cold_server_has_no_hits_and_no_preemptions_rather_than_no_figures(engine):
    growth = engine.growth({"prompt": fresh_ids(32), "max_tokens": 1, "cache_salt": uuid.uuid4().hex})
    assert (growth.hit_rate, growth.preemptions) == (0, 0)


def test_sglang_has_no_series_for_a_counter_that_never_moved(engine):
    name = engine.pick(vllm="vllm:num_preemptions_total", sglang="sglang:num_retracted_requests_total")
    assert (f"\n{name}" in engine.get("/metrics").text) == engine.pick(vllm=True, sglang=False)


def test_it_is_healthy_and_lists_its_model_with_its_context(engine):
    (model,) = engine.get("/v1/models").json()["data"]
    assert engine.get("/health").status_code == 200
    assert (model["id"], model["max_model_len"]) == (engine.server.model, CONTEXT)


def test_only_vllm_minds_the_models_name(engine):
    reply = engine.post(model="another", prompt="Hi", max_tokens=1)
    assert reply.status_code == engine.pick(vllm=404, sglang=200)
    assert reply.status_code == 404 or reply.json()["model"] == "another"


def test_the_last_token_of_a_completion_carries_its_finish_reason(engine):
    choices = [event["choices"][0] for event in engine.events(prompt=COUNTING, max_tokens=4, ignore_eos=True)]
    assert [choice["finish_reason"] for choice in choices] == [None] * (len(choices) - 1) + ["length"]
    assert choices[-1]["text"]


def test_a_chat_stream_opens_with_a_role_and_no_text(engine):
    first, *_, last = (event["choices"][0] for event in engine.events(messages=HELLO, max_tokens=2))
    assert (first["delta"]["role"], first["delta"]["content"]) == ("assistant", "")
    assert last["finish_reason"] == "length"
    assert bool(last["delta"].get("content")) == engine.pick(vllm=True, sglang=False)


@pytest.mark.parametrize("body", [{"prompt": COUNTING}, {"messages": HELLO}], ids=["completions", "chat"])
def test_usage_comes_last_and_only_on_request(engine, body):
    body = {**body, "max_tokens": 5, **engine.backend.dialect.exact_length(5)}
    assert not any(event.get("usage") for event in engine.events(**body))
    *_, last = engine.events(**body, stream_options={"include_usage": True})
    assert (last["choices"], last["usage"]["completion_tokens"]) == ([], 5)
    assert not last["usage"].get("prompt_tokens_details")


def test_a_completion_has_16_tokens_by_default(engine):
    assert engine.post(prompt=COUNTING, ignore_eos=True).json()["usage"]["completion_tokens"] == 16


def test_token_ids_are_taken_as_they_are(engine):
    assert engine.post(prompt=fresh_ids(20), max_tokens=1).json()["usage"]["prompt_tokens"] == 20


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    "body",
    [
        {"prompt": "Hi", "max_tokens": CONTEXT + 1},
        {"prompt": [11] * (CONTEXT + 1), "max_tokens": 1},
        {"prompt": "Hi", "max_tokens": 0},
    ],
    ids=["long reply", "long prompt", "no reply"],
)
def test_a_request_that_cannot_be_served_gets_400_with_a_message(engine, body, stream):
    reply = engine.post(**body, stream=stream)
    assert reply.status_code == 400
    assert engine.pick(vllm=reply.json().get("error"), sglang=reply.json())["message"]


@pytest.mark.vllm
def test_a_token_beyond_the_vocabulary_is_refused(engine):
    """It kills SGLang's scheduler, which is why a point's ids stay below the smallest vocabulary's end."""
    assert engine.post(prompt=[10**7], max_tokens=1).status_code == 400


@pytest.mark.parametrize("form", [str, lambda stop: [stop]], ids=["text", "list"])
def test_a_stop_string_is_matched_as_text_and_left_out(engine, form):
    body = {"prompt": COUNTING, "max_tokens": 8}
    whole = engine.post(**body).json()["choices"][0]["text"]
    stop = whole.split()[2]
    choice = engine.post(**body, stop=form(stop)).json()["choices"][0]
    assert (choice["text"], choice["finish_reason"]) == (whole.partition(stop)[0], "stop")
    streamed = "".join(event["choices"][0]["text"] for event in engine.events(**body, stop=form(stop)))
    assert streamed == choice["text"]


def test_only_vllm_refuses_tools_without_a_parser(engine):
    tool = {"type": "function", "function": {"name": "f", "parameters": {"type": "object", "properties": {}}}}
    reply = engine.post(messages=HELLO, max_tokens=1, tools=[tool], tool_choice="auto")
    assert reply.status_code == engine.pick(vllm=400, sglang=200)


@pytest.mark.parametrize("body", [{"prompt": COUNTING}, {"messages": HELLO}], ids=["completions", "chat"])
def test_tokenize_counts_as_generation_does(engine, body):
    counted = engine.post("/tokenize", **body).json()
    usage = engine.post(**body, max_tokens=1).json()["usage"]
    assert counted["count"] == len(counted["tokens"]) == usage["prompt_tokens"]


def test_counters_grow_by_what_the_replies_say(engine):
    bodies = [{"prompt": fresh_ids(size), "max_tokens": 3, "ignore_eos": True} for size in (16, 24)]
    growth = engine.growth(*bodies)
    assert (growth.prompt_tokens, growth.output_tokens, growth.prefix_queries) == (40, 6, 40)
    assert (growth.spec_steps, growth.offload_hits) == (None, 0)


def test_a_repeated_prompt_hits_the_cache_unless_its_salt_differs(engine):
    body = {"prompt": fresh_ids(300), "max_tokens": 1}
    # The stand-in has no blocks under 16 tokens.
    block = max(16, engine.backend.effective(engine.fetch, "")["block_size"])
    assert engine.growth(body, body).prefix_hits // block == 299 // block
    assert engine.growth({**body, "cache_salt": "other"}).prefix_hits == 0


def test_one_long_unstreamed_request_shows_as_work(engine):
    readings = []
    with ThreadPoolExecutor() as pool:
        reply = pool.submit(engine.post, prompt=fresh_ids(16), max_tokens=60, ignore_eos=True)
        while not reply.done():
            if (counters := engine.counters()).running == 1:
                readings.append(counters)
            time.sleep(0.05)
    assert reply.result().ok
    # The last reading may have met the request's end.
    first, last = readings[0], readings[-2]
    assert watchdog.advanced(first, last.model_copy(update={"kv_use": first.kv_use}))
    assert (last.output_tokens > first.output_tokens) == engine.pick(vllm=True, sglang=False)
    assert last.kv_use > 0


def test_it_tells_its_effective_settings(engine):
    settings = engine.backend.effective(engine.fetch, (engine.server.folder / "server.log").read_text())
    assert {"version", "block_size", "kv_dtype"} <= settings.keys()
    assert (settings["context_length"], settings["prefix_caching"]) == (CONTEXT, True)
    assert settings["kv_pool_tokens"] >= CONTEXT


def test_the_control_routes_are_closed_unless_they_were_asked_for(engine):
    assert engine.post("/start_profile").status_code == engine.pick(vllm=404, sglang=403)
    assert engine.post("/reset_prefix_cache").status_code == 404
    assert engine.get("/server_info").status_code == engine.pick(vllm=404, sglang=200)
