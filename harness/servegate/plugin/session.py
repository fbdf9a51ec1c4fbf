"""Sets a pytest run up for the cells that it names."""

import os
import sys
from argparse import Namespace
from contextlib import ExitStack, suppress
from functools import partial
from itertools import pairwise
from pathlib import Path
from typing import Any, TextIO

import pytest

from servegate.catalog.load import Catalog
from servegate.catalog.names import filter_markers
from servegate.config.flags import PATH_FLAGS
from servegate.errors import InputError
from servegate.plugin.fixtures import PLUGIN
from servegate.runner.selection import Chosen, catalog_for, check_fit, choose, named, require_one

_DRY = ("collectonly", "setupplan", "showfixtures", "show_fixtures_per_test", "cacheshow")
"""pytest's options that run no test."""
_SECTIONS = {
    "pytest.ini": "",
    "pytest.toml": "",
    "pyproject.toml": "[tool.pytest",
    "tox.ini": "[pytest]",
    "setup.cfg": "[tool:pytest]",
}


def configure(config: pytest.Config) -> None:
    _require_config(config)
    try:
        _configure(config)
    except InputError as error:
        raise pytest.UsageError(str(error)) from None


def _configure(config: pytest.Config) -> None:
    option = config.option
    catalog = catalog_for(option)
    entries = named(catalog, cells=option.cell, markexpr=option.markexpr, unread=not option.cell_alone)
    declared = "\n".join(["", *config.getini("markers")])
    kinds = {entry.model: "model" for entry in catalog.entries.values() if entry.model in entry.markers}
    tags = {tag: "tag" for entry in catalog.entries.values() for tag in entry.tags}
    added = {marker: "gate or backend" for marker in filter_markers() if f"\n{marker}:" not in declared}
    for marker, kind in (added | tags | kinds).items():
        config.addinivalue_line("markers", f"{marker}: cells of this {kind}")
    if not entries or option.markers or option.help:
        return

    from servegate.plugin import workers
    from servegate.reports.stale import JUNIT, junit_path, mark_stale

    dry = any(getattr(option, name, None) for name in _DRY)
    writes_reports = not (dry or workers.is_worker(config))
    expected = _expected(catalog, option) if writes_reports else []
    if writes_reports:
        results = option.cell_results.expanduser().absolute()
        if not getattr(option, "xmlpath", True):
            option.xmlpath = str(results / JUNIT)
        junit = junit_path(option.xmlpath) if hasattr(option, "xmlpath") else None
        mark_stale(results, junit, [entry.id for entry, _ in expected])

    from servegate.config.options import Options
    from servegate.plugin.cells import CellsPlugin
    from servegate.plugin.collection import UnreadCatalogs
    from servegate.plugin.own_tests import Listing, ShippedTests
    from servegate.plugin.redaction import SecretRedactor
    from servegate.plugin.summary import Header, SummaryPlugin
    from servegate.secrets import secret_values
    from servegate.text import replace_unencodable

    # pytest would escape the whole of a text for one such character.
    replace_unencodable()
    options = Options.for_testing(option)
    if option.cell_set or option.cell_image or options.url or options.keep:
        # A filter may speak of a user's own tests, which only collection can tell.
        chosen = [entry for entry, _ in choose(catalog, option, unread=True) if not entry.unread] or entries
        check_fit(option, chosen)
        if options.url or options.keep:
            require_one(chosen, "--cell-url" if options.url else "--cell-keep")
    if options.keep and option.cell_repeat > 1:
        raise InputError("--cell-keep holds the GPUs that --cell-repeat needs; leave out one of them")
    workers.configure(config)
    cells = CellsPlugin(config, catalog, entries, options)
    config.pluginmanager.register(cells, PLUGIN)
    if unread := [entry for entry in entries if entry.unread]:
        config.pluginmanager.register(UnreadCatalogs(unread))
    if option.cell_shipped:
        # After those two, so that it adds its tests before they look.
        config.pluginmanager.register(ShippedTests())
    if option.cell_list:
        config.pluginmanager.register(Listing(option.cell_list))
    config.pluginmanager.register(SecretRedactor(secret_values(options.site), cells.live_recorder))
    if not dry:
        # Before pytest's terminal reporter takes hold of standard output.
        for name in ("stdout", "stderr"):
            if stream := getattr(sys, name):
                setattr(sys, name, _SafeStream(stream))
                config.add_cleanup(partial(setattr, sys, name, stream))
        config.add_cleanup((until_the_end := ExitStack()).close)
        until_the_end.enter_context(cells.interrupts.handled())
    if not workers.is_worker(config):
        config.pluginmanager.register(Header(catalog, entries, options))
    if writes_reports:
        config.pluginmanager.register(SummaryPlugin(config, cells, expected, options, junit))


def _expected(catalog: Catalog, option: Namespace) -> Chosen:
    """What the flags select, as far as that can be told without collecting."""
    with suppress(InputError):
        return [] if getattr(option, "lf", False) else choose(catalog, option)
    return []


def _require_config(config: pytest.Config) -> None:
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


class _SafeStream:
    """Lets a run go on when nobody reads its output: a closed pipe or terminal, or a log on a full disk."""

    def __init__(self, stream: TextIO) -> None:
        self._stream = stream

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)

    def write(self, text: str) -> int:
        try:
            self._stream.write(text)
        except OSError:
            self._discard()
        # Nothing may wait in the buffer, where someone else's flush would fail on it.
        self.flush()
        return len(text)

    def flush(self) -> None:
        try:
            self._stream.flush()
        except OSError:
            self._discard()

    def _discard(self) -> None:
        with suppress(OSError), open(os.devnull, "wb") as nowhere:  # noqa: PTH123
            os.dup2(nowhere.fileno(), self._stream.fileno())
            self._stream.flush()
