import pytest

from support.real_engines import real_project


@pytest.fixture(scope="module")
def real(tmp_path_factory):
    return real_project(tmp_path_factory.mktemp("real"))
