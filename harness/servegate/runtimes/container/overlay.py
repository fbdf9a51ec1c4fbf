"""Builds a cell's Dockerfile on top of its image, once for each content."""

import glob
import hashlib
import json
import shutil
import subprocess
from collections import deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path

from filelock import FileLock

from servegate import bundled
from servegate.catalog.cell import Cell, Overlay, OverlayInput
from servegate.record.result import OverlayRecord
from servegate.record.store import OVERLAY
from servegate.record.verdict import FaultError, Verdict, fault_error
from servegate.runtimes.container.images import BuildError, Image, ImageStore
from servegate.runtimes.log_pump import redacted
from servegate.secrets import redact
from servegate.text import nearest

REPOSITORY = "servegate-overlay"
_OUTAGE = ("temporary failure", "could not resolve host", "network is unreachable", "connection timed out")


def dockerfile_of(cell: Cell, overlay: Overlay) -> Path:
    for path in (cell.locate(overlay.dockerfile), bundled.DOCKERFILES / f"{overlay.dockerfile}.Dockerfile"):
        if path.is_file():
            return path
    shipped = sorted(path.stem for path in bundled.DOCKERFILES.glob("*.Dockerfile"))
    options = [close] if (close := nearest(overlay.dockerfile, shipped)) else shipped
    advice = f"Give a path, or a shipped Dockerfile: {', '.join(options)}."
    raise fault_error(Verdict.CONFIG, f"overlay.dockerfile: there is no {overlay.dockerfile}", advice=advice)


def stage(cell: Cell, overlay: Overlay, base: Image, folder: Path) -> OverlayRecord:
    """Copy all that the build reads into `folder`/overlay: its context, which stays with the results."""
    sources = {name: _source(cell, name, given) for name, given in overlay.inputs.items()}
    context = folder / OVERLAY
    context.mkdir(parents=True, exist_ok=True)
    shutil.copyfile(dockerfile_of(cell, overlay), context / "Dockerfile")
    record = OverlayRecord(tag="", dockerfile=f"{OVERLAY}/Dockerfile")
    for name, source in sources.items():
        _copy(source, context / name, skip=folder.resolve().parent)
        record.inputs[name] = f"{OVERLAY}/{name}"
        record.sha256[name] = _input_hash(context / name)
        wanted = overlay.inputs[name].sha256
        if wanted and wanted.lower() != record.sha256[name]:
            raise fault_error(
                Verdict.CONFIG,
                f"overlay.inputs.{name}: {source} is not the file that the cell names",
                evidence=f"sha256 {record.sha256[name]}, expected {wanted}",
                advice="Supply that file, or change the input's sha256.",
            )
        if commit := _is_checkout(source) and _git(source, "rev-parse", "HEAD"):
            record.commits[name] = commit.strip() + ("-dirty" if _git(source, "status", "-s") else "")
    content = [base.id, overlay.args, _tree_hash(context)]
    digest = hashlib.sha256(json.dumps(content, sort_keys=True).encode()).hexdigest()
    record.tag = f"{REPOSITORY}:{digest[:20]}"
    return record


def build(
    images: ImageStore,
    tag: str,
    args: Mapping[str, str],
    folder: Path,
    cache: Path,
    progress: Callable[[str], None],
    secrets: Sequence[str] = (),
) -> Image:
    """The image of the overlay that is staged in `folder`, built unless it is here."""
    with FileLock(cache / "builds" / f"{tag.partition(':')[2]}.lock"):
        if image := images.find(tag):
            return image
        tail: deque[str] = deque(maxlen=12)
        with (folder / "build.log").open("wb") as log:
            try:
                for data in redacted(images.build(folder / OVERLAY, tag, args), secrets):
                    log.write(data)
                    lines = data.decode(errors="replace").splitlines()
                    tail.extend(line[:300] for line in lines if line.strip())
                    progress(tail[-1] if tail else "")
            except BuildError as error:
                raise _build_error(redact(str(error), secrets), list(tail)) from None
        if image := images.find(tag):
            return image
        raise _build_error("the build ended without an image", list(tail))


def build_args(overlay: Overlay, base: str) -> dict[str, str]:
    declared = {f"{name.upper()}_SHA256": each.sha256 for name, each in overlay.inputs.items() if each.sha256}
    return {**declared, **overlay.args, "BASE": base}


def _build_error(reason: str, tail: list[str]) -> FaultError:
    said = " ".join([reason, *tail]).lower()
    verdict, advice = Verdict.CONFIG, "Read build.log, and fix the Dockerfile or its inputs."
    if "no space left" in said:
        verdict, advice = Verdict.NODE, "Free some of the disk that holds the images."
    elif any(sign in said for sign in _OUTAGE):
        verdict, advice = Verdict.NODE, "Read build.log, and check this node's network."
    error = fault_error(verdict, "the overlay does not build", evidence=reason[-300:], advice=advice)
    error.fault.log_tail = tail
    return error


def _source(cell: Cell, name: str, given: OverlayInput) -> Path:
    advice = f"Give it with --cell-set overlay.inputs.{name}.path=PATH."
    if not given.path:
        cause = f"overlay.inputs.{name}: you have to supply this input"
        raise fault_error(Verdict.CONFIG, cause, advice=f"{advice} {cell.note or ''}".strip())
    if (path := cell.locate(given.path)).exists():
        return path
    for root in (*([cell.file.parent] if cell.file else []), Path.cwd()):
        if matches := sorted(glob.glob(given.path, root_dir=root)):  # noqa: PTH207 - the pattern may be absolute
            if len(matches) == 1:
                return root / matches[0]
            cause = f"overlay.inputs.{name}: {given.path} matches {len(matches)} paths"
            raise fault_error(Verdict.CONFIG, cause, evidence=", ".join(matches), advice=advice)
    raise fault_error(Verdict.CONFIG, f"overlay.inputs.{name}: there is no {given.path}", advice=advice)


def _copy(source: Path, target: Path, *, skip: Path) -> None:
    """Of a git checkout, what git does not ignore: .git may hold a CI token. `skip` is the results folder."""
    target.mkdir(exist_ok=True)
    if source.is_file():
        shutil.copy(source, target)
        return
    listed = _is_checkout(source) and _git(source, "ls-files", "-zco", "--exclude-standard")
    roots = [source / name for name in listed.split("\0") if name] if listed else [source]
    own_results = not source.is_relative_to(skip)
    for file in (file for root in roots for file in _files(root)):
        relative = file.relative_to(source)
        if ".git" not in relative.parts and not (own_results and file.is_relative_to(skip)):
            (target / relative).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(file, target / relative, follow_symlinks=False)


def _files(root: Path) -> Iterator[Path]:
    for path in [root] if root.is_symlink() or not root.is_dir() else sorted(root.rglob("*")):
        if path.is_symlink() or path.is_file():
            yield path


def _is_checkout(path: Path) -> bool:
    return (path / ".git").exists()


def _git(checkout: Path, *arguments: str) -> str | None:
    try:
        done = subprocess.run(["git", "-C", checkout, *arguments], capture_output=True, check=True)
    except (OSError, subprocess.CalledProcessError):
        return None
    return done.stdout.decode(errors="surrogateescape")


def _file_hash(path: Path) -> str:
    if path.is_symlink():
        return str(path.readlink())
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _tree_hash(root: Path) -> str:
    """Modes are left out, as CI artifacts lose them."""
    listing = [(str(path.relative_to(root)), _file_hash(path)) for path in _files(root)]
    return hashlib.sha256(json.dumps(listing).encode()).hexdigest()


def _input_hash(root: Path) -> str:
    files = list(_files(root))
    return _file_hash(files[0]) if len(files) == 1 else _tree_hash(root)
