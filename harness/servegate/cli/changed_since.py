"""Which cells differ from what they were at a git commit."""

import json
import os
import subprocess
import tempfile
from argparse import Namespace
from collections.abc import Iterator, Sequence
from contextlib import suppress
from fnmatch import fnmatchcase
from pathlib import Path

from servegate import bundled
from servegate.catalog.cell import Cell
from servegate.catalog.load import Catalog, load_catalog
from servegate.catalog.spec import Spec
from servegate.errors import InputError
from servegate.record.verdict import FaultError
from servegate.runner.selection import Chosen, overrides, problems_of
from servegate.runtimes.container.overlay import dockerfile_of

_FLAG = "--changed-since"
_REMARKS = ("source", "note", "file", "line")


def changed(chosen: Chosen, args: Namespace, ref: str) -> Chosen:
    """Broken cells are always among them, as nothing shows that they are the same."""
    own = [path.expanduser().resolve() for path in args.cell_catalog]
    root, catalogs = _repository(own)
    tip = _git(root, "rev-parse", "--verify", "--quiet", "--end-of-options", f"{ref}^{{commit}}")
    if not tip:
        raise InputError(f"{_FLAG}: {root} has no commit {ref!r}; fetch it (in CI, with fetch-depth: 0)")
    # Where this branch left `ref`, so that what others have merged since then does not count.
    commit = (_git(root, "merge-base", tip.strip(), "HEAD") or tip).strip()
    before = _catalog_at(root, commit, catalogs, overrides(args)).entries
    edited = _git(root, "diff", "--name-only", "--no-renames", "-z", commit, "--")
    added = _git(root, "ls-files", "--others", "--exclude-standard", "-z")
    if edited is None or added is None:
        raise InputError(f"{_FLAG}: git cannot compare {root} with {ref!r}; `git diff {commit}` says why")
    files = [root / name for name in (edited + added).split("\0") if name]
    return [
        (entry, cases)
        for entry, cases in chosen
        if entry.cell is None
        or problems_of(entry)
        or entry.id not in before
        or _meaning(entry.cell) != _meaning(before[entry.id].cell)
        or any(_within(file, pattern) for pattern in _input_paths(entry.cell) for file in files)
    ]


def _repository(own: Sequence[Path]) -> tuple[Path, list[Path]]:
    """The one repository in which the ref has its meaning, and the catalogs that it holds."""
    checkout = (bundled.ROOT / "pyproject.toml").is_file()
    if not own and not checkout:
        raise InputError(f"{_FLAG}: an installed servegate has no history; give your own --cell-catalog=PATH")
    first = own[0] if own else bundled.CELLS
    top = _git(first if first.is_dir() else first.parent, "rev-parse", "--show-toplevel")
    if not top:
        raise InputError(f"{_FLAG}: git finds no repository around {first}")
    root = Path(top.removesuffix("\n")).resolve()
    if outside := next((path for path in own if not path.is_relative_to(root)), None):
        raise InputError(f"{_FLAG}: {outside} is not in {root}; the catalogs must share one repository")
    # A checkout of servegate inside the user's own has another history.
    tracked = checkout and _git(root, "ls-files", "--", str(bundled.CELLS))
    return root, [*([bundled.CELLS] if tracked else []), *own]


def _catalog_at(root: Path, commit: str, catalogs: Sequence[Path], sets: Sequence[str]) -> Catalog:
    names = [str(path.relative_to(root)) for path in catalogs]
    listed = _git(root, "ls-tree", "-r", "-z", "--name-only", commit, "--", *names) or ""
    with tempfile.TemporaryDirectory() as folder:
        for name in listed.split("\0"):
            if name in names or name.lower().endswith((".yaml", ".yml")):
                file = Path(folder, name)
                file.parent.mkdir(parents=True, exist_ok=True)
                file.write_bytes(os.fsencode(_git(root, "cat-file", "blob", f"{commit}:{name}") or ""))
        paths = [path for name in names if (path := Path(folder, name)).exists()]
        return load_catalog(paths, sets=sets, bundled=bundled.CELLS not in catalogs)


def _meaning(value: object) -> object:
    if isinstance(value, Spec):
        return {name: _meaning(item) for name, item in value if name not in _REMARKS}
    if isinstance(value, dict):
        return {key: _meaning(item) for key, item in value.items()}
    # Python takes `true` for `1`, and an engine does not.
    return json.dumps(value, sort_keys=True)


def _input_paths(cell: Cell) -> Iterator[Path]:
    given = cell.inputs
    yield from (file.resolve() for file in map(cell.command_file, cell.command) if file)
    for path in given:
        yield cell.locate(path)
        # A pattern, or a file that is gone, is not located beside its catalog.
        if cell.file:
            yield (cell.file.parent / path).resolve()
    if cell.overlay:
        with suppress(FaultError):
            yield dockerfile_of(cell, cell.overlay)


def _within(file: Path, pattern: Path) -> bool:
    return any(each == pattern or fnmatchcase(str(each), str(pattern)) for each in (file, *file.parents))


def _git(folder: Path, *arguments: str) -> str | None:
    """None where git refuses."""
    argv = ["git", "--literal-pathspecs", "-C", str(folder), *arguments]
    try:
        done = subprocess.run(argv, stdin=subprocess.DEVNULL, capture_output=True, timeout=300, check=False)
    except (OSError, subprocess.TimeoutExpired) as error:
        raise InputError(f"{_FLAG} needs git: {error}") from None
    return None if done.returncode else os.fsdecode(done.stdout)
