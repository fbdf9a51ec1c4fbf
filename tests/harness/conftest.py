import os

import pytest
from hypothesis import settings

from support.project import Project

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=50)
settings.load_profile("seeded")

# The runs that the tests start must not write into the CI job that runs the tests.
for name in ("GITHUB_STEP_SUMMARY", "GITHUB_ACTIONS", "GITHUB_OUTPUT"):
    os.environ.pop(name, None)


@pytest.fixture
def project(tmp_path):
    return Project(tmp_path)


@pytest.fixture
def node(tmp_path):
    """A project on a simulated node with 8 x MI355X."""
    return Project(tmp_path, gpus=8)


def pytest_addoption(parser):
    parser.addoption("--no-skips", action="store_true", help="fail a test that would be skipped")


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    report = yield
    if report.skipped and item.config.getoption("--no-skips", False):
        report.outcome, report.longrepr = "failed", f"skipped under --no-skips: {report.longrepr}"
    return report
