"""Runs a cell in its image with enroot, whose container is a process of ours with another root folder."""

import shlex
from collections.abc import Sequence
from pathlib import Path

from servegate.context import Context
from servegate.runtimes.base import Found, Instance, Runtime
from servegate.runtimes.container.program import ProgramError, call
from servegate.runtimes.container.runtime import ContainerRuntime
from servegate.runtimes.container.spec import ContainerSpec, attainable, limit_note, mount_word, start_error
from servegate.runtimes.enroot.images import SUFFIXES, EnrootImages, no_overlay, settings, version
from servegate.runtimes.process_tree import SUPPORT, ProcessInstance

_RC = 'cd "$1" && shift && exec "$@"'
"""In the place of the image's own command script, which would run its entry point."""
_PIPED = 'exec "$@" < <(echo "$0")'
"""enroot copies a script together with its owner, which fails for a file of a shared folder."""
_SETTINGS = ("ENROOT_LOGIN_SHELL=no", "ENROOT_MOUNT_HOME=no")
"""Whatever the site's defaults, the server starts as it would under Docker."""
_RENDER_NODES = Path("/dev/dri")


class EnrootRuntime(ContainerRuntime):
    name = "enroot"

    @property
    def images(self) -> EnrootImages:
        return EnrootImages(self.site)

    def prepare(self, context: Context) -> Runtime:
        self.check_node()
        version()
        for sentence in self._left_out():
            context.note(f"{sentence}.")
        return super().prepare(context)

    def start_container(self, name: str, spec: ContainerSpec, log: Path, secrets: Sequence[str]) -> Instance:
        spec, hidden = spec.without_values(secrets)
        marks = spec.tag.env if spec.tag else {}
        start = [word for group in self._start(spec) for word in group]
        try:
            # Once the server has started, enroot's own failures could not be told from the server's.
            call([*start, "true"], hidden)
        except ProgramError as error:
            advice = "It needs user namespaces, squashfuse, and before release 4.1 fuse-overlayfs."
            raise start_error("enroot", str(error), advice) from None
        for limit, value in attainable(spec.limits).items():
            if spec.limits[limit] != value:
                self.note(limit_note("enroot", limit, value))
        return _Instance(name, start, spec, {**hidden, **marks}, log, secrets)

    def run_command(self, spec: ContainerSpec) -> list[list[str]]:
        # As words of `env`, since enroot's --env loses quotes and line breaks.
        variables = [[f"{name}={value}"] for name, value in spec.env.items()]
        return [*self._start(spec), ["env"], *variables, list(spec.argv)]

    def setup_commands(self) -> list[str]:
        file = self.images.file(self.reference)
        if file.parent != self.images.folder:
            return super().setup_commands()
        fetch = shlex.join(["enroot", "import", "--output", str(file), self.images.uri(self.reference)])
        folder = shlex.join(["mkdir", "-p", str(file.parent)])
        return [*super().setup_commands(), f"[ -e {shlex.quote(str(file))} ] || {{ {folder}; {fetch}; }}"]

    @classmethod
    def opens_gpus_as_user(cls) -> bool:
        return True

    @classmethod
    def servers(cls) -> list[Found]:
        """They are processes, and the process runtime finds them."""
        return []

    def check_files(self) -> None:
        if self.cell.overlay:
            raise no_overlay()
        super().check_files()

    def warnings(self) -> list[str]:
        image = self.cell.image or ""
        absent = image.endswith(SUFFIXES) and not self.images.file(image).exists()
        lacking = [f"image: there is no {image} on this machine; a run needs it"] * absent
        return [*super().warnings(), *self._left_out(), *lacking]

    def check_node(self) -> None:
        if self.cell.overlay:
            raise no_overlay()
        super().check_node()

    def check_registry(self, reference: str) -> str:
        return f"{reference} is not imported yet; --pull imports it"

    @classmethod
    def check_daemon(cls) -> str:
        return f"enroot {version()}"

    def _left_out(self) -> list[str]:
        asked = {"memory_gb": self.cell.memory_gb, "container.capabilities": self.site.container.capabilities}
        return [
            f"enroot cannot apply {field}, so the server runs without it" for field in asked if asked[field]
        ]

    def _start(self, spec: ContainerSpec) -> list[list[str]]:
        """All up to the command."""
        file = self.images.file(spec.image)
        limits = [
            f"--{name}={'unlimited' if value < 0 else value}"
            for name, value in attainable(spec.limits).items()
        ]
        # enroot shows all of the host's /dev. This hides the render nodes, and the leased ones come back.
        hiding = f"tmpfs:{_RENDER_NODES}:tmpfs:x-create=dir,mode=755"
        mounts = [hiding] if spec.amd or _RENDER_NODES.exists() else []
        mounts += [_bind(node, inside, "rw") for node, inside in spec.devices.items()]
        for mount in spec.mounts:
            entry = _bind(mount.source, mount.target, "rw" if mount.writable else "ro")
            mounts.append(mount_word(mount, entry, here=r"${here// /\\040}"))
        return [
            ["bash", "-c", _PIPED, _RC],
            ["env", *_SETTINGS, "prlimit", *limits],
            ["enroot", "start", "--root", "--rw", "--rc", "/dev/stdin"],
            *(["--mount", mount] for mount in mounts),
            ["--env", f"NVIDIA_VISIBLE_DEVICES={','.join(spec.nvidia) or 'void'}"],
            *(["--env", name] for name in spec.secrets),
            [str(file), spec.workdir or (settings(file)[1] if file.is_file() else "/")],
        ]


class _Instance(ProcessInstance):
    def __init__(
        self,
        name: str,
        start: Sequence[str],
        spec: ContainerSpec,
        env: dict[str, str],
        log: Path,
        secrets: Sequence[str],
    ) -> None:
        # enroot clears the environment, so only what mounts the image keeps SUPPORT.
        inside = {"PYTHONUNBUFFERED": "1", **spec.env, **(spec.tag.env if spec.tag else {})}
        argv = [*start, "env", *(f"{key}={value}" for key, value in inside.items()), *spec.argv]
        super().__init__(name, argv, {**env, SUPPORT: "1"}, log, secrets)

    def run(self, argv: Sequence[str], timeout: float) -> str | None:
        return super().run(["enroot", "exec", str(self.pid), *argv], timeout)


def _bind(source: Path, target: Path | str, mode: str) -> str:
    """An fstab entry, in which a space, a colon and a backslash are written in octal."""
    paths = [
        "".join(f"\\{ord(c):03o}" if c in " \t\n:\\#" else c for c in str(path)) for path in (source, target)
    ]
    return f"{':'.join(paths)}:none:x-create=auto,rbind,{mode}"
