"""The package in examples/ adds a gate, installed and run as its user would."""

import json
import re
import subprocess
import sys

import pytest
from uv import find_uv_bin

from support.data import CHECKOUT
from support.project import Project

EXAMPLE = CHECKOUT / "examples" / "golden_prompts"
GOLDEN = {"prompts": {f"Question: What is {n} + 3?\nAnswer:": str(n + 3) for n in range(4)}, "max_tokens": 4}


@pytest.fixture(scope="module")
def installed(tmp_path_factory):
    target = tmp_path_factory.mktemp("site")
    install = [find_uv_bin(), "pip", "install", "-q", "--offline", "--no-deps", "--no-build-isolation"]
    subprocess.run([*install, "--python", sys.executable, "--target", target, EXAMPLE], check=True)
    return target


def project_with(installed, root):
    project = Project(root)
    project.env["PYTHONPATH"] = ":".join(filter(None, [str(installed), project.env.get("PYTHONPATH")]))
    return project


@pytest.fixture(scope="module")
def runs(installed, tmp_path_factory):
    """A first run, which becomes the baseline, and a second in which one server has gone wrong."""
    project = project_with(installed, tmp_path_factory.mktemp("golden"))

    def cells(wrong):
        return {
            "steady": project.process(golden=GOLDEN | {"threshold": 1}),
            "worse": project.process(perf={}, golden=GOLDEN, standin={"wrong": wrong}),
        }

    project.write(**cells(0))
    first = project.run()
    added = project.servegate("baseline", "add", "results")
    project.write(
        **cells(1),
        refused=project.process(perf={}, golden=GOLDEN, standin={"fault": "http_500", "fault_after": 2}),
    )
    return project, first, added, project.run(env={"GITHUB_STEP_SUMMARY": str(project.root / "summary.md")})


def test_its_gate_is_short():
    assert len((EXAMPLE / "servegate_golden.py").read_text().splitlines()) < 100


def test_it_shares_the_server_and_reaches_junit_and_the_result(runs):
    project, first, _, _ = runs
    point, golden = first.of("steady")
    assert (first.status, point["kind"], golden.name) == (
        0,
        "perf",
        f"test_gate[{project.id('steady')}-golden]",
    )
    assert [golden[name] for name in ("kind", "gate", "matched", "asked")] == [
        "golden",
        "threshold",
        "1.0",
        "4",
    ]
    assert first.of("worse")[0]["marks"] == "ungated"
    assert project.result("worse")["outcomes"][0]["golden"]["missed"] == list(GOLDEN["prompts"])
    assert len(project.starts()) == 2 + 3


def test_its_baseline_gates_the_next_run(runs):
    project, _, added, second = runs
    stored = json.loads((project.root / "fixtures/baselines" / f"{project.id('worse')}.json").read_text())
    assert added.status == 0
    assert list(stored["golden"]["golden"]["runs"].values()) == [{"asked": 4, "matched": 1}]
    steady, worse = second.of("steady")[-1], second.of("worse")[0]
    assert (steady["verdict"], steady["gate"]) == ("passed", "baseline")
    assert (worse["verdict"], worse["gate"], worse.status) == ("regressed", "baseline", "failure")
    assert "0% of the prompts matched, which is below the baseline's worst run of 100%" in worse.text
    assert "the baseline has 1 run, made " in worse.text


def test_a_failed_request_is_no_bug_and_no_score(runs):
    (case,) = runs[3].of("refused")
    assert (case["verdict"], "HTTP 500" in case["cause"], "matched" in case.properties) == (
        "invalid",
        True,
        False,
    )


def test_its_figures_are_in_the_summaries(runs):
    project, first, _, _ = runs
    summary = (project.root / "summary.md").read_text()
    assert "### Golden prompts\n\n| Test | Matched | Asked | Gate | Verdict |" in summary
    assert re.search(r"steady\*\* golden \| 1 \| 4 \| threshold 1<br>baseline 1 \| passed \|", summary)
    assert "Matched 1, Asked 4" in first.output


def test_plan_compare_and_repro_know_it(runs):
    project, folder = runs[0], runs[0].results / runs[0].id("worse")
    planned = project.servegate(
        "plan", f"--cell-catalog={project.catalog}", "-m", f"{project.model} and golden"
    )
    assert "3 server starts, 3 tests" in planned.output
    assert "matched: 1 -> 0" in project.servegate("compare", folder / "attempts" / "1", folder).output
    assert "matched: 1 -> 0" in project.servegate("compare", folder).output
    again = project.servegate(
        "repro", folder, "--test=golden", "--cell-results=again", "--junitxml=results/junit.xml"
    )
    assert again.verdicts("worse") == ["regressed"]


def test_without_the_package_its_results_still_open_and_its_key_is_refused(runs):
    project, bare = runs[0], {"PYTHONPATH": Project(runs[0].root / "bare").env.get("PYTHONPATH", "")}
    report = project.servegate("report", project.results / project.id("worse"), "--exit-code", env=bare)
    assert (report.status, "0% of the prompts matched" in report.output) == (1, True)
    assert "golden: unknown key" in project.servegate("check", project.catalog, env=bare).output


def test_a_mistake_in_its_settings_names_the_line(installed, tmp_path):
    project = project_with(installed, tmp_path)
    project.catalog.write_text(
        "model: {name: m, repo: a/b}\ncells:\n"
        "  typo: {backend: vllm, image: x, golden: {prompts: {a: b}, treshold: 1}}\n"
        "  blank:\n    backend: vllm\n    image: x\n    golden:\n"
    )
    output = project.servegate("check", project.catalog).output
    assert "cells.yaml:3: golden.treshold: unknown key; did you mean 'threshold'?" in output
    assert "cells.yaml:7: golden: has no value; write {} for the defaults" in output


def test_the_page_on_extending_shows_a_cell_that_loads(installed, tmp_path):
    project, page = project_with(installed, tmp_path), (CHECKOUT / "docs" / "extending.md").read_text()
    assert (EXAMPLE / "cells.yaml").read_text().partition("cells:\n")[2] in page
    assert "1 of 1 cells are valid" in project.servegate("check", EXAMPLE / "cells.yaml").output


def test_the_page_quotes_the_example_as_it_is():
    page = (CHECKOUT / "docs" / "extending.md").read_text().partition("## An engine")[0]
    quoted = "".join(re.findall(r"```(?:python|ini)\n(.*?)```", page, re.DOTALL)).splitlines()
    source = [(EXAMPLE / name).read_text() for name in ("servegate_golden.py", "pyproject.toml")]
    assert quoted
    assert set(quoted) <= set("".join(source).splitlines())
