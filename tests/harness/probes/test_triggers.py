"""Faults that a proxy plants before the stand-in, and what the probes make of each."""

import json
import math

import pytest
import requests

from support import damages
from support.faulty_proxy import faulty_proxy
from support.planted import PLANTED, Planted, run_behind, was_loaded
from support.probing import engine_for_probes, probed
from support.project import Project

SECRET = "Zq81-x7Ty-Wm42-pLk9"
SMALL = {"cache": {"length": 2048}, "concurrency": {"up_to": 8}, "after_load": {"seconds": 0.5}}


def with_tools(call):
    return "tools" in call.body


def streams_tools(call):
    return with_tools(call) and call.streamed


def since_a_hit(call):
    call.proxy.was_hit = getattr(call.proxy, "was_hit", False) or call.hit_tokens > 1000
    return call.proxy.was_hit


def unparsed(call, choice):
    damages.dropped_calls(call, choice)
    damages.leaked('<tool_call>{"name": "get_weather", "arguments": {}}</tool_call>')(call, choice)


def lost_both_ways(call, choice):
    """Only the stream shows that the model had made a call."""
    damages.dropped_calls(call, choice)
    damages.leaked("<|close|>" if call.streamed else "Let me see.")(call, choice)


MORE = [
    Planted("concurrency", "1", lambda call: call.in_flight == 1 and call.number > 3, damages.garbage),
    Planted("concurrency", "6", lambda call: call.in_flight >= 6, damages.http_500),
    Planted("after_load", "after load", was_loaded, damages.http_503),
    Planted("cache", "after a cache hit", since_a_hit, damages.bangs),
    Planted("cache", "cold", lambda call: call.prompt_tokens > 500, damages.bangs),
    Planted("tools", "long arguments", lambda call: "save_note" in str(call.body), damages.http_503),
    Planted("logprobs", "NaN", lambda call: True, damages.shifted_logprobs(math.nan)),
    Planted("tools", "streamed tool call", streams_tools, damages.dropped_calls),
    Planted("tools", "streamed tool call", streams_tools, damages.http_400),
    Planted("tools", "streamed tool call", with_tools, lost_both_ways),
    Planted("tools", "tool call", with_tools, unparsed),
    Planted("tools", "tool call", with_tools, damages.leaked("<|tool_calls_section_end|>")),
    Planted(
        "tools",
        "tool call after a long prompt",
        lambda call: with_tools(call) and call.prompt_tokens > 7000,
        damages.dropped_calls,
    ),
    Planted(
        "after_load", "after load", lambda call: was_loaded(call) and not call.number % 25, damages.bangs
    ),
    Planted("tools", "long arguments", with_tools, damages.cut_arguments(8192)),
    Planted(
        "tools",
        "JSON schema",
        lambda call: "response_format" in call.body,
        damages.changed(response_format=None),
    ),
]


@pytest.fixture(scope="module")
def engine():
    with engine_for_probes(itl_ms=1) as server:
        yield server


@pytest.fixture
def behind(tmp_path, engine):
    def probe(name, when, damage, **options):
        with faulty_proxy(engine.url, when, damage) as proxy:
            return probed(proxy.url, tmp_path, name, SMALL.get(name), **options)

    return probe


@pytest.fixture
def length_run(tmp_path, engine):
    """A whole run of `length`, for what the runner and the reports add."""
    project = Project(tmp_path)
    project.write(a=project.engine(perf={}))

    def run(when, damage):
        return run_behind(project, engine.url, Planted("length", "", when, damage), *project.selection())

    run.request, run.project = project.results / project.id("a") / "probes/length/request.json", project
    return run


@pytest.mark.parametrize("planted", PLANTED + MORE, ids=lambda it: f"{it.probe}-{it.trigger}")
def test_a_planted_fault_is_red_with_its_trigger(behind, tmp_path, planted):
    found = behind(planted.probe, planted.when, planted.damage)
    assert (found.judgement.verdict, found.trigger) == ("regressed", planted.trigger), found.probe
    assert (tmp_path / "probes" / planted.probe / "request.json").is_file()


def test_a_failure_is_narrowed_down_and_shows_two_replies_and_a_request(length_run, engine):
    case = length_run(lambda call: call.prompt_tokens > 5000, damages.bangs)
    assert (case["verdict"], case["probe"], case["trigger"]) == ("regressed", "length", "5120")
    assert "4096 5/5, 8192 0/5 ✕" in case["ladder"]
    assert 'good, short: "' in case.text
    assert 'bad, at 5120 tokens: "!!!!' in case.text
    assert "probes/length/request.json" in case.text
    body = json.loads(length_run.request.read_text())
    events = requests.post(f"{engine.url}/v1/completions", json=body, timeout=30).text.split("\n\n")
    assert 5000 < json.loads(events[-3].removeprefix("data: "))["usage"]["prompt_tokens"] <= 5120


def test_a_server_that_dies_has_crashed_at_that_length(length_run):
    case = length_run(lambda call: call.prompt_tokens > 3000, damages.crash)
    assert (case["verdict"], case["trigger"]) == ("crashed", "4096")
    assert "2048 5/5" in case["ladder"]
    assert len(length_run.request.read_text()) > 10_000


def test_a_model_too_weak_for_the_control_is_inconclusive_and_quoted_without_secrets(length_run):
    length_run.project.env["DB_PASSWD"] = SECRET
    case = length_run(lambda call: call.luck < 0.9, damages.overwritten(f" key {SECRET}"))
    assert (case["verdict"], case["gate"], "trigger" in case.properties) == ("passed", "inconclusive", False)
    assert "the model fails even the control (short)" in case["notes"]
    assert "key ***" in case["notes"]
    stored = "".join(path.read_text() for path in length_run.project.results.rglob("*.*") if path.is_file())
    assert (SECRET[:8] in stored, SECRET[-8:] in stored) == (False, False)


def test_a_secret_that_the_server_said_is_masked_in_the_saved_request(behind, tmp_path):
    def damage(call, choice):
        (damages.bangs if call.extends else damages.leaked(f" key {SECRET}"))(call, choice)

    found = behind("cache", lambda call: True, damage, secrets=(SECRET,))
    saved = (tmp_path / "probes/cache/request.json").read_text()
    assert (found.trigger, "key ***" in saved) == ("extended turn", True)
    assert SECRET not in saved + str(found)


def test_damage_that_lasts_is_found_though_the_long_prompt_was_answered(behind):
    found = behind("length", lambda call: call.longest_before > 9000 > call.prompt_tokens, damages.bangs)
    assert (found.judgement.verdict, found.trigger[:8]) == ("regressed", "after 16")


def test_one_reply_with_another_requests_code_is_enough(behind):
    found = behind("concurrency", lambda call: call.number == 40, damages.anothers_text)
    assert (found.judgement.verdict, found.trigger) == ("regressed", "4")
    assert "holds another request's code" in found.judgement.reason


def declines(call, choice):
    damages.dropped_calls(call, choice)
    damages.leaked("Let me see.")(call, choice)


def test_calls_that_stop_only_after_a_long_prompt_are_red(behind):
    found = behind("tools", lambda call: with_tools(call) and call.prompt_tokens > 7000, declines)
    assert (found.judgement.verdict, found.trigger) == ("regressed", "tool call after a long prompt")


def test_a_long_prompt_that_is_refused_is_a_limit_and_no_fault_of_the_tools(behind):
    found = behind("tools", lambda call: call.prompt_tokens > 7000, damages.http_400)
    assert (found.judgement.verdict, found.judgement.gate) == ("passed", "threshold")
    assert "refused the long prompt" in found.probe.notes[0]


@pytest.mark.parametrize(
    ("when", "damage"),
    [
        (lambda call: 140 <= call.number < 170, damages.garbage),
        (lambda call: call.prompt_tokens > 200 and call.luck < 0.8, damages.http_500),
    ],
    ids=["a short stretch", "its long requests"],
)
def test_a_fault_in_a_part_of_the_burst_is_red(tmp_path, engine, when, damage):
    with faulty_proxy(engine.url, when, damage) as proxy:
        found = probed(proxy.url, tmp_path, "after_load", {"seconds": 6})
    assert (found.judgement.verdict, found.trigger) == ("regressed", "during load")


def test_a_call_that_a_parser_may_rightly_refuse_is_the_models_mistake(behind):
    def malformed(call, choice):
        damages.dropped_calls(call, choice)
        damages.leaked('<tool_call>{"name": "get_weather", "parameters": {}}</tool_call>')(call, choice)

    assert behind("tools", with_tools, malformed).judgement.gate == "inconclusive"


def test_corrupt_replies_that_the_control_has_too_are_no_pass(behind):
    found = behind("concurrency", lambda call: not call.number % 10, damages.bangs)
    assert (found.judgement.verdict, found.judgement.gate) == ("passed", "inconclusive")
    assert "replies were corrupt, in the control too" in found.probe.untold


def test_a_model_that_makes_no_call_either_way_is_inconclusive(behind):
    found = behind("tools", with_tools, declines)
    assert (found.judgement.verdict, found.judgement.gate) == ("passed", "inconclusive")


def test_a_model_with_no_chat_template_is_asked_for_json_on_completions(behind):
    found = behind("tools", lambda call: "messages" in call.body, damages.http_400)
    assert (found.judgement.verdict, found.judgement.gate) == ("passed", "threshold")
    assert str(found.probe.steps[-1]) == "streamed long JSON schema 4/4"
    assert found.probe.notes == ["Tool calls were not tried: they need the chat API."]


@pytest.mark.engines
def test_a_host_tier_that_corrupts_what_it_holds_is_red_on_an_offload_hit(tmp_path):
    project = Project(tmp_path, gpus=2)

    def cell(tier):
        fields = {"gpus": 2, "offload": {"tier": "hicache", "gb": 4}, "probes": {"after_load": {}}}
        return project.engine("sglang", perf={}, standin={"pool": 16384, "tier": tier}, **fields)

    project.write(sound=cell(None), corrupt=cell("corrupt"))
    sound, corrupt = project.run("--cell-test=probe-after_load").cases
    assert (sound["verdict"], sound["gate"]) == ("passed", "threshold")
    assert sound["ladder"].endswith("offload hit 10/10")
    assert (corrupt["verdict"], corrupt["trigger"]) == ("regressed", "offload hit")
    assert (project.results / project.id("corrupt") / "probes/after_load/first.json").is_file()
