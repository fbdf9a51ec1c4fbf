"""Which of the host's files a cell's container gets, and which it names in vain."""

import os
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from servegate.assets import snapshots, weights
from servegate.backends.flags import decoded, leaves, words
from servegate.backends.launch import Checkpoint
from servegate.backends.rules import HOST_FILES
from servegate.catalog.cell import Cell
from servegate.catalog.mounts import Mount
from servegate.catalog.roles import parts
from servegate.config.site import NAME, Site
from servegate.record.verdict import FaultError, Verdict, fault_error
from servegate.registry import backend_for

_IMAGES_OWN = re.compile(r"/(?:bin|dev|etc|lib\w*|opt|proc|run|sbin|sys|usr)(?:/|$)|/(?:var/)?(?:tmp/?)?$")
"""An image has files of its own here, so a like path on the host says nothing."""
_OUTPUTS = (".log", ".out", ".pid")
_MAYBE_OUTPUT = re.compile(r"(?i)[._-](?:out|output|dump|save|trace|filename)(?:$|[_-])")


@dataclass(frozen=True)
class Unseen:
    """A path that a cell names, and that its container seems to lack."""

    word: str
    cause: str
    advice: str
    sure: bool
    """The server will want to read it. It may make a folder, or a file for its output, by itself."""


class HostFiles:
    """One cell's."""

    def __init__(self, cell: Cell, site: Site) -> None:
        self._cell, self._site = cell, site
        self._listed = [Mount.parse(text, cell.locate) for text in cell.mounts]
        self._shared = [Mount.parse(text, Path) for text in site.container.mounts]
        self.scripts = {word: file for word in cell.command if (file := self._command_file(word))}
        """The words of a custom command that name a file of the host, each with the path that it is given."""
        given = [mount.target for mount in (*self._shared, *self._listed)]
        scripts = [Mount(path, path) for path in self.scripts.values() if not _within(path, given)]
        self.own = [*self._listed, *scripts]
        """The cell's mounts, without the site's."""

    def mounts(self, image_env: Mapping[str, str]) -> list[Mount]:
        """Of two with one target, the later counts."""
        return [*self._custom_weights(image_env), *self._shared, *self.own]

    def missing(self, *, anywhere: bool = False) -> Iterator[FaultError]:
        """`anywhere`: only the project's files, which another node would lack too."""
        for number, (text, mount) in enumerate(zip(self._cell.mounts, self._listed, strict=True)):
            if not (os.path.exists(mount.source) or (anywhere and text.startswith(("/", "~")))):
                advice = (
                    "Correct the path. A relative one starts beside the catalog, or in the working folder."
                )
                yield fault_error(
                    Verdict.CONFIG, f"mounts.{number}: there is no {mount.source}", advice=advice
                )
        for number, mount in enumerate(() if anywhere else self._shared):
            if not os.path.exists(mount.source):
                cause = f"{self._site.file or NAME}: container.mounts.{number}: there is no {mount.source}"
                yield fault_error(Verdict.CONFIG, cause, advice="Correct the path, or remove the mount.")
        for mount in (*self._shared, *self.own):
            if (outer := self._mount_of(mount.target.parent)) and os.path.isdir(outer.source):
                place = outer.source / mount.target.relative_to(outer.target)
                if not (outer.writable or os.path.lexists(place)):
                    cause = f"mounts: {mount.target} lies in the read-only mount of {outer.source}"
                    advice = f"Choose another target, or make {place} for it to cover."
                    yield fault_error(Verdict.CONFIG, cause, advice=advice)

    def unseen(self) -> list[Unseen]:
        cell, found = self._cell, []
        checkpoints = {cell.model.repo, *(each.repo for each in backend_for(cell).checkpoints(cell))}
        models = [Path(repo) for repo in checkpoints if repo.startswith("/")]
        for field, word, sure in () if HOST_FILES in cell.waive else _words(cell):
            if word in checkpoints or word.endswith(_OUTPUTS) or _within(Path(word), models):
                continue
            if mount := self._mount_of(Path(word)):
                if why := self._lacks(mount, Path(word)):
                    cause = f"{field}: {word} is in the mount of {mount.source}, {why}"
                    found.append(Unseen(word, cause, "Correct the path, or mount that too.", sure))
            elif not (field == "command" and word in self.scripts) and (path := _host_path(word, cell)):
                kind, inside = "folder" if path.is_dir() else "file", f"/mnt/{path.name}"
                cause = f"{field}: {word} is a {kind} of this machine, which the container will not see"
                how = f"[{word}]" if word.startswith("/") else f"[{word}:{inside}], and name it {inside}"
                advice = f"Add it to the cell, as in mounts: {how}. A mount that ends in :rw can be written."
                found.append(Unseen(word, cause, advice, sure and kind == "file"))
        return found

    def _mount_of(self, path: Path) -> Mount | None:
        """The innermost that holds this path of the container."""
        around = [mount for mount in (*self._shared, *self.own) if path.is_relative_to(mount.target)]
        return max(reversed(around), key=lambda mount: len(mount.target.parts), default=None)

    def _lacks(self, mount: Mount, path: Path) -> str | None:
        """Of a plain file's name, since a server may take any other for a prefix or a pattern."""
        file = mount.source / path.relative_to(mount.target)
        if mount.writable or not (os.path.isdir(mount.source) and re.fullmatch(r"[\w .-]+\.\w+", path.name)):
            return None
        if not os.path.exists(file):
            return "which has no such file"
        end = Path(os.path.normpath(path.parent / file.readlink())) if file.is_symlink() else path
        return None if self._mount_of(end) or _IMAGES_OWN.match(str(end)) else f"where it links to {end}"

    def _command_file(self, word: str) -> Path | None:
        # Such a program is the image's, whatever the host has at its path.
        program = word == self._cell.command[0] and word.startswith("/") and not word.endswith((".sh", ".py"))
        if program or _IMAGES_OWN.match(word) or word.endswith(_OUTPUTS) or HOST_FILES in self._cell.waive:
            return None
        return (file := self._cell.command_file(word)) and Path(os.path.normpath(file))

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


def _words(cell: Cell) -> Iterator[tuple[str, str, bool]]:
    """All that could be a path, also within JSON, NAME=path or a list, with its field and `Unseen.sure`."""
    given = []
    for within, part in parts(cell).items():
        args, env = (".".join((*within, key)) for key in ("args", "env"))
        given += [(f"{args}.{flag}", word) for flag, value in part.args.items() for word in words(value)]
        given += [(f"{env}.{name}", value or "") for name, value in part.env.items()]
    given += [("command", word) for word in cell.command[1:]]
    for field, word in given:
        for text in (value for _, value in leaves(decoded(word)) if isinstance(value, str)):
            pieces = dict.fromkeys(re.split("[:=,]", text), not _MAYBE_OUTPUT.search(field))
            # A shell's script may change its folder, or write the file.
            inner = dict.fromkeys(re.split(r"""[\s:=,;'"]""", text) if field == "command" else (), False)
            yield from ((field, piece, sure) for piece, sure in (inner | pieces).items() if piece)


def _host_path(word: str, cell: Cell) -> Path | None:
    """A bare name, such as `auto`, is no path even where a folder happens to have it."""
    if _IMAGES_OWN.match(word) or "\0" in word or not ("/" in word or Path(word).suffix):
        return None
    return path if os.path.isfile(path := cell.locate(word)) or os.path.isdir(path) else None
