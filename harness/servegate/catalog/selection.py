"""Cells are opt-in: one runs only when it is named."""

from collections.abc import Sequence
from fnmatch import fnmatchcase

from servegate.catalog.load import Catalog, Entry
from servegate.catalog.names import filter_markers, names_in, positive_names
from servegate.errors import InputError
from servegate.text import escaped, nearest


def named(catalog: Catalog, *, cells: Sequence[str], markexpr: str, unread: bool = False) -> list[Entry]:
    """The entries that `--cell` or `-m` names, in file order. `-m` and `-k` then filter their tests.

    `unread` adds the catalogs that cannot be read. An id that matches nothing may then be one of theirs.
    """
    by_id = {entry.id for entry in catalog.unread if unread}
    by_id |= {cell_id for pattern in cells for cell_id in _matches(catalog, pattern, required=not by_id)}
    names = positive_names(markexpr)
    return [
        entry
        for entry in catalog.entries.values()
        if entry.id in by_id or (_is_named(entry, names) and (not entry.agentic or "agentic" in names))
    ]


def suggestions(catalog: Catalog, markexpr: str) -> list[str]:
    """Lines that tell why `-m` may not select what was meant."""
    entries = catalog.entries.values()
    known = {*filter_markers(), *(marker for entry in entries for marker in entry.markers)}
    lines = []
    for name in dict.fromkeys(name for name, _ in names_in(markexpr) if name not in known):
        if name in catalog.entries:
            lines.append(f"'{name}' is a cell, not a marker; write --cell={name}")
        elif close := nearest(name, sorted(known)):
            lines.append(escaped(f"no marker '{name}'; did you mean '{close}'?"))
    names = positive_names(markexpr)
    chosen = [entry for entry in entries if _is_named(entry, names)]
    if chosen and "agentic" not in names and all(entry.agentic for entry in chosen):
        wanted = f"({markexpr}) and agentic"
        lines.append(f'these cells replay agent traces, which takes hours; write -m "{wanted}"')
    if not chosen and not lines and names and names <= known and entries:
        models = ", ".join(dict.fromkeys(entry.model for entry in entries))
        lines.append(
            f"cells run only when -m names their model or one of their tags; the models are {models}"
        )
    return lines


def _is_named(entry: Entry, names: set[str]) -> bool:
    return not names.isdisjoint(marker for marker in entry.markers if marker != entry.backend)


def _matches(catalog: Catalog, pattern: str, *, required: bool) -> list[str]:
    wanted = pattern.strip().lower()
    found = [cell_id for cell_id in catalog.entries if fnmatchcase(cell_id, wanted)]
    if found or not required:
        return found
    if any(cell_id.startswith((f"{wanted}-", f"{wanted}_")) for cell_id in catalog.entries):
        close: str | None = f"{wanted}*"
    else:
        close = nearest(wanted, catalog.entries)
    general = "a cell's id is <model>-<key>, and --cell-catalog adds yours"
    advice = f"did you mean '{close}'?" if close else general
    unread = "".join(f"\n{entry.problems[0]}" for entry in catalog.unread)
    raise InputError(escaped(f"--cell {pattern} matches no cell; {advice}") + unread)
