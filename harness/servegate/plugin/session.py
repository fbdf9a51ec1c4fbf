"""Sets a pytest run up for the cells that it names."""

import pytest

from servegate.catalog.selection import named
from servegate.errors import InputError
from servegate.lifecycle.selection import catalog_for


def configure(config: pytest.Config, name: str) -> None:
    try:
        _configure(config, name)
    except InputError as error:
        raise pytest.UsageError(str(error)) from None


def _configure(config: pytest.Config, name: str) -> None:
    option = config.option
    catalog = catalog_for(option)
    entries = named(catalog, cells=option.cell, markexpr=option.markexpr)
    kinds = {entry.model: "model" for entry in catalog.entries.values() if entry.model in entry.markers}
    tags = {tag: "tag" for entry in catalog.entries.values() for tag in entry.tags}
    for marker, kind in (tags | kinds).items():
        config.addinivalue_line("markers", f"{marker}: cells of this {kind}")
    if not entries or option.markers or option.help:
        return

    from servegate.catalog.secrets import secret_values
    from servegate.lifecycle.options import Options
    from servegate.lifecycle.selection import check_fit, choose, require_one
    from servegate.plugin import workers
    from servegate.plugin.cells import Cells
    from servegate.plugin.discretion import Discretion
    from servegate.plugin.summary import Summary
    from servegate.reports.console import replace_unencodable

    # pytest would escape the whole of a text for one such character.
    replace_unencodable()
    options = Options.for_testing(option)
    if option.cell_set or option.cell_image or options.url or options.keep:
        # A filter may speak of a user's own tests, which only collection can tell.
        chosen = [entry for entry, _ in choose(catalog, option)] or entries
        check_fit(option, chosen)
        if options.url or options.keep:
            require_one(chosen, "--cell-url" if options.url else "--cell-keep")
    if options.keep and option.cell_repeat > 1:
        raise InputError("--cell-keep holds the GPUs that --cell-repeat needs; leave out one of them")
    workers.configure(config)
    cells = Cells(config, catalog, entries, options)
    config.pluginmanager.register(cells, name)
    config.pluginmanager.register(Discretion(secret_values(options.site), cells.live_recorder))
    if not workers.is_worker(config):
        config.pluginmanager.register(Summary(config, catalog, entries, options, cells.interrupts))
        if not (option.collectonly or getattr(option, "xmlpath", True)):
            option.xmlpath = str(options.results / "junit.xml")
