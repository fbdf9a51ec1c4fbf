"""One description of a container, from which both the real one and its command line are made."""

import os
import re
import resource
import shlex
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Self

from servegate.catalog.mounts import Mount
from servegate.config.site import ContainerSettings, rlimit
from servegate.node.gpus import Gpu
from servegate.record.verdict import FaultError, Verdict, fault_error
from servegate.runtimes.base import Bash, Tag, device_paths
from servegate.secrets import url_passwords

ROCM_LIMITS = {"memlock": -1, "stack": 67108864}
_FEW_FILES, _AMPLE_FILES = 16384, 524288
_WRONG_ANYWHERE = re.compile(
    "executable file not found|unable to find group|invalid environment|minimum memory|unknown capability"
    "|mount.*(?:not a directory|is a directory)",
    re.IGNORECASE,
)


@dataclass(frozen=True)
class ContainerSpec:
    image: str
    argv: tuple[str, ...]
    env: Mapping[str, str]
    secrets: tuple[str, ...] = ()
    """Names of variables whose values come from the caller's environment."""
    mounts: tuple[Mount, ...] = ()
    """A folder comes before what is mounted within it. A relative source lies beside repro.sh."""
    gpus: tuple[Gpu, ...] = ()
    memory_gb: float | None = None
    tag: Tag | None = None
    workdir: str | None = None
    """None keeps the image's."""
    site: ContainerSettings = field(default_factory=ContainerSettings)
    """For its devices, capabilities and limits."""

    @property
    def labels(self) -> dict[str, str]:
        return self.tag.labels if self.tag else {}

    @property
    def devices(self) -> dict[Path, str]:
        return device_paths(self.gpus) | {node: str(node) for node in self.site.devices}

    @property
    def amd(self) -> bool:
        return any(gpu.vendor == "amd" for gpu in self.gpus)

    @property
    def nvidia(self) -> list[str]:
        return [gpu.uuid for gpu in self.gpus if gpu.vendor == "nvidia" and gpu.uuid]

    @property
    def capabilities(self) -> list[str]:
        return list(dict.fromkeys(["SYS_PTRACE", *self.site.capabilities]))

    @property
    def groups(self) -> list[str]:
        """`video` alone locks out a user who is not root: render nodes have a group of their own."""
        owners = {node.stat().st_gid for node in self.devices if node.exists()} - {0}
        return [*["video"] * self.amd, *map(str, sorted(owners))]

    @property
    def security(self) -> list[str]:
        return ["seccomp=unconfined"] if self.amd else []

    @property
    def limits(self) -> dict[str, int]:
        """A GPU fault dumps tens of GB for each rank, and Docker 29 allows only 1024 open files."""
        # A daemon refuses more than its own hard limit, and ours is the best guess at that.
        files = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
        files = files if _FEW_FILES <= files < _AMPLE_FILES else _AMPLE_FILES
        return {**(ROCM_LIMITS if self.amd else {}), "core": 0, "nofile": files, **self.site.limits}

    @property
    def memory_bytes(self) -> int | None:
        return int(self.memory_gb * 1e9) if self.memory_gb else None

    def without_values(self, secrets: Sequence[str]) -> tuple[Self, dict[str, str]]:
        """For a command line: with only the names of variables that hold a secret, and those variables."""
        hidden = {name: value for name, value in self.env.items() if value in secrets or _has_login(value)}
        env = {name: value for name, value in self.env.items() if name not in hidden}
        names = (*(name for name in self.secrets if name in os.environ), *hidden)
        return replace(self, env=env, secrets=names), hidden

    def run_arguments(self, groups: list[str], limits: Mapping[str, int]) -> list[list[str]]:
        """What `docker run` and `podman run` take alike, in groups that each read well on one line."""
        memory = self.memory_bytes
        return [
            *(
                [f"--device={inside}" if str(node) == inside else f"--device={node}:{inside}"]
                for node, inside in self.devices.items()
            ),
            *(["--group-add", group] for group in groups),
            *(["--security-opt", option] for option in self.security),
            *(["--ulimit", f"{name}={value}"] for name, value in limits.items()),
            *([[f"--memory={memory}", f"--memory-swap={memory}"]] if memory else []),
            *([["--workdir", self.workdir]] if self.workdir else []),
            *(["-v", mount_word(mount, str(mount))] for mount in self.mounts),
            *(["-e", f"{name}={value}"] for name, value in self.env.items()),
            *(["-e", name] for name in self.secrets),
            ["--entrypoint", self.argv[0], self.image],
            list(self.argv[1:]),
        ]


def _has_login(value: str) -> bool:
    """Only of a plain URL: enroot loses the quotes and line breaks of a variable that it takes by name."""
    return any(url_passwords(value)) and not re.search(r"""[\s"'\\$`]""", value)


def start_error(program: str, reason: str, advice: str) -> FaultError:
    """`advice` is for a fault of the node."""
    verdict = Verdict.NODE
    if _WRONG_ANYWHERE.search(reason):
        verdict, advice = (
            Verdict.CONFIG,
            "Check the cell, and [container] in servegate.toml, against the image.",
        )
    return fault_error(verdict, f"{program} could not start the container", evidence=reason, advice=advice)


def limit_note(program: str, limit: str, value: object) -> str:
    return f"This node does not allow {program} to raise the {limit} ulimit, so the server ran with {value}."


def mount_word(mount: Mount, text: str, here: str = "$here") -> str:
    """`text` begins with the mount's source. `here` is bash for the folder of repro.sh."""
    return text if mount.source.is_absolute() else Bash(f'"{here}"/{shlex.quote(text)}')


def attainable(limits: Mapping[str, int]) -> dict[str, int]:
    """Each no higher than this process's hard limit, which only a privileged one may raise."""
    most = {name: resource.getrlimit(rlimit(name))[1] for name in limits}
    return {
        name: most[name] if most[name] >= 0 and not 0 <= value <= most[name] else value
        for name, value in limits.items()
    }
