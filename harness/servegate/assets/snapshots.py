"""Checkpoints on disk: which revision a folder holds, whether all of it, and what other copies can supply."""

import json
import os
import re
import shlex
from collections import Counter
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path, PurePath
from typing import Any

from filelock import FileLock

_METADATA = ".cache/huggingface/download"
_OTHER_WEIGHTS = (".bin", ".pt", ".pth", ".gguf")
_OTHER_FORMATS = {*_OTHER_WEIGHTS, ".ckpt", ".onnx", ".onnx_data", ".h5", ".msgpack", ".ot", ".tflite"}
_OTHER_FOLDERS = {"runs", "onnx", "openvino", "coreml", "original", "metal"}
_WEIGHTS = (".safetensors", *_OTHER_WEIGHTS)
_SETTINGS = (".json", ".py", ".model", ".tiktoken", ".jinja", ".txt")
_SHARD = re.compile(r"(.+)-\d+-of-(\d+)\.\w+")
_HASH = re.compile(r"[0-9a-f]{40,64}")
_TOKENIZER = re.compile(r"token|vocab|merges|bpe|\.spm$")
_MAX_SETTINGS = 256 * 2**20
_MAX_OTHER = 2**20
_MAX_HEADER = 100_000_000
_MAX_HOPS = 40
_AT_ANOTHER_COMMIT = "{path} is at commit {commit}: `--cell-set model.revision={commit}` would use it."
_UNREADABLE = (OSError, ValueError, LookupError, TypeError, AttributeError)


@dataclass(frozen=True)
class RepoFiles:
    """The files of a repo at one commit, as the hub lists them."""

    commit: str
    sizes: dict[str, int]
    """Bytes by file, of those worth having. 0 where the hub does not say."""
    blobs: dict[str, str]
    """The hub's hash by file, where it gives one. The cache names its blobs so."""

    @classmethod
    def of(cls, commit: str, files: Mapping[str, tuple[int, str | None]]) -> "RepoFiles":
        """From the size and the hash of all of a repo's files."""
        names = needed_files(files)
        blobs = {name: blob for name in names if (blob := files[name][1]) and _HASH.fullmatch(blob)}
        return cls(commit, {name: files[name][0] for name in names}, blobs)

    def only(self, names: Collection[str]) -> "RepoFiles":
        return self.of(self.commit, {name: (self.sizes[name], self.blobs.get(name)) for name in names})


def repo_folder(folder: Path, repo: str) -> Path:
    """Where the Hugging Face cache layout keeps a repo."""
    return folder / f"models--{repo.replace('/', '--')}"


def needed_files(names: Collection[str]) -> list[str]:
    """The files of a repo that are worth having: beside safetensors, no second copy of the weights."""
    if not any(name.endswith(".safetensors") and "/" not in name for name in names):
        return list(names)
    kept = (name for name in names if PurePath(name).parts[0] not in _OTHER_FOLDERS)
    return [name for name in kept if PurePath(name.removesuffix(".index.json")).suffix not in _OTHER_FORMATS]


def is_small(name: str, size: int) -> bool:
    """Whether a config or a tokenizer may need this file. Weights never count, however small."""
    if name.endswith((*_WEIGHTS, *_OTHER_FORMATS)):
        return False
    known = name.endswith(_SETTINGS) or _TOKENIZER.search(PurePath(name).name)
    return size <= (_MAX_SETTINGS if known else _MAX_OTHER)


def cached_repo_files(cache: Path, commit: str) -> RepoFiles:
    """What the hub's client stored at a download. Empty where it stored nothing."""
    try:
        listed = json.loads((cache / "trees" / f"{commit}.json").read_bytes())["files"].items()
        files = {name: (file["size"], file.get("lfs_sha256") or file["blob_id"]) for name, file in listed}
        return RepoFiles.of(commit, files)
    except _UNREADABLE:
        return RepoFiles(commit, {}, {})


def snapshot_problem(cache: Path, commit: str, reused: Mapping[str, Path] = {}) -> str | None:
    return _problem(cache / "snapshots" / commit, cache / "trees" / f"{commit}.json", reused)


def local_dir_problem(local_dir: Path, commit: str | None) -> str | None:
    tree = local_dir / ".cache/huggingface/trees" / f"{commit}.json" if commit else None
    return _problem(local_dir, tree, {})


def _problem(path: Path, tree: Path | None, reused: Mapping[str, Path]) -> str | None:
    """What keeps a folder from being a complete checkpoint. `tree` is the hub's list of its files."""
    try:
        files = {**files_in(path), **reused}
        names = needed_files(files)
        if dangling := next((name for name in names if not files[name].exists()), None):
            return f"{dangling} is a dangling link"
        weights = [name for name in names if name.endswith(_WEIGHTS)]
        if not weights or not {"config.json", "params.json"} & set(names):
            return "it has no weights or no config.json"
        if missing := _missing_shard(path, names, reused):
            return f"{missing} is missing"
        if tree and tree.exists():
            return _compare_with_tree(files, json.loads(tree.read_bytes())["files"])
        if tree and any(tree.parent.parent.glob("blobs/*.incomplete")):
            return "a download into it has not finished"
        return next((f"{name} is cut short" for name in weights if _truncated(files[name])), None)
    except _UNREADABLE as error:
        return f"it cannot be read ({error})"


def recorded_commit(path: Path) -> str | None:
    """The commit that `hf download --local-dir` recorded, if all files that an engine loads agree."""
    names = [name for name in needed_files(files_in(path)) if name.endswith(_WEIGHTS + _SETTINGS)]
    try:
        commits = {(path / _METADATA / f"{name}.metadata").read_text().partition("\n")[0] for name in names}
    except (OSError, ValueError):
        return None
    return commits.pop() if len(commits) == 1 else None


def mounts(path: Path, reused: Collection[Path] = ()) -> tuple[Path, ...]:
    """The folder, and all that its links pass through.

    The hub's cache links a snapshot to the repo's `blobs`, and those on to one `blobs` for the whole cache.
    """
    found = list(dict.fromkeys([path, *(file.parent for file in reused)]))
    for link in [*files_in(path).values(), *reused]:
        for _ in range(_MAX_HOPS):
            if not link.is_symlink():
                break
            link = Path(os.path.normpath(link.parent / link.readlink()))
            if link.exists() and not any(link.is_relative_to(mount) for mount in found):
                found.append(next((above for above in link.parents[:2] if above.name == "blobs"), link))
    return tuple(found)


def files_in(path: Path) -> dict[str, Path]:
    files = {}
    for parent, folders, names in os.walk(path):
        folders[:] = [name for name in folders if not name.startswith(".")]
        links = [name for name in folders if Path(parent, name).is_symlink()]
        for name in sorted([*names, *links]):
            files[str(Path(parent, name).relative_to(path))] = Path(parent, name)
    return files


def reusable_files(folders: Sequence[Path], cache: Path, repo: str, files: RepoFiles) -> dict[str, Path]:
    """The large files that `cache` lacks and another copy has, by the hub's hash and size.

    They are never linked into `cache`: the hub's tools would delete that copy's files with the snapshot,
    and would not notice when a plain folder moves to another commit.
    """
    found: dict[str, Path] = {}
    for name, blob in files.blobs.items():
        size = files.sizes[name]
        if is_small(name, size) or _cached_bytes(cache, files, name):
            continue
        for file in _files_with_hash(folders, repo, name, blob):
            if file_size(file) == size and os.access(file, os.R_OK):
                found[name] = file.parent.resolve() / file.name
                break
    return found


def _cached_bytes(cache: Path, files: RepoFiles, name: str) -> int:
    """The bytes of a file that need no download: the hub's client links a blob of another commit."""
    size, blob = file_size(cache / "snapshots" / files.commit / name), files.blobs.get(name)
    return size or (file_size(cache / "blobs" / blob) if blob else 0)


def finished_bytes(folder: Path, repo: str, files: RepoFiles) -> int:
    return sum(_cached_bytes(repo_folder(folder, repo), files, name) for name in files.sizes)


def drop_partial_files(folder: Path, repo: str) -> None:
    """The hub's client starts an unfinished file afresh, so a killed download's are of no use."""
    home = repo_folder(folder, repo)
    for partial in home.glob("blobs/*.incomplete"):
        # Another program holds this lock while it is writing the file.
        lock = folder / ".locks" / home.name / f"{partial.name.partition('.')[0]}.lock"
        with suppress(OSError), FileLock(lock, timeout=0):
            partial.unlink()


def describe_other_copies(folders: Sequence[Path], cache: Path, repo: str, commit: str) -> Iterator[str]:
    """A sentence for each copy that could have been meant. `cache` gets the download."""
    for folder in folders:
        other, local_dir = repo_folder(folder, repo), folder / repo
        with suppress(OSError):
            for snapshot in sorted(other.glob("snapshots/*")):
                if not (problem := snapshot_problem(other, snapshot.name)):
                    yield _AT_ANOTHER_COMMIT.format(path=snapshot, commit=snapshot.name)
                elif snapshot.name == commit and other != cache:
                    yield f"{snapshot} is incomplete: {problem}."
        with suppress(OSError):
            if not local_dir.is_dir():
                continue
            if problem := local_dir_problem(local_dir, recorded := recorded_commit(local_dir)):
                yield f"{local_dir} is incomplete: {problem}."
            elif recorded:
                yield _AT_ANOTHER_COMMIT.format(path=local_dir, commit=recorded)
            else:
                option = shlex.quote(f"model.repo={local_dir}")
                yield f"{local_dir} does not record its commit: `--cell-set {option}` would use it."


def _files_with_hash(folders: Sequence[Path], repo: str, name: str, blob: str) -> Iterator[Path]:
    yield from (repo_folder(folder, repo) / "blobs" / blob for folder in folders)
    for local_dir in (folder / repo for folder in folders):
        with suppress(OSError, ValueError):
            _, recorded, written = (local_dir / _METADATA / f"{name}.metadata").read_text().split()
            # The hub's client has the same rule: metadata says nothing of a file that was changed later.
            if recorded == blob and (local_dir / name).stat().st_mtime - 1 <= float(written):
                yield local_dir / name


def file_size(path: Path) -> int:
    try:
        return path.stat().st_size
    except OSError:
        return 0


def _missing_shard(path: Path, names: Collection[str], reused: Collection[str]) -> str | None:
    indexes = [path / name for name in names if name.endswith((".safetensors.index.json", ".bin.index.json"))]
    for index in indexes:
        for shard in sorted(set(json.loads(index.read_bytes())["weight_map"].values())):
            file = index.parent / shard
            if not file.is_file() and os.path.relpath(file, path) not in reused:
                return str(shard)
    if indexes:
        return None
    series = Counter(match.groups() for name in names if (match := _SHARD.fullmatch(name)))
    return next((f"a shard of {stem}" for (stem, total), count in series.items() if count < int(total)), None)


def _compare_with_tree(files: dict[str, Path], listed: dict[str, Any]) -> str | None:
    indexed = "model.safetensors.index.json" in files
    for name in needed_files(listed):
        if name in files:
            if files[name].stat().st_size != listed[name]["size"]:
                return f"{name} is not the size that the hub gave"
        # Weights that the index does not name are a second copy, which a site may well leave out.
        elif name.endswith(_SETTINGS) or (name.endswith(_WEIGHTS) and ("/" in name or not indexed)):
            return f"{name} is missing"
    return None


def _truncated(file: Path) -> bool:
    """An interrupted copy, or the pointer that git leaves where LFS is not installed."""
    size = file.stat().st_size
    with file.open("rb") as stream:
        start = stream.read(8)
        if start in (b"", b"version "):
            return True
        length = int.from_bytes(start, "little")
        if file.suffix != ".safetensors" or length > _MAX_HEADER:
            return False
        if size < 8 + length:
            return True
        tensors = json.loads(stream.read(length))
    ends = [tensor["data_offsets"][1] for name, tensor in tensors.items() if name != "__metadata__"]
    return bool(size < 8 + length + max(ends, default=0))
