import pytest

from support.project import Project


@pytest.fixture
def project(tmp_path):
    return Project(tmp_path)


@pytest.fixture
def node(tmp_path):
    """A project on a simulated node with 8 x MI355X."""
    return Project(tmp_path, gpus=8)
