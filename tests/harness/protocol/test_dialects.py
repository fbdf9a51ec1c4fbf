"""The stand-in passes the checks that engines/ holds the real engines to."""

import pytest

from support.project import Project
from support.protocol import CHECKS, assert_conforms, run_pytest


@pytest.mark.parametrize(("backend", "flag"), [("vllm", "--max-model-len"), ("sglang", "--context-length")])
def test_the_stand_in_speaks_as_the_engine_does(tmp_path, backend, flag):
    project = Project(tmp_path)
    project.write(a=project.engine(backend, args={flag: 4096}, standin={"itl_ms": 10, "pool": 16384}))
    assert_conforms(run_pytest(project, CHECKS, *project.selection()))
