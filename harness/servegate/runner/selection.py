"""From the selection flags to cells and their tests."""

import ast
import json
import re
from argparse import Namespace
from collections.abc import Callable, Sequence

from servegate.backends.rules import rule_problems
from servegate.catalog.load import Catalog, Entry, load_catalog, require_applied
from servegate.catalog.selection import named, suggestions
from servegate.catalog.spec import Problem
from servegate.errors import InputError
from servegate.gates.base import Case, cases_of
from servegate.record.result import OWN

Chosen = list[tuple[Entry, list[Case]]]


def catalog_for(args: Namespace) -> Catalog:
    image = [f"image={json.dumps(args.cell_image)}"] if args.cell_image else []
    return load_catalog(args.cell_catalog, sets=[*image, *args.cell_set])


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
