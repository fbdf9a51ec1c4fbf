"""Keeps what an earlier run left from passing for the run that is starting."""

import argparse
import os
import shlex
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from servegate.catalog.load import load_catalog
from servegate.catalog.selection import named
from servegate.errors import InputError
from servegate.record.verdict import Verdict
from servegate.reports.junit import to_xml
from servegate.reports.rows import Row

JUNIT = "junit.xml"
UNFINISHED = "unfinished-junit.xml"
"""Makes a results folder red until each selected cell has a record of the new run. So it does when empty."""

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


def mark_stale(results: Path, junit: Path | None, cells: Sequence[str] = ()) -> None:
    for path in (results / JUNIT, junit):
        if path and holds_junit(path):
            try:
                path.resolve().replace(backup_path(path))
            except OSError:
                with suppress(OSError):
                    os.truncate(path, 0)
    cause = "the last run in this folder ended before any cell started, or is still starting"
    advice = "Read that run's output. The other results here are from earlier runs."
    rows = [Row.red_for(cell, "", Verdict.CANCELLED, cause, advice=advice) for cell in cells or ["servegate"]]
    with suppress(OSError):
        (results / UNFINISHED).write_text(to_xml(rows), encoding="utf-8")


def clear_stale_mark(results: Path) -> None:
    """Once nothing in the folder can be mistaken for this run's."""
    with suppress(OSError):
        (results / UNFINISHED).unlink()


def mark_stale_for(words: Sequence[str], *, only_if_named: bool = True) -> None:
    """For a command line that may be wrong, of which only the few flags that matter here are read."""
    parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False, exit_on_error=False)
    parser.add_argument("--cell", nargs="?")
    parser.add_argument("-m", nargs="?")
    parser.add_argument("--cell-catalog", nargs="?", action="append", default=[], type=Path)
    parser.add_argument("--cell-results", nargs="?", default=Path("results"), type=Path)
    parser.add_argument("--junitxml", "--junit-xml", nargs="?")
    with suppress(argparse.ArgumentError, RuntimeError, ValueError):
        args, rest = parser.parse_known_args([*shlex.split(os.environ.get("PYTEST_ADDOPTS", "")), *words])
        dry = any(word.partition("=")[0] in _DRY for word in rest)
        if args.cell_results and not dry and (not only_if_named or args.cell or _names_a_cell(args)):
            mark_stale(args.cell_results.expanduser(), junit_path(args.junitxml) if args.junitxml else None)


def _names_a_cell(args: argparse.Namespace) -> bool:
    if not args.m:
        return False
    try:
        return bool(named(load_catalog([*filter(None, args.cell_catalog)]), cells=[], markexpr=args.m))
    except InputError:
        return bool(args.cell_catalog)
