"""Runs a cell in its image, through Podman's command line, as root or rootless."""

import json
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

from servegate.context import Context
from servegate.record.verdict import Verdict, fault_error
from servegate.runtimes.base import Found, Instance, Runtime, Tag
from servegate.runtimes.container.program import ProgramError, call
from servegate.runtimes.container.runtime import ContainerRuntime
from servegate.runtimes.container.spec import ContainerSpec
from servegate.runtimes.podman.container import PodmanInstance, arguments, limits_of, rootless, stop_container
from servegate.runtimes.podman.images import PodmanImages, qualified


class PodmanRuntime(ContainerRuntime):
    name = "podman"
    images = PodmanImages()
    _limits: dict[str, int] | None = None
    """What this node was last seen to allow."""

    def prepare(self, context: Context) -> Runtime:
        if self.cell.memory_gb and rootless() and "memory" not in _ask("info", "{{.Host.CgroupControllers}}"):
            context.note("Rootless Podman cannot cap memory on this node, so memory_gb was not applied.")
            self.cell = self.cell.model_copy(update={"memory_gb": None})
        return super().prepare(context)

    def start_container(self, name: str, spec: ContainerSpec, log: Path, secrets: Sequence[str]) -> Instance:
        instance = PodmanInstance(
            name, spec, log, secrets, patience=self.cell.timeouts.release, note=self.note
        )
        self._limits = instance.limits
        return instance

    def run_command(self, spec: ContainerSpec) -> list[list[str]]:
        named = replace(
            spec, image=spec.image if self.cell.overlay or not self.cell.image else qualified(spec.image)
        )
        first, *rest = arguments(named, self._limits or limits_of(spec))
        return [["podman", "run", "--rm", *first], *rest]

    @classmethod
    def opens_gpus_as_user(cls) -> bool:
        return rootless()

    @classmethod
    def servers(cls) -> list[Found]:
        return [
            Found(
                Tag.from_labels(it["Labels"]),
                f"container {it['Names'][0]}",
                partial(stop_container, it["Names"][0]),
                it["State"] == "running",
            )
            for it in json.loads(_ask("ps", "json", "--all", "--filter=label=servegate.owner")) or ()
        ]

    @classmethod
    def check_daemon(cls) -> str:
        version, runtime = _ask("info", "{{.Version.Version}} {{.Host.OCIRuntime.Name}}").split()
        return f"Podman {version}, {'rootless' if rootless() else 'as root'}, with {runtime}"


def _ask(command: str, form: str, *flags: str) -> str:
    try:
        return call(["podman", command, f"--format={form}", *flags])
    except ProgramError as error:
        advice = (
            "Rootless Podman needs a range for this user in /etc/subuid, and its storage on a local disk."
        )
        raise fault_error(
            Verdict.NODE, f"`podman {command}` failed", evidence=str(error), advice=advice
        ) from None
