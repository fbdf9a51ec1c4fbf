"""Other copies of a repo in the site's folders: what they can lend, and why they were passed over."""

import os
import shlex
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path

from servegate.assets.snapshots import (
    NOTES,
    Listing,
    cache_gap,
    is_small,
    plain_gap,
    recorded_commit,
    repo_folder,
)


def lent(folders: Sequence[Path], home: Path, repo: str, files: Listing) -> dict[str, Path]:
    """The large files that `home` lacks and another copy has, by the hub's hash and size.

    They are never linked into `home`: the hub's tools would delete the lender's files with the snapshot,
    and would not notice when a plain folder moves to another commit.
    """
    found: dict[str, Path] = {}
    for name, blob in files.blobs.items():
        size = files.sizes[name]
        if is_small(name, size) or held(home, files, name):
            continue
        for file in _equals(folders, repo, name, blob):
            if _size(file) == size and os.access(file, os.R_OK):
                found[name] = file.parent.resolve() / file.name
                break
    return found


def held(home: Path, files: Listing, name: str) -> int:
    """The bytes of a file that need no download: the hub's client links a blob of another commit."""
    blob = files.blobs.get(name)
    return _size(home / "snapshots" / files.commit / name) or (_size(home / "blobs" / blob) if blob else 0)


def passed_over(folders: Sequence[Path], home: Path, repo: str, commit: str) -> Iterator[str]:
    """A sentence for each copy that could have been meant. `home` is where the download goes."""
    for folder in folders:
        cache, plain = repo_folder(folder, repo), folder / repo
        with suppress(OSError):
            for snapshot in sorted(cache.glob("snapshots/*")):
                if not (problem := cache_gap(cache, snapshot.name)):
                    yield _at_another_commit(snapshot, snapshot.name)
                elif snapshot.name == commit and cache != home:
                    yield f"{snapshot} is not whole: {problem}."
        with suppress(OSError):
            if not plain.is_dir():
                continue
            if problem := plain_gap(plain, noted := recorded_commit(plain)):
                yield f"{plain} is not whole: {problem}."
            elif noted:
                yield _at_another_commit(plain, noted)
            else:
                option = shlex.quote(f"model.repo={plain}")
                yield f"{plain} has no notes that name one commit: `--cell-set {option}` would use it."


def _at_another_commit(path: Path, commit: str) -> str:
    return f"{path} is at commit {commit}: `--cell-set model.revision={commit}` would use it."


def _equals(folders: Sequence[Path], repo: str, name: str, blob: str) -> Iterator[Path]:
    yield from (repo_folder(folder, repo) / "blobs" / blob for folder in folders)
    for plain in (folder / repo for folder in folders):
        with suppress(OSError, ValueError):
            _, noted, written = (plain / NOTES / f"{name}.metadata").read_text().split()
            # The hub's client has the same rule: a note says nothing of a file that was changed later.
            if noted == blob and (plain / name).stat().st_mtime - 1 <= float(written):
                yield plain / name


def _size(path: Path) -> int:
    try:
        return path.stat().st_size
    except OSError:
        return 0
