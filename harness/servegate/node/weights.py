"""Finds a checkpoint in the site's folders, or downloads it once."""

import os
import re
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

from servegate.backends.launch import Checkpoint
from servegate.catalog.site import Site
from servegate.node import hub
from servegate.node.download import download, drop_partial_files, finished_bytes
from servegate.node.finding import Finding, gib
from servegate.node.host import DISK_FLOOR, disk_finding, writable
from servegate.node.locks import Lock, unusable
from servegate.node.snapshots import gap, is_small, mounts, recorded_commit, repo_folder
from servegate.record.verdict import FaultError, Verdict, failure

_COMMIT = re.compile(r"[0-9a-f]{7,40}")


@dataclass(frozen=True)
class Weights:
    repo: str
    revision: str | None
    """The commit that the files are known to be from."""
    path: Path
    mounts: tuple[Path, ...]
    """To be mounted read-only at the same paths, so that the links in `path` resolve."""
    whole: bool = True
    """False where only the small files are sure to be there."""


def find(checkpoint: Checkpoint, site: Site) -> Weights | None:
    """Without the network: a branch is where it was when last seen."""
    if local := _local_folder(checkpoint.repo):
        return _weights(checkpoint.repo, None, local) if local.is_dir() else None
    return _search(checkpoint, site, checkpoint.revision or "main")


def expected(checkpoint: Checkpoint, site: Site) -> Weights:
    """Where the weights are, or where `fetch` would put them."""
    if found := find(checkpoint, site):
        return found
    if local := _local_folder(checkpoint.repo):
        return Weights(checkpoint.repo, None, local, (local,))
    home = repo_folder(_target(site), checkpoint.repo)
    path = home / "snapshots" / (checkpoint.revision or "main")
    return Weights(checkpoint.repo, checkpoint.revision, path, (path, home / "blobs"))


def fetch(
    checkpoint: Checkpoint, site: Site, progress: Callable[[str], None], *, size_gb: float | None = None
) -> Weights:
    """`size_gb` stands in where the hub gives no sizes."""
    files = _locate(checkpoint, site, progress)
    if isinstance(files, Weights):
        return files
    repo, folder = checkpoint.repo, _target(site)
    home = repo_folder(folder, repo)
    try:
        (folder / ".locks").mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise unusable(folder, error) from None
    with Lock(folder / ".locks" / f"{home.name}.lock") as lock:
        lock.wait(f"another run to download {repo}", site.node.lease_wait, progress)
        if _cache_gap(home, files.commit):
            drop_partial_files(folder, repo)
            if not (room := _room(folder, repo, files, size_gb)).ok:
                raise room.error()
            download(folder, repo, files, progress)
            # Again, as a download that was only just killed still held their locks.
            drop_partial_files(folder, repo)
            _check_whole(home, repo, files)
        _remember(home, checkpoint.revision or "main", files.commit)
    return _weights(repo, files.commit, home / "snapshots" / files.commit)


def fetch_small(checkpoint: Checkpoint, site: Site, progress: Callable[[str], None]) -> Weights:
    """Enough to load the config and the tokenizer, or all of it if it is here already."""
    files = _locate(checkpoint, site, progress)
    if isinstance(files, Weights):
        return files
    repo, folder = checkpoint.repo, _target(site)
    small = replace(files, sizes={name: size for name, size in files.sizes.items() if is_small(name, size)})
    if not (room := _room(folder, repo, small, None)).ok:
        raise room.error()
    # Not under the repo's lock, which a download holds for hours. The hub's client locks each file.
    download(folder, repo, small, progress)
    snapshot = repo_folder(folder, repo) / "snapshots" / files.commit
    return replace(_weights(repo, files.commit, snapshot), whole=False)


def hub_finding(checkpoint: Checkpoint, site: Site, size_gb: float | None = None) -> Finding:
    """Whether `fetch` can succeed, found without downloading."""
    try:
        files = _locate(checkpoint, site, lambda _: None)
    except FaultError as error:
        return Finding("weights", False, error.fault.cause, error.fault.advice, error.fault.verdict)
    if isinstance(files, Weights):
        return Finding("weights", True, f"{checkpoint.repo} is in {files.path}")
    return _room(_target(site), checkpoint.repo, files, size_gb)


def resolve_revision(repo: str, branch: str) -> str:
    return hub.listing(repo, branch).commit


def _locate(checkpoint: Checkpoint, site: Site, progress: Callable[[str], None]) -> Weights | hub.Listing:
    """The weights if they are here, else the files to download."""
    repo, revision = checkpoint.repo, checkpoint.revision
    local = _local_folder(repo)
    if (local or _COMMIT.fullmatch(revision or "")) and (found := find(checkpoint, site)):
        return found
    if local:
        raise failure(Verdict.CONFIG, f"there is no folder {local}", advice="Correct model.repo.")
    try:
        files = hub.listing(repo, revision)
    except FaultError as error:
        if not (found := find(checkpoint, site)):
            raise
        progress(f"{error}: using the copy in {found.path}")
        return found
    if found := _search(checkpoint, site, files.commit):
        if found.path.is_relative_to(home := repo_folder(_target(site), repo)):
            _remember(home, revision or "main", files.commit)
        return found
    hub.check_access(repo, files)
    return files


def _search(checkpoint: Checkpoint, site: Site, revision: str) -> Weights | None:
    repo = checkpoint.repo
    for folder in _folders(site):
        # A shared folder may be unmounted, or closed to this user.
        with suppress(OSError):
            home = repo_folder(folder, repo)
            if (commit := _cached_commit(home, revision)) and not _cache_gap(home, commit):
                return _weights(repo, commit, home / "snapshots" / commit)
        with suppress(OSError):
            if (plain := folder / repo).is_dir():
                commit = recorded_commit(plain)
                matches = commit and _COMMIT.fullmatch(revision) and commit.startswith(revision)
                if (matches or checkpoint.revision is None) and not gap(plain, _plain_listing(plain, commit)):
                    return _weights(repo, commit, plain)
    return None


def _cached_commit(home: Path, revision: str) -> str | None:
    if not _COMMIT.fullmatch(revision):
        revision = (home / "refs" / revision).read_text(errors="replace").strip()
    matches = list(home.glob(f"snapshots/{revision}*")) if _COMMIT.fullmatch(revision) else []
    return matches[0].name if len(matches) == 1 else None


def _cache_gap(home: Path, commit: str) -> str | None:
    return gap(home / "snapshots" / commit, home / "trees" / f"{commit}.json")


def _plain_listing(plain: Path, commit: str | None) -> Path | None:
    return plain / ".cache/huggingface/trees" / f"{commit}.json" if commit else None


def _check_whole(home: Path, repo: str, files: hub.Listing) -> None:
    if not (problem := _cache_gap(home, files.commit)):
        return
    snapshot = home / "snapshots" / files.commit
    if all(
        (snapshot / name).exists() and size in (0, (snapshot / name).stat().st_size)
        for name, size in files.sizes.items()
    ):
        cause = f"{repo} at {files.commit} is not a whole checkpoint: {problem}"
        raise failure(Verdict.CONFIG, cause, advice="Check the repo and the revision.")
    raise failure(Verdict.NODE, f"{snapshot} is damaged: {problem}", advice=f"Remove {home} and run again.")


def _remember(home: Path, revision: str, commit: str) -> None:
    """Note where a branch was, for a later run without the hub."""
    if not _COMMIT.fullmatch(revision) and ".." not in revision and not revision.startswith("/"):
        ref = home / "refs" / revision
        draft = ref.with_name(f".{ref.name}.{os.getpid()}")
        with suppress(OSError):
            ref.parent.mkdir(parents=True, exist_ok=True)
            draft.write_text(commit)
            draft.replace(ref)


def _room(folder: Path, repo: str, files: hub.Listing, size_gb: float | None) -> Finding:
    size = sum(files.sizes.values()) or (size_gb or 0) * 1e9
    left = max(0, size - finished_bytes(folder, repo, files))
    advice = "Make room, or end `weights` in servegate.toml with a writable folder on a larger disk."
    disk = disk_finding("weights", folder, left + DISK_FLOOR, advice)
    amount = gib(left) if size else "an unknown amount"
    return Finding("weights", disk.ok, f"{amount} of {repo} is to be downloaded; {disk.text}", disk.advice)


def _weights(repo: str, revision: str | None, path: Path) -> Weights:
    path = path.resolve()
    return Weights(repo, revision, path, mounts(path))


def _local_folder(repo: str) -> Path | None:
    path = Path(repo).expanduser() if repo.startswith("~/") else Path(repo)
    return path.resolve() if repo.startswith(("/", ".", "~/")) or path.is_dir() else None


def _folders(site: Site) -> list[Path]:
    caches = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache")
    hub_home = Path(os.environ.get("HF_HOME") or caches / "huggingface")
    default = os.environ.get("HF_HUB_CACHE") or os.environ.get("HUGGINGFACE_HUB_CACHE") or hub_home / "hub"
    return [folder.expanduser().resolve() for folder in site.weights or [Path(default)]]


def _target(site: Site) -> Path:
    folders = _folders(site)
    return next(filter(writable, reversed(folders)), folders[-1])
