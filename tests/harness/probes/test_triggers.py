"""Faults that a proxy plants before the stand-in, and what the probes make of each."""

import json
import math

import pytest
import requests

from support import damages
from support.planted import PLANTED, Planted, run_behind, was_loaded
from support.project import Project
from support.standin import serve

TOOLS = ("--enable-auto-tool-choice", "--tool-call-parser", "kimi_k2")
SMALL = {"concurrency": {"up_to": 8}, "after_load": {"seconds": 1}}


def with_tools(call):
    return "tools" in call.body


def streams_tools(call):
    return with_tools(call) and call.streamed


def since_a_hit(call):
    return len(set(call.proxy.prompts)) < len(call.proxy.prompts)


def unparsed(call, choice):
    damages.dropped_calls(call, choice)
    damages.leaked('<tool_call>{"name": "get_weather", "arguments": {}}</tool_call>')(call, choice)


MORE = [
    Planted("concurrency", "1", lambda call: call.in_flight == 1 and call.number > 3, damages.garbage),
    Planted("concurrency", "6", lambda call: call.in_flight >= 6, damages.http_500),
    Planted("after_load", "after load", was_loaded, damages.http_503),
    Planted("cache", "after a cache hit", since_a_hit, damages.bangs),
    Planted("logprobs", "NaN", lambda call: True, damages.shifted_logprobs(math.nan)),
    Planted("tools", "streamed tool call", streams_tools, damages.dropped_calls),
    Planted("tools", "streamed tool call", streams_tools, damages.http_400),
    Planted("tools", "tool call", with_tools, unparsed),
    Planted("tools", "tool call", with_tools, damages.leaked("<|tool_calls_section_end|>")),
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
    with serve(model="acme/tiny", argv=TOOLS, context=16384, pool=32768, itl_ms=3) as server:
        yield server


@pytest.fixture
def behind(tmp_path, engine):
    project = Project(tmp_path)
    project.write(a=project.engine(perf={}, args=" ".join(TOOLS)))

    def run(planted):
        return run_behind(
            project, engine.url, planted, *project.selection(), settings=SMALL.get(planted.probe)
        )

    run.folder, run.env = project.results / project.id("a"), project.env
    return run


@pytest.mark.parametrize("planted", PLANTED + MORE, ids=lambda it: f"{it.probe}-{it.trigger}")
def test_a_planted_fault_is_red_with_its_trigger(behind, planted):
    case = behind(planted)
    assert (case["verdict"], case["probe"], case["trigger"]) == ("regressed", planted.probe, planted.trigger)
    assert (behind.folder / "probes" / planted.probe / "request.json").is_file()


def test_a_failure_is_narrowed_down_and_shows_two_replies_and_a_request(behind, engine):
    case = behind(Planted("length", "", lambda call: call.prompt_tokens > 5000, damages.bangs))
    assert case["trigger"] == "5120"
    assert "4096 5/5, 8192 0/5 ✕" in case["ladder"]
    assert 'good, short: "' in case.text
    assert 'bad, at 5120 tokens: "!!!!' in case.text
    assert "probes/length/request.json" in case.text
    body = json.loads((behind.folder / "probes/length/request.json").read_text())
    events = requests.post(f"{engine.url}/v1/completions", json=body, timeout=30).text.split("\n\n")
    assert 5000 < json.loads(events[-3].removeprefix("data: "))["usage"]["prompt_tokens"] <= 5120


def test_damage_that_lasts_is_found_though_the_long_prompt_was_answered(behind):
    case = behind(
        Planted("length", "", lambda call: call.longest_before > 9000 > call.prompt_tokens, damages.bangs)
    )
    assert (case["verdict"], case["trigger"][:8]) == ("regressed", "after 16")


def test_one_reply_with_another_requests_code_is_enough(behind):
    case = behind(Planted("concurrency", "", lambda call: call.number == 40, damages.anothers_text))
    assert (case["verdict"], case["trigger"]) == ("regressed", "4")
    assert "holds another request's code" in case["cause"]


def test_a_server_that_dies_has_crashed_at_that_length(behind):
    case = behind(Planted("length", "", lambda call: call.prompt_tokens > 3000, damages.crash))
    assert (case["verdict"], case["trigger"]) == ("crashed", "4096")
    assert "2048 5/5" in case["ladder"]
    assert len((behind.folder / "probes/length/request.json").read_text()) > 10_000


def test_a_model_too_weak_for_the_control_is_inconclusive(behind):
    case = behind(Planted("length", "", lambda call: call.luck < 0.8, damages.garbage))
    assert (case["verdict"], case["gate"], "trigger" in case.properties) == ("passed", "inconclusive", False)
    assert "its control (short) does not hold" in case["notes"]


def test_a_model_with_no_chat_template_is_asked_for_json_on_completions(behind):
    case = behind(Planted("tools", "", lambda call: "messages" in call.body, damages.http_400))
    assert (case["verdict"], case["gate"]) == ("passed", "threshold")
    assert "streamed long JSON schema 4/4" in case["ladder"]
    assert "Tool calls were not tried: completions have none" in case["notes"]


@pytest.mark.parametrize(("tokens", "verdict"), [(240, "regressed"), (0, "passed")], ids=["red", "untold"])
def test_a_secret_in_a_reply_is_masked_also_where_the_reply_is_clipped(behind, tokens, verdict):
    behind.env["DB_PASSWD"] = secret = "Zq81-x7Ty-Wm42-pLk9"
    said = damages.overwritten(f" key {secret}")
    case = behind(Planted("length", "", lambda call: call.prompt_tokens > tokens, said))
    assert (case["verdict"], "key ***" in case.text + str(case.properties)) == (verdict, True)
    stored = "".join(path.read_text() for path in behind.folder.parent.rglob("*.*") if path.is_file())
    assert (secret[:8] in stored, secret[-8:] in stored) == (False, False)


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
