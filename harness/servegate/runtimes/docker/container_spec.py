"""One description of a container, from which both the real one and its `docker run` line are made."""

import resource
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path

from servegate.node.gpus import Gpu
from servegate.runtimes.base import device_paths

ROCM_LIMITS = {"memlock": -1, "stack": 67108864}
_FEW_FILES, _AMPLE_FILES = 16384, 524288


@dataclass(frozen=True)
class ContainerSpec:
    image: str
    argv: tuple[str, ...]
    env: Mapping[str, str]
    secrets: tuple[str, ...] = ()
    """Names of variables whose values come from the caller's environment."""
    read_only: tuple[Path, ...] = ()
    writable: tuple[Path, ...] = ()
    """Folders are mounted at their own paths, so an argv means the same inside and outside."""
    gpus: tuple[Gpu, ...] = ()
    memory_gb: float | None = None
    labels: Mapping[str, str] = field(default_factory=dict)
    workdir: str | None = None
    """None keeps the image's."""

    @property
    def devices(self) -> dict[Path, str]:
        return device_paths(self.gpus)

    @property
    def nvidia(self) -> list[str]:
        return [gpu.uuid for gpu in self.gpus if gpu.vendor == "nvidia" and gpu.uuid]

    @property
    def groups(self) -> list[str]:
        """`video` alone locks out a user who is not root: render nodes have a group of their own."""
        owners = {node.stat().st_gid for node in self.devices if node.exists()} - {0}
        return ["video", *map(str, sorted(owners))] if self.devices else []

    @property
    def security(self) -> list[str]:
        return ["seccomp=unconfined"] if self.devices else []

    @property
    def limits(self) -> dict[str, int]:
        """A GPU fault dumps tens of GB for each rank, and Docker 29 allows only 1024 open files."""
        # A daemon refuses more than its own hard limit, and ours is the best guess at that.
        files = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
        files = files if _FEW_FILES <= files < _AMPLE_FILES else _AMPLE_FILES
        return {**(ROCM_LIMITS if self.devices else {}), "core": 0, "nofile": files}

    @property
    def memory_bytes(self) -> int | None:
        return int(self.memory_gb * 1e9) if self.memory_gb else None

    def docker_run(self) -> list[list[str]]:
        """The command, in groups that each read well on one line."""
        memory = self.memory_bytes
        return [
            ["docker", "run", "--rm", "--init", "--network=host", "--ipc=host", "--cap-add=SYS_PTRACE"],
            *(
                [f"--device={inside}" if str(node) == inside else f"--device={node}:{inside}"]
                for node, inside in self.devices.items()
            ),
            *([["--gpus", f'"device={",".join(self.nvidia)}"']] if self.nvidia else []),
            *(["--group-add", group] for group in self.groups),
            *(["--security-opt", option] for option in self.security),
            *(["--ulimit", f"{name}={value}"] for name, value in self.limits.items()),
            *([[f"--memory={memory}", f"--memory-swap={memory}"]] if memory else []),
            *([["--workdir", self.workdir]] if self.workdir else []),
            *(["-v", f"{path}:{path}:ro"] for path in self.read_only),
            *(["-v", f"{path}:{path}"] for path in self.writable),
            *(["-e", f"{name}={value}"] for name, value in self.env.items()),
            *(["-e", name] for name in self.secrets),
            ["--entrypoint", self.argv[0], self.image],
            list(self.argv[1:]),
        ]
