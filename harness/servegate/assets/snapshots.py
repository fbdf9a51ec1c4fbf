"""Checkpoints on disk: which revision a folder holds, and whether it holds all of it."""

import json
import os
import re
from collections import Counter
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from pathlib import Path, PurePath
from typing import Any

NOTES = ".cache/huggingface/download"
_OTHER_FORMATS = {
    ".bin",
    ".pt",
    ".pth",
    ".ckpt",
    ".gguf",
    ".onnx",
    ".onnx_data",
    ".h5",
    ".msgpack",
    ".ot",
    ".tflite",
}
_OTHER_FOLDERS = {"runs", "onnx", "openvino", "coreml", "original", "metal"}
_WEIGHTS = (".safetensors", ".bin", ".pt", ".pth", ".gguf")
_SETTINGS = (".json", ".py", ".model", ".tiktoken", ".jinja", ".txt")
_SHARD = re.compile(r"(.+)-\d+-of-(\d+)\.\w+")
_HASH = re.compile(r"[0-9a-f]{40,64}")
_TOKENIZER = re.compile(r"token|vocab|merges|bpe|\.spm$")
_MAX_SETTINGS = 256 * 2**20
_MAX_OTHER = 2**20
_MAX_HEADER = 100_000_000
_MAX_HOPS = 40
_UNREADABLE = (OSError, ValueError, LookupError, TypeError, AttributeError)


@dataclass(frozen=True)
class Listing:
    commit: str
    sizes: dict[str, int]
    """Bytes by file, of those worth having. 0 where the hub does not say."""
    blobs: dict[str, str] = field(default_factory=dict)
    """The hub's hash by file, where it gives one. The cache names its blobs so."""

    @classmethod
    def of(cls, commit: str, files: Mapping[str, tuple[int, str | None]]) -> "Listing":
        """From the size and the hash of all of a repo's files."""
        names = wanted(files)
        blobs = {name: blob for name in names if (blob := files[name][1]) and _HASH.fullmatch(blob)}
        return cls(commit, {name: files[name][0] for name in names}, blobs)

    def only(self, names: Collection[str]) -> "Listing":
        return self.of(self.commit, {name: (self.sizes[name], self.blobs.get(name)) for name in names})


def repo_folder(folder: Path, repo: str) -> Path:
    """Where the Hugging Face cache layout keeps a repo."""
    return folder / f"models--{repo.replace('/', '--')}"


def wanted(names: Collection[str]) -> list[str]:
    """The files of a repo that are worth having: beside safetensors, no second copy of the weights."""
    if not any(name.endswith(".safetensors") and "/" not in name for name in names):
        return list(names)
    return [
        name
        for name in names
        if PurePath(name.removesuffix(".index.json")).suffix not in _OTHER_FORMATS
        and PurePath(name).parts[0] not in _OTHER_FOLDERS
    ]


def is_small(name: str, size: int) -> bool:
    """Whether a config or a tokenizer may need this file. Weights never count, however small."""
    if name.endswith((*_WEIGHTS, *_OTHER_FORMATS)):
        return False
    known = name.endswith(_SETTINGS) or _TOKENIZER.search(PurePath(name).name)
    return size <= (_MAX_SETTINGS if known else _MAX_OTHER)


def stored_listing(home: Path, commit: str) -> Listing:
    """What the hub's client noted at a download. Empty where there is no such note."""
    try:
        files = _json(home / "trees" / f"{commit}.json")["files"].items()
        return Listing.of(
            commit, {name: (f["size"], f.get("lfs_sha256") or f["blob_id"]) for name, f in files}
        )
    except _UNREADABLE:
        return Listing(commit, {})


def cache_gap(home: Path, commit: str, borrowed: Mapping[str, Path] | None = None) -> str | None:
    return _gap(home / "snapshots" / commit, home / "trees" / f"{commit}.json", borrowed or {})


def plain_gap(plain: Path, commit: str | None) -> str | None:
    return _gap(plain, plain / ".cache/huggingface/trees" / f"{commit}.json" if commit else None, {})


def _gap(path: Path, listing: Path | None, borrowed: Mapping[str, Path]) -> str | None:
    """What keeps a folder from being a whole checkpoint. `listing` is the hub's list of its files."""
    try:
        files = {**files_in(path), **borrowed}
        names = wanted(files)
        if dangling := next((name for name in names if not files[name].exists()), None):
            return f"{dangling} is a dangling link"
        weights = [name for name in names if name.endswith(_WEIGHTS)]
        if not weights or not {"config.json", "params.json"} & set(names):
            return "it has no weights or no config.json"
        if missing := _missing_shard(path, names, borrowed):
            return f"{missing} is missing"
        if listing and listing.exists():
            return _against_listing(files, _json(listing)["files"])
        if listing and any(listing.parent.parent.glob("blobs/*.incomplete")):
            return "a download into it has not finished"
        return next((f"{name} is cut short" for name in weights if _cut_short(files[name])), None)
    except _UNREADABLE as error:
        return f"it cannot be read ({error})"


def recorded_commit(path: Path) -> str | None:
    """The commit that `hf download --local-dir` noted for every file that an engine loads, if it is one."""
    notes = path / NOTES
    names = [name for name in wanted(files_in(path)) if name.endswith(_WEIGHTS + _SETTINGS)]
    try:
        commits = {(notes / f"{name}.metadata").read_text().partition("\n")[0] for name in names}
    except (OSError, ValueError):
        return None
    return commits.pop() if len(commits) == 1 else None


def mounts(path: Path, borrowed: Collection[Path] = ()) -> tuple[Path, ...]:
    """The folder, and all that its links pass through.

    The hub's cache links a snapshot to the repo's `blobs`, and those on to one `blobs` for the whole cache.
    """
    found = list(dict.fromkeys([path, *(file.parent for file in borrowed)]))
    for link in [*files_in(path).values(), *borrowed]:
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


def _missing_shard(path: Path, names: Collection[str], borrowed: Collection[str]) -> str | None:
    indexes = [path / name for name in names if name.endswith((".safetensors.index.json", ".bin.index.json"))]
    for index in indexes:
        for shard in sorted(set(_json(index)["weight_map"].values())):
            file = index.parent / shard
            if not file.is_file() and os.path.relpath(file, path) not in borrowed:
                return str(shard)
    if indexes:
        return None
    series = Counter(match.groups() for name in names if (match := _SHARD.fullmatch(name)))
    return next((f"a shard of {stem}" for (stem, total), count in series.items() if count < int(total)), None)


def _against_listing(files: dict[str, Path], listed: dict[str, Any]) -> str | None:
    indexed = "model.safetensors.index.json" in files
    for name in wanted(listed):
        if name in files:
            if files[name].stat().st_size != listed[name]["size"]:
                return f"{name} is not the size that the hub gave"
        # Weights that the index does not name are a second copy, which a site may well leave out.
        elif name.endswith(_SETTINGS) or (name.endswith(_WEIGHTS) and ("/" in name or not indexed)):
            return f"{name} is missing"
    return None


def _cut_short(file: Path) -> bool:
    """An interrupted copy, or the pointer that git leaves where LFS is not installed."""
    size = file.stat().st_size
    with file.open("rb") as stream:
        start = stream.read(8)
        if not start or start == b"version ":
            return True
        length = int.from_bytes(start, "little")
        if file.suffix != ".safetensors" or length > _MAX_HEADER:
            return False
        if size < 8 + length:
            return True
        tensors = json.loads(stream.read(length))
    ends = [tensor["data_offsets"][1] for name, tensor in tensors.items() if name != "__metadata__"]
    return bool(size < 8 + length + max(ends, default=0))


def _json(path: Path) -> Any:
    return json.loads(path.read_bytes())
