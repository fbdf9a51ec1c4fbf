"""Where pytest looks for its config and for the shipped tests."""

from itertools import pairwise
from pathlib import Path

import pytest

from servegate import bundled
from servegate.config.flags import PATH_FLAGS

_SECTIONS = {
    "pytest.ini": "",
    "pytest.toml": "",
    "pyproject.toml": "[tool.pytest",
    "tox.ini": "[pytest]",
    "setup.cfg": "[tool:pytest]",
}


def find_shipped_tests(config: pytest.Config) -> None:
    """`--pyargs servegate._bundled` names a package that holds the tests only in a wheel."""
    package = "servegate._bundled"
    if config.option.pyargs and package in config.args and bundled.PYTEST_INI.parent != bundled.ROOT:
        at = config.args.index(package)
        config.args[at : at + 1] = map(str, bundled.TESTS)


def require_config(config: pytest.Config) -> None:
    """The trap in `--cell-data DIR`: pytest takes DIR for a test path, and seeks its config there."""
    here = config.invocation_params.dir
    spaced = [
        (a, b) for a, b in pairwise(config.invocation_params.args) if a in PATH_FLAGS and (here / b).exists()
    ]
    if not spaced or config.option.inifilename or (config.inipath and config.inipath.parent == here):
        return
    if own := next((name for name, section in _SECTIONS.items() if _holds(here / name, section)), None):
        flag, path = spaced[0]
        raise pytest.UsageError(
            f"write {flag}={path}, with '='. After a space pytest takes the path for a test folder, "
            f"which moved its rootdir to {config.rootpath} and dropped the settings in {own}."
        )


def _holds(file: Path, section: str) -> bool:
    return file.is_file() and section in file.read_text(encoding="utf-8", errors="replace")
