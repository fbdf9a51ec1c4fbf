"""ATOM's cells, started by ATOM's own command or already up."""

import json

import pytest

from servegate import registry
from servegate.client.client import as_served
from servegate.client.endpoint import Endpoint

from support.canned_replies import scripted
from support.standin import engine_env, serve

DRAFTS = {"--method": "mtp", "--num-speculative-tokens": 3}
SHORT = {"input": 32, "output": 6, "concurrency": [2], "requests": 4}


def atom(*, standin=None, **fields):
    cell = {"backend": "atom", "runtime": "process", "env": engine_env(**standin or {})}
    return cell | {"perf": {"short": SHORT}} | fields


def test_an_old_atom_is_served_under_its_path_and_profiled_at_every_point(project):
    project.checkpoint("acme/tiny")
    perf = {"short": SHORT | {"concurrency": [1, 2]}}
    args = {"--served-model-name": "acme/tiny", **DRAFTS}
    project.write(a=atom(args=args, perf=perf, quick_check=True, standin={"accept": 4}))
    assert project.run("--cell-profile").verdicts("a") == ["passed"] * 2
    for outcome in project.result("a")["outcomes"]:
        assert outcome["perf"]["output_tokens"] == 4 * 9
        assert "acme" not in json.dumps(outcome["perf"]["protocol"])
        assert len(list((project.results / project.id("a") / outcome["profile"]).glob("rank_0/*.gz"))) == 1


@pytest.mark.parametrize(
    ("args", "settings", "verdict"),
    [
        (DRAFTS, {}, "passed"),
        (DRAFTS | {"--num-speculative-tokens": 2}, {}, "invalid"),
        ({"--num-speculative-tokens": 3}, {}, "invalid"),
        (DRAFTS, {"fault": "short_output"}, "invalid"),
    ],
    ids=["within the draft", "beyond the draft", "without speculation", "short"],
)
@pytest.mark.engines
def test_an_atom_that_is_up_under_a_path_may_overshoot_by_its_draft(project, args, settings, verdict):
    project.write(a=atom(args=args))
    argv = [word for pair in DRAFTS.items() for word in pair]
    with serve("atom", "/models/tiny/", argv=argv, accept=4, **settings) as up:
        run = project.run(f"--cell-url={up.url}")
    assert run.verdicts("a") == [verdict]
    assert ("wrong output length" in run.cases[0].text) == (verdict == "invalid")


@pytest.mark.parametrize(
    ("served", "taken"),
    [
        ("acme/Tiny", True),
        ("/data/acme/Tiny/", True),
        ("./tiny", True),
        ("/hub/models--acme--Tiny/snapshots/abc", True),
        ("/data/acme_Tiny", True),
        ("other/Tiny", False),
        ("/hub/models--other--Tiny/snapshots/abc", False),
        ("/data/Tiny-FP8", False),
        ("/model", False),
    ],
)
def test_only_a_path_that_names_the_repo_stands_for_it(served, taken):
    with scripted(lambda _: json.dumps({"data": [{"id": served}]}).encode()) as server:
        endpoint = as_served(Endpoint(server.url, "acme/Tiny", registry.backend("atom").dialect))
    assert endpoint.model == (served if taken else "acme/Tiny")
