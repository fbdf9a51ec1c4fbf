import pytest

from support.project import Project


@pytest.fixture(scope="module")
def real(tmp_path_factory):
    """A project that has the hub, and this user's own caches: engines and weights are large."""
    project = Project(tmp_path_factory.mktemp("real"))
    (project.root / "servegate.toml").write_text('[node]\nlocks = "locks"\n')
    project.env.pop("HF_HUB_OFFLINE")
    project.model = "smollm2"
    return project
