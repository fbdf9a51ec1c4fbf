"""Nothing is green for want of a gate, of a test or of a readable catalog."""

import json
import shlex

import pytest

from servegate import bundled
from servegate.catalog.load import load_catalog
from servegate.cli import main
from servegate.config.options import baselines_to_read, baselines_to_write
from servegate.gates.base import cases_of
from servegate.reports.ci import summary
from servegate.reports.rows import rows_of
from servegate.reports.terminal import table

from support import results
from support.project import POINT

GATED = POINT | {"concurrency": [1, 2], "at_least": {"output_tok_s": {2: 0.001}}}
CELLS = "cells:\n  a: {backend: vllm, image: x}\n"


@pytest.fixture
def cli(project, monkeypatch, capsys):
    monkeypatch.chdir(project.root)
    monkeypatch.setenv("SERVEGATE_SITE", project.env["SERVEGATE_SITE"])
    return lambda *words: (main(list(map(str, words))), *capsys.readouterr())


def test_a_required_gate_fails_only_the_tests_that_lack_one(project, cli, monkeypatch):
    project.write(none=project.process(), some=project.process(perf={"short": GATED}, quick_check=True))
    other = {"protocol": {"input": 1}, "runs": {"then": {"output_tok_s": 1}}}
    (folder := project.root / "fixtures" / "baselines").mkdir(parents=True)
    stored = {"schema": 1, "cell": project.id("some"), "perf": {"short-c1": other}}
    (folder / f"{project.id('some')}.json").write_text(json.dumps(stored))

    run = project.run("--cell-require-gate")
    assert [(case["verdict"], case["gate"], "requests" in case.properties) for case in run.cases] == [
        ("config", "none", False),
        ("config", "inconclusive", True),
        ("passed", "threshold", True),
    ]
    assert (run.status, len(project.starts())) == (1, 1)
    assert "2 cells: 2 config, 1 passed; 1 test ungated, 1 inconclusive" in run.output
    assert "fixtures/baselines has no baseline for this cell" in run.output
    assert run.output.count("quick check: passed") == 1
    again = project.servegate("repro", project.results / project.id("none"))
    assert (again.verdicts("none"), len(project.starts())) == (["config"], 1)

    monkeypatch.chdir(project.results)
    assert cli("baseline", "add", ".", "--replace")[0] == 0
    assert list(json.loads((folder / f"{project.id('some')}.json").read_text())["perf"]) == [
        "short-c1",
        "short-c2",
    ]


def test_a_users_test_needs_a_gate_only_if_it_takes_a_measurement(pytester, own, project):
    project.write(a=project.process(), quick=project.process(perf={}, quick_check=True))
    pytester.makepyfile(test_mine="def test_live(server): pass\ndef test_fast(perf_point): pass")
    both = ("test_mine.py", "--pyargs", "servegate._bundled")
    run = own(*project.selection(), "--cell-require-gate", *both)
    assert [(case.name.partition("[")[0], case["verdict"]) for case in run.cases] == [
        ("test_live", "passed"),
        ("test_fast", "config"),
        ("test_perf", "config"),
        ("test_quick_check", "passed"),
        ("test_live", "passed"),
    ]


def test_every_test_of_the_atom_workflow_has_a_gate():
    cells = [entry.cell for entry in load_catalog().entries.values() if "atom_sglang" in entry.tags]
    gates = [case.gate(cell, case, None, None, ()) for cell in cells for case in cases_of(cell)]
    assert {gate.lacking_limit() for gate in gates} == {None}


def test_baselines_are_found_from_any_folder_of_the_project(project, monkeypatch):
    (below := project.root / "a" / "b").mkdir(parents=True)
    monkeypatch.chdir(below)
    own = project.root / "fixtures" / "baselines"
    assert (baselines_to_read(None), baselines_to_write()) == (bundled.FIXTURES / "baselines", own)
    own.mkdir(parents=True)
    assert baselines_to_read(None) == own


def test_headlines_count_the_ungated_tests(project, cli):
    stored = results.result(results.scored(), results.point(), results.point(16))
    rows = rows_of(stored)
    assert summary(rows).splitlines()[0].endswith("1 cell, none red; 2 tests ungated")
    assert table(rows).splitlines()[-1] == "1 cell: 3 passed; 2 tests ungated"
    cli("report", results.write(project.results, stored), "--format=html", "-o", "page.html")
    assert "<h1>1 cell, none red; 2 tests ungated</h1>" in (project.root / "page.html").read_text()


def test_a_users_test_on_an_unpinned_image_is_marked():
    outcome = results.Outcome(test="test_a.py::test_a", kind="custom", verdict="passed")
    assert rows_of(results.result(outcome, used={"image": "engine:latest"}))[0]["marks"] == "unpinned image"


@pytest.mark.engines
def test_a_lone_quick_check_is_a_test_and_an_unread_catalog_is_red_beside_it(project, cli):
    quick = {"perf": {}, "quick_check": True}
    project.write(ok=project.process(**quick), wrong=project.process(**quick, standin={"wrong": 1}))
    (project.root / "typo.yaml").write_text(f"model: {{nmae: bad, repo: r}}\n{CELLS}")
    run = project.run("--cell-catalog=typo.yaml", "-n", "1")
    assert [(case["test"], case["verdict"]) for case in run.cases] == [
        ("quick_check", "passed"),
        ("quick_check", "regressed"),
        ("accuracy", "config"),
    ]
    assert "a catalog cannot be read: typo.yaml:1" in run.output
    status, output, _ = cli("plan", *project.selection())
    assert (status, "2 server starts, 2 tests" in output) == (0, True)


@pytest.mark.parametrize(
    "text",
    [
        f"model: {{nmae: bad, repo: r}}\n{CELLS}",
        f"modle: {{name: bad, repo: r}}\n{CELLS}",
        f"model:\n  name:\xa0bad\n  repo: r\n{CELLS}",
        f"model: {{name: bad one, repo: r}}\n{CELLS}",
        f"model: {{name: bad, repo: r}}\n{CELLS}b: {{backend: vllm}}\n",
        f"model: {{name: one, repo: r}}\n{CELLS}model: {{name: bad, repo: r}}\n{CELLS}",
        f"model: {{name: typo, repo: r}}\n{CELLS}---\nmodel: {{nmae: bad, repo: r}}\n{CELLS}",
        f"schema: 2\nmodel: {{name: bad, repo: r}}\n{CELLS}",
        "model: {name: bad, repo: r}\ncell: {a: {}}",
        "- a list",
        "",
    ],
)
def test_an_unread_catalog_makes_every_plan_red_and_has_a_job_of_its_own(project, cli, text):
    project.write(a=project.process())
    (project.root / "typo.yaml").write_text(text)
    flags = ["--cell-catalog=typo.yaml", "--cell-require-gate", "--format=github"]
    status, output, errors = cli("plan", *project.selection("a"), "--cell=bad-a", "-m", "perf", *flags)
    assert (status, "typo.yaml" in errors) == (1, True)
    good, *bad = json.loads(output)["include"]
    assert (good["cell"], bool(bad)) == (project.id("a"), True)
    assert {"--cell-require-gate", "--cell-alone"} <= set(shlex.split(good["args"]))


def test_an_unread_document_does_not_break_the_cell_whose_id_it_would_take(tmp_path):
    (file := tmp_path / "m.yaml").write_text(
        f"model: {{nmae: bad, repo: r}}\n{CELLS}---\nmodel: {{name: m, repo: r}}\n{CELLS}"
    )
    entries = load_catalog([file], bundled=False).entries
    assert [(key, bool(e.cell), e.unread) for key, e in entries.items()] == [
        ("m-a", True, False),
        ("m-a_2", False, True),
    ]


def test_a_broken_cell_or_a_task_file_leaves_a_catalog_readable(project, cli):
    project.write(a=project.process(), typo=project.process(tag=["x"]))
    (folder := project.root / "cells").mkdir()
    project.catalog.rename(folder / "cells.yaml")
    (folder / "task.yaml").write_text((bundled.FIXTURES / "tasks" / "servegate_arithmetic.yaml").read_text())
    assert cli("plan", "--cell-catalog=cells", f"--cell={project.id('a')}")[0] == 0


@pytest.mark.parametrize(
    ("text", "status"),
    [
        ("chunk_size: 256\nmode: fast", 0),
        ("services: {a: {image: b}}\n---\nkind: Pod", 0),
        ("modle: {name: bad, repo: r}\ncels: {a: {}}", 1),
        ("a: {backend: vllm}", 1),
        ("chunk_size: [256", 1),
    ],
)
def test_another_tools_file_in_a_folder_of_catalogs_only_gets_a_warning(project, cli, text, status):
    project.write(a=project.process())
    (folder := project.root / "cells").mkdir()
    (folder / "other.yaml").write_text(text)
    assert cli("check", "cells")[0] == 1
    project.catalog.rename(folder / "cells.yaml")
    got, output, errors = cli("plan", "--cell-catalog=cells", f"--cell={project.id('a')}")
    assert (got, "other.yaml" in output + errors) == (status, True)


def test_an_unread_catalog_is_red_where_no_test_takes_a_cell(pytester, own):
    pytester.makepyfile("def test_unit(): pass")
    pytester.makefile(".yaml", typo=f"model: {{nmae: bad, repo: r}}\n{CELLS}")
    run = own("--cell-catalog=typo.yaml")
    assert (run.status, "a catalog cannot be read: typo.yaml:1" in run.output) == (1, True)
