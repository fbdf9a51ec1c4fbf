"""A user copies a shipped test, drops or adds a line, and gets another verdict in junit and result.json."""

import sys

import pytest

from support.data import CHECKOUT
from support.project import POINT, SUMS, Project

ACCURACY = (CHECKOUT / "tests/accuracy/test_accuracy.py").read_text()
PERF = (CHECKOUT / "tests/perf/test_perf.py").read_text()
ERRORS = {"fault": "error_event", "fault_after": 3}
SLOW = {"short": POINT | {"at_most": {"mean_ttft_ms": 0.001}}}
UNMEASURABLE = {"short": POINT | {"at_most": {"joules_per_token": 1}}}
# So many wrong answers would stop it early.
WRONG = {"perf": {}, "accuracy": {"sums": SUMS | {"limit": 80, "concurrency": 2}}, "standin": {"wrong": 0.9}}


def without(text, check):
    lines = [line for line in text.splitlines(keepends=True) if f'require("{check}")' not in line]
    assert len(lines) == len(text.splitlines()) - 1
    return "".join(lines)


# For each cell: its fields, the user's file, and the verdicts of its tests.
CASES = {
    "copied": ({"perf": SLOW}, PERF, ["regressed"]),
    "no_limits": ({"perf": SLOW}, without(PERF, "limits"), ["passed"]),
    "no_baseline": ({"perf": SLOW}, without(PERF, "baseline"), ["regressed"]),
    "added": ({}, f"{PERF}    assert perf_point.perf.metrics['mean_ttft_ms'] < 0\n", ["regressed"]),
    "released": ({"perf": SLOW}, "def test_it(perf_point): pass", ["regressed"]),
    "inverted": ({"perf": SLOW}, "def test_it(perf_point): assert perf_point.verdict.red", ["regressed"]),
    "unmeasurable": ({"perf": UNMEASURABLE}, without(PERF, "limits"), ["passed"]),
    "untrusted": ({"standin": ERRORS}, without(PERF, "limits"), ["invalid"]),
    "no_threshold": (WRONG, without(ACCURACY, "threshold"), ["passed"]),
    "by_a_helper": (
        {"perf": SLOW},
        "def lenient(point): point.require('baseline')\ndef test_it(perf_point): lenient(perf_point)",
        ["passed"],
    ),
    "shared": (
        {"perf": SLOW},
        "def test_lenient(perf_point): perf_point.require('baseline')\ndef test_strict(perf_point): pass",
        ["regressed", "passed"],
    ),
    "shared_later": (
        {"perf": SLOW},
        "def test_lenient(perf_point): getattr(perf_point, 'require')('baseline')\n"
        "def test_strict(perf_point): pass",
        ["passed", "regressed"],
    ),
    "skips_after": (
        {"perf": SLOW},
        "import pytest\ndef test_it(perf_point):\n    perf_point.require('limits')\n    pytest.skip()",
        ["regressed"],
    ),
    "known": (
        {"perf": SLOW, "known_failure": {"verdict": "regressed", "signature": "ceiling"}},
        "def test_it(perf_point): getattr(perf_point, 'require')('limits')",
        ["known_failure"],
    ),
    "split": (
        {"perf": SLOW},
        "def test_a(perf_point): perf_point.require('baseline')\n"
        "def test_b(perf_point): perf_point.require('limits')",
        ["passed", "regressed"],
    ),
    "by_keyword": (
        {"perf": SLOW},
        "def test_it(perf_point): perf_point.require(check='baseline'); assert not perf_point.verdict.red",
        ["passed"],
    ),
    "pickled": (
        {},
        "import pickle\ndef test_it(perf_point): assert pickle.loads(pickle.dumps(perf_point)) == perf_point",
        ["passed"],
    ),
    "mistyped": ({}, "def test_it(perf_point): perf_point.require('limit')", ["config"]),
}  # fmt: skip


@pytest.fixture(scope="module")
def ran(tmp_path_factory):
    project = Project(tmp_path_factory.mktemp("checks"))
    project.write(**{key: project.process(tags=[key], **fields) for key, (fields, _, _) in CASES.items()})
    for key, (_, text, _) in CASES.items():
        (project.root / f"test_{key}.py").write_text(
            f"{text}\nimport pytest\npytestmark = pytest.mark.{key}\n"
        )
    return project, project.finish(
        project.start(*project.selection(), program=(sys.executable, "-m", "pytest"))
    )


@pytest.mark.parametrize("cell", CASES)
def test_the_lines_decide_in_junit_and_in_the_result_alike(ran, cell):
    (project, run), verdicts = ran, CASES[cell][2]
    status = {"passed": "passed", "regressed": "failure", "known_failure": "skipped"}
    assert [(case["verdict"], case.status) for case in run.of(cell)] == [
        (v, status.get(v, "error")) for v in verdicts
    ]
    assert [outcome["verdict"] for outcome in project.result(cell)["outcomes"]] == verdicts


def test_a_measurement_that_any_of_its_tests_failed_makes_no_baseline(ran):
    done = ran[0].finish(ran[0].start("baseline", "add", ran[0].results / ran[0].id("split")))
    assert (done.status, "it regressed" in done.output) == (1, True)


def test_the_manual_quotes_the_shipped_test():
    assert PERF[PERF.index("def test_") :] in (CHECKOUT / "docs" / "gates.md").read_text()


def test_a_dropped_check_shows(ran):
    (case,) = ran[1].of("no_limits")
    assert (case["gate"], case["marks"], "mean_ttft_ms_limit" in case.properties) == (
        "none",
        "ungated",
        False,
    )
    assert "The test does not require these checks: limits." in case["notes"]


def test_a_task_is_not_stopped_early_for_a_threshold_that_was_dropped(ran):
    (case,) = ran[1].of("no_threshold")
    assert (case["questions"], float(case["score"]) < 0.5) == ("80", True)


def test_an_added_line_keeps_the_figures_and_reproduces_with_the_users_test(ran):
    (outcome,) = ran[0].result("added")["outcomes"]
    assert (outcome["perf"]["requests"], "test_added.py::test_perf" in outcome["repro"]) == (4, True)


def test_a_mistyped_check_is_found_before_the_start(ran):
    project, run = ran
    assert "perf has no check 'limit'; did you mean 'limits'?" in run.of("mistyped")[0]["cause"]
    assert project.log("mistyped") == ""


def test_a_report_of_both_sources_counts_each_test_once(ran):
    project, run = ran
    for source in ("results", "results/junit.xml"):
        done = project.finish(
            project.start("report", source, "--format=junit", "-o", "again/junit.xml"),
            results=project.root / "again",
        )
        assert sorted((case.name, case["verdict"]) for case in done.cases) == sorted(
            (case.name, case["verdict"]) for case in run.cases
        )
