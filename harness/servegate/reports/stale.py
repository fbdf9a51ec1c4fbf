"""Keeps what an earlier run left from passing for the run that is starting."""

import argparse
import os
import shlex
from collections.abc import Collection, Sequence
from contextlib import suppress
from pathlib import Path

from servegate.catalog.load import load_catalog
from servegate.errors import InputError
from servegate.record.store import RESULT
from servegate.record.verdict import Verdict
from servegate.reports.junit import rows_from_junit, to_xml
from servegate.reports.rows import Row
from servegate.runner.selection import choose, named

JUNIT = "junit.xml"
UNFINISHED = "unfinished-junit.xml"
"""Makes a results folder red until each selected cell has a record of the new run. So it does when empty."""

_UNKNOWN = "servegate"
_DRY = {
    *("--co", "--collect-only", "--collectonly", "--setup-plan", "--setupplan", "--fixtures", "--funcargs"),
    *("--fixtures-per-test", "--markers", "--cache-show", "--help", "-h", "--version", "-V"),
    "--cancel",
}


def junit_path(given: str) -> Path:
    """As pytest reads `--junitxml`."""
    return Path(os.path.expandvars(given)).expanduser().absolute()


def backup_path(junit: Path) -> Path:
    """Where an earlier junit file waits until a new one is written."""
    real = Path(os.path.realpath(junit))
    return real.with_name(f"{real.name}.earlier")


def holds_junit(path: Path) -> bool:
    """`--junitxml` may also name /dev/stdout, a pipe, or by mistake any other file."""
    with suppress(OSError):
        if path.is_file():
            with path.open("rb") as file:
                return b"<testsuite" in file.read(4096)
    return False


def mark_stale(results: Path, junit: Path | None, cells: Collection[str] = ()) -> None:
    """Without `cells`, it is not known yet which the run selects."""
    usual = results / JUNIT
    # A run that writes another junit file leaves this one to the cells that it does not select.
    outdated = junit in (None, usual) or not _cells_in(usual).isdisjoint(cells)
    for path in (usual if outdated else None, junit):
        if path and holds_junit(path):
            try:
                path.resolve().replace(backup_path(path))
            except OSError:
                with suppress(OSError):
                    os.truncate(path, 0)
    _write_mark(results, _cells_in(results / UNFINISHED) | set(cells or [_UNKNOWN]))


def clear_stale_mark(results: Path, cells: Collection[str] = ()) -> None:
    """Once these cells have records of this run. Another's mark stays while its old result could mislead."""
    others = _cells_in(results / UNFINISHED).difference(cells)
    if stale := {cell for cell in others if os.path.exists(results / cell / RESULT)}:  # noqa: PTH110
        _write_mark(results, stale)
    else:
        with suppress(OSError):
            (results / UNFINISHED).unlink()


def mark_stale_for(words: Sequence[str], *, only_if_named: bool = True) -> None:
    """For a command line that may be wrong, of which only the few flags that matter here are read."""
    parser = argparse.ArgumentParser(
        add_help=False, allow_abbrev=False, exit_on_error=False, fromfile_prefix_chars="@"
    )
    parser.set_defaults(cell_set=[], cell_image=None)
    parser.add_argument("--cell", nargs="?", action="append", default=[], const="")
    parser.add_argument("-m", nargs="?", dest="markexpr", default="", const="")
    parser.add_argument("-k", nargs="?", dest="keyword", default="", const="")
    parser.add_argument("--cell-catalog", nargs="?", action="append", default=[], type=Path)
    parser.add_argument("--cell-results", nargs="?", default=Path("results"), type=Path)
    parser.add_argument("--junitxml", "--junit-xml", nargs="?")
    with suppress(argparse.ArgumentError, RuntimeError, ValueError):
        words = [*shlex.split(os.environ.get("PYTEST_ADDOPTS", "")), *words]
        args, rest = parser.parse_known_args([w for w in words if w[:1] != "@" or os.path.isfile(w[1:])])  # noqa: PTH113
        if not args.cell_results or any(word.partition("=")[0] in _DRY for word in rest):
            return
        if (cells := _selected(args) if only_if_named else []) is not None:
            junit = junit_path(args.junitxml) if args.junitxml else None
            mark_stale(args.cell_results.expanduser(), junit, cells)


def _selected(args: argparse.Namespace) -> list[str] | None:
    """None where no cell is named, and empty where it cannot be told which."""
    if not (args.cell or args.markexpr):
        return None
    try:
        catalog = load_catalog([*filter(None, args.cell_catalog)])
        if not named(catalog, cells=args.cell, markexpr=args.markexpr):
            return None
        return [entry.id for entry, _ in choose(catalog, args)]
    except InputError:
        return [] if args.cell or args.cell_catalog else None


def _cells_in(junit: Path) -> set[str]:
    with suppress(InputError):
        if holds_junit(junit):
            return {row.cell for row in rows_from_junit(junit)}
    return set()


def _write_mark(results: Path, cells: set[str]) -> None:
    cause = "the last run that selected it ended before any cell started, or is still starting"
    advice = "Read that run's output. Any result that it has here is from an earlier run."
    marked = sorted(cells - {_UNKNOWN} or cells)
    rows = [Row.red_for(cell, "", Verdict.CANCELLED, cause, advice=advice) for cell in marked]
    with suppress(OSError):
        (results / UNFINISHED).write_text(to_xml(rows), encoding="utf-8")
