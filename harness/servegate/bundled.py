"""Finds the files that ship with servegate, in a wheel or in a checkout."""

from pathlib import Path

_PACKAGE = Path(__file__).resolve().parent

ROOT = _PACKAGE / "_bundled" if (_PACKAGE / "_bundled").is_dir() else _PACKAGE.parent.parent
FIXTURES = ROOT / "fixtures"
CELLS = FIXTURES / "cells"
DOCKERFILES = ROOT / "dockerfiles"
TESTS = (ROOT / "tests" / "accuracy", ROOT / "tests" / "perf")
