"""One download into a Hugging Face cache. It runs in a child, as its threads cannot be interrupted."""

import glob
import time
from collections.abc import Callable
from contextlib import closing, suppress
from pathlib import Path

from filelock import FileLock

from servegate.assets.hub import hub_faults
from servegate.assets.snapshots import RepoFiles, cached_bytes, repo_folder
from servegate.node.preflight import gib
from servegate.record.verdict import Fault, FaultError, Verdict, fault_error
from servegate.worker import Channel, Worker

_REPORT_EVERY = 10
_STALL = 900
_RESUME = "Run again: finished files are kept."


def finished_bytes(folder: Path, repo: str, files: RepoFiles) -> int:
    return sum(cached_bytes(repo_folder(folder, repo), files, name) for name in files.sizes)


def drop_partial_files(folder: Path, repo: str) -> None:
    """The hub's client starts an unfinished file afresh, so a killed download's are of no use."""
    home = repo_folder(folder, repo)
    for partial in home.glob("blobs/*.incomplete"):
        # Another program holds this lock while it is writing the file.
        lock = folder / ".locks" / home.name / f"{partial.name.partition('.')[0]}.lock"
        with suppress(OSError), FileLock(lock, timeout=0):
            partial.unlink()


def download(folder: Path, repo: str, files: RepoFiles, progress: Callable[[str], None]) -> None:
    total = sum(files.sizes.values())
    seen, moved_at = -1, time.monotonic()
    outcome: Fault | bool | None = None
    worker = Worker(f"the download of {repo}", _download, folder, repo, files.commit, list(files.sizes))
    with closing(worker):
        while outcome is None:
            partial = repo_folder(folder, repo).glob("blobs/*.incomplete")
            done = finished_bytes(folder, repo, files) + sum(map(_size, partial))
            progress(f"downloading {repo}: {gib(done)}" + (f" of {gib(total)}" if total else ""))
            if done != seen:
                seen, moved_at = done, time.monotonic()
            elif time.monotonic() - moved_at > _STALL:
                cause = f"the download of {repo} has not moved for {_STALL} s"
                raise fault_error(Verdict.NODE, cause, advice=_RESUME)
            try:
                outcome = worker.receive(_REPORT_EVERY)
            except FaultError as death:
                # Without its output, which may hold a signed address.
                raise fault_error(Verdict.NODE, death.fault.cause, advice=_RESUME) from None
    if isinstance(outcome, Fault):
        raise FaultError(outcome)


def _size(path: Path) -> int:
    try:
        return path.stat().st_size
    except OSError:
        return 0


def _download(parent: Channel, folder: Path, repo: str, commit: str, names: list[str]) -> None:
    from huggingface_hub import snapshot_download
    from huggingface_hub.utils.tqdm import disable_progress_bars

    disable_progress_bars()
    try:
        with hub_faults(repo, commit):
            patterns = [glob.escape(name) for name in names]
            snapshot_download(repo, revision=commit, cache_dir=folder, allow_patterns=patterns)
        parent.send(True)
    except FaultError as error:
        parent.send(error.fault)
