"""What the stand-in says when it is asked for a code, a sample, a tool call, JSON or logprobs."""

import json
import statistics
from collections import defaultdict

import jsonschema
import pytest

from support.asking import choice, choices, post, user
from support.data import shared_data
from support.standin import serve

HIDDEN = "The door code is 481516. " + "Nothing else happened. " * 200
ASKED = "What is the door code?"
PARSER = ["--tool-call-parser", "kimi_k3", "--enable-auto-tool-choice"]
TRIP = {
    "type": "object",
    "properties": {
        "city": {"type": "string"},
        "unit": {"enum": ["celsius", "kelvin"]},
        "notes": {"type": "string", "minLength": 3000},
        "stops": {
            "type": "array",
            "minItems": 3,
            "items": {"properties": {"day": {"type": "integer", "minimum": 2}}, "required": ["day"]},
        },
    },
    "required": ["city", "unit", "notes", "stops"],
}
TOOLS = [{"type": "function", "function": {"name": name, "parameters": TRIP}} for name in ("plan", "book")]


def test_a_door_code_is_given_only_when_the_prompt_ends_by_asking_for_it():
    with serve() as server:
        assert choice(server, prompt=HIDDEN + ASKED)["text"] == " 481516"
        assert choice(server, messages=user(HIDDEN, ASKED))["message"]["content"] == "481516"
        assert "481" not in choice(server, prompt=ASKED + HIDDEN)["text"]


def test_slips_are_drawn_anew_for_each_request():
    with serve(slip=0.5, argv=PARSER) as server:
        codes = {choice(server, prompt=HIDDEN + ASKED)["text"] for _ in range(40)}
        ends = {choice(server, messages=user("Go."), tools=TOOLS)["finish_reason"] for _ in range(40)}
    assert len(codes) == 2
    assert " 481516" in codes
    assert ends == {"tool_calls", "stop"}


def test_under_a_forced_acceptance_length_only_the_first_token_is_right():
    config = {"num_speculative_tokens": 3, "synthetic_acceptance_length": 2.5}
    with serve(argv=["--speculative-config", json.dumps(config)]) as server:
        text = choice(server, prompt=HIDDEN + ASKED)["text"]
    assert text.startswith(" 481 ")


def test_only_a_temperature_varies_the_filler():
    with serve() as server:
        texts = [{choice(server, prompt="Hi", temperature=heat)["text"] for _ in range(4)} for heat in (0, 1)]
    assert list(map(len, texts)) == [1, 4]


@pytest.mark.parametrize("dialect", ["vllm", "atom"])
def test_each_city_gets_a_call_that_fits_the_schema_streamed_or_not(dialect):
    body = {"messages": user("Visit Oslo, Lima and Tokyo."), "tools": TOOLS}
    with serve(dialect, argv=PARSER * (dialect == "vllm")) as server:
        calls = choice(server, **body)["message"]["tool_calls"]
        streamed = defaultdict(str)
        for each in choices(server, **body):
            for part in each["delta"].get("tool_calls", []):
                streamed[part["index"]] += part["function"]["arguments"]
    assert list(streamed.values()) == [call["function"]["arguments"] for call in calls]
    arguments = [json.loads(text) for text in streamed.values()]
    jsonschema.validate(arguments, {"items": TRIP})
    assert [each["city"] for each in arguments] == ["Oslo", "Lima", "Tokyo"]


def test_vllm_calls_a_named_function_and_says_stop():
    named = {"type": "function", "function": {"name": "book"}}
    with serve(argv=PARSER) as server:
        reply = choice(server, messages=user("Go."), tools=TOOLS, tool_choice=named)
    assert [call["function"]["name"] for call in reply["message"]["tool_calls"]] == ["book"]
    assert reply["finish_reason"] == "stop"


def test_atom_ignores_the_schema_and_the_logprobs_that_sglang_gives():
    shape = {"type": "json_schema", "json_schema": {"name": "trip", "schema": TRIP}}
    body = {"messages": user("Go."), "response_format": shape, "logprobs": True}
    with serve("sglang") as sglang, serve("atom") as atom:
        heeded, ignored = choice(sglang, **body), choice(atom, **body)
    jsonschema.validate(json.loads(heeded["message"]["content"]), TRIP)
    assert "".join(entry["token"] for entry in heeded["logprobs"]["content"]) == heeded["message"]["content"]
    assert "{" not in ignored["message"]["content"]
    assert "logprobs" not in ignored


def outline(value):
    """The types and lengths of a value, whose tokens and figures are the model's own."""
    if isinstance(value, list):
        return [outline(each) for each in value]
    if isinstance(value, dict) and all(isinstance(each, float) for each in value.values()):
        return len(value)
    if isinstance(value, dict):
        return {name: outline(each) for name, each in value.items() if name != "bytes"}
    return value if value == -1 else type(value)


def test_sglangs_logprobs_have_the_outline_of_the_captured_ones():
    captured = json.loads(shared_data("sglang-capture", "logprobs.json").read_text())
    cases = [case for case in captured if case["path"] != "/generate" and "batch" not in case["name"]]
    assert cases
    with serve("sglang") as server:
        for case in cases:
            # The same count of tokens as the captured text has.
            seven = {"prompt": "The city of France is Paris"} if "echo" in case["request"] else {}
            reply = post(server, **case["request"] | seven)
            assert reply.status_code == case["status"], case["name"]
            if reply.ok:
                ours, real = (
                    json.loads(text.split("\n\n")[0].removeprefix("data: "))["choices"][0]
                    for text in (reply.text, case["reply"])
                )
                for name in ("logprobs", "token_ids", "prompt_token_ids"):
                    assert outline(ours.get(name)) == outline(real.get(name)), case["name"]


@pytest.mark.parametrize("dialect", ["vllm", "sglang"])
def test_decode_and_prefill_give_a_token_the_same_logprob(dialect):
    with serve(dialect) as server:
        parts = choices(server, prompt="Once upon a time", max_tokens=12, logprobs=1, return_token_ids=True)
        ids = parts[0]["prompt_token_ids"] + [token for part in parts for token in part["token_ids"]]
        scored = choice(server, prompt=ids, max_tokens=1, logprobs=1, echo=True)["logprobs"]
    decoded = [value for part in parts for value in part["logprobs"]["token_logprobs"]]
    assert len(set(decoded)) == 12
    assert scored["token_logprobs"][-13:-1] == decoded
    assert "".join(scored["tokens"][1:5]) == "Once upon a time"


def test_noise_differs_on_each_request_and_a_shift_does_not():
    def twice(**settings):
        with serve(**settings) as server:
            body = {"prompt": HIDDEN, "max_tokens": 0, "logprobs": 0, "echo": True}
            return [choice(server, **body)["logprobs"]["token_logprobs"][1:] for _ in range(2)]

    def distance(one, other):
        return statistics.mean(abs(a - b) for a, b in zip(one, other, strict=True))

    plain, noisy, shifted = twice(), twice(logprob_noise=0.01), twice(logprob_shift=0.1)
    assert distance(*plain) == distance(*shifted) == 0
    assert 0.005 < distance(*noisy) < 0.02
    assert 0.05 < distance(plain[0], shifted[0]) < 0.1
