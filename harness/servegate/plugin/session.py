"""Sets a pytest run up for the cells that it names."""

from argparse import Namespace
from contextlib import ExitStack, suppress

import pytest

from servegate.catalog.load import Catalog
from servegate.catalog.names import filter_markers
from servegate.catalog.selection import named
from servegate.errors import InputError
from servegate.plugin.fixtures import PLUGIN
from servegate.runner.selection import Chosen, catalog_for, check_fit, choose, require_one

_DRY = ("collectonly", "setupplan", "showfixtures", "show_fixtures_per_test", "cacheshow")
"""pytest's options that run no test."""


def configure(config: pytest.Config) -> None:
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

    from servegate.plugin import streams, workers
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
    config.pluginmanager.register(SecretRedactor(secret_values(options.site), cells.live_recorder))
    if not dry:
        streams.ignore_write_errors(config)
        config.add_cleanup((until_the_end := ExitStack()).close)
        until_the_end.enter_context(cells.interrupts.handled())
    if not workers.is_worker(config):
        config.pluginmanager.register(Header(catalog, options))
    if writes_reports:
        config.pluginmanager.register(SummaryPlugin(config, cells, expected, options, junit))


def _expected(catalog: Catalog, option: Namespace) -> Chosen:
    """What the flags select, as far as that can be told without collecting."""
    with suppress(InputError):
        return [] if getattr(option, "lf", False) else choose(catalog, option)
    return []
