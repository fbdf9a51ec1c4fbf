"""Lists and downloads a repo of the Hugging Face hub, and tells whose fault it is when that fails."""

import errno
import glob
import os
import re
import time
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager, suppress
from pathlib import Path

from servegate.assets.snapshots import RepoFiles, file_size, finished_bytes, repo_folder
from servegate.node.preflight import gib
from servegate.record.verdict import Fault, FaultError, Verdict, fault_error
from servegate.text import without_logins
from servegate.worker import Channel, Worker

_TIMEOUT = 30
_QUERY = re.compile(r"\?\S+")
"""That of a download's address holds its signature."""

_REPORT_EVERY = 10
_STALL = 900
_RESUME = "Run again: finished files are kept."


def list_files(repo: str, revision: str | None) -> RepoFiles:
    from huggingface_hub import HfApi

    with _hub_faults(repo, revision):
        info = HfApi(_endpoint()).model_info(repo, revision=revision, files_metadata=True, timeout=_TIMEOUT)
        if not re.fullmatch(r"[0-9a-f]{40}", info.sha or ""):
            raise ValueError("its answer names no commit")
    files = {f.rfilename: (f.size or 0, f.lfs.sha256 if f.lfs else f.blob_id) for f in info.siblings or []}
    if not any(blob for _, blob in files.values()):
        with suppress(Exception):
            files |= _tree(repo, str(info.sha))
    return RepoFiles.of(str(info.sha), files)


def check_access(repo: str, files: RepoFiles) -> None:
    """Anyone may list a gated repo: only asking for a file tells."""
    from huggingface_hub import get_hf_file_metadata, hf_hub_url

    if not files.sizes:
        cause = f"{repo} has no files at {files.commit}"
        raise fault_error(Verdict.CONFIG, cause, advice="Check model.revision.")
    largest = max(files.sizes, key=files.sizes.__getitem__)
    with _hub_faults(repo, files.commit):
        url = hf_hub_url(repo, largest, revision=files.commit, endpoint=_endpoint())
        get_hf_file_metadata(url, timeout=_TIMEOUT, endpoint=_endpoint())


def download(folder: Path, repo: str, files: RepoFiles, progress: Callable[[str], None]) -> None:
    """It runs in a child, as its threads cannot be interrupted."""
    total = sum(files.sizes.values())
    seen, moved_at = -1, time.monotonic()
    outcome: Fault | bool | None = None
    worker = Worker(f"the download of {repo}", _download, folder, repo, files.commit, list(files.sizes))
    with closing(worker):
        while outcome is None:
            partial = repo_folder(folder, repo).glob("blobs/*.incomplete")
            done = finished_bytes(folder, repo, files) + sum(map(file_size, partial))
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


def _download(parent: Channel, folder: Path, repo: str, commit: str, names: list[str]) -> None:
    from huggingface_hub import snapshot_download
    from huggingface_hub.utils.tqdm import disable_progress_bars

    disable_progress_bars()
    try:
        with _hub_faults(repo, commit):
            patterns = [glob.escape(name) for name in names]
            snapshot_download(repo, revision=commit, cache_dir=folder, allow_patterns=patterns)
        parent.send(True)
    except FaultError as error:
        parent.send(error.fault)


@contextmanager
def _hub_faults(repo: str, revision: str | None) -> Iterator[None]:
    """Turns an error of the hub's client into a fault of the cell or of the node."""
    try:
        yield
    # The hub's client lets through the errors of whichever HTTP and storage libraries it uses.
    except Exception as error:  # noqa: BLE001
        raise _fault(error, repo, revision) from None


def _tree(repo: str, commit: str) -> dict[str, tuple[int, str]]:
    """Some mirrors give sizes and hashes only here. The client's own call for it has no time limit."""
    from huggingface_hub import HfApi, get_session
    from huggingface_hub.utils import build_hf_headers  # type: ignore[attr-defined]

    url = f"{HfApi(_endpoint()).endpoint}/api/models/{repo}/tree/{commit}?recursive=true"
    entries = get_session().get(url, headers=build_hf_headers(), timeout=_TIMEOUT).json()
    files = (entry for entry in entries if entry["type"] == "file")
    return {file["path"]: (int(file["size"]), str((file.get("lfs") or file)["oid"])) for file in files}


def _endpoint() -> str | None:
    return os.environ.get("HF_ENDPOINT", "").rstrip("/") or None


def _fault(error: Exception, repo: str, revision: str | None) -> FaultError:
    from huggingface_hub import errors

    evidence = _QUERY.sub("", without_logins(" ".join(f"{type(error).__name__}: {error}".split())))[:300]
    status = error.response.status_code if isinstance(error, errors.HfHubHTTPError) else None
    verdict = Verdict.CONFIG
    if isinstance(error, errors.GatedRepoError):
        cause, advice = f"{repo} is gated", "Accept its terms on the hub, and set HF_TOKEN for that account."
    elif isinstance(error, errors.RevisionNotFoundError):
        cause, advice = f"{repo} has no revision {revision}", "Correct the revision in the catalog."
    elif isinstance(error, errors.HFValidationError):
        cause, advice = f"{repo} is neither a folder nor the name of a repo", "Correct it in the catalog."
    elif status in (401, 403, 404):
        cause = f"the hub has no {repo}{f' at {revision}' if revision else ''} that this account may read"
        advice = "Check the name and the revision. For a private repo, set HF_TOKEN."
    elif getattr(error, "errno", None) in (errno.ENOSPC, errno.EDQUOT) or "No space left" in evidence:
        verdict, cause = Verdict.NODE, f"the disk filled up while {repo} was downloaded"
        advice = "Make room and run again: finished files are kept."
    elif isinstance(error, PermissionError):
        verdict, cause = Verdict.NODE, f"this user may not write the files of {repo}"
        advice = "Add a folder that this user can write to at the end of `weights` in servegate.toml."
    else:
        verdict, cause = Verdict.NODE, f"cannot reach the hub for {repo}"
        advice = "Check the network, HF_ENDPOINT and HF_HUB_OFFLINE, or copy it into a `weights` folder."
    return fault_error(verdict, cause, evidence=evidence, advice=advice)
