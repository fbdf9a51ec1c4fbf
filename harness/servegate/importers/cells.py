"""The cells that an import has made so far, and what it could not carry over."""

from collections.abc import Container, Sequence
from itertools import count
from typing import Any

from servegate.catalog import checks, limits
from servegate.catalog.cell import Cell, Model
from servegate.catalog.names import marker_problem, tidy
from servegate.errors import InputError
from servegate.importers.server import EngineName, Note, ServerFlags
from servegate.text import escaped

_MAX_ENTRIES_NAMED = 3


class ImportedCells:
    """Collects cells under unique names, and a note for each thing that was left out."""

    def __init__(self, engine: EngineName, image: str) -> None:
        self.engine: EngineName = engine
        self._image = image
        self._models: dict[str, Model] = {}
        self._cells: dict[str, dict[str, Cell]] = {}
        self._notes: dict[str, dict[str, None]] = {}

    def note_for(self, entry: str) -> Note:
        return lambda message: self._notes.setdefault(message, {}).setdefault(entry)

    def add(
        self, repo: str, key: Sequence[str], server: ServerFlags, arch: tuple[str, ...], **fields: Any
    ) -> None:
        """`key` is the words of the cell's key, and `fields` are the cell's other fields."""
        model = self._model(repo)
        cells = self._cells.setdefault(repo, {})
        name = _unique("_".join(filter(None, key)), cells)
        cell = Cell(
            id=f"{model.name}-{name}",
            model=model,
            backend=self.engine,
            image=self._image,
            gpus=server.gpus(arch),
            args=server.args(),
            env=server.env,
            **fields,
        )
        if problem := next(checks.problems(cell), None):
            raise InputError(f"{'.'.join(problem[0])}: {problem[1]}")
        cells[name] = cell

    def cells(self) -> list[Cell]:
        """Those of one model together, as a catalog document holds them."""
        return [cell for cells in self._cells.values() for cell in cells.values()]

    def notes(self) -> list[str]:
        """One line for each thing that was not carried over, with the entries that had it."""
        lines = []
        for message, entries in self._notes.items():
            more = (
                f" and {len(entries) - _MAX_ENTRIES_NAMED} more" if len(entries) > _MAX_ENTRIES_NAMED else ""
            )
            lines.append(escaped(f"{message} [{', '.join(list(entries)[:_MAX_ENTRIES_NAMED])}{more}]"))
        return lines

    def _model(self, repo: str) -> Model:
        if repo not in self._models:
            taken = {model.name for model in self._models.values()}
            name = tidy(repo.rstrip("/").rpartition("/")[2])
            if name in taken or marker_problem(name):
                name = tidy(repo if "/" in repo else f"model_{repo}")
            self._models[repo] = Model(name=_unique(name, taken), repo=repo)
        return self._models[repo]


def _unique(wanted: str, taken: Container[str]) -> str:
    stem = tidy(wanted)[: limits.NAME_LENGTH - len("_9999")]
    return next(name for n in count(1) if (name := stem if n == 1 else f"{stem}_{n}") not in taken)
