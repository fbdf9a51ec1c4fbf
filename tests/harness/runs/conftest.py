import pytest

from support.project import Project, Run, read_junit


@pytest.fixture
def project(tmp_path):
    return Project(tmp_path)


@pytest.fixture
def node(tmp_path):
    """A project on a simulated node with 8 x MI355X."""
    return Project(tmp_path, gpus=8)


@pytest.fixture
def own(pytester, project, monkeypatch):
    """Runs plain pytest on a user's own tests."""
    monkeypatch.setenv("SERVEGATE_SITE", project.env["SERVEGATE_SITE"])
    monkeypatch.delenv("PYTEST_XDIST_WORKER", raising=False)

    def run(*arguments):
        junit = pytester.path / "junit.xml"
        done = pytester.runpytest_subprocess(
            f"--junitxml={junit}", f"--cell-results={project.results}", *arguments
        )
        return Run(done.ret, f"{done.stdout}\n{done.stderr}", read_junit(junit) if junit.exists() else [])

    return run
