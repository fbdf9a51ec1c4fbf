"""Runs protocol/checks.py on a cell, as a user runs tests of their own."""

import sys

from support.data import CHECKOUT

CHECKS = CHECKOUT / "tests/harness/protocol/checks.py"
GATES = (CHECKOUT / "tests/accuracy", CHECKOUT / "tests/perf")


def run_pytest(project, *arguments, env=None, timeout=300):
    """In the checkout's configuration, but without the conftest.py of servegate's own tests."""
    options = (
        "-c",
        CHECKOUT / "pyproject.toml",
        "-p",
        "no:cacheprovider",
        f"--cell-results={project.results}",
    )
    process = project.start(
        "--noconftest", *options, *arguments, program=(sys.executable, "-m", "pytest"), env=env
    )
    return project.finish(process, timeout=timeout)


def gate_cases(run):
    return [case for case in run.cases if "::" not in case["test"]]


def assert_conforms(run):
    cases = [case for case in run.cases if "checks.py::" in case["test"]]
    assert {case.name: case.text for case in cases if case.status != "passed"} == {}
    assert len(cases) >= CHECKS.read_text().count("\ndef test_") > 0
