"""What changed between two runs of a test, and the command that finds the first bad image."""

import shlex
from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import lru_cache
from pathlib import Path

from servegate import bundled, registry
from servegate.analysis.setup import config_diff, definition_diff, values_of
from servegate.errors import InputError
from servegate.gates.baseline import baseline_path
from servegate.record.result import Result
from servegate.record.store import BASELINE, read_result
from servegate.record.verdict import Verdict
from servegate.reports.history.runs import TestRun
from servegate.reports.rows import Row
from servegate.secrets import MASK
from servegate.text import printable, shown, without_logins


class Changes:
    """Reads a run's whole result again where it is needed. A cell's tests ask for the same one in turn."""

    def __init__(self) -> None:
        self._result = lru_cache(maxsize=16)(_result)

    def between(self, old: TestRun, new: TestRun) -> list[str]:
        """A junit file knows only the image and the node."""
        before, after = self._result(old.source.folder), self._result(new.source.folder)
        if before and after and before.definition and not after.definition:
            return ["the cell's entry in the catalog, which no longer loads"]
        if before and after:
            found = list(map(str, [*config_diff(before, after), *definition_diff(before, after)]))
        else:
            found = [f"image: {old.image} -> {new.image}"] if _differ(old.image, new.image) else []
        found += [f"node: {old.node} -> {new.node}"] if _differ(old.node, new.node) else []
        return [printable(without_logins(change)) for change in found]

    def bisect(self, row: Row, runs: Sequence[TestRun]) -> str:
        """Over the images of these runs, of which the first is green and the last is the row's."""
        good, bad = runs[0].image, runs[-1].image
        if not _differ(good, bad) or row.verdict in (Verdict.NODE, Verdict.CANCELLED):
            return ""
        between = dict.fromkeys(run.image for run in runs if run.image not in ("", good, bad))
        words = ["servegate", "bisect", row.cell, "--images", good, *between, bad]
        words += [f"--test={row.test}"] if registry.gate_of_kind(row["kind"]) or "::" in row.test else []
        if (folder := runs[-1].source.folder) and (result := self._result(folder)):
            words += _flags_of(result, folder)
        return shlex.join(words)


def _flags_of(result: Result, folder: Path) -> Iterator[str]:
    """Those that make the cell, and what it is held against, as they were in this run."""
    if (catalog := result.used.catalog) and not _is_shipped(Path(catalog)):
        yield f"--cell-catalog={shown(Path(catalog))}"
    values = values_of(result.definition)
    for key in dict.fromkeys(result.used.overridden):
        if key != "image" and key in values and MASK not in values[key]:
            yield f"--cell-set={key}={values[key]}"
    if baseline_path(folder / BASELINE, result.cell).exists():
        yield f"--cell-baselines={shown(folder / BASELINE)}"


def _result(folder: Path | None) -> Result | None:
    with suppress(InputError):
        return read_result(folder) if folder else None
    return None


def _differ(old: str, new: str) -> bool:
    return bool(old and new and old != new)


def _is_shipped(catalog: Path) -> bool:
    """The run may have had servegate installed in another place."""
    return catalog.parent.parts[-2:] == bundled.CELLS.parts[-2:] and (bundled.CELLS / catalog.name).exists()
