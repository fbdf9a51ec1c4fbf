"""Faults that a proxy plants before the stand-in, and what the probes make of each."""

import json

import pytest
import requests

from support import damages
from support.planted import PLANTED, Planted, run_behind
from support.project import Project
from support.standin import serve

TOOLS = ("--enable-auto-tool-choice", "--tool-call-parser", "kimi_k2")
SMALL = {"concurrency": {"up_to": 8}, "after_load": {"seconds": 1}}


def with_tools(call):
    return "tools" in call.body


MORE = [
    Planted("concurrency", "1", lambda call: call.in_flight == 1 and call.number > 3, damages.garbage),
    Planted("concurrency", "6", lambda call: call.in_flight >= 6, damages.http_500),
    Planted(
        "tools", "streamed tool call", lambda call: with_tools(call) and call.streamed, damages.dropped_calls
    ),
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

    run.folder = project.results / project.id("a")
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
