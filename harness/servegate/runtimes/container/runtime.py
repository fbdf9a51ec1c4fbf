"""Runs a cell in its image. A subclass says how its own program starts a container."""

import os
import re
import shlex
import tempfile
import time
from abc import abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cached_property, partial
from pathlib import Path

from servegate.backends.launch import Launch, ProcessSpec
from servegate.backends.rules import HOST_FILES
from servegate.catalog.cell import Cell
from servegate.catalog.mounts import Mount
from servegate.catalog.names import is_pinned
from servegate.context import Context
from servegate.record.store import OVERLAY
from servegate.record.verdict import FaultError, Verdict, fault_error
from servegate.runtimes.base import Download, Instance, LaunchConfig, Runtime
from servegate.runtimes.container import overlay
from servegate.runtimes.container.host_files import HostFiles
from servegate.runtimes.container.images import Image, ImageStore
from servegate.runtimes.container.kept_mounts import keep
from servegate.runtimes.container.spec import ContainerSpec
from servegate.secrets import without_secret_names

_NOT_PINNED = (
    "The image is not pinned to a digest. result.json has the one that ran; `servegate pin` pins the cell."
)
_NEUTRAL_FOLDER = "/var/tmp"
_RELATIVE_FILE = re.compile(
    r"(?:--[\w-]+=)?(?:\.\.?(?:[/:].*)?|\w[\w./-]*\.(?:jinja2?|json|ya?ml|toml|py|txt|csv))"
)
_RELATIVE_FLAG = re.compile(r"--[\w-]+[_-](?:path|dir|map|file)[ =]\w[\w.-]*/")
# The folder is ours, and its owner as the container sees it is right under any mapping of users.
_CHOWN = 'chown -hR "$(stat -c %u:%g "$0")" "$0"'
_CHOWN_SECONDS = 60


class ContainerRuntime(Runtime):
    isolated = True

    def __init__(self, cell: Cell) -> None:
        super().__init__(cell)
        self.reference = f"{overlay.REPOSITORY}:{cell.id}" if cell.overlay else cell.image or "IMAGE"
        """The image, as another machine could name it."""
        self.note: Callable[[str], None] = lambda _: None
        self._setup: list[str] = []
        self._kept: dict[Path, Path] = {}
        """By target, the copy of a mount's source among the results."""

    @property
    @abstractmethod
    def images(self) -> ImageStore: ...

    @abstractmethod
    def start_container(self, name: str, spec: ContainerSpec, log: Path, secrets: Sequence[str]) -> Instance:
        """`spec.image` is an image's id."""

    @abstractmethod
    def run_command(self, spec: ContainerSpec) -> list[list[str]]:
        """The same for a shell. `spec.image` is `reference`."""

    def prepare(self, context: Context) -> Runtime:
        cell, used, progress = self.cell, context.used, context.status.progress
        self.check_node()
        with context.working("pull"):
            image = self.images.obtain(image_of(cell), progress)
        used.image_digest = self.reference = image.digest
        if not is_pinned(image_of(cell)):
            context.note(_NOT_PINNED)
        if cell.overlay:
            with context.working("build"):
                used.overlay = record = overlay.stage(cell, cell.overlay, image, context.folder)
                record.commits |= context.options.commits
                args = overlay.build_args(cell.overlay, image.id)
                folder, cache, secrets = context.folder, self.site.cache, context.secrets
                image = overlay.build(self.images, record.tag, args, folder, cache, progress, secrets)
            values = overlay.build_args(cell.overlay, self.reference).items()
            build = [self.name, "build", "--network=host", *(f"--build-arg={k}={v}" for k, v in values)]
            self._setup = [f'{shlex.join([*build, "-t", record.tag])} "$(dirname "$0")/{OVERLAY}"']
            self.reference = record.tag
        self._in(image, context)
        used.image_env = without_secret_names(self.image_env, self.site)
        for word, file in self._files.scripts.items():
            context.note(
                f"{word} in the command is mounted from {file} on this machine. "
                f"To use the image's own file, add {HOST_FILES} to the cell's `waive`."
            )
        used.mounts = keep(self._files.own, context.folder, context.secrets)
        self._kept = {Path(each.target): Path(each.kept) for each in used.mounts if each.kept}
        return self

    def find(self, context: Context) -> Runtime | None:
        self.check_node()
        image = self.images.find(image_of(self.cell))
        if image and self.cell.overlay:
            image = self.images.find(overlay.stage(self.cell, self.cell.overlay, image, context.folder).tag)
        return self._in(image, context) if image else None

    def download(self) -> Download | None:
        image = self.cell.image
        return partial(self.images.obtain, image) if image and not self.images.find(image) else None

    def launch(self, config: LaunchConfig) -> Launch:
        command = tuple(str(self._files.scripts.get(word, word)) for word in self.cell.command)
        cell = config.cell.model_copy(update={"command": command})
        return super().launch(replace(config, cell=cell))

    def start(
        self, config: LaunchConfig, process: ProcessSpec, log: Path, secrets: Sequence[str]
    ) -> Instance:
        assert self.image_id
        return self.start_container(process.name, self._spec(config, process, self.image_id), log, secrets)

    def command(self, config: LaunchConfig, process: ProcessSpec) -> list[list[str]]:
        spec = self._spec(config, process, self.reference)
        mounts = tuple(replace(each, source=self._kept.get(each.target, each.source)) for each in spec.mounts)
        return self.run_command(replace(spec, mounts=mounts))

    def setup_commands(self) -> list[str]:
        return [*['here=$(realpath -- "$(dirname -- "$0")")'] * bool(self._kept), *self._setup]

    def host_files(self) -> dict[str, tuple[str, str]]:
        return {each.word: (each.cause, each.advice) for each in self._files.unseen() if each.sure}

    def reclaim(self, config: LaunchConfig, folder: Path) -> None:
        if not (self.image_id and config.tag and _foreign(folder)):
            return
        argv, left = ("sh", "-c", _CHOWN, str(folder)), f"{folder} holds files of the container's user"
        spec = ContainerSpec(self.image_id, argv, {}, mounts=(Mount(folder, folder, True),), tag=config.tag)
        with tempfile.NamedTemporaryFile() as log:
            try:
                container = self.start_container("chown", spec, Path(log.name), ())
                deadline = time.monotonic() + _CHOWN_SECONDS
                while not container.exit() and time.monotonic() < deadline:
                    time.sleep(0.05)
                container.stop(1)
            except FaultError as error:
                self.note(f"{left}: {error}.")
                return
        if _foreign(folder):
            self.note(f"{left}; remove them as root.")

    def check_files(self) -> None:
        image_of(self.cell)
        if self.cell.overlay:
            overlay.dockerfile_of(self.cell, self.cell.overlay)
        for error in self._files.missing(anywhere=True):
            raise error
        if unseen := [each for each in self._files.unseen() if each.sure]:
            advice = f"{unseen[0].advice} If the container has it all the same, waive {HOST_FILES}."
            raise fault_error(Verdict.CONFIG, "; ".join(each.cause for each in unseen), advice=advice)

    def warnings(self) -> list[str]:
        absent = [f"{error} on this machine; a run needs it" for error in self._files.missing()]
        return [*absent, *(f"{each.cause}. {each.advice}" for each in self._files.unseen() if not each.sure)]

    def check_node(self) -> None:
        for error in self._files.missing():
            raise error
        if missing := [str(node) for node in self.site.container.devices if not node.exists()]:
            advice = f"Load its driver, or take it out of container.devices in {self.site.file}."
            raise fault_error(Verdict.NODE, f"this node has no device {missing[0]}", advice=advice)

    def check_image(self) -> str | None:
        if not (reference := self.cell.image):
            return None
        return f"{reference} is here" if self.images.find(reference) else self.check_registry(reference)

    def check_registry(self, reference: str) -> str:
        """For an image that is not here."""
        return f"{reference} is not here, and its registry was not asked; --pull fetches it"

    @cached_property
    def _files(self) -> HostFiles:
        return HostFiles(self.cell, self.site)

    def _in(self, image: Image, context: Context) -> Runtime:
        self.image_id, self.image_env, self.note = image.id, image.env | self.site.container.env, context.note
        return self

    def _spec(self, config: LaunchConfig, process: ProcessSpec, image: str) -> ContainerSpec:
        # `python3 -m` imports from the working folder first, and images keep their checkouts in theirs. One
        # there would hide the installed package. A cell that names a file there keeps the folder.
        launch = self.launch(config)
        stays = launch.argv[1:2] != ("-m",) or self.cell.command or _names_a_relative_path(launch)
        # Ours are at their own paths, so an argv means the same inside and outside.
        mounts = [Mount(path, path) for each in config.weights for path in each.mounts]
        mounts += [Mount(path, path, True) for path in (config.jit_cache, config.profile_dir) if path]
        by_target = {each.target: each for each in (*mounts, *self._files.mounts(self.image_env))}
        return ContainerSpec(
            image=image,
            argv=process.argv,
            env=self.site.container.env | config.env(process),
            secrets=config.site.secrets,
            mounts=tuple(sorted(by_target.values(), key=lambda each: _depth(each.target, by_target))),
            gpus=tuple(config.gpus),
            memory_gb=self.cell.memory_gb,
            tag=config.tag,
            workdir=None if stays else _NEUTRAL_FOLDER,
            site=self.site.container,
        )


def image_of(cell: Cell) -> str:
    if not cell.image:
        advice = "Give the cell an `image` (or --cell-image=REF), or set `runtime: process`."
        raise fault_error(Verdict.CONFIG, f"{cell.id}: image: a container needs one", advice=advice)
    return cell.image


def _depth(target: Path, mounts: dict[Path, Mount]) -> int:
    return sum(folder in mounts for folder in target.parents)


def _names_a_relative_path(launch: Launch) -> bool:
    listed = [part for value in launch.env.values() for part in value.split(":")]
    imports = filter(None, launch.env.get("PYTHONPATH", "").split(":"))
    return (
        any(map(_RELATIVE_FILE.fullmatch, [*launch.argv, *listed]))
        or not all(map(os.path.isabs, imports))
        or _RELATIVE_FLAG.search(" ".join(launch.argv)) is not None
    )


def _foreign(folder: Path) -> bool:
    return os.geteuid() != 0 and any(path.lstat().st_uid != os.geteuid() for path in folder.rglob("*"))
