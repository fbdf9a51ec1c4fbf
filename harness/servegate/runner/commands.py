"""A cell's launch on this node, as containers and as shell text. Used to plan a run and to make it."""

import os
import re
import shlex
import shutil
import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from servegate.assets.weights import Weights
from servegate.backends.launch import Launch, Placement
from servegate.backends.registry import backend_for
from servegate.catalog.cell import Cell
from servegate.config.site import Site
from servegate.node.gpus import Gpu, visibility_env
from servegate.node.host import dram_bytes
from servegate.node.jit_cache import cache_env
from servegate.runtimes.docker.container_spec import ContainerSpec

_NEUTRAL_FOLDER = "/var/tmp"
_RELATIVE_FILE = re.compile(
    r"(?:--[\w-]+=)?(?:\.\.?(?:[/:].*)?|\w[\w./-]*\.(?:jinja2?|json|ya?ml|toml|py|txt|csv))"
)
_RELATIVE_FLAG = re.compile(r"--[\w-]+[_-](?:path|dir|map|file)[ =]\w[\w.-]*/")


@dataclass(frozen=True)
class LaunchConfig:
    """What a server is given."""

    cell: Cell
    site: Site
    ports: Sequence[int]
    weights: Sequence[Weights]
    node_gpus: int
    gpus: Sequence[Gpu] = ()
    image: str | None = None
    """None for the process runtime."""
    programs: Path | None = None
    jit_cache: Path | None = None
    profile_dir: Path | None = None
    labels: Mapping[str, str] = field(default_factory=dict)

    @property
    def placement(self) -> Placement:
        return Placement(
            ports=tuple(self.ports),
            weights={each.repo: str(each.path) for each in self.weights},
            dram_bytes=dram_bytes(self.site),
            node_gpus=self.node_gpus or 8,
            profile_dir=str(self.profile_dir) if self.profile_dir else None,
        )

    @property
    def launch(self) -> Launch:
        cell = self.cell
        if cell.command and not self.image:
            cell = cell.model_copy(update={"command": tuple(_anchored(word, cell) for word in cell.command)})
        return backend_for(cell).launch(cell, self.placement)

    def container(self, argv: Sequence[str], env: Mapping[str, str]) -> ContainerSpec:
        assert self.image
        return ContainerSpec(
            image=self.image,
            argv=tuple(argv),
            env={**(cache_env(self.jit_cache) if self.jit_cache else {}), **env},
            secrets=self.site.secrets,
            read_only=tuple(dict.fromkeys(mount for each in self.weights for mount in each.mounts)),
            writable=tuple(path for path in (self.jit_cache, self.profile_dir) if path),
            gpus=tuple(self.gpus),
            memory_gb=self.cell.memory_gb,
            labels=self.labels,
            workdir=self._workdir,
        )

    @property
    def _workdir(self) -> str | None:
        """`python3 -m` imports from the working folder first, and images keep their checkouts in theirs.

        A checkout there would hide the installed package. A cell that names a file there keeps the folder.
        """
        launch = self.launch
        if launch.argv[1:2] != ("-m",) or self.cell.command or _names_a_relative_path(launch):
            return None
        return _NEUTRAL_FOLDER

    @property
    def python(self) -> str:
        """The interpreter that the engine's command is most likely to use."""
        if self.image:
            return "python3"
        launch = self.launch
        path = self.process_env(launch.env).get("PATH")
        beside = Path(shutil.which(launch.argv[0], path=path) or "/").parent
        return shutil.which("python3", path=beside) or shutil.which("python3", path=path) or sys.executable

    def process_env(self, env: Mapping[str, str]) -> dict[str, str]:
        path = {"PATH": f"{self.programs}{os.pathsep}{os.environ.get('PATH', '')}"} if self.programs else {}
        return {**path, **env, **visibility_env(self.gpus)}

    def shell(self) -> str:
        """The sidecars' commands and then the engine's, for bash."""
        launch = self.launch
        lines = [line for each in self.weights if each.view for line in each.view.shell()]
        for sidecar in launch.sidecars:
            lines.append(f"{self._command(sidecar.argv, sidecar.env)} &")
            lines.append(f"until curl -sf -o /dev/null {shlex.quote(sidecar.ready_url)}; do sleep 1; done")
        return "\n".join([*lines, self._command(launch.argv, launch.env)])

    def _command(self, argv: Sequence[str], env: Mapping[str, str]) -> str:
        if self.image:
            groups = self.container(argv, env).docker_run()
        else:
            shown = {**env, **visibility_env(self.gpus)}
            program = self.programs / argv[0] if self.programs else None
            variables = [[f"{name}={value}"] for name, value in shown.items()]
            first = str(program) if program and program.exists() else argv[0]
            groups = [["env"], *variables, [first, *argv[1:]]]
        return " \\\n  ".join(shlex.join(group) for group in groups if group)


def _names_a_relative_path(launch: Launch) -> bool:
    listed = [part for value in launch.env.values() for part in value.split(":")]
    imports = filter(None, launch.env.get("PYTHONPATH", "").split(":"))
    return (
        any(map(_RELATIVE_FILE.fullmatch, [*launch.argv, *listed]))
        or not all(map(os.path.isabs, imports))
        or _RELATIVE_FLAG.search(" ".join(launch.argv)) is not None
    )


def _anchored(word: str, cell: Cell) -> str:
    """A file's full path, which means the same from any folder. Links stay, as a venv needs them."""
    if "/" not in word and (not Path(word).suffix or word == cell.command[0]):
        return word
    folders = [Path.cwd(), *([cell.file.absolute().parent] if cell.file else [])]
    return next(filter(os.path.isfile, (str(folder / word) for folder in folders)), word)
