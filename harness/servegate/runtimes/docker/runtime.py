"""Runs a cell in its image, through Docker's daemon."""

import os
import re
import shlex
import tempfile
import time
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path

from servegate import registry
from servegate.backends.launch import Launch, ProcessSpec
from servegate.catalog.cell import Cell
from servegate.catalog.names import is_pinned
from servegate.context import Context
from servegate.record.store import OVERLAY
from servegate.record.verdict import FaultError, Verdict, fault_error
from servegate.runtimes.base import Download, Found, Instance, LaunchConfig, Runtime, Tag
from servegate.runtimes.docker import overlay
from servegate.runtimes.docker.container import ContainerInstance, stop_container
from servegate.runtimes.docker.container_spec import ContainerSpec
from servegate.runtimes.docker.daemon import daemon
from servegate.runtimes.docker.images import Image, find_image, obtain_image, registry_digest
from servegate.secrets import without_secret_names

_NEUTRAL_FOLDER = "/var/tmp"
_RELATIVE_FILE = re.compile(
    r"(?:--[\w-]+=)?(?:\.\.?(?:[/:].*)?|\w[\w./-]*\.(?:jinja2?|json|ya?ml|toml|py|txt|csv))"
)
_RELATIVE_FLAG = re.compile(r"--[\w-]+[_-](?:path|dir|map|file)[ =]\w[\w.-]*/")
# The folder is ours, and its owner as the container sees it is right under any mapping of users.
_CHOWN = 'chown -hR "$(stat -c %u:%g "$0")" "$0"'
_CHOWN_SECONDS = 60


class DockerRuntime(Runtime):
    name = "docker"
    isolated = True

    def __init__(self, cell: Cell) -> None:
        super().__init__(cell)
        self.reference = f"{overlay.REPOSITORY}:{cell.id}" if cell.overlay else cell.image or "IMAGE"
        """The image, as another machine could name it."""
        self._setup: list[str] = []
        self._note: Callable[[str], None] = lambda _: None

    def prepare(self, context: Context) -> Runtime:
        cell, used, progress = self.cell, context.used, context.status.progress
        with context.working("pull"):
            image = obtain_image(image_of(self.cell), progress)
        used.image_digest = self.reference = image.digest
        if not is_pinned(image_of(self.cell)):
            context.note(f"The image is not pinned; it resolved to {image.digest}.")
        if cell.overlay:
            with context.working("build"):
                used.overlay = record = overlay.stage(cell, cell.overlay, image, context.folder)
                record.commits |= context.options.commits
                folder, cache, secrets = context.folder, context.options.site.cache, context.secrets
                image = overlay.build(record, cell.overlay, image, folder, cache, progress, secrets)
            values = overlay.build_args(cell.overlay, self.reference).items()
            build = ["docker", "build", "--network=host", *(f"--build-arg={k}={v}" for k, v in values)]
            self._setup = [f'{shlex.join([*build, "-t", record.tag])} "$(dirname "$0")/{OVERLAY}"']
            self.reference = record.tag
        used.image_env = without_secret_names(image.env, context.options.site)
        return self._in(image, context)

    def find(self, context: Context) -> Runtime | None:
        image = find_image(image_of(self.cell))
        if image and self.cell.overlay:
            image = find_image(overlay.stage(self.cell, self.cell.overlay, image, context.folder).tag)
        return self._in(image, context) if image else None

    def download(self) -> Download | None:
        image = self.cell.image
        return partial(obtain_image, image) if image and not find_image(image) else None

    def start(
        self, config: LaunchConfig, process: ProcessSpec, log: Path, secrets: Sequence[str]
    ) -> Instance:
        assert self.image_id
        spec = self._container(config, process, self.image_id)
        container = ContainerInstance(process.name, spec, log, secrets, patience=self.cell.timeouts.release)
        for note in container.notes:
            self._note(note)
        return container

    def command(self, config: LaunchConfig, process: ProcessSpec) -> list[list[str]]:
        return self._container(config, process, self.reference).docker_run()

    def setup_commands(self) -> list[str]:
        return self._setup

    def reclaim(self, config: LaunchConfig, folder: Path) -> None:
        if not (self.image_id and config.tag and _foreign(folder)):
            return
        argv, left = ("sh", "-c", _CHOWN, str(folder)), f"{folder} holds files of the container's user"
        spec = ContainerSpec(self.image_id, argv, {}, writable=(folder,), labels=config.tag.labels)
        with tempfile.NamedTemporaryFile() as log:
            try:
                container = ContainerInstance("chown", spec, Path(log.name))
                deadline = time.monotonic() + _CHOWN_SECONDS
                while not container.exit() and time.monotonic() < deadline:
                    time.sleep(0.05)
                container.stop(1)
            except FaultError as error:
                self._note(f"{left}: {error}.")
                return
        if _foreign(folder):
            self._note(f"{left}; remove them as root.")

    @classmethod
    def servers(cls) -> list[Found]:
        with daemon("list containers") as client:
            listed = client.containers.list(
                all=True, filters={"label": "servegate.owner"}, ignore_removed=True
            )
        return [
            Found(
                Tag.from_labels(it.labels),
                f"container {it.name}",
                partial(stop_container, it),
                it.status == "running",
            )
            for it in listed
        ]

    def check_files(self) -> None:
        image_of(self.cell)
        if self.cell.overlay:
            overlay.dockerfile_of(self.cell, self.cell.overlay)

    def check_image(self) -> str | None:
        if not (reference := self.cell.image):
            return None
        if find_image(reference):
            return f"{reference} is here"
        registry_digest(reference)
        return f"{reference} can be pulled"

    @classmethod
    def check_daemon(cls) -> str:
        with daemon("give its version") as client:
            return f"Docker {client.version()['Version']}"

    def _in(self, image: Image, context: Context) -> Runtime:
        self.image_id, self.image_env, self._note = image.id, image.env, context.note
        return self

    def _container(self, config: LaunchConfig, process: ProcessSpec, image: str) -> ContainerSpec:
        # `python3 -m` imports from the working folder first, and images keep their checkouts in theirs. One
        # there would hide the installed package. A cell that names a file there keeps the folder.
        launch = self.launch(config)
        stays = launch.argv[1:2] != ("-m",) or self.cell.command or _names_a_relative_path(launch)
        return ContainerSpec(
            image=image,
            argv=process.argv,
            env=config.env(process),
            secrets=config.site.secrets,
            read_only=tuple(dict.fromkeys(mount for each in config.weights for mount in each.mounts)),
            writable=tuple(path for path in (config.jit_cache, config.profile_dir) if path),
            gpus=tuple(config.gpus),
            memory_gb=self.cell.memory_gb,
            labels=config.tag.labels if config.tag else {},
            workdir=None if stays else _NEUTRAL_FOLDER,
        )


class AutoRuntime(DockerRuntime):
    """A container where the image can be had, and otherwise a process."""

    def prepare(self, context: Context) -> Runtime:
        try:
            runtime, text = super().prepare(context), "Running in a container."
        except FaultError as error:
            # A pass without it would be taken for this image's.
            if self.cell.image and "image" in context.overridden:
                raise
            runtime, text = self._process(), f"Running as a process, since {error}."
        context.status.say(text)
        context.note(text)
        return self if runtime is self else runtime.prepare(context)

    def find(self, context: Context) -> Runtime | None:
        if self.cell.image and ((found := super().find(context)) or not self.cell.packages):
            return found
        return self._process().find(context)

    def planned(self) -> Runtime:
        return self if self.cell.image else self._process()

    @classmethod
    def servers(cls) -> list[Found]:
        """The other two find them."""
        return []

    def check_files(self) -> None:
        if self.cell.image:
            super().check_files()

    def check_image(self) -> None:
        """It can do without."""

    def _process(self) -> Runtime:
        return registry.runtime("process")(self.cell)


def image_of(cell: Cell) -> str:
    if not cell.image:
        advice = "Give the cell an `image` (or --cell-image=REF), or set `runtime: process`."
        raise fault_error(Verdict.CONFIG, f"{cell.id}: image: a container needs one", advice=advice)
    return cell.image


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
