"""Finds a checkpoint in the site's folders, or downloads it once."""

import logging
import os
import re
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path

from servegate.assets import hub, snapshots
from servegate.assets.snapshots import RepoFiles, mounts, repo_folder, reusable_files, snapshot_problem
from servegate.assets.view import View, view_of
from servegate.backends.launch import Checkpoint
from servegate.config.site import Site
from servegate.node.host import check_disk, writable
from servegate.node.locks import Progress, disk_faults, locked
from servegate.node.preflight import DISK_FLOOR, PreflightCheck, gib
from servegate.record.store import write_atomically
from servegate.record.verdict import FaultError, Verdict, fault_error

logger = logging.getLogger(__name__)

_COMMIT = re.compile(r"[0-9a-f]{7,40}")


@dataclass(frozen=True)
class Weights:
    """A checkpoint on this node's disks, as a server is given it."""

    repo: str
    revision: str | None
    """The commit that the files are known to be from."""
    path: Path
    mounts: tuple[Path, ...]
    """To be mounted read-only at the same paths, so that the links in `path` resolve."""
    whole: bool = True
    """False where only the small files are sure to be there."""
    view: View | None = field(default=None, compare=False, repr=False)
    """Where `path` is a folder of ours, which `ready` makes."""

    @property
    def source(self) -> Path:
        return self.view.source if self.view else self.path


def find(checkpoint: Checkpoint, site: Site) -> Weights | None:
    """Without the network: a branch is where it was when last seen. Writes nothing."""
    if local := _local_folder(checkpoint.repo):
        return _weights(checkpoint.repo, None, local, site) if local.is_dir() else None
    return _search(checkpoint, site, checkpoint.revision or "main")


def expected(checkpoint: Checkpoint, site: Site) -> Weights:
    """Where the weights are, or where `fetch` would put them."""
    if found := find(checkpoint, site):
        return found
    if local := _local_folder(checkpoint.repo):
        return Weights(checkpoint.repo, None, local, (local,))
    cache = repo_folder(_download_folder(site), checkpoint.repo)
    path = cache / "snapshots" / (checkpoint.revision or "main")
    return Weights(checkpoint.repo, checkpoint.revision, path, (path, cache / "blobs"))


def fetch(checkpoint: Checkpoint, site: Site, progress: Progress, *, size_gb: float | None = None) -> Weights:
    """`size_gb` stands in where the hub gives no sizes."""
    files = _locate(checkpoint, site, progress)
    if isinstance(files, Weights):
        return ready(files, site, progress)
    repo, folder = checkpoint.repo, _download_folder(site)
    cache = repo_folder(folder, repo)
    lock = folder / ".locks" / f"{cache.name}.lock"
    with disk_faults(folder):
        lock.parent.mkdir(parents=True, exist_ok=True)
    with locked(lock, f"another run to download {repo}", site, progress):
        reused = reusable_files(_folders(site), cache, repo, files)
        if snapshot_problem(cache, files.commit, reused) or not _has_all(cache, files, reused):
            snapshots.drop_partial_files(folder, repo)
            if not (space := _check_download(site, repo, files, size_gb)).ok:
                raise space.error()
            progress(space.text)
            missing = [name for name in files.sizes if name not in reused]
            hub.download(folder, repo, files.only(missing), progress)
            # Again, as a download that was only just killed still held their locks.
            snapshots.drop_partial_files(folder, repo)
            _check_complete(cache, repo, files, reused)
        _write_ref(cache, checkpoint.revision or "main", files.commit)
    weights = _weights(repo, files.commit, cache / "snapshots" / files.commit, site, reused)
    return ready(weights, site, progress)


def fetch_small(checkpoint: Checkpoint, site: Site, progress: Progress) -> Weights:
    """Enough to load the config and the tokenizer, or all of it if it is here already."""
    files = _locate(checkpoint, site, progress)
    if isinstance(files, Weights):
        return ready(files, site, progress)
    repo, folder = checkpoint.repo, _download_folder(site)
    small = files.only([name for name, size in files.sizes.items() if snapshots.is_small(name, size)])
    if not (space := _check_space(folder, repo, small, None)).ok:
        raise space.error()
    # Not under the repo's lock, which a download holds for hours. The hub's client locks each file.
    hub.download(folder, repo, small, progress)
    cache = repo_folder(folder, repo)
    reused = reusable_files(_folders(site), cache, repo, files)
    weights = _weights(repo, files.commit, cache / "snapshots" / files.commit, site, reused)
    return ready(replace(weights, whole=False), site, progress)


def ready(weights: Weights, site: Site, progress: Progress) -> Weights:
    """What `find` gave, with its folder made."""
    logger.debug("the weights of %s at %s are in %s", weights.repo, weights.revision, weights.source)
    if view := weights.view:
        try:
            view.make(site, progress, prune=weights.whole)
        except FaultError as error:
            if view.reused:
                raise
            # Most versions of transformers load it as it is.
            progress(f"{error}: using {view.source} as it is, though its .py files are links")
            return replace(weights, path=view.source, mounts=mounts(view.source), view=None)
    return weights


def check_hub(checkpoint: Checkpoint, site: Site, size_gb: float | None = None) -> PreflightCheck:
    """Whether `fetch` can succeed, found without downloading."""
    try:
        files = _locate(checkpoint, site, lambda _: None)
    except FaultError as error:
        return PreflightCheck("weights", False, error.fault.cause, error.fault.advice, error.fault.verdict)
    if isinstance(files, Weights):
        return PreflightCheck("weights", True, f"{checkpoint.repo} is in {files.source}")
    return _check_download(site, checkpoint.repo, files, size_gb)


def _locate(checkpoint: Checkpoint, site: Site, progress: Progress) -> Weights | RepoFiles:
    """The weights if they are here, else the files to download."""
    repo, revision = checkpoint.repo, checkpoint.revision
    local = _local_folder(repo)
    if (local or _COMMIT.fullmatch(revision or "")) and (found := find(checkpoint, site)):
        return found
    if local:
        raise fault_error(Verdict.CONFIG, f"there is no folder {local}", advice="Correct model.repo.")
    cache = repo_folder(_download_folder(site), repo)
    try:
        files = hub.list_files(repo, revision)
    except FaultError as error:
        if found := find(checkpoint, site):
            progress(f"{error}: using the copy in {found.source}")
            return found
        others = snapshots.describe_other_copies(_folders(site), cache, repo, revision or "")
        advice = " ".join([error.fault.advice, *others])
        raise FaultError(error.fault.model_copy(update={"advice": advice})) from None
    if found := _search(checkpoint, site, files.commit):
        if found.source.is_relative_to(cache):
            _write_ref(cache, revision or "main", files.commit)
        return found
    hub.check_access(repo, files)
    return files


def _search(checkpoint: Checkpoint, site: Site, revision: str) -> Weights | None:
    repo = checkpoint.repo
    for folder in _folders(site):
        # A shared folder may be unmounted, or closed to this user.
        with suppress(OSError):
            cache = repo_folder(folder, repo)
            if (commit := _cached_commit(cache, revision)) and not snapshot_problem(cache, commit):
                return _weights(repo, commit, cache / "snapshots" / commit, site)
        with suppress(OSError):
            if (local_dir := folder / repo).is_dir():
                commit = snapshots.recorded_commit(local_dir)
                matches = commit and _COMMIT.fullmatch(revision) and commit.startswith(revision)
                acceptable = matches or checkpoint.revision is None
                if acceptable and not snapshots.local_dir_problem(local_dir, commit):
                    return _weights(repo, commit, local_dir, site)
    for cache in (repo_folder(folder, repo) for folder in _folders(site)):
        with suppress(OSError):
            if commit := _cached_commit(cache, revision):
                files = snapshots.cached_repo_files(cache, commit)
                reused = reusable_files(_folders(site), cache, repo, files)
                if reused and not snapshot_problem(cache, commit, reused):
                    return _weights(repo, commit, cache / "snapshots" / commit, site, reused)
    return None


def _cached_commit(cache: Path, revision: str) -> str | None:
    if not _COMMIT.fullmatch(revision):
        revision = (cache / "refs" / revision).read_text(errors="replace").strip()
    matches = list(cache.glob(f"snapshots/{revision}*")) if _COMMIT.fullmatch(revision) else []
    return matches[0].name if len(matches) == 1 else None


def _has_all(cache: Path, files: RepoFiles, reused: Mapping[str, Path]) -> bool:
    snapshot = cache / "snapshots" / files.commit
    return all(
        name in reused or ((snapshot / name).exists() and size in (0, (snapshot / name).stat().st_size))
        for name, size in files.sizes.items()
    )


def _check_complete(cache: Path, repo: str, files: RepoFiles, reused: Mapping[str, Path]) -> None:
    if not (problem := snapshot_problem(cache, files.commit, reused)):
        return
    if _has_all(cache, files, reused):
        cause = f"{repo} at {files.commit} is an incomplete checkpoint: {problem}"
        raise fault_error(Verdict.CONFIG, cause, advice="Check the repo and the revision.")
    cause = f"{cache / 'snapshots' / files.commit} is damaged: {problem}"
    raise fault_error(Verdict.NODE, cause, advice=f"Remove {cache} and run again.")


def _write_ref(cache: Path, revision: str, commit: str) -> None:
    """Record where a branch was, for a later run without the hub."""
    if not _COMMIT.fullmatch(revision) and ".." not in revision and not revision.startswith("/"):
        with suppress(OSError):
            write_atomically(cache / "refs" / revision, commit)


def _check_download(site: Site, repo: str, files: RepoFiles, size_gb: float | None) -> PreflightCheck:
    """Also tells of the copies that are here, as one of them may spare hours."""
    folders, folder = _folders(site), _download_folder(site)
    cache = repo_folder(folder, repo)
    reused = reusable_files(folders, cache, repo, files)
    space = _check_space(folder, repo, files.only(files.sizes.keys() - reused.keys()), size_gb)
    text = space.text
    if reused:
        sources = ", ".join(sorted({str(file.parent) for file in reused.values()}))
        text += (
            f"; {gib(sum(files.sizes[name] for name in reused))} of identical files are used from {sources}"
        )
    if others := " ".join(snapshots.describe_other_copies(folders, cache, repo, files.commit)):
        text += f". Commit {files.commit} is wanted. {others}"
        # Only a cell's model comes with a size.
        if size_gb is None and "--cell-set" in others:
            text += " For a draft model, put the folder in the cell's args instead."
    return replace(space, text=text)


def _check_space(folder: Path, repo: str, files: RepoFiles, size_gb: float | None) -> PreflightCheck:
    size = sum(files.sizes.values()) or (size_gb or 0) * 1e9
    left = max(0, size - snapshots.finished_bytes(folder, repo, files))
    advice = "Make room, or add a writable folder on a larger disk at the end of `weights` in servegate.toml."
    disk = check_disk("weights", folder, left + DISK_FLOOR, advice)
    amount = gib(left) if size else "an unknown amount"
    return replace(disk, text=f"{amount} of {repo} is to be downloaded; {disk.text}")


def _weights(
    repo: str, revision: str | None, path: Path, site: Site, reused: Mapping[str, Path] = {}
) -> Weights:
    path = path.resolve()
    if view := view_of(path, reused, site, pinned=revision is not None):
        return Weights(repo, revision, view.path, (view.path, *mounts(path, reused.values())), view=view)
    return Weights(repo, revision, path, mounts(path))


def _local_folder(repo: str) -> Path | None:
    path = Path(repo).expanduser() if repo.startswith("~/") else Path(repo)
    return path.resolve() if repo.startswith(("/", ".", "~/")) or path.is_dir() else None


def _folders(site: Site) -> list[Path]:
    caches = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache")
    hub_home = Path(os.environ.get("HF_HOME") or caches / "huggingface")
    default = os.environ.get("HF_HUB_CACHE") or os.environ.get("HUGGINGFACE_HUB_CACHE") or hub_home / "hub"
    return [folder.expanduser().resolve() for folder in site.weights or [Path(default)]]


def _download_folder(site: Site) -> Path:
    folders = _folders(site)
    return next(filter(writable, reversed(folders)), folders[-1])
