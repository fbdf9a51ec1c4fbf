"""From the selection flags to cells and their tests. Cells are opt-in: one runs only when it is named."""

import ast
import json
import re
from argparse import Namespace
from collections.abc import Callable, Sequence
from fnmatch import fnmatchcase

from servegate.backends.rules import rule_problems
from servegate.catalog.load import Catalog, Entry, load_catalog, require_applied
from servegate.catalog.names import filter_markers, names_in, positive_names
from servegate.catalog.spec import Problem
from servegate.errors import InputError
from servegate.gates.base import Case, cases_of
from servegate.record.result import OWN
from servegate.text import escaped, nearest

Chosen = list[tuple[Entry, list[Case]]]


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
        models = ", ".join(catalog.own_models or dict.fromkeys(entry.model for entry in entries))
        models += ", and those that ship with servegate" * bool(catalog.own_models)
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


def overrides(args: Namespace) -> list[str]:
    """Each as `--cell-set` takes it."""
    image = [f"image={json.dumps(args.cell_image)}"] if args.cell_image else []
    return [*image, *args.cell_set]


def catalog_for(args: Namespace) -> Catalog:
    return load_catalog(args.cell_catalog, sets=overrides(args))


def problems_of(entry: Entry, image_env: dict[str, str] | None = None) -> list[Problem]:
    """What is wrong with the cell as written, and the rules that it breaks."""
    if entry.cell is None:
        return entry.problems
    return [entry.problem(each.field, each.message) for each in rule_problems(entry.cell, image_env)]


def check_fit(args: Namespace, entries: Sequence[Entry]) -> None:
    """Refuse flags that make no sense for the cells that are left after filtering."""
    require_applied(args.cell_set, entries)
    backends = sorted({entry.backend for entry in entries if entry.cell})
    if args.cell_image and len(backends) > 1:
        raise InputError(
            f"--cell-image: one image cannot serve {' and '.join(backends)}; "
            f'narrow the selection, as in -m "... and {backends[0]}"'
        )


def require_one(entries: Sequence[Entry], what: str) -> None:
    if len(entries) > 1:
        ids = ", ".join(entry.id for entry in entries[:6]) + (", ..." if len(entries) > 6 else "")
        raise InputError(
            f"{what} takes one cell, and {len(entries)} are selected ({ids}); name one with --cell"
        )


def choose(catalog: Catalog, args: Namespace, *, everything: bool = False, unread: bool = False) -> Chosen:
    """What pytest would run. With `everything`, naming no cell at all means the whole catalog.

    With `unread`, the catalogs that cannot be read are among them, whatever the selection.
    """
    if everything and not args.cell and not args.markexpr:
        entries = list(catalog.entries.values())
    else:
        entries = named(catalog, cells=args.cell, markexpr=args.markexpr, unread=unread)
    by_marker, by_keyword = _expression("-m", args.markexpr), _expression("-k", args.keyword)

    def wanted(entry: Entry, case: Case) -> bool:
        markers = (*entry.markers, *case.markers)
        file, _, function = (case.gate.test if case.gate else "").rpartition("/")[2].partition("::")
        words = " ".join([file, f"{function}[{entry.id}-{case.test}]", *markers]).lower()
        return by_marker(markers.__contains__) and by_keyword(lambda word: word.lower() in words)

    chosen = []
    for entry in entries:
        cases = cases_of(entry.cell)
        # A cell with no tests of its own is there for a user's.
        if (kept := [case for case in cases if wanted(entry, case)]) or (
            not cases and wanted(entry, Case(OWN, ""))
        ):
            chosen.append((entry, kept))
        elif unread and entry.unread:
            chosen.append((entry, cases[:1]))
    check_fit(args, [entry for entry, _ in chosen])
    return chosen


def nothing_selected(catalog: Catalog, markexpr: str) -> str:
    unread = (str(entry.problems[0]) for entry in catalog.unread)
    return "\n".join(["no cell is selected", *suggestions(catalog, markexpr), *unread])


def _expression(flag: str, text: str) -> Callable[[Callable[[str], bool]], bool]:
    """pytest's little language of names, `and`, `or`, `not` and brackets."""
    if not text.strip():
        return lambda _: True
    keywords = ("and", "or", "not")
    quoted = re.sub(r"[^\s()]+", lambda word: word[0] if word[0] in keywords else f"x[{word[0]!r}]", text)
    error = InputError(f"{flag} {text!r}: join names with and, or, not and brackets")

    def holds(node: ast.expr, matches: Callable[[str], bool]) -> bool:
        match node:
            case ast.BoolOp(op, values):
                return (all if isinstance(op, ast.And) else any)([holds(each, matches) for each in values])
            case ast.UnaryOp(ast.Not(), operand):
                return not holds(operand, matches)
            case ast.Subscript(ast.Name(), ast.Constant(str(name))):
                return matches(name)
        raise error

    try:
        tree = ast.parse(quoted.strip(), mode="eval").body
    except (SyntaxError, ValueError, RecursionError):
        raise error from None
    return lambda matches: holds(tree, matches)
