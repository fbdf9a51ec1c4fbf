"""One download into a Hugging Face cache. It runs in a child, as its threads cannot be interrupted."""

import glob
import json
import subprocess
import sys
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from filelock import FileLock
from pydantic import ValidationError

from servegate.assets.hub import hub_faults
from servegate.assets.snapshots import RepoFiles, cached_bytes, repo_folder
from servegate.node.preflight import gib
from servegate.record.verdict import Fault, FaultError, Verdict, fault_error
from servegate.worker import child

_REPORT_EVERY = 10
_STALL = 900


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
    job: str | None = json.dumps([str(folder), repo, files.commit, list(files.sizes)])
    total = sum(files.sizes.values())
    seen, moved_at = -1, time.monotonic()
    with child([sys.executable, "-P", "-m", __name__]) as process:
        while True:
            partial = repo_folder(folder, repo).glob("blobs/*.incomplete")
            done = finished_bytes(folder, repo, files) + sum(map(_size, partial))
            progress(f"downloading {repo}: {gib(done)}" + (f" of {gib(total)}" if total else ""))
            if done != seen:
                seen, moved_at = done, time.monotonic()
            elif time.monotonic() - moved_at > _STALL:
                cause = f"the download of {repo} has not moved for {_STALL} s"
                raise fault_error(Verdict.NODE, cause, advice="Run again: finished files are kept.")
            try:
                output, _ = process.communicate(job, timeout=_REPORT_EVERY)
                break
            except subprocess.TimeoutExpired:
                job = None
    if process.returncode:
        try:
            fault = Fault.model_validate_json(output.strip().rpartition("\n")[2])
        except ValidationError:
            cause = f"the download of {repo} ended with status {process.returncode}"
            fault = Fault(verdict=Verdict.NODE, cause=cause, advice="Run again: finished files are kept.")
        raise FaultError(fault)


def _size(path: Path) -> int:
    try:
        return path.stat().st_size
    except OSError:
        return 0


def _work(folder: str, repo: str, commit: str, names: list[str]) -> None:
    from huggingface_hub import snapshot_download
    from huggingface_hub.utils.tqdm import disable_progress_bars

    disable_progress_bars()
    try:
        with hub_faults(repo, commit):
            patterns = [glob.escape(name) for name in names]
            snapshot_download(repo, revision=commit, cache_dir=folder, allow_patterns=patterns)
    except FaultError as error:
        sys.exit(f"\n{error.fault.model_dump_json()}")


if __name__ == "__main__":
    _work(*json.load(sys.stdin))
