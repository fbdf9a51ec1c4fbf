"""The pytest plugin. Until a cell is named it only declares its options, markers and fixtures."""

import os
import re
from argparse import SUPPRESS, ArgumentParser
from collections.abc import Generator
from contextlib import suppress
from pathlib import Path

import pytest

from servegate import bundled
from servegate.catalog.names import names_in
from servegate.config import flags
from servegate.plugin import fixtures
from servegate.plugin.fixtures import PARAMETER, PLUGIN

_WANTED_CELLS = pytest.StashKey[bool]()
_CONFIGURED = pytest.StashKey[bool]()
_MARKERS = {
    "accuracy": "an accuracy task of a cell",
    "perf": "a perf point of a cell",
    "probes": "a probe of a cell",
    "agentic": "a replay of agent traces; its cell runs only when this marker is named too",
    **dict.fromkeys(("vllm", "sglang", "atom", "transformers", "custom"), "cells on this backend"),
}
"""Those that a user's test may carry when no cell is named, and so nothing registered is loaded."""


def pytest_addoption(parser: pytest.Parser, pluginmanager: pytest.PytestPluginManager) -> None:
    pluginmanager.register(fixtures)
    # No later hook is called for a command line that pytest cannot parse.
    if config := pluginmanager.get_plugin("pytestconfig"):
        config.add_cleanup(lambda: _after_refusal(config))
    group = parser.getgroup(
        "servegate", "servegate: a cell runs when --cell, or -m by model or tag, names it"
    )
    flags.add_selection_flags(group.addoption)
    flags.add_place_flags(group.addoption)
    flags.add_run_flags(group.addoption)
    # For the commands' --own-tests.
    group.addoption("--cell-shipped", action="store_true", help=SUPPRESS)
    group.addoption("--cell-list", type=Path, help=SUPPRESS)


@pytest.hookimpl(tryfirst=True)
def pytest_configure(config: pytest.Config) -> None:
    for name, text in _MARKERS.items():
        config.addinivalue_line("markers", f"{name}: {text}")
    option, package = config.option, "servegate._bundled"
    # That package holds the tests only in a wheel.
    if option.pyargs and package in config.args and bundled.PYTEST_INI.parent != bundled.ROOT:
        at = config.args.index(package)
        config.args[at : at + 1] = map(str, bundled.TESTS)
    if option.cell_shipped:
        _select_by_the_command_line(config)
    if option.cell or option.cell_catalog or option.markers or _in_catalog(option.markexpr):
        from servegate.plugin.session import configure

        configure(config)
    else:
        # Each shipped file is named after its model, whose marker a user's test may carry.
        for file in bundled.CELLS.glob("*.yaml"):
            config.addinivalue_line("markers", f"{file.stem}: cells of this model")
    if option.cell_shipped and not (option.markers or config.pluginmanager.has_plugin(PLUGIN)):
        # Or else the tests that take no cell would make the run green.
        raise pytest.UsageError("\n".join(_hints(config, named=False)))
    config.stash[_CONFIGURED] = True


def _select_by_the_command_line(config: pytest.Config) -> None:
    """The user's `addopts` must neither add cells to a job nor change the one that `repro` runs."""
    parser = ArgumentParser(add_help=False, allow_abbrev=False)
    flags.add_selection_flags(parser.add_argument)
    given = vars(parser.parse_known_args(config.invocation_params.args)[0])
    vars(config.option).update(given if config.option.cell_again else {"cell": given["cell"]})


def _after_refusal(config: pytest.Config) -> None:
    if _CONFIGURED in config.stash or hasattr(config, "workerinput"):
        return
    words = list(config.invocation_params.args)
    with suppress(ValueError, AttributeError, pytest.UsageError):
        words[:0] = config.getini("addopts")
    if re.search(r"--cell|(^|\s)-m", " ".join([os.environ.get("PYTEST_ADDOPTS", ""), *words])):
        from servegate.reports.stale import mark_stale_for

        mark_stale_for(words)


def _in_catalog(markexpr: str) -> bool:
    """Whether -m speaks of a shipped model or tag, told without the cost of parsing the catalog."""
    names = {name for name, _ in names_in(markexpr)} - _MARKERS.keys()
    texts = (file.read_text(encoding="utf-8") for file in bundled.CELLS.glob("*.yaml"))
    lines = (line for text in texts for line in re.findall(r"\b(?:name|tags):.*", text))
    return bool(names) and any(names.intersection(re.findall(r"\w+", line)) for line in lines)


def pytest_generate_tests(metafunc: pytest.Metafunc) -> None:
    if PARAMETER in metafunc.fixturenames:
        cells = metafunc.config.pluginmanager.get_plugin(PLUGIN)
        # With no parameter pytest would report a skip; this one is taken out below.
        parameters = (cells.parameters(metafunc) if cells else []) or [pytest.param(None, id="no-cell")]
        metafunc.parametrize(PARAMETER, parameters, indirect=True)


@pytest.hookimpl(wrapper=True)
def pytest_pycollect_makeitem(collector: pytest.Collector) -> Generator[None, object, object]:
    made = yield
    if not isinstance(made, list) or not any(map(_has_no_cell, made)):
        return made
    collector.config.stash[_WANTED_CELLS] = True
    return [item for item in made if not _has_no_cell(item)]


def _has_no_cell(item: object) -> bool:
    return hasattr(item, "callspec") and item.callspec.params.get(PARAMETER, True) is None


def pytest_terminal_summary(
    terminalreporter: pytest.TerminalReporter, exitstatus: int, config: pytest.Config
) -> None:
    cells = config.pluginmanager.get_plugin(PLUGIN)
    if cells and cells.interrupts.signal:
        return
    named = cells is not None
    if exitstatus == pytest.ExitCode.NO_TESTS_COLLECTED and (named or _WANTED_CELLS in config.stash):
        for hint in _hints(config, named=named):
            terminalreporter.line(f"servegate: {hint}", yellow=True)


def _hints(config: pytest.Config, *, named: bool) -> list[str]:
    from servegate.catalog.load import load_catalog
    from servegate.runner.selection import suggestions

    catalog = load_catalog(config.option.cell_catalog)
    if hints := [*suggestions(catalog, config.option.markexpr), *map(str, catalog.problems)]:
        return hints
    if named:
        return ["cells are named, but none of their tests is left; `servegate run` has the shipped tests"]
    if own := catalog.own_models:
        return [f"no cell is named; --cell-catalog only defines cells, so add -m {own[0]}, or --cell=ID"]
    return ["no cell is named; try -m smoke, or see them all with `servegate plan`"]
