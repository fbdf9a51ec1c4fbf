"""Images as squashfs files, each imported once for its digest."""

import hashlib
import re
import tempfile
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from pathlib import Path

from servegate.catalog.names import is_pinned
from servegate.config.site import Site
from servegate.node.locks import disk_faults, locked
from servegate.record.store import write_atomically
from servegate.record.verdict import FaultError, Verdict, fault_error
from servegate.runtimes.container.images import Image, ImageStore, repository, split_registry, variables
from servegate.runtimes.container.program import ProgramError, call, output_of
from servegate.runtimes.docker.images import DockerImages
from servegate.runtimes.podman.images import PodmanImages

SUFFIXES = (".sqsh", ".squashfs")
_LOCAL = {"dockerd": DockerImages(), "podman": PodmanImages()}
"""Where an image that no registry has may be, by enroot's name for that place."""


@dataclass(frozen=True)
class EnrootImages(ImageStore):
    site: Site

    program = "enroot"

    @property
    def folder(self) -> Path:
        return self.site.cache.absolute() / "enroot"

    def file(self, digest: str) -> Path:
        """Where the image with this digest or id is, once it is imported."""
        if digest.endswith(SUFFIXES):
            return Path(re.sub(r"^\d+@", "", digest)).absolute()
        return self.folder / f"{_file_name(digest.rpartition('@')[2])}.sqsh"

    def uri(self, digest: str) -> str:
        """For `enroot import`. The form with `#`, and a digest as the tag, suit enroot 3 too."""
        if local := _local(digest):
            return f"{local[0]}://{local[1]}"
        host, name = split_registry(digest)
        tag = name.partition("@")[2] or name.removeprefix(repository(name)).lstrip(":") or "latest"
        return f"docker://{'registry-1.docker.io' if host == 'docker.io' else host}#{repository(name)}:{tag}"

    def find(self, reference: str) -> Image | None:
        if not ((digest := self._last_digest(reference)) and (file := self.file(digest)).is_file()):
            return None
        env = dict(settings(file)[0])
        if digest.endswith(SUFFIXES):
            # The id names the JIT cache, and so has to change with the file.
            return Image(f"{file.stat().st_mtime_ns}@{file}", str(file), env)
        return Image(digest, digest, env)

    def obtain(self, reference: str, progress: Callable[[str], None]) -> Image:
        """Only the registry can tell whether a tag has moved."""
        if reference.endswith(SUFFIXES):
            if image := self.find(reference):
                return image
            raise fault_error(Verdict.CONFIG, f"image: there is no {reference}", advice="Correct the path.")
        if is_pinned(reference) or _local(reference):
            return super().obtain(reference, progress)
        try:
            digest = self.registry_digest(reference)
        except FaultError:
            if not (present := self.find(reference)):
                raise
            progress("the registry does not answer; using the copy that is here")
            return present
        image = super().obtain(digest, progress)
        with disk_faults(self.folder):
            write_atomically(self._tag_file(reference), digest)
        return image

    def registry_digest(self, reference: str) -> str:
        if version().startswith("3."):
            cause = f"enroot 3 cannot tell which digest {reference} has"
            advice = "Pin the image with `servegate pin`, on a machine with Docker, or upgrade enroot."
            raise fault_error(Verdict.CONFIG, cause, advice=advice)
        try:
            return f"{repository(reference)}@{call(['enroot', 'digest', self.uri(reference)]).strip()}"
        except ProgramError as error:
            raise self.pull_error(reference, str(error)) from None

    def pull(self, reference: str, progress: Callable[[str], None]) -> None:
        if not _local(reference):
            self.refuse_id(reference)
        digest = self._last_digest(reference) or reference
        file = self.file(digest)
        partial = file.with_suffix(".partial")
        with disk_faults(self.folder):
            self.folder.mkdir(parents=True, exist_ok=True)
        with locked(file.with_suffix(".lock"), f"another run to import {reference}", self.site, progress):
            if file.exists():
                return
            progress(f"importing {reference}")
            with disk_faults(self.folder):
                # What a killed import left. enroot would refuse to replace it.
                partial.unlink(missing_ok=True)
                try:
                    for line in output_of(["enroot", "import", "--output", str(partial), self.uri(digest)]):
                        if line.startswith(b"[INFO]"):
                            progress(line.decode(errors="replace").removeprefix("[INFO]").strip())
                    partial.rename(file)
                except ProgramError as error:
                    raise self.pull_error(reference, str(error)) from None
                finally:
                    partial.unlink(missing_ok=True)

    def build(self, context: Path, tag: str, args: Mapping[str, str]) -> Iterator[bytes]:
        raise no_overlay()

    def pull_error(self, reference: str, reason: str) -> FaultError:
        """Where a registry with a plain login refuses, enroot ends without a word."""
        if reason.endswith("/.credentials"):
            return self.no_such_image(reference, reason)
        return super().pull_error(reference, reason)

    @property
    def login(self) -> str:
        return "the login in enroot's `.credentials`"

    def other_way(self, reference: str) -> str:
        return "Or import it elsewhere, and name its file with --cell-image=/path/image.sqsh."

    def _last_digest(self, reference: str) -> str | None:
        if "@" in reference:
            return f"{repository(reference)}@{reference.partition('@')[2]}"
        if reference.startswith("sha256:") or reference.endswith(SUFFIXES):
            return reference
        if local := _local(reference):
            return local[1]
        with suppress(OSError):
            return self._tag_file(reference).read_text(encoding="utf-8")
        return None

    def _tag_file(self, reference: str) -> Path:
        return self.folder / "tags" / hashlib.sha256(reference.encode()).hexdigest()


def version() -> str:
    try:
        return call(["enroot", "version"]).strip()
    except ProgramError as error:
        advice = "Set ENROOT_RUNTIME_PATH, ENROOT_CACHE_PATH and ENROOT_DATA_PATH to folders of this user's."
        raise fault_error(Verdict.NODE, "enroot does not run", evidence=str(error), advice=advice) from None


def no_overlay() -> FaultError:
    advice = "Build it with `servegate build --cell-runtime=docker`, and run that image with no `overlay`."
    return fault_error(Verdict.CONFIG, "overlay: enroot cannot build an image", advice=advice)


@cache
def settings(file: Path) -> tuple[Mapping[str, str], str]:
    """The image's variables and working folder, which an import writes into two of its files."""
    with tempfile.TemporaryDirectory(prefix="servegate-") as scratch:
        root = Path(scratch, "root")
        try:
            call(["unsquashfs", "-no-xattrs", "-d", str(root), str(file), "etc/environment", "etc/rc"])
        except ProgramError as error:
            ours = file.name.startswith("sha256+")
            verdict, advice = (
                Verdict.NODE if ours else Verdict.CONFIG,
                "Check its mode, or remove it and import it again.",
            )
            raise fault_error(verdict, f"{file} cannot be read", evidence=str(error), advice=advice) from None
        texts = {
            path.name: path.read_text(errors="replace")
            for path in root.glob("etc/*")
            if not path.is_symlink()
        }
    folder = re.search(r'^cd "(.*)" &&', texts.get("rc", ""), re.MULTILINE)
    return variables(texts.get("environment", "").splitlines()), folder[1] if folder else "/"


def _local(reference: str) -> tuple[str, str] | None:
    """The place and the id of an image that was built or loaded on this node."""
    for scheme, store in () if "@" in reference else _LOCAL.items():
        with suppress(FaultError):
            if (image := store.find(reference)) and image.digest == image.id:
                return scheme, image.id
    return None


def _file_name(digest: str) -> str:
    return re.sub(r"[^\w.-]", "+", digest)
