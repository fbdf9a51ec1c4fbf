import json
import re

import pytest

from servegate.backends.base import Requested
from servegate.client.endpoint import Endpoint
from servegate.client.stop_strings import stops_work
from servegate.gates.quick_check.questions import quick_check
from servegate.record.verdict import FaultError, Verdict, fault_error

from support.canned_replies import events, scripted
from support.quiet_watch import QuietWatch
from support.standin import serve

BOTH = Requested(reasoning_parser=True, tool_parser=True)
PARSERS = {
    "vllm": ["--reasoning-parser", "kimi_k3", "--tool-call-parser", "kimi_k3", "--enable-auto-tool-choice"],
    "sglang": ["--reasoning-parser", "kimi_k3", "--tool-call-parser", "kimi_k3"],
    "atom": [],
}
USAGE = {"choices": [], "usage": {"prompt_tokens": 9, "completion_tokens": 3}}
CALL = {"index": 0, "function": {"name": "get_weather", "arguments": '{"city": "Paris"}'}}


def check(server, requested=BOTH, watch=None, **endpoint):
    return quick_check(Endpoint(server.url, "stand-in", **endpoint), requested, watch or QuietWatch())


def said(finish_reason="stop", **delta):
    return events({"choices": [{"delta": delta, "finish_reason": finish_reason}]}, USAGE)


def kind(request):
    body = request.body
    if "prompt" in body:
        return "sum" if "17 + 25" in body["prompt"] else "stop" if "stop" in body else "count"
    return "tool" if "tools" in body else "think" if "chat_template_kwargs" in body else "chat"


def model(**changes):
    """A healthy reasoning model, but for `changes`."""
    healthy = {
        "sum": said(content=" 42"),
        "count": said(content=" five, six, seven, eight, nine"),
        "stop": said(content=" five, "),
        "chat": said(reasoning="Add them.", content="It is **42**."),
        "think": said("length", reasoning="Let me see"),
        "tool": said("tool_calls", tool_calls=[CALL]),
    }
    return scripted(lambda request: (healthy | changes)[kind(request)])


@pytest.mark.parametrize("dialect", PARSERS)
def test_a_healthy_engine_passes_every_check(dialect):
    with serve(dialect, argv=PARSERS[dialect], reasoning=1) as server:
        check(server)
        assert "tools" in server.requests()[-1]


@pytest.mark.parametrize("thinks", [False, True])
@pytest.mark.parametrize("broken", ["prompt", "messages"])
def test_stop_strings_are_probed_on_the_api_that_the_task_uses(broken, thinks):
    def answer(request):
        body, text = request.body, " five, six, seven, eight, nine"
        if thinks and body["max_tokens"] < 100:
            return said("length", reasoning="Let me see")
        return said(
            content=text.partition(body["stop"][0])[0] if "stop" in body and broken not in body else text
        )

    with scripted(answer) as server:
        works = stops_work(Endpoint(server.url, "stand-in"), QuietWatch(), chat=True)
    assert works is (broken == "prompt")


def test_without_parsers_neither_reasoning_nor_tools_are_asked_for():
    with serve("transformers") as server:
        check(server, Requested())
        assert all("prompt" in body for body in server.requests())


@pytest.mark.parametrize("dialect", PARSERS)
@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"wrong": 1}, r"17 \+ 25: the answer is not 42"),
        ({"reasoning": 0}, "reasoning: a parser is set"),
        ({"fault": "error_event"}, "the request failed"),
    ],
)
def test_a_broken_engine_is_regressed(dialect, settings, cause):
    with (
        serve(dialect, argv=PARSERS[dialect], **settings) as server,
        pytest.raises(FaultError, match=cause) as raised,
    ):
        check(server)
    assert raised.value.fault.verdict == "regressed"


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"sum": json.dumps({"choices": [{"text": "42"}]}).encode()}, "streaming:"),
        ({"sum": events({"choices": [{"text": "42"}]})}, "usage:"),
        ({"sum": said(content="142"), "chat": said(content="42.5")}, "not 42"),
        ({"sum": said(content="41"), "chat": (400, b"no chat template")}, "not 42"),
        ({"stop": said(content=" five, six, seven, eight")}, "stop: the reply went on past"),
        ({"chat": said(content="<think>Add.</think>42")}, "think tags"),
        ({"chat": said(reasoning_content="It is 42.")}, "whole reply is in the reasoning"),
        ({"tool": said(content="<tool_call>get_weather")}, "no call came"),
        (
            {"tool": said(tool_calls=[{"function": {"name": "get_weather", "arguments": "{"}}])},
            "city in JSON",
        ),
    ],
)
def test_the_check_that_failed_is_named(changes, cause):
    with model(**changes) as server, pytest.raises(FaultError, match=cause):
        check(server)


@pytest.mark.parametrize(
    "changes",
    [
        {"sum": said("length", content="<think>The user wants")},
        {"chat": said(content="42")},
        {"chat": said("length", reasoning="That is 42. Wait, let me check")},
        {"stop": said(content=" five, six,")},
    ],
    ids=[
        "thinks on a bare prompt",
        "thinks only when told",
        "checks its sum for ever",
        "sends the stop string",
    ],
)
def test_what_healthy_models_do_is_tolerated(changes):
    with model(**changes) as server:
        check(server)
    assert kind(server.requests[-1]) == "tool"


TOKENIZERS = {
    "space with the word": re.compile(r" ?[A-Za-z]+| ?\d{1,4}| ?[^\w\s]{1,8}|\w{1,2}|\s").findall,
    "digits in threes": re.compile(r"[^\w\n]?[A-Za-z]+|\d{1,3}|[^\w\s]{1,4}|\w{1,3}|\s").findall,
    "sentencepiece": re.compile(r" ?[A-Za-z]{1,4}| ?[^\W\d]{1,2}|\S|\s").findall,
}
TEXTS = [
    " five, six, seven, eight, nine, ten, eleven",
    "five six seven eight",
    " 5, 6, 7, 8, 9, 10, 11",
    "5678910111213141516",
    " often ten, tent, ten, often ten",
    " (five) (six) (seven) (eight)",
    "!?!?!?!?!?!?!?!?!?!?!?!?",
    "\n\n- five\n- six\n- seven\n- eight",
    "五六七八九十十一十二十三十四十五",
    " пять, шесть, семь, восемь, девять",
]


def counting(text, tokenizer, matching, step):
    """A server that goes on counting with `text`, and sends `step` tokens at a time."""
    split = TOKENIZERS[tokenizer]

    def stops(request, tokens):
        (stop,) = request.body.get("stop", ["never said"])
        if matching == "text":
            return stop in "".join(tokens)
        wanted = split(" " + stop if tokenizer == "sentencepiece" else stop)
        return matching == "tokens" and (split(request.body["prompt"]) + tokens)[-len(wanted) :] == wanted

    def answer(request):
        if kind(request) == "sum":
            return said(content=" 42")
        tokens = split(text)
        tokens = next((tokens[:n] for n in range(1, len(tokens)) if stops(request, tokens[:n])), tokens)
        chunks = ["".join(tokens[at : at + step]) for at in range(0, len(tokens), step)]
        return events(*({"choices": [{"text": chunk}]} for chunk in chunks), USAGE)

    return scripted(answer)


@pytest.mark.parametrize("tokenizer", TOKENIZERS)
@pytest.mark.parametrize("text", TEXTS)
def test_stop_strings_may_be_matched_by_text_or_by_token_but_not_ignored(text, tokenizer):
    for step in (1, 3, 100):
        for matching in ("text", "tokens"):
            with counting(text, tokenizer, matching, step) as server:
                assert check(server, Requested()) == []
        with counting(text, tokenizer, None, step) as server, pytest.raises(FaultError, match="went on past"):
            check(server, Requested())


@pytest.mark.parametrize(
    "changes", [{"count": said(content=" 5.")}, {"stop": said(content=" A, B, C, D, E, F, G, H, I, J")}]
)
def test_a_stop_check_that_cannot_tell_says_so(changes):
    with model(**changes) as server:
        (note,) = check(server)
    assert "could not tell whether stop strings work" in note


def test_a_server_with_only_chat_is_checked_on_chat():
    with scripted(
        lambda request: (
            said(content="42" if "stop" in request.body else "42, 43, 44")
            if "chat" in request.path
            else (404, b"")
        )
    ) as server:
        check(server, Requested())
    assert "stop" in server.requests[-1].body


def test_a_refused_key_is_the_callers_fault_and_is_not_shown():
    with scripted(lambda _: (401, b"bad key s3cret")) as server, pytest.raises(FaultError) as raised:
        check(server, api_key="s3cret")
    assert (raised.value.fault.verdict, raised.value.fault.evidence) == ("config", "bad key ***")


def test_the_watchdog_is_heard_while_a_request_waits():
    with serve(fault="freeze") as server:

        def stalled():
            if server.requests():
                raise fault_error(Verdict.HUNG, "no progress")

        with pytest.raises(FaultError, match="no progress"):
            check(server, watch=QuietWatch(stalled))
