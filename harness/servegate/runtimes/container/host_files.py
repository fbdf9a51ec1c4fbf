"""Which of the host's files a cell's container gets, which it names in vain, and which its results keep."""

import os
import re
import shutil
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import islice
from pathlib import Path

from servegate.assets import snapshots, weights
from servegate.backends.flags import decoded, leaves, words
from servegate.backends.launch import Checkpoint
from servegate.backends.rules import HOST_FILES
from servegate.catalog.cell import Cell
from servegate.catalog.mounts import Mount
from servegate.config.site import NAME, Site
from servegate.context import Context
from servegate.record.result import MountRecord
from servegate.record.store import MOUNTS
from servegate.record.verdict import FaultError, Verdict, fault_error
from servegate.registry import backend_for

_IMAGES_OWN = re.compile(r"/(?:bin|dev|etc|lib\w*|opt|proc|run|sbin|sys|usr)(?:/|$)|/(?:var/)?(?:tmp/?)?$")
"""An image has files of its own here, so a like path on the host says nothing."""
_OUTPUTS = (".log", ".out", ".pid")
_KEPT_BYTES, _KEPT_FILES = 1 << 20, 200
_PRIVATE = re.compile(
    r"(?i)(?:^|[._-])(?:token|secrets?|credentials?|passw\w*|netrc|key|pem|env|git)(?:$|[._-])|^id_"
)


@dataclass(frozen=True)
class Named:
    """Something on the host that a cell names by its path."""

    field: str
    word: str
    path: Path

    def __str__(self) -> str:
        kind = "folder" if self.path.is_dir() else "file"
        return f"{self.field}: {self.word} is a {kind} of this machine, which the container will not see"

    @property
    def advice(self) -> str:
        if self.word.startswith("/"):
            return f"Add it to the cell, as in mounts: [{self.word}]."
        inside = f"/mnt/{self.path.name}"
        return f"Add it to the cell, as in mounts: [{self.word}:{inside}], and name it {inside}."


class HostFiles:
    """One cell's."""

    def __init__(self, cell: Cell, site: Site) -> None:
        self._cell, self._site = cell, site
        self._listed = [Mount.parse(text, cell.locate) for text in cell.mounts]
        self._shared = [Mount.parse(text, Path) for text in site.container.mounts]
        self.command = tuple(self._command_word(*each) for each in enumerate(cell.command))
        """A custom cell's, with each file of the host by the full path at which it is mounted."""

    def mounts(self, image_env: Mapping[str, str]) -> list[Mount]:
        """Of two with one target, the later counts."""
        return [*self._custom_weights(image_env), *self._shared, *self._own()]

    def missing(self, *, anywhere: bool = False) -> Iterator[FaultError]:
        """`anywhere`: only the project's files, which another node would lack too."""
        for number, (text, mount) in enumerate(zip(self._cell.mounts, self._listed, strict=True)):
            if not (os.path.exists(mount.source) or (anywhere and text.startswith(("/", "~")))):  # noqa: PTH110
                advice = (
                    "Correct the path. A relative one starts beside the catalog, or in the working folder."
                )
                yield fault_error(
                    Verdict.CONFIG, f"mounts.{number}: there is no {mount.source}", advice=advice
                )
        for number, mount in enumerate(() if anywhere else self._shared):
            if not os.path.exists(mount.source):  # noqa: PTH110 - Path.exists raises in a closed folder
                cause = f"{self._site.file or NAME}: container.mounts.{number}: there is no {mount.source}"
                yield fault_error(Verdict.CONFIG, cause, advice="Correct the path, or remove the mount.")

    def unseen(self) -> list[Named]:
        cell = self._cell
        if HOST_FILES in cell.waive:
            return []
        checkpoints = {cell.model.repo, *(each.repo for each in backend_for(cell).checkpoints(cell))}
        seen = [mount.target for mount in (*self._shared, *self._own())]
        seen += [Path(repo) for repo in checkpoints if repo.startswith("/")]
        return [
            Named(field, word, path)
            for field, word in _words(cell)
            if word not in checkpoints and (path := _host_path(word, cell)) and not _within(Path(word), seen)
        ]

    def keep(self, context: Context) -> list[MountRecord]:
        """Copies the small ones into the results. The site's are each site's own affair."""
        records = []
        for number, mount in enumerate(self._own()):
            record = MountRecord(source=str(mount.source), target=str(mount.target), writable=mount.writable)
            copy = Path(MOUNTS, str(number), mount.source.name)
            with suppress(OSError):
                for file in [] if mount.writable else _small_files(mount.source, context.secrets):
                    kept = context.folder / copy / file.relative_to(mount.source)
                    kept.parent.mkdir(parents=True, exist_ok=True)
                    shutil.copy(file, kept)
                record.kept = str(copy) if (context.folder / copy).exists() else None
            records.append(record)
        return records

    def _own(self) -> list[Mount]:
        given = [mount.target for mount in (*self._shared, *self._listed)]
        named = [Path(word) for number, word in enumerate(self.command) if self._command_file(number, word)]
        return [*self._listed, *(Mount(path, path) for path in named if not _within(path, given))]

    def _command_word(self, number: int, word: str) -> str:
        file = self._command_file(number, word)
        return str(file) if file and not word.startswith("/") else word

    def _command_file(self, number: int, word: str) -> Path | None:
        file = self._cell.command_file(word)
        # Such a program is the image's, whatever the host has at its path.
        program = number == 0 and word.startswith("/") and Path(word).suffix not in (".sh", ".py")
        return file if file and not (program or _IMAGES_OWN.match(word) or word.endswith(_OUTPUTS)) else None

    def _custom_weights(self, image_env: Mapping[str, str]) -> list[Mount]:
        """What `{model}` names, if it is on this node, at the place where the server will look for it."""
        cell, model = self._cell, self._cell.model
        if backend_for(cell).checkpoints(cell):
            return []
        if not (found := weights.find(Checkpoint(model.repo, model.revision), self._site)):
            return []
        mounts = [Mount(path, path) for path in snapshots.mounts(found.source)]
        cached = snapshots.repo_folder(found.source.parent.parent.parent, model.repo)
        if model.repo.startswith("/"):
            mounts.append(Mount(found.source, Path(model.repo)))
        elif found.source.is_relative_to(cached):
            env = {**image_env, **cell.env}
            hub = Path(env.get("HF_HUB_CACHE") or f"{env.get('HF_HOME') or '/root/.cache/huggingface'}/hub")
            if hub.is_absolute() and not _within(
                hub, [each.target for each in (*self._shared, *self._listed)]
            ):
                mounts.append(Mount(cached, hub / cached.name))
                mounts += [
                    Mount(each.source, hub / "blobs")
                    for each in mounts
                    if each.source == cached.parent / "blobs"
                ]
        return mounts


def _within(path: Path, folders: Sequence[Path]) -> bool:
    return any(map(path.is_relative_to, folders))


def _words(cell: Cell) -> Iterator[tuple[str, str]]:
    """All that could be a path, also within JSON, NAME=path and a list with colons, each with its field."""
    given = [(f"args.{flag}", word) for flag, value in cell.args.items() for word in words(value)]
    given += [(f"env.{name}", value) for name, value in cell.env.items()]
    given += [("command", word) for word in cell.command if word.startswith("-")]
    for field, word in given:
        for _, value in leaves(decoded(word)):
            yield from (
                ((field, part) for part in re.split("[:=]", value) if part) if isinstance(value, str) else ()
            )


def _host_path(word: str, cell: Cell) -> Path | None:
    """A bare name, such as `auto`, is no path even where a folder happens to have it."""
    if _IMAGES_OWN.match(word) or word.endswith(_OUTPUTS) or not ("/" in word or Path(word).suffix):
        return None
    with suppress(OSError, ValueError, RuntimeError):
        if (path := cell.locate(word)).is_file() or path.is_dir():
            return path
    return None


def _small_files(source: Path, secrets: Sequence[str]) -> list[Path]:
    """All of its files, or none where it is large or may hold a credential."""
    paths = [source, *islice(source.rglob("*"), _KEPT_FILES)]
    files = [path for path in paths if path.is_file()]
    named = any(_PRIVATE.search(path.name) for path in paths)
    private = named or str(source).startswith((f"{Path.home()}/.", "/run/", "/etc/"))
    if private or len(paths) > _KEPT_FILES or sum(file.stat().st_size for file in files) > _KEPT_BYTES:
        return []
    needles = [secret.encode(errors="surrogateescape") for secret in secrets]
    return [] if any(needle in file.read_bytes() for file in files for needle in needles) else files
