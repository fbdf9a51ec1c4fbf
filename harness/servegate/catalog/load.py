"""Loads catalog files. A broken cell is an entry with problems, and never stops another."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from servegate import bundled as shipped
from servegate.catalog import checks, for_each
from servegate.catalog.axes import Values
from servegate.catalog.builder import build
from servegate.catalog.cell import Cell
from servegate.catalog.definition import Definition, Document, read_definitions
from servegate.catalog.inheritance import Inheritance, Merged, keep_threshold_limits, rebased
from servegate.catalog.names import MAX_NAME_LENGTH, marker_problem, name_problem, tidy
from servegate.catalog.overrides import OPTION, Override
from servegate.catalog.parser import MAX_VALUES
from servegate.catalog.pasted import settled
from servegate.catalog.spec import FieldPath, Place, Problem
from servegate.catalog.tree import List, Map, Scalar, children, is_null, place_of, size, text_of
from servegate.errors import InputError
from servegate.registry import registered
from servegate.text import escaped, hint, nearest

_CELL_VALUES = 50
"""What a cell adds towards MAX_VALUES, however little it says."""


@dataclass(frozen=True)
class Entry:
    """A cell, or enough of a broken one to select it and report it."""

    id: str
    model: str
    backend: str
    tags: tuple[str, ...]
    agentic: bool
    file: Path
    line: int
    cell: Cell | None
    problems: list[Problem]
    overridden: tuple[str, ...]
    """The dotted keys that `--cell-set` changed."""
    tree: Map = field(repr=False, compare=False)
    unread: bool = False
    """It stands for a given file or document whose cells are not known, so every selection has it."""

    @property
    def markers(self) -> tuple[str, ...]:
        model = () if marker_problem(self.model) else (self.model,)
        return tuple(dict.fromkeys(filter(None, (*model, self.backend, *self.tags))))

    @property
    def is_shipped(self) -> bool:
        return self.file.parent == shipped.CELLS

    def problem(self, field_path: FieldPath, message: str) -> Problem:
        """A problem at the line that set the field, which may be in a cell that this one extends."""
        return Problem(place_of(self.tree, field_path), field_path, message)


@dataclass(frozen=True)
class Catalog:
    """Every cell that was found, by id."""

    entries: dict[str, Entry]
    problems: list[Problem]
    """Those that belong to no cell."""
    ignored: list[Problem] = field(default_factory=list)
    """Other tools' files in a folder of catalogs."""

    @property
    def unread(self) -> list[Entry]:
        return [entry for entry in self.entries.values() if entry.unread]

    @property
    def own_models(self) -> list[str]:
        """Those of the user's catalogs that `-m` can name."""
        own = (entry for entry in self.entries.values() if not (entry.is_shipped or entry.unread))
        return list(dict.fromkeys(entry.model for entry in own if entry.model in entry.markers))


def load_catalog(paths: Sequence[Path] = (), *, sets: Sequence[str] = (), bundled: bool = True) -> Catalog:
    overrides = [Override.parse(text) for text in sets]
    ours = catalog_files([shipped.CELLS]) if bundled and shipped.CELLS.is_dir() else []
    files = {file: file in ours for file in (*ours, *catalog_files(paths))}
    definitions: list[Definition] = []
    held = [(path, catalog_files([path])) for path in paths]
    problems = [Problem(Place(path), (), "holds no .yaml or .yml file") for path, found in held if not found]
    given = {file for path, found in held if not Path(path).expanduser().is_dir() for file in found}
    ignored: dict[Path, Problem] = {}
    for file, is_bundled in files.items():
        read = read_definitions(file, bundled=is_bundled)
        if read and file not in given and all(each.document.foreign for each in read):
            ignored[file] = Problem(Place(file), (), "is left out: a catalog has model and cells")
            continue
        definitions += read
        if not read:
            problems.append(Problem(Place(file), (), "is empty; a catalog needs model and cells"))
    for path, found in held:
        if found and all(file in ignored for file in found):
            problems.append(Problem(Place(path), (), "holds no catalog: no file has model and cells"))

    entries: dict[str, Entry] = {}
    guessed: dict[Document, list[Entry]] = {}
    for document, entry in _entries(definitions, overrides):
        first = entries.get(entry.id)
        if document.unread and not document.bundled:
            guessed.setdefault(document, []).append(entry)
        elif first and files[first.file] == files[entry.file]:
            message = f"cell {entry.id} is also defined at {Place(first.file, first.line)}; rename one"
            clash = Problem(Place(entry.file, entry.line), ("cells",), message)
            tags = tuple(dict.fromkeys(first.tags + entry.tags))
            entries[entry.id] = replace(first, cell=None, tags=tags, problems=[*first.problems, clash])
        else:
            entries[entry.id] = entry
    for group in [*guessed.values(), *([_blank(problem)] for problem in problems)]:
        for entry in group:
            cell_id, count = entry.id, 1
            # Its id is a guess, which must not break a cell that has it by right.
            while cell_id in entries and not files.get(entries[cell_id].file):
                cell_id = f"{entry.id}_{(count := count + 1)}"
            entries[cell_id] = replace(entry, id=cell_id, unread=entry is group[0])
    return Catalog(entries, problems, list(ignored.values()))


def _blank(problem: Problem) -> Entry:
    """For a file or folder that holds nothing."""
    file = Path(problem.place.file)
    name = tidy(file.stem)
    return Entry(f"{name}-unreadable", name, "", (), False, file, 1, None, [problem], (), Map(Place(file)))


def catalog_files(paths: Sequence[Path]) -> list[Path]:
    """The files that these files and folders stand for, each once."""
    files = []
    for given in paths:
        try:
            path = Path(given).expanduser()
            if not path.exists():
                close = nearest(path.name, (other.name for other in path.parent.glob("*")))
                advice = f"; did you mean {path.with_name(close)}?" if close else ""
                raise InputError(f"catalog {given}: no such file or folder{advice}")
            files += _within(path) if path.is_dir() else [path]
        except (OSError, RuntimeError) as error:
            raise InputError(f"catalog {given}: {error}") from None
    # A pipe, as from <(servegate import ...), has no real path.
    return list(dict.fromkeys(file.resolve() if file.is_file() else file for file in files))


def require_applied(sets: Sequence[str], entries: Sequence[Entry]) -> None:
    """Refuse a `--cell-set` that changed none of the selected cells."""
    if not any(entry.cell for entry in entries):
        return
    for override in map(Override.parse, sets):
        if any(override.key in entry.overridden for entry in entries):
            continue
        section, *rest = override.path
        names = [name for entry in entries for name in children(entry.tree.items.get(section))]
        unknown = rest and rest[0] not in names
        missing = f"{section}.{rest[0]}{hint(rest[0], names)}" if unknown else override.key
        raise InputError(escaped(f"{OPTION} {override.key}: no selected cell has {missing}"))


def _within(folder: Path) -> list[Path]:
    """Hidden names are left out: they are editors' locks, macOS's resource forks and other tools' folders."""
    named = (file for file in folder.rglob("*") if file.suffix.lower() in (".yaml", ".yml"))
    visible = (file for file in named if not any(part[0] == "." for part in file.relative_to(folder).parts))
    return sorted(filter(Path.is_file, visible))


def _entries(
    definitions: Sequence[Definition], overrides: Sequence[Override]
) -> Iterator[tuple[Document, Entry]]:
    inheritance = Inheritance(definitions)
    spent: Counter[Path] = Counter()
    for definition in definitions:
        if definition.abstract:
            continue
        file = definition.document.file
        merged = Merged(definition.body, definition.document.model, ())
        variants: list[tuple[str, Values]] = []
        if spent[file] <= MAX_VALUES:
            merged = inheritance.merged(definition)
            try:
                variants = list(for_each.variants(merged.body))
            except InputError as error:
                problem = Problem(place_of(merged.body, ("for_each",)), ("for_each",), str(error))
                merged = replace(merged, problems=(*merged.problems, problem))
            spent[file] += max(len(variants), 1) * (_CELL_VALUES + size(_whole(definition, merged)))
        if spent[file] > MAX_VALUES:
            message = f"the file's cells expand past the limit of {MAX_VALUES:,} values; split it"
            merged, variants = replace(merged, problems=(Problem(definition.body.place, (), message),)), []
        for suffix, values in variants or [("", {})]:
            body = rebased(for_each.fill(merged.body, values), file.parent)
            yield definition.document, _entry(definition, suffix, replace(merged, body=body), overrides)


def _whole(definition: Definition, merged: Merged) -> Map:
    return Map(definition.body.place, merged.body.items | ({"model": merged.model} if merged.model else {}))


def _entry(definition: Definition, suffix: str, merged: Merged, overrides: Sequence[Override]) -> Entry:
    document, place = definition.document, definition.body.place
    problems = [*document.problems, *merged.problems]
    if problem := name_problem(definition.key + suffix):
        problems.append(Problem(place, ("for_each",), f"the cell's key, with its values, {problem}"))
    cell_id = f"{document.name}-{(definition.key + suffix)[:MAX_NAME_LENGTH]}"
    tree = _whole(definition, merged)
    overridden: list[str] = []
    for override in overrides:
        tree, keys = override.apply(tree)
        overridden += keys
    tree = keep_threshold_limits(merged.body, tree, overridden)

    cell = None
    if not problems:
        cell, problems = build(Cell, Map(place, tree.items | {"id": Scalar(place, cell_id, plain=False)}))
    if cell:
        cell = settled(cell, tree)
        for path, text in checks.problems(cell):
            where = place_of(tree, path)
            cause = f" (with {OPTION} {', '.join(overridden)})" if overridden and where != OPTION else ""
            problems.append(Problem(where, path, text + cause))
        cell = None if problems else cell.model_copy(update={"file": document.file, "line": place.line})

    backend = text_of(tree.items.get("backend")).lower()
    tags = tree.items.get("tags")
    named = map(text_of, tags.items if isinstance(tags, List) else ())
    workloads = children(tree.items.get("perf")).values()
    return Entry(
        id=cell_id,
        model=document.name,
        backend=backend if backend in registered("backends") else "",
        tags=tuple(tag for tag in named if not marker_problem(tag)),
        agentic=any(not is_null(children(workload).get("traces")) for workload in workloads),
        file=document.file,
        line=place.line or 1,
        cell=cell,
        problems=problems,
        overridden=tuple(dict.fromkeys(overridden)),
        tree=tree,
    )
