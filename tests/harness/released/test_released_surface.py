"""What users depend on, seen from outside: nothing here may import a private name of servegate.

Each golden file holds one fact a line. `SERVEGATE_UPDATE_SNAPSHOTS=1` rewrites them, and a line that
goes missing then is a broken promise.
"""

import dataclasses
import json
import os
import re
import shutil
import sys
import xml.etree.ElementTree as ET
from enum import Enum
from pathlib import Path

import pydantic
import pytest

import servegate

from support.project import POINT, Project
from support.standin import engine_env

HERE = Path(__file__).resolve().parent
RELEASE = HERE.parent / "stored/release_0_1"
SCHEMA = HERE.parents[2] / "docs/catalog.schema.json"
PINNED = (f"--cell-catalog={HERE / 'cells.yaml'}", "--cell=pinned-*")

STABLE = {
    *("cell", "verdict", "gate", "image", "repro", "test", "kind", "model", "backend", "served", "whose"),
    *("artifacts", "quick_check", "marks", "score", "questions", "truncated", "empty", "lost", "gained"),
    *("concurrency", "requests", "failed_requests", "score_baseline", "p99_ttft_ms_limit"),
}
"""The junit properties whose values are the same in every run."""
BY_CHANCE = {"notes", "slurm_job"}
"""The junit properties that a busy machine or a Slurm job adds."""

HELP = """
import runpy, sys
for words in sys.argv[1:]:
    print("@", words)
    sys.argv = ["servegate", *words.split(), "--help"]
    try:
        runpy.run_module("servegate", run_name="__main__")
    except SystemExit as end:
        assert not end.code, words
"""
LISTING = """
import json, pathlib

def pytest_collection_finish(session):
    found = [(item.nodeid, [(it.name, it.args) for it in item.iter_markers()]) for item in session.items]
    pathlib.Path("collected.json").write_text(json.dumps(found, default=repr))
"""
OWN_TESTS = """
import pytest

pytestmark = pytest.mark.watched

def test_adds(server, record_property):
    record_property("mine", 1)
    assert "42" in server.complete("Question: What is 17 + 25?\\nAnswer:", max_tokens=4)

def test_reads_the_cell(cell):
    assert cell.id == "demo-steady"

def test_is_broken(server):
    raise KeyError("oops")
"""


def golden(name, lines):
    path = HERE / "golden" / f"{name}.txt"
    if os.environ.get("SERVEGATE_UPDATE_SNAPSHOTS"):
        path.write_text("".join(f"{line}\n" for line in lines))
    stored = path.read_text().splitlines()
    assert stored
    return stored


def assert_equal(name, lines):
    assert lines == golden(name, lines)


def assert_kept(name, lines):
    """Lines may be added."""
    lines = set(lines)
    lost = [line for line in golden(name, sorted(lines)) if line not in lines]
    assert not lost, "\n".join(["lost or changed:", *lost])


def assert_kept_in_order(name, lines):
    """Lines may be added, and none may move."""
    stored = golden(name, lines)
    assert [line for line in lines if line in stored] == stored


def key_paths(value, path):
    yield path
    if isinstance(value, dict):
        for key, inner in value.items():
            yield from key_paths(inner, f"{path}.{key}")
    elif isinstance(value, list):
        for inner in value:
            yield from key_paths(inner, f"{path}[]")


def flags(command, text):
    """From argparse's help: each spelling of a flag, with its metavar or with each of its choices."""
    for entry in re.findall(r"^  (\S.*?)(?:  |$)", text, re.MULTILINE):
        forms = entry.split(", ")
        value = re.sub(r"^-[\w-]+[ =]?", "", forms[-1])
        choices = value[1:-1].split(",") if value.startswith("{") else [value]
        for form in forms:
            flag = re.match(r"(-[\w-]+)?", form)[0]
            yield from (" ".join(filter(None, (command, flag, choice))) for choice in choices)


def catalog_keys(node, path, definitions):
    if not isinstance(node, dict):
        return
    if "$ref" in node:
        yield from catalog_keys(definitions[node["$ref"].rpartition("/")[2]], path, definitions)
    for choice in [*node.get("enum", []), *([node["const"]] if "const" in node else [])]:
        yield f"{path} = {choice}"
    for key, inner in node.get("properties", {}).items():
        yield f"{path}.{key}"
        # An entry that is named `source` repeats the keys of any other.
        if key != "source":
            yield from catalog_keys(inner, f"{path}.{key}", definitions)
    for keyword, step in (("additionalProperties", ".*"), ("items", "[]"), ("propertyNames", " key")):
        yield from catalog_keys(node.get(keyword), path + step, definitions)
    for inner in (*node.get("anyOf", []), *node.get("oneOf", []), *node.get("allOf", [])):
        yield from catalog_keys(inner, path, definitions)


def public_names(kind):
    names = set(dir(kind)) - set(dir(pydantic.BaseModel)) - set(dir(str) if issubclass(kind, str) else ())
    if issubclass(kind, pydantic.BaseModel):
        names |= kind.model_fields.keys()
    if dataclasses.is_dataclass(kind):
        names |= {field.name for field in dataclasses.fields(kind)}
    if issubclass(kind, Enum):
        names |= {f"{member.name} = {member.value}" for member in kind} | vars(kind).keys()
    return {name for name in names if not name.startswith("_")}


def python(project, *arguments):
    done = project.finish(project.start(*arguments, program=[sys.executable], env={"COLUMNS": "1000"}))
    assert done.status == 0
    return done.output


@pytest.fixture(scope="module")
def idle(tmp_path_factory):
    """A project in which no server starts."""
    return Project(tmp_path_factory.mktemp("idle"), gpus=2)


@pytest.fixture(scope="module")
def collected(idle):
    (idle.root / "listing.py").write_text(LISTING)
    assert idle.servegate("run", *PINNED, "--collect-only", "-p", "listing").status == 0
    return json.loads((idle.root / "collected.json").read_text())


@pytest.fixture(scope="module")
def ran(tmp_path_factory):
    """One run, of the first release's catalog against its baselines, and of three more cells."""
    project = Project(tmp_path_factory.mktemp("ran"))
    project.model = "demo"
    sound = {"ttft_ms": 1, "itl_ms": 1, "wrong": 0}
    limited = {"short": POINT | {"at_most": {"p99_ttft_ms": 60000}}}
    project.write(
        limited=project.process(quick_check=True, perf=limited, standin=sound),
        quick=project.process(quick_check=True, perf={}, standin=sound),
        dead=project.process(standin={"fault": "exit_start"}),
    )
    (project.root / "test_own.py").write_text(OWN_TESTS)
    shutil.copy(RELEASE / "cells.yaml", project.root / "released.yaml")
    shutil.copytree(RELEASE / "baselines", project.root / "released")
    worse = engine_env(ttft_ms=200, itl_ms=50, wrong=1)
    del worse["PYTHONPATH"]
    arguments = ("--cell-catalog=released.yaml", "--cell-baselines=released", "test_own.py")
    assert project.run(*arguments, env=worse).status == 1
    return project


@pytest.fixture(scope="module")
def testcases(ran):
    return list(ET.parse(ran.results / "junit.xml").iter("testcase"))


def test_the_shipped_tests_keep_their_node_ids_and_order(collected):
    assert_equal("node_ids", [nodeid for nodeid, _ in collected])


def test_the_shipped_tests_keep_their_markers(collected):
    lines = [
        " ".join([nodeid, name, *args])
        for nodeid, marks in collected
        for name, args in marks
        if name not in ("parametrize", "filterwarnings")
    ]
    assert_kept("markers", lines)


def test_pytest_keeps_its_flags(idle):
    group = re.search(r"^servegate\b.*?\n\n", python(idle, "-m", "pytest", "--help"), re.M | re.S)[0]
    assert_kept("pytest_flags", flags("pytest", group))


def test_each_command_keeps_its_flags(idle):
    commands = re.findall(r"^  (\w+)  ", idle.servegate("--help").output, re.MULTILINE)
    lines = []
    for page in re.split(r"^@ ", python(idle, "-c", HELP, *commands, "baseline add"), flags=re.M)[1:]:
        listed = re.split(r"^(?:positional arguments|options):$", page, maxsplit=1, flags=re.M)[1]
        lines += flags(f"servegate {page.splitlines()[0]}", listed)
    assert_kept("command_flags", lines)


def test_the_plan_keeps_its_cells_commands_and_variables(idle):
    planned = idle.servegate("plan", *PINNED, "--format", "json")
    assert planned.status == 0
    text = planned.output.replace(str(idle.weights), "WEIGHTS")
    # Each worker of this suite has its own thousand ports.
    cells = json.loads(re.sub(r'"1\d0(\d\d)"', r'"PORT+\1"', text))
    assert_equal("plan_commands", [f"{it['id']} {it['image']} {json.dumps(it['argv'])}" for it in cells])
    variables = [f"{it['id']} {name}={value}" for it in cells for name, value in it["env"].items()]
    assert_kept("plan_keys", [*variables, *(key for it in cells for key in it)])


def test_a_catalog_keeps_its_keys_and_their_choices():
    schema = json.loads(SCHEMA.read_text())
    assert_kept("catalog_keys", (key[1:] for key in catalog_keys(schema, "", schema["$defs"])))


def test_the_fixtures_keep_their_names(idle):
    sections = python(idle, "-m", "pytest", "--fixtures").split(" fixtures defined from ")
    ours = "".join(section for section in sections if section.startswith("servegate"))
    assert_kept("fixtures", re.findall(r"^(\w+) -- ", ours, re.MULTILINE))


def test_the_python_api_keeps_its_names():
    members = [f"{name}.{it}" for name in servegate.__all__ for it in public_names(getattr(servegate, name))]
    # A gate's key is an attribute of each instance, and not of the class.
    result = servegate.Result.model_validate_json((RELEASE / "results/demo-steady/result.json").read_text())
    cell = servegate.Cell(id="m-c", model={"name": "m", "repo": "a/b"}, backend="vllm", image="x")
    for it in (cell, *result.outcomes):
        members += [f"{type(it).__name__}.{name}" for name, _ in it if hasattr(it, name)]
    assert_kept("python_api", [*servegate.__all__, *members])


def test_junit_keeps_its_testcases_and_their_status(testcases):
    def status(case):
        return "+".join(it.tag for it in case if it.tag in ("failure", "error", "skipped")) or "passed"

    assert_equal("junit_cases", [f"{it.get('classname')}::{it.get('name')} {status(it)}" for it in testcases])


def test_junit_keeps_its_properties_their_order_and_their_stable_values(ran, testcases):
    lines = [
        f"{case.get('name')} {name}" + f" = {value.replace(str(ran.root), 'ROOT')!r}" * (name in STABLE)
        for case in testcases
        for name, value in ((it.get("name"), it.get("value")) for it in case.iter("property"))
        if name not in BY_CHANCE
    ]
    assert_kept_in_order("junit_properties", lines)


def test_a_result_keeps_its_keys(ran):
    lines = []
    for path in ran.results.glob("*/result.json"):
        stored = json.loads(path.read_text())
        for outcome in stored["outcomes"]:
            lines += key_paths(outcome, f"result.outcomes[{outcome['kind']}]")
        lines += key_paths(stored | {"outcomes": []}, "result")
    # What a list of values or a timeline holds depends on timing.
    assert_kept("result_keys", (line for line in lines if not re.search(r"\[\]$|timeline\.series\.", line)))


def test_a_baseline_keeps_its_keys(ran):
    assert ran.finish(ran.start("baseline", "add", "results", "--to", "added")).status == 0
    stored = json.loads(text := (ran.root / "added/demo-steady.json").read_text())
    (run,) = stored["runs"]
    paths = key_paths(json.loads(text.replace(run, "RUN")), "baseline")
    assert_kept("baseline_keys", (re.sub(r"\.\d+$", ".QUESTION", path) for path in paths))


def test_a_cell_keeps_the_files_in_its_folder(ran):
    files = [str(path.relative_to(ran.results)) for path in ran.results.rglob("*") if path.is_file()]
    assert_kept("files", (re.sub(r"\d{4}-\d\d-\d\dT[\d-]+(\.\d+)?", "TIME", file) for file in files))


@pytest.mark.parametrize("test", ["sums", "short-c2"])
@pytest.mark.parametrize(("cell", "verdict"), [("steady", "passed"), ("drifting", "regressed")])
def test_a_baseline_of_the_first_release_gates_a_new_run(ran, cell, verdict, test):
    result = servegate.Result.model_validate(ran.result(cell))
    (outcome,) = (it for it in result.outcomes if it.test == test)
    assert (outcome.verdict, outcome.gate) == (verdict, "baseline"), outcome.cause


def test_results_of_the_first_release_give_the_baselines_that_they_gave(idle):
    assert idle.servegate("baseline", "add", RELEASE / "results", "--to", "again").status == 0
    for name in ("demo-steady.json", "demo-drifting.json"):
        then, now = (
            json.loads((at / name).read_text()) for at in (RELEASE / "baselines", idle.root / "again")
        )
        for kind, test in (("accuracy", "sums"), ("perf", "short-c2")):
            assert {key: now[kind][test][key] for key in then[kind][test]} == then[kind][test]


def test_results_of_the_first_release_are_reported_with_each_test_once(idle):
    merged = idle.root / "merged.xml"
    assert (
        idle.servegate("report", RELEASE / "results", "--format=junit", "-o", merged, "--exit-code").status
        == 0
    )
    then, now = (
        sorted((it.get("classname"), it.get("name")) for it in ET.parse(file).iter("testcase"))
        for file in (RELEASE / "results/junit.xml", merged)
    )
    assert now == then


def test_results_of_the_first_release_are_compared_with_new_ones(ran):
    compared = ran.finish(ran.start("compare", RELEASE / "results/demo-drifting", "results/demo-drifting"))
    assert compared.status == 0
    assert "16 shared questions" in compared.output
    assert "median_tpot_ms" in compared.output
