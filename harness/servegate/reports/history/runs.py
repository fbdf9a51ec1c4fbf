"""Reads earlier runs from results folders and junit files, keeping little of each."""

import math
import os
import sys
from collections import defaultdict
from collections.abc import Callable, Container, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from datetime import UTC, datetime
from functools import cache
from operator import attrgetter
from pathlib import Path
from typing import NamedTuple
from xml.etree import ElementTree

from pydantic_core import from_json

from servegate import registry
from servegate.analysis.causes import identity
from servegate.errors import InputError
from servegate.record.result import SCHEMA, Result
from servegate.record.store import ATTEMPTS, RESULT, read_result
from servegate.record.verdict import Verdict
from servegate.reports import junit
from servegate.reports.causes import identity_of
from servegate.reports.failure import blamed_node, explained, other_misses
from servegate.reports.inputs import Inputs, meant_as_junit
from servegate.reports.properties import marks, setting_apart
from servegate.reports.rows import SHUTDOWN, Row, read_verdict, reported
from servegate.text import naturally, printable

_PROPERTIES = ("cell", "test", "verdict", "cause", "evidence", "node", "image", "started", "marks")
_OF_A_SHUTDOWN = (SHUTDOWN, "shutdown_cause", "shutdown_evidence", "shutdown_node")
SILENT = (Verdict.SKIPPED, Verdict.CANCELLED, Verdict.KNOWN_FAILURE)
"""Such a run says nothing of its test."""
_ARCHIVES = (".zip", ".tar", ".gz", ".tgz", ".zst")

Test = tuple[str, str]
"""A cell and one of its tests."""


class Source(NamedTuple):
    """One run of a cell, and where it is stored."""

    order: float
    """When it started. One with no time has its place among the files' names, and so comes first."""
    day: str
    name: str
    """Its results folder or junit file, within the history."""
    folder: Path | None
    """Where it has a result.json."""

    def __str__(self) -> str:
        return f"{self.day} ({self.name})" if self.day and self.name else self.day or self.name or "this run"


class TestRun(NamedTuple):
    """One run of one test."""

    source: Source
    verdict: Verdict
    causes: tuple[str, ...]
    """Where it is red, the `identity` of its cause and of each other check that it missed."""
    node: str
    image: str
    conditions: str
    """Figures are alike only where this is."""
    figures: tuple[float | None, ...]
    """In the order of `trends()`."""


@cache
def trends() -> dict[str, bool]:
    """The figures that are followed, and whether higher is better."""
    return {name: up for gate in registry.gates().values() for name, up in gate.summary.trends.items()}


def read_history(
    paths: Sequence[Path], current: Inputs, warn: Callable[[str], None]
) -> dict[Test, list[TestRun]]:
    """Each test's runs, oldest first. A run that is stored twice counts once."""
    found: dict[Test, dict[tuple[float, str], TestRun]] = defaultdict(dict)
    recorded: set[tuple[str, str, str]] = set()
    files = (each for path in paths for each in _files(path, warn))
    # Results first: most testcases repeat one, and then need not be read.
    for place, (file, name) in enumerate(sorted(files, key=lambda each: each[0].name != RESULT)):
        try:
            if file.name == RESULT:
                result = _read(file)
                runs = list(_of_result(result, file.parent, name))
                started = result.started.isoformat()
                recorded.update((result.cell, each.test, started) for each in result.outcomes)
            else:
                runs = [] if file.resolve() in current.files else list(_of_junit(file, name, place, recorded))
        except InputError as error:
            # Its advice is to run it again, which the past cannot.
            warn(f"passed over {str(error).rpartition('; ')[0] or error}")
            continue
        for test, run in runs:
            if run.verdict not in SILENT:
                known = found[test].setdefault(key := (run.source.order, run.node), run)
                found[test][key] = max(known, run, key=lambda it: (it.verdict.red, bool(it.source.folder)))
    return {test: [runs[key] for key in sorted(runs)] for test, runs in found.items()}


def of_row(row: Row, source: Source) -> TestRun:
    others = (identity(row.verdict, text, "") for text in explained(row.detail, "also"))
    causes = (identity_of(row), *others) if row.red else ()
    figures = {name: row.figure(name) for name in (*trends(), "questions") if name in row.facts}
    return _run(source, row.verdict, causes, row["node"], row["image"], row.items("marks"), figures)


def source_at(started: str, name: str = "", folder: Path | None = None) -> Source | None:
    with suppress(ValueError, OverflowError):
        time = datetime.fromisoformat(started)
        time = time.astimezone(UTC) if time.tzinfo else time.replace(tzinfo=UTC)
        return Source(time.timestamp(), sys.intern(time.date().isoformat()), name, folder)
    return None


def _files(root: Path, warn: Callable[[str], None]) -> Iterator[tuple[Path, str]]:
    """With the name of the run that each belongs to."""
    if root.is_file():
        yield root, root.name
        return
    seen: set[tuple[int, int]] = set()
    walk = os.walk(root, onerror=lambda e: warn(f"passed over {e.filename}: {e.strerror}"), followlinks=True)
    for parent, folders, names in walk:
        folder = Path(parent)
        if (real := attrgetter("st_dev", "st_ino")(folder.stat())) in seen:
            folders.clear()
            continue
        seen.add(real)
        within = folder.parts[len(root.parts) :]
        # Of a cell's folder, only the earlier runs can hold more.
        wanted = (each for each in folders if each != ".git" and (RESULT not in names or each == ATTEMPTS))
        folders[:] = sorted(wanted, key=naturally)
        for name in sorted(names, key=naturally):
            if name == RESULT:
                yield folder / name, _name(within if ATTEMPTS in within else within[:-1] or within)
            elif name.endswith(".xml") and (meant_as_junit(folder / name) or _may_be_junit(folder / name)):
                yield folder / name, _name(within if name == "junit.xml" and within else (*within, name))
            elif name.endswith(_ARCHIVES) and RESULT not in names:
                warn(f"passed over {folder / name}: an archive is not read; unpack it")


def _may_be_junit(file: Path) -> bool:
    """Other tools' XML is left alone, but a file that is no XML at all is to be named."""
    try:
        return ElementTree.parse(file).getroot().tag.startswith("testsuite")
    except (OSError, ElementTree.ParseError, ValueError, LookupError):
        return True


def _name(parts: Iterable[str]) -> str:
    return sys.intern(printable("/".join(parts), 100))


def _read(file: Path) -> Result:
    """Half of a result is timelines. What cannot be read in this quicker way is read, or named, as ever."""
    with suppress(OSError, ValueError, LookupError, TypeError):
        stored = from_json(file.read_bytes())
        for outcome in stored["outcomes"]:
            outcome["activity"] = None
        if stored["schema"] == SCHEMA:
            return Result.model_validate(stored)
    return read_result(file.parent)


def _of_result(result: Result, folder: Path, name: str) -> Iterator[tuple[Test, TestRun]]:
    """As `rows_of` would give them, at a fraction of its cost."""
    source = source_at(result.started.isoformat(), name, folder) or Source(0, "", name, folder)
    cell, image = printable(result.cell, 1000), printable(result.used.image_digest or result.used.image or "")
    runs = []
    for outcome in reported(result):
        verdict, node = read_verdict(outcome.verdict), printable(blamed_node(result, outcome))
        test, causes = printable(outcome.test, 1000), []
        if verdict.red:
            evidence = printable(outcome.fault.evidence if outcome.fault else "", 1000)
            causes.append(identity(verdict, printable(outcome.cause, 1000), evidence, cell, node, test=test))
            causes += (identity(verdict, printable(text, 600), "") for text in other_misses(outcome))
        figures = outcome.measurement.figures() if outcome.measurement else {}
        run = _run(source, verdict, causes, node, image, marks(result, outcome), figures)
        runs.append(((cell, test), run))
    return _with_clean_stops(runs)


def _of_junit(
    file: Path, name: str, place: int, recorded: Container[tuple[str, str, str]]
) -> Iterator[tuple[Test, TestRun]]:
    root = junit.read_junit(file)
    cases, starts = [], set()
    for case in junit.testcases(root):
        facts = junit.properties_of(case, ("cell", "test", "started"))
        starts.add(started := facts.get("started", ""))
        # Only junit knows of a test that failed after its measurement was recorded.
        if len(case) > 1 or (facts.get("cell"), facts.get("test"), started) not in recorded:
            cases.append(case)
    rows = junit.rows_from_testcases(cases, {*_PROPERTIES, *_OF_A_SHUTDOWN, *trends(), "questions"})
    sources = {started: source_at(started, name) for started in starts}
    ends = (_end_of(suite, name) for suite in root.iter("testsuite"))
    known = list(filter(None, sources.values())) or filter(None, ends)
    whole = max(known, key=lambda each: each.order, default=Source(place, "", name, None))
    yield from _with_clean_stops(
        [((row.cell, row.test), of_row(row, sources.get(row["started"]) or whole)) for row in rows]
    )
    # A test that is not a cell's has a row only where it failed.
    ours = {row.names for row in rows}
    for case in cases:
        names = (case.get("classname", ""), case.get("name", ""))
        if names not in ours and case.find("skipped") is None:
            yield (names[0] or "pytest", names[1]), _run(whole, Verdict.PASSED, (), "", "", (), {})


def _end_of(suite: ElementTree.Element, name: str) -> Source | None:
    """By its start, a copy of tonight's junit file would be older than tonight's cells."""
    source = source_at(suite.get("timestamp", ""), name)
    with suppress(ValueError):
        if source and 0 < (seconds := float(suite.get("time", ""))) < math.inf:
            return source._replace(order=source.order + seconds)
    return source


def _with_clean_stops(runs: Sequence[tuple[Test, TestRun]]) -> Iterator[tuple[Test, TestRun]]:
    """`shutdown` has a row only where it failed, but its history needs the runs in which it did not."""
    yield from runs
    passed = {(cell, run.source): run for (cell, _), run in runs if run.verdict is Verdict.PASSED}
    yield from (((cell, SHUTDOWN), run) for (cell, _), run in passed.items())


def _run(
    source: Source,
    verdict: Verdict,
    causes: Iterable[str],
    node: str,
    image: str,
    marked: Iterable[str],
    figures: Mapping[str, float | None],
) -> TestRun:
    conditions = f"{setting_apart(marked)} {figures.get('questions') or 0:g}"
    trusted = verdict in (Verdict.PASSED, Verdict.REGRESSED, Verdict.FLAKY)
    values = (figures.get(name) if trusted else None for name in trends())
    kept = tuple(value if value is not None and math.isfinite(value) else None for value in values)
    node, image, conditions = map(sys.intern, (node, image, conditions))
    return TestRun(source, verdict, tuple(map(sys.intern, causes)), node, image, conditions, kept)
