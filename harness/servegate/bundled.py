"""Finds the files that ship with servegate, in a wheel or in a checkout."""

from pathlib import Path

_BUNDLED = Path(__file__).resolve().parent / "_bundled"

ROOT = _BUNDLED if (_BUNDLED / "fixtures").is_dir() else _BUNDLED.parents[2]
PYTEST_INI = _BUNDLED / "pytest.ini"
FIXTURES = ROOT / "fixtures"
CELLS = FIXTURES / "cells"
DOCKERFILES = ROOT / "dockerfiles"
TESTS = (ROOT / "tests" / "accuracy", ROOT / "tests" / "perf")
