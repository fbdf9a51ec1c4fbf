import pytest

from support.project import Run, read_junit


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
