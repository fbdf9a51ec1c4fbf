"""Runs a cell in its image, through Docker's daemon."""

from collections.abc import Sequence
from functools import partial
from pathlib import Path

from servegate.runtimes.base import Found, Instance, Tag
from servegate.runtimes.container.runtime import ContainerRuntime
from servegate.runtimes.container.spec import ContainerSpec
from servegate.runtimes.docker.container import ContainerInstance, stop_container
from servegate.runtimes.docker.daemon import daemon
from servegate.runtimes.docker.images import DockerImages, registry_digest


class DockerRuntime(ContainerRuntime):
    name = "docker"
    images = DockerImages()

    def start_container(self, name: str, spec: ContainerSpec, log: Path, secrets: Sequence[str]) -> Instance:
        container = ContainerInstance(name, spec, log, secrets, patience=self.cell.timeouts.release)
        for note in container.notes:
            self.note(note)
        return container

    def run_command(self, spec: ContainerSpec) -> list[list[str]]:
        capabilities = [f"--cap-add={name}" for name in spec.capabilities]
        return [
            ["docker", "run", "--rm", "--init", "--network=host", "--ipc=host", *capabilities],
            ["--gpus", f'"device={",".join(spec.nvidia)}"'] if spec.nvidia else [],
            *spec.run_arguments(spec.groups, spec.limits),
        ]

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

    def check_registry(self, reference: str) -> str:
        registry_digest(reference)
        return f"{reference} can be pulled"

    @classmethod
    def check_daemon(cls) -> str:
        with daemon("give its version") as client:
            return f"Docker {client.version()['Version']}"
