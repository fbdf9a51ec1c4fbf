"""Finds a report's junit files and results, and merges them so that no test counts twice."""

import json
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from operator import attrgetter
from pathlib import Path

from servegate.errors import InputError
from servegate.record.result import Result
from servegate.record.store import ATTEMPTS, OVERLAY, RESULT, find_results, last_attempt, read_result
from servegate.record.verdict import Verdict
from servegate.reports.causes import BadNode
from servegate.reports.junit import read_junit, rows_from_testcases, testcases, times_in
from servegate.reports.rows import Row, rows_of
from servegate.text import naturally


@dataclass(frozen=True)
class Run:
    result: Result
    folder: Path


@dataclass
class Inputs:
    """All that a report is made from."""

    rows: list[Row] = field(default_factory=list)
    runs: list[Run] = field(default_factory=list)
    earlier: list[Run] = field(default_factory=list)
    """From attempts/. They have no rows: a run that was replaced does not decide today's verdict."""
    files: list[Path] = field(default_factory=list)
    """The junit files, resolved."""
    bad_nodes: list[BadNode] = field(default_factory=list)
    """Only a history tells."""
    problems: list[str] = field(default_factory=list)


def gather(
    paths: Sequence[Path], *, planned: Sequence[str] = (), earlier: bool = False, output: Path | None = None
) -> Inputs:
    """What cannot be read is a red row, or an InputError where there is nothing else to report."""
    inputs = Inputs()
    sources: list[list[Row]] = []
    unread: list[Row] = []

    def damaged(name: str, error: InputError) -> None:
        inputs.problems.append(str(error))
        unread.append(Row.red_for(name, "", Verdict.INVALID, str(error).removeprefix(f"{name}: ")))

    folders: dict[Path, Path] = {}
    files: dict[Path, Path] = {}
    for path in paths:
        try:
            own_folders, own_files = _search(path, output)
        except InputError as error:
            if planned:
                # The cells that should have been there are red already.
                inputs.problems.append(str(error))
            else:
                damaged(str(path), error)
            continue
        folders |= {each.resolve(): each for each in own_folders}
        files |= {each.resolve(): each for each in own_files}
    for folder in folders.values():
        try:
            runs = _series(Run(read_result(folder), folder))
            inputs.runs += runs
            sources += [rows_of(run.result, run.folder) for run in runs]
        except InputError as error:
            damaged(folder.resolve().name, error)
    for file in files.values():
        try:
            cases = testcases(root := read_junit(file))
            if not (cases or planned):
                raise InputError(f"{file}: holds no test; its job selected none, or ended before the first")
        except InputError as error:
            damaged(str(file), error)
            continue
        times = times_in(root)
        sources.append(rows := [replace(row, file_times=times) for row in rows_from_testcases(cases)])
        if not rows:
            inputs.problems.append(f"{file}: holds no cell's test")
    if not sources and not planned:
        raise InputError(inputs.problems[0] if inputs.problems else "give a junit file or a results folder")
    inputs.rows, inputs.files = [*_merged(sources), *unread], list(files)
    current = _distinct(inputs.runs)
    inputs.runs = list(current.values())
    if earlier:
        replaced = _distinct(_attempts(folders.values(), inputs.problems))
        inputs.earlier = [run for key, run in replaced.items() if key not in current]
    return inputs


def read_planned(path: Path) -> list[str]:
    """The cell ids in the output of `servegate plan`, as `json` or as `github`."""
    fix = "give the output of `servegate plan --format json` or `--format github`"
    try:
        plan = json.loads(path.read_bytes())
        entries, key = (plan["include"], "cell") if isinstance(plan, dict) else (plan, "id")
        cells = [entry[key] for entry in entries]
    except OSError as error:
        raise InputError(f"{path}: {error.strerror}; {fix}") from None
    except (ValueError, LookupError, TypeError, RecursionError):
        raise InputError(f"{path}: not a plan; {fix}") from None
    if not all(isinstance(cell, str) for cell in cells):
        raise InputError(f"{path}: a cell's id is not text; {fix}")
    return cells


def _search(path: Path, output: Path | None) -> tuple[list[Path], list[Path]]:
    """The cells' folders and the junit files."""
    if not path.exists():
        raise InputError(f"{path}: no such file or folder; give a junit file or a results folder")
    if not path.is_dir():
        return ([path.parent], []) if path.name == RESULT else ([], [path])
    folders = []
    with suppress(InputError):
        folders = sorted(find_results([path]), key=_in_order)
    files = [
        file
        for file in sorted(path.rglob("*.xml"), key=_in_order)
        if not {ATTEMPTS, OVERLAY} & set(file.relative_to(path).parts)
        and not (output and file.resolve() == output.resolve())
        and meant_as_junit(file)
    ]
    if not (folders or files):
        raise InputError(f"{path}: holds no {RESULT} and no junit file; give the folder that a run wrote to")
    return folders, files


def _in_order(path: Path) -> list[tuple[str, str]]:
    return list(map(naturally, path.parts))


def _series(last: Run) -> list[Run]:
    """The runs of one `--cell-repeat` count together."""
    earlier = []
    for number in range(last_attempt(last.folder), 0, -1) if last.result.series else ():
        with suppress(InputError):
            folder = last.folder / ATTEMPTS / str(number)
            if (result := read_result(folder)).series == last.result.series:
                earlier.append(Run(result, folder))
    return [*reversed(earlier), last]


def meant_as_junit(file: Path) -> bool:
    try:
        with file.open("rb") as stream:
            return "junit" in file.name or b"<testsuite" in stream.read(4096)
    except OSError:
        return not file.is_dir()


def _merged(sources: Iterable[list[Row]]) -> list[Row]:
    """One run's test may be in several sources. Another run of that test is another row."""
    merged: dict[object, Row] = {}
    cancelled: set[tuple[str, str]] = set()
    first: dict[object, Row] = {}
    for rows in sources:
        seen: Counter[tuple[str, ...]] = Counter()
        for row in rows:
            # A user's test that shares a measurement has that one's name in junit, and its own in the record.
            testcase = (row.cell, row.names, row["node"], row["started"])
            other = first.setdefault(testcase, row) if row.names and row["started"] else row
            if other.test != row.test and (other.red or not row.red):
                continue
            if not row["started"]:
                # A killed worker's test, which its result also shows as cancelled, has no run to name.
                if row.verdict is not Verdict.CANCELLED or (row.cell, row.test) not in cancelled:
                    merged[len(merged)] = row
                continue
            seen[test := (row.cell, row.test, row["node"], row["started"])] += 1
            known = merged.setdefault((test, seen[test]), row)
            if row.red and not known.red:
                merged[test, seen[test]] = row
            if row.verdict is Verdict.CANCELLED:
                cancelled.add((row.cell, row.test))
    return list(merged.values())


def _distinct(runs: Iterable[Run]) -> dict[object, Run]:
    """Without the copies that two artifacts of one job hold."""
    identity = attrgetter("cell", "used.host", "started", "finished")
    return {identity(run.result): run for run in runs}


def _attempts(folders: Iterable[Path], problems: list[str]) -> Iterator[Run]:
    for folder in folders:
        for file in sorted((folder / ATTEMPTS).rglob(RESULT)):
            try:
                if OVERLAY not in file.relative_to(folder).parts:
                    yield Run(read_result(file.parent), file.parent)
            except InputError as error:
                problems.append(str(error))
