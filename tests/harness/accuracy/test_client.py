import json
import threading

import pytest
import requests

from servegate.client.client import route
from servegate.client.endpoint import Dialect, Endpoint
from servegate.gates.accuracy.client import EvalClient
from servegate.gates.accuracy.measurement import LmEvalJob
from servegate.gates.accuracy.spec import AccuracyTask
from servegate.record.verdict import FaultError

from support.canned_replies import completion, events, scripted
from support.standin import free_port, serve

SUM = "What is 3 + 4?"
PROMPT = {"model": "stand-in", "prompt": SUM, "max_tokens": 16}
CHAT = {"model": "stand-in", "messages": [{"role": "user", "content": SUM}], "max_tokens": 16}


def ask(url, bodies=(PROMPT,), *, beat=lambda: None, timeout=None, concurrency=1, **endpoint):
    spec = AccuracyTask(task="gsm8k", concurrency=concurrency, timeout=timeout)
    replies = {}
    job = LmEvalJob(spec=spec, name="short", data=None, output=".")
    EvalClient(job, Endpoint(url, "stand-in", **endpoint), beat=beat, answered=replies.__setitem__).run(
        bodies
    )
    return list(replies.values())


@pytest.mark.parametrize("dialect", ["vllm", "sglang", "atom", "transformers"])
def test_answers_and_usage_are_read_in_every_dialect(dialect):
    with serve(dialect) as server:
        replies = ask(server.url, [PROMPT, CHAT])
    for reply in replies:
        assert (reply.text.strip(), reply.truncated(16)) == ("7", False)
        assert reply.prompt_tokens > 0 < reply.completion_tokens


@pytest.mark.parametrize("dialect", ["vllm", "sglang", "atom"])
def test_reasoning_that_eats_the_budget_is_truncated_and_kept_out_of_the_answer(dialect):
    with serve(dialect, reasoning=1, truncate=1) as server:
        plain, chat = ask(server.url, [PROMPT, CHAT])
    assert plain.finish_reason == ("max_tokens" if dialect == "atom" else "length")
    assert (chat.text, bool(chat.reasoning), chat.truncated(16)) == ("", True, True)


@pytest.mark.parametrize(
    ("fields", "text", "past_stop"),
    [
        ({"stop": ["</s>", "Question:"]}, " 7\n", " 9?</s>"),
        ({"stop": "</s>"}, " 7\nQuestion: 9?", ""),
        ({"stop": ["Question:"], "include_stop_str_in_output": True}, " 7\nQuestion:", " 9?</s>"),
        ({"stop": ["", "Answer:"]}, " 7\nQuestion: 9?</s>", None),
    ],
)
def test_a_reply_is_cut_at_its_first_stop_string_and_is_then_whole(fields, text, past_stop):
    chunks = [{"text": " 7\nQues"}, {"text": "tion: 9?</s>", "finish_reason": "max_tokens"}]
    with scripted(lambda _: events(*({"choices": [chunk]} for chunk in chunks))) as server:
        (reply,) = ask(server.url, [PROMPT | fields])
    assert (reply.text, reply.past_stop, reply.truncated(16)) == (text, past_stop, past_stop is None)


def test_atoms_streamed_replies_equal_its_unstreamed_ones():
    plain = {"prompt": "Hello", "max_tokens": 30, "stop": ["e", " the"]}
    chat = {"messages": CHAT["messages"], "max_tokens": 30}
    with serve("atom", "kimi") as server:
        cut, parted = ask(server.url, [plain, chat])
        whole, answer = (
            requests.post(server.url + route(body), json=body, timeout=60).json()["choices"][0]
            for body in (plain, chat)
        )
    assert cut.text == whole["text"]
    assert (parted.reasoning, parted.text) == (answer["message"]["reasoning_content"], "7")


def test_a_chat_that_overshoots_its_budget_is_truncated():
    with serve(
        "atom", argv=["--method", "mtp", "--num-speculative-tokens", 3], accept=4, truncate=1
    ) as server:
        (reply,) = ask(server.url, [CHAT])
    assert (reply.finish_reason, reply.completion_tokens, reply.truncated(16)) == ("stop", 17, True)


def test_a_plain_json_answer_without_usage_is_taken():
    body = json.dumps({"choices": [{"message": {"content": "7"}}]}, indent=1).encode()
    with scripted(lambda _: body) as server:
        (reply,) = ask(server.url, [CHAT])
    assert (reply.text, reply.completion_tokens) == ("7", None)


@pytest.mark.parametrize(
    ("answer", "verdict", "said"),
    [
        ((500, b"boom"), "invalid", "HTTP 500"),
        ((429, b"busy"), "invalid", "HTTP 429"),
        ((400, b"maximum context length is 9"), "config", "accuracy.short.max_tokens"),
        ((401, b"bad key s3cret"), "config", "SERVEGATE_API_KEY"),
        (events({"choices": [{"text": "7"}]}, {"error": {"code": 500}}), "invalid", "error under HTTP 200"),
        (events({"error": {"code": 400, "message": "too long"}}), "config", "accuracy.short.max_tokens"),
        (events({"choices": [{"text": "7"}]}, done=False), "invalid", "cut short"),
        (completion("7", "abort"), "invalid", "abort"),
        (completion("", "unschedulable: no blocks"), "invalid", "unschedulable"),
        (events(), "invalid", "no choices"),
        (b"<html>", "invalid", "not in OpenAI's format"),
    ],
)
def test_the_first_failed_request_ends_the_run_and_is_not_tried_again(answer, verdict, said):
    with scripted(lambda _: answer) as server, pytest.raises(FaultError) as raised:
        ask(server.url, [PROMPT] * 3, api_key="s3cret")
    fault = raised.value.fault
    assert fault.verdict == verdict
    assert said in fault.cause + fault.evidence + fault.advice
    assert "s3cret" not in fault.model_dump_json()
    assert len(server.requests) == 1


def test_as_many_requests_are_in_flight_as_the_task_asks_for():
    everyone = threading.Barrier(100, timeout=60)

    def answer(request):
        everyone.wait()
        return completion(request.body["prompt"])

    with scripted(answer) as server:
        replies = ask(server.url, [{"prompt": str(n)} for n in range(200)], concurrency=100)
    assert sorted(int(reply.text) for reply in replies) == list(range(200))


def test_a_failure_does_not_wait_for_the_requests_in_flight():
    over = threading.Event()
    with scripted(lambda request: (500, b"") if "chat" in request.path else over.wait() and b"") as server:
        try:
            with pytest.raises(FaultError, match="question 1 failed"):
                ask(server.url, [PROMPT, CHAT], concurrency=2, timeout=60)
        finally:
            over.set()


def test_a_closed_port_is_invalid():
    with pytest.raises(FaultError, match="connection broke") as raised:
        ask(f"http://127.0.0.1:{free_port()}")
    assert raised.value.fault.verdict == "invalid"


def test_a_timeout_names_the_setting_to_raise():
    over = threading.Event()
    with scripted(lambda _: over.wait(60) and b"") as server:
        with pytest.raises(FaultError, match=r"within 0\.1 s") as raised:
            ask(server.url, timeout=0.1)
        over.set()
    assert raised.value.fault.verdict == "invalid"
    assert "accuracy.short.timeout" in raised.value.fault.advice


def test_tokens_are_told_to_the_watchdog_before_the_answer_is_whole():
    class Heard(Exception):
        pass

    def beat():
        raise Heard

    with serve(truncate=1, itl_ms=600_000) as server, pytest.raises(Heard):
        ask(server.url, beat=beat, timeout=60)


def test_the_key_is_sent_unsupported_fields_are_not_and_loopback_has_no_proxy(monkeypatch):
    monkeypatch.setenv("http_proxy", f"http://127.0.0.1:{free_port()}")
    monkeypatch.setenv("no_proxy", "")
    with scripted(lambda _: completion("7")) as server:
        dialect = Dialect(unsupported=frozenset({"seed", "stream_options"}))
        ask(server.url, [PROMPT | {"seed": 1}], api_key="s3cret", dialect=dialect)
    (request,) = server.requests
    assert request.body == PROMPT | {"stream": True}
    assert request.headers["Authorization"] == "Bearer s3cret"
