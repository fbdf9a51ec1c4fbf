"""Runs a cell as a process on this machine."""

import os
import shutil
import sys
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

import psutil

from servegate.assets.environments import environment, find_environment
from servegate.backends.launch import Launch, ProcessSpec
from servegate.catalog.mounts import Mount
from servegate.config.site import Site
from servegate.context import Context
from servegate.node.gpus import visibility_env
from servegate.record.verdict import Verdict, fault_error
from servegate.runtimes.base import Found, Instance, LaunchConfig, Runtime, Tag
from servegate.runtimes.container import overlay
from servegate.runtimes.container.host_files import HostFiles
from servegate.runtimes.process_tree import ProcessInstance, marked_processes, process_env, stop_processes


class ProcessRuntime(Runtime):
    name = "process"
    _programs: Path | None = None
    """The bin folder of the cell's own environment."""

    def prepare(self, context: Context) -> Runtime:
        cell, used = self.cell, context.used
        # A pass without it would be taken for this image's.
        if cell.image and "image" in context.overridden:
            advice = "Add --cell-runtime=docker, or leave out --cell-image."
            raise fault_error(
                Verdict.CONFIG, f"the process runtime would ignore the image {cell.image}", advice=advice
            )
        self.check_node()
        used.image = used.image_digest = used.overlay = None
        if cell.packages:
            with context.working("install"):
                environment(context.options.site, cell.backend, cell.packages, context.status.progress)
        self.find(context)
        return self

    def find(self, context: Context) -> Runtime | None:
        if self.cell.packages:
            self._programs = find_environment(context.options.site, self.cell.backend, self.cell.packages)
            self.has_packages = True
        return self if self._programs or not self.cell.packages else None

    def launch(self, config: LaunchConfig) -> Launch:
        command = tuple(str(self.cell.command_file(word) or word) for word in self.cell.command)
        return super().launch(replace(config, cell=config.cell.model_copy(update={"command": command})))

    def start(
        self, config: LaunchConfig, process: ProcessSpec, log: Path, secrets: Sequence[str]
    ) -> Instance:
        env = {
            **self._path(),
            **process.env,
            **visibility_env(config.gpus),
            **(config.tag.env if config.tag else {}),
        }
        return ProcessInstance(process.name, process.argv, env, log, secrets)

    def command(self, config: LaunchConfig, process: ProcessSpec) -> list[list[str]]:
        first, *rest = process.argv
        if self._programs and (self._programs / first).exists():
            first = str(self._programs / first)
        env = {**process.env, **visibility_env(config.gpus)}
        return [["env"], *([f"{name}={value}"] for name, value in env.items()), [first, *rest]]

    def python(self, config: LaunchConfig) -> str:
        launch = self.launch(config)
        path = {**self._path(), **launch.env}.get("PATH")
        beside = Path(shutil.which(launch.argv[0], path=path) or "/").parent
        return shutil.which("python3", path=beside) or shutil.which("python3", path=path) or sys.executable

    @classmethod
    def servers(cls) -> list[Found]:
        others = (process_env(process) for process in psutil.process_iter() if process.pid != os.getpid())
        tags = {Tag.from_env(env) for env in others if "SERVEGATE_OWNER" in env}
        return [Found(tag, "processes", partial(_stop_server, tag.server)) for tag in tags if tag.server]

    def check_files(self) -> None:
        # For the day that it runs with --cell-runtime=docker.
        if self.cell.image and self.cell.overlay:
            overlay.dockerfile_of(self.cell, self.cell.overlay)
        for number, text in enumerate(self.cell.mounts):
            # A pass without it would be taken for a pass with the file in its place.
            if (mount := Mount.parse(text, self.cell.locate)).source != self.cell.locate(str(mount.target)):
                cause = f"mounts.{number}: the process runtime cannot mount {mount.source} at {mount.target}"
                advice = "Run it in a container, or name the file by its own path and remove the mount."
                raise fault_error(Verdict.CONFIG, cause, advice=advice)
        for error in HostFiles(self.cell, Site()).missing(anywhere=True):
            raise error

    def check_node(self) -> None:
        if self.cell.mounts:
            self.check_files()
        for error in HostFiles(self.cell, Site()).missing():
            raise error

    def _path(self) -> dict[str, str]:
        return {"PATH": f"{self._programs}{os.pathsep}{os.environ.get('PATH', '')}"} if self._programs else {}


def _stop_server(server: str, grace: float) -> bool:
    return stop_processes(marked_processes("SERVEGATE_SERVER", server), grace)
