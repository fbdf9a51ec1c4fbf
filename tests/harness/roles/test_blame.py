"""Which role a failure is put down to."""

import signal

import pytest

from support.project import POINT
from support.roles import ENDLESS, decoding, listener, midway, roles, started

pytestmark = pytest.mark.engines

ROLES = ("prefill", "decode", "router")
BUSY = {"busy": POINT | {"requests": 100000}}
"""Prefill is needed until the end, as it is not by a few long replies."""
OWN_TEST = """
import json, os, pathlib

def test_kills(server):
    used = json.loads((server.folder / "result.json").read_text())["used"]
    port = used["processes"][2]["url"].split(":")[2]
    starts = map(json.loads, pathlib.Path("starts.jsonl").read_text().splitlines())
    os.kill(next(each["pid"] for each in starts if each["port"] == int(port)), 9)
"""


def pair(project, backend, perf=BUSY, **fields):
    fields.setdefault("roles", roles(decode={"standin": {"kv": "follow"}}))
    return project.engine(backend, perf=perf, timeouts={"stall": 4, "stop": 3}, rehearse=False, **fields)


def ending(run, cell):
    case = run.of(cell)[-1]
    return case["verdict"], case.properties.get("role")


@pytest.mark.parametrize("backend", ["sglang", "vllm"])
def test_each_role_killed_and_frozen_in_turn(project, backend):
    blows = {
        f"{role}_{how.name.lower()}": (role, how)
        for role in ROLES
        for how in (signal.SIGKILL, signal.SIGSTOP)
    }
    project.write(**{key: pair(project, backend) for key in blows})
    with started(project, "run", *project.selection()) as process:
        for key, (role, how) in blows.items():
            midway(project, key, process)
            listener(project, key, role).send_signal(how)
    run = project.finish(process)
    verdicts = {signal.SIGKILL: "crashed", signal.SIGSTOP: "hung"}
    assert {key: ending(run, key) for key in blows} == {
        key: (verdicts[how], role) for key, (role, how) in blows.items()
    }
    assert run.of("prefill_sigkill")[-1]["cause"].startswith("the prefill worker was killed by SIGKILL")
    hang = project.results / project.id("router_sigstop") / "hang"
    assert {path.name for path in hang.glob("metrics*")} == {"metrics-prefill.txt", "metrics-decode.txt"}
    project.assert_clean(containers=False)


def test_an_engine_that_freezes_or_crashes_behind_a_live_port(project):
    def cell(backend, role, fault):
        given = {"decode": {"standin": {"kv": "follow"}}}
        given.setdefault(role, {"standin": {}})["standin"] |= {"fault": fault, "fault_after": 30}
        return pair(project, backend, roles=roles(**given))

    project.write(
        one=cell("vllm", "prefill", "freeze"),
        two=cell("atom", "decode", "freeze"),
        three=cell("sglang", "prefill", "crash"),
    )
    run = project.run()
    assert [ending(run, key) for key in ("one", "two", "three")] == [
        ("hung", "prefill"),
        ("hung", "decode"),
        ("crashed", "prefill"),
    ]
    project.assert_clean(containers=False)


def test_a_frozen_worker_that_the_test_did_not_need_is_still_red(project):
    project.write(pair=pair(project, "sglang", {"long": ENDLESS["long"] | {"output": 20000, "requests": 2}}))
    with started(project, "run", *project.selection()) as process:
        midway(project, "pair", process)
        decoding(project, "pair")
        listener(project, "pair", "prefill").suspend()
    run = project.finish(process)
    assert ending(run, "pair") == ("hung", "prefill")
    assert run.of("pair")[-1]["cause"] == "the prefill worker does not answer"


def test_a_worker_that_dies_as_a_users_test_ends_makes_it_red(project):
    project.write(pair=pair(project, "sglang", {}, roles=roles(decode={"workers": 2})))
    (project.root / "test_own.py").write_text(OWN_TEST)
    run = project.run("--own-tests=test_own.py", "-k", "test_kills")
    assert [(case["verdict"], case["role"]) for case in run.cases] == [("crashed", "decode")]
    assert run.cases[0]["cause"].startswith("decode worker 2 was killed")
