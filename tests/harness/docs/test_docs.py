"""The manual stays true: its links lead somewhere, its YAML loads and its commands run.

An `sh` block is run. A `console` block needs a GPU node or a registry, so only its options are checked.
The tutorial needs a real engine, so engines/test_tutorial.py runs its blocks.
"""

import dataclasses
import re
import shlex
import shutil
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest
from ruamel.yaml import YAML

import servegate
from servegate import registry
from servegate.catalog.load import load_catalog
from servegate.catalog.names import filter_markers
from servegate.cli import COMMANDS, main
from servegate.config import flags
from servegate.config.site import load_site
from servegate.plugin import fixtures
from servegate.runner.selection import problems_of

from support.data import CHECKOUT, shared_data
from support.manual import DOCS, blocks, saved_files
from support.project import Project
from support.results import sweep

PAGES = [CHECKOUT / "README.md", *sorted(DOCS.glob("*.md"))]
RUNNABLE = [page for page in PAGES if blocks(page, "sh") and page.name != "tutorial.md"]
API = DOCS / "python-api.md"
UPSTREAM = {
    "ATOM/.github/benchmark/sglang_models_accuracy.json": "configs/atom_sglang_models_accuracy.json",
    "MAD/scripts/atom/configs/default.yaml": "configs/mad_atom_default.yaml",
    "InferenceX/inferencex-e2e/configs/amd-master.yaml": "recipes/inferencex/amd-master.excerpt.yaml",
    "recipes/models/openai/gpt-oss-120b.yaml": "recipes/vllm/models/openai/gpt-oss-120b.yaml",
}
each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)


def anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
    return {re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings}


@each_page
def test_links_lead_somewhere(page):
    for link in re.findall(r"\]\((?!https?:)([^)\s]+)\)", page.read_text()):
        path, _, anchor = link.partition("#")
        target = page.parent / path if path else page
        assert target.exists(), link
        assert not anchor or anchor in anchors(target), link


def test_the_readme_lists_every_page():
    assert [page.name for page in PAGES[1:] if f"docs/{page.name}" not in PAGES[0].read_text()] == []


@each_page
def test_catalogs_and_site_files_load(page, tmp_path, monkeypatch):
    monkeypatch.setenv("SERVEGATE_SITE", str(tmp_path / "servegate.toml"))
    for text in blocks(page, "toml"):
        (tmp_path / "servegate.toml").write_text(text)
        assert load_site().model_fields_set >= tomllib.loads(text).keys()
    for text in blocks(page, "yaml"):
        first = next(YAML().load_all(text))
        if "model" in first and "cells" in first:
            (file := tmp_path / "cells.yaml").write_text(text)
            entries = [entry for entry in load_catalog([file]).entries.values() if entry.file == file]
            assert entries
            assert [str(problem) for entry in entries for problem in problems_of(entry)] == []


@each_page
def test_commands_use_options_that_exist(page, capsys):
    passed_on = {"-m", "-k", "-n", "-x", "--lf", "--pyargs", "--junitxml"}
    for add in (flags.add_selection_flags, flags.add_place_flags, flags.add_run_flags):
        add(lambda name, **_: passed_on.add(name))
    text = "\n".join(blocks(page, "console", "sh", "")).replace("\\\n", "")
    for line in re.findall(r"^(?:\$ )?((?:servegate|pytest) .*)", text, re.MULTILINE):
        program, *words = shlex.split(re.split(r" [|>] ", line)[0], comments=True)
        known = set(passed_on) if program == "pytest" or words[0] in ("run", "repro", "bisect") else set()
        if program == "servegate":
            assert words[0] in COMMANDS, line
            with pytest.raises(SystemExit):
                main([*words[: 2 if words[0] == "baseline" else 1], "--help"])
            known |= set(re.findall(r"--?[\w-]+", capsys.readouterr().out))
        assert {word.partition("=")[0] for word in words if word.startswith("-")} <= known, line


@pytest.mark.parametrize("page", RUNNABLE, ids=lambda page: page.name)
def test_commands_that_need_no_gpu_run(page, tmp_path):
    project = Project(tmp_path)
    if page.name == "reports.md":
        project.write(a=project.process())
        project.run()
        shutil.copytree(project.results, tmp_path / "artifacts" / "job")
    if page.name in ("compare.md", "history.md"):
        sweep(project.results)
    for path, source in UPSTREAM.items() if page.name == "import.md" else ():
        (tmp_path / path).parent.mkdir(parents=True)
        shutil.copy(shared_data(source), tmp_path / path)
        for recipe in shared_data(source).parent.glob("single_node-*"):
            shutil.copy(recipe, (tmp_path / path).parent)
    for name, text in saved_files(page):
        (tmp_path / name).write_text(text)
    env = project.env | {"PATH": f"{Path(sys.executable).parent}:{project.env['PATH']}"}
    for script in blocks(page, "sh"):
        done = subprocess.run(["bash", "-ec", script], cwd=tmp_path, env=env, capture_output=True, text=True)
        assert done.returncode == 0, f"{script}\n{done.stderr}"


@pytest.mark.engines
def test_the_commands_for_gitlab_and_jenkins_fail_on_the_first_night_and_not_on_the_next(project):
    (gitlab,) = (
        YAML().load(text)["nightly"] for text in blocks(DOCS / "ci.md", "yaml") if "nightly:" in text
    )
    (jenkins,) = blocks(DOCS / "ci.md", "groovy")
    in_jenkins = re.findall(r"sh '(.*)'", jenkins.replace("BUILD_NUMBER", "CI_JOB_ID"))
    assert in_jenkins == [*gitlab["script"], *gitlab["after_script"]]
    project.write(good=project.process(), unfit=project.process(gpus={"count": 8}))
    env = {"PATH": f"{Path(sys.executable).parent}:{project.env['PATH']}", "DOCKER_HOST": "unix:///absent"}

    def status(part, job):
        script = "\n".join(gitlab[part]).replace("-m kimi_k3", shlex.join(project.selection()))
        shell = project.start(script, program=["bash", "-ec"], env=env | {"CI_JOB_ID": job})
        return project.finish(shell).status

    assert [status("script", "1"), status("after_script", "1"), status("script", "2")] == [1, 0, 0]


def test_the_examples_of_own_tests_pass_against_a_server(tmp_path):
    project = Project(tmp_path)
    project.write(a=project.engine(args="--enable-auto-tool-choice --tool-call-parser hermes"))
    for number, text in enumerate(blocks(DOCS / "own-tests.md", "python")):
        (tmp_path / f"test_{number}.py").write_text(text)
    run = project.finish(project.start(*project.selection(), program=(sys.executable, "-m", "pytest")))
    assert (run.status, run.verdicts("a")) == (0, ["passed", "passed"])


def api_rows(heading):
    """The rows of a section's table, each as a list of the names in every column."""
    section = API.read_text().partition(f"\n## {heading}\n")[2].partition("\n## ")[0]
    rows = [line.split(" | ") for line in section.splitlines() if line.startswith("| ")]
    return [[set(re.findall(r"`(\w+)", column)) for column in row] for row in rows]


def api_names(heading):
    return {name for row in api_rows(heading) for name in row[0]}


def test_the_api_page_has_every_public_class_fixture_check_and_marker():
    assert {name.lower() for name in servegate.__all__} <= anchors(API)
    public = {name: each for name, each in vars(fixtures).items() if not name.startswith("_")}
    assert api_names("Fixtures") == {name for name in public if type(public[name]) is type(fixtures.server)}
    checks = {name: row[-1] for row in api_rows("Fixtures") for name in row[0]}
    for gate in registry.gates().values():
        assert gate.fixture == "gate_outcome" or checks[gate.fixture] >= set(gate.checks), gate.name
    assert api_names("Markers") >= filter_markers()


@pytest.mark.parametrize("name", ["Server", "ChatReply"])
def test_the_api_page_lists_the_members_of_a_class(name):
    shape = getattr(servegate, name)
    members = {*vars(shape), *(field.name for field in dataclasses.fields(shape))}
    assert api_names(name) == {member for member in members if not member.startswith("_")}


def test_the_api_page_reads_a_stored_result(monkeypatch, capsys):
    monkeypatch.chdir(CHECKOUT / "tests/harness/stored/release_0_1")
    [script], left = blocks(API, "python"), {}
    exec(script, left)
    assert "demo-steady sums passed" in capsys.readouterr().out
    outcome = left["outcome"]
    measurements = {gate.kind for gate in registry.gates().values()}
    assert [name for name in api_names("Outcome") - measurements if not hasattr(outcome, name)] == []
    assert [name for name in api_names("Verdict") if not hasattr(outcome.verdict, name)] == []
