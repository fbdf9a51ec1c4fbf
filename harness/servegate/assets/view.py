"""A checkpoint as one folder in which the small files are real copies and the large ones are links.

transformers 5.10 to 5.12 follow a link to remote code, and look for its relative imports where the link ends.
"""

import hashlib
import os
import shlex
import shutil
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from servegate.assets.snapshots import files_in, is_small
from servegate.config.site import Site
from servegate.node.jit_cache import local_substitute
from servegate.node.locks import Progress, disk_faults, locked


@dataclass(frozen=True)
class View:
    """A folder under `root` that stands in for the checkpoint in `source`."""

    root: Path
    source: Path
    files: Mapping[str, Path]
    """Where each file is: in `source`, or in another copy of the repo."""

    @property
    def path(self) -> Path:
        """It ends in the source's own path, since engines match on the names in that."""
        return self.root.joinpath(*self.source.parts[1:])

    @property
    def reused(self) -> dict[str, Path]:
        return {name: file for name, file in self.files.items() if file != self.source / name}

    def make(self, site: Site, progress: Progress, *, prune: bool) -> None:
        """File by file, each by a rename: a server may be reading, and this run may be killed."""
        temporary, lock = self.root.with_suffix(".draft"), self.root.with_suffix(".lock")
        with disk_faults(self.path):
            self.path.mkdir(parents=True, exist_ok=True)
            # The copies are open to a container's other user, so this keeps a private folder private.
            self.root.chmod(self.source.stat().st_mode & 0o755 | 0o700)
            with locked(lock, f"another run to fill {self.path}", site, progress):
                for folder in {above for name in self.files for above in Path(name).parents}:
                    (self.path / folder).mkdir(parents=True, exist_ok=True)
                    (self.path / folder).chmod(0o755)
                for name in filter(self._is_outdated, self.files):
                    temporary.unlink(missing_ok=True)
                    if _is_copied(name, self.files[name]):
                        shutil.copyfile(self.files[name], temporary)
                        temporary.chmod(0o644)
                    else:
                        temporary.symlink_to(self.files[name])
                    temporary.replace(self.path / name)
                for name in files_in(self.path).keys() - self.files.keys() if prune else ():
                    (self.path / name).unlink()

    def shell(self) -> list[str]:
        """Commands that make it without servegate, unless it is up to date."""
        if not any(map(self._is_outdated, self.files)):
            return []
        path, cp = str(self.path), ["cp", "--remove-destination", "--no-preserve=mode"]
        small = [name for name, file in self.files.items() if _is_copied(name, file)]
        return [
            shlex.join(["mkdir", "-p", *sorted({str((self.path / name).parent) for name in self.files})]),
            shlex.join([*cp, "-Rs", f"{self.source}/.", path]),
            shlex.join(["env", "-C", str(self.source), *cp, "-L", "--parents", "--", *small, path]),
            *(shlex.join(["ln", "-sf", str(file), f"{path}/{name}"]) for name, file in self.reused.items()),
        ]

    def _is_outdated(self, name: str) -> bool:
        entry, file = self.path / name, self.files[name]
        try:
            if _is_copied(name, file):
                return entry.is_symlink() or entry.read_bytes() != file.read_bytes()
            return entry.readlink() != file
        except OSError:
            return True


def view_of(source: Path, reused: Mapping[str, Path], site: Site, *, pinned: bool) -> View | None:
    """None where the folder will do as it is. Writes nothing."""
    files = files_in(source)
    if not reused and not any(name.endswith(".py") and file.is_symlink() for name, file in files.items()):
        return None
    views = (local_substitute(site) or site.cache).resolve() / f"checkpoints-{os.getuid()}"
    files = {name: file for name, file in files.items() if not file.is_relative_to(views)}
    key = hashlib.sha256(os.fsencode(source))
    # Nodes that share a cache may hold different models under one path.
    for name, file in sorted(files.items()) if not pinned else ():
        key.update(os.fsencode(name) + (file.read_bytes() if _is_copied(name, file) else b""))
    return View(views / key.hexdigest()[:12], source, {**files, **reused})


def _is_copied(name: str, file: Path) -> bool:
    readable = os.access(file, os.R_OK) and file.is_file()
    return readable and not name.startswith(".") and is_small(name, file.stat().st_size)
