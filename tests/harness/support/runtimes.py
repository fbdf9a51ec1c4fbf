"""Readies a project for each runtime."""

import json
import os
import pwd
import shutil
import subprocess
import tempfile
from pathlib import Path

import psutil
import pytest

from support.images import standin_image
from support.project import SERVEGATE, Project

ENROOT = Path(__file__).with_name("enroot")
ROOTLESS_USER = "servegate-test"
"""Has a range in /etc/subuid. `.ci/run` makes it."""


def need(*programs):
    if missing := [program for program in programs if not shutil.which(program)]:
        pytest.skip(f"needs {', '.join(missing)}")


def podman(*arguments, prefix=(), **options):
    done = subprocess.run([*prefix, "podman", *arguments], capture_output=True, text=True, cwd="/", **options)
    assert done.returncode == 0, done.stderr
    return done.stdout.strip()


def load_into_podman(image, prefix=()):
    need("podman")
    if not podman("images", "-q", image, prefix=prefix):
        with subprocess.Popen(["docker", "save", image], stdout=subprocess.PIPE) as saved:
            podman("load", "-q", prefix=prefix, stdin=saved.stdout)
    return image


def enroot_env():
    """A real enroot on PATH is used. Without one, the stand-in is."""
    if shutil.which("enroot"):
        return {}
    need("mksquashfs", "squashfuse", "jq")
    if os.geteuid():
        pytest.skip("the stand-in for enroot needs root")
    return {"PATH": f"{ENROOT}{os.pathsep}{os.environ['PATH']}"}


def _as_rootless_user():
    try:
        home = pwd.getpwnam(ROOTLESS_USER).pw_dir
    except KeyError:
        pytest.skip(f"needs the user {ROOTLESS_USER}")
    if os.geteuid():
        pytest.skip("needs root, to become another user")
    ids = [f"--reuid={ROOTLESS_USER}", f"--regid={ROOTLESS_USER}", "--init-groups"]
    # With this right it can read the checkout, wherever that lies.
    reading = ["--inh-caps=+dac_read_search", "--ambient-caps=+dac_read_search"]
    unset = [f"--unset={name}" for name in os.environ if name.startswith("XDG_")]
    return ["setpriv", *ids, *reading, "env", *unset, f"HOME={home}"]


class RuntimeProject(Project):
    """Its site file names the runtime. `rootless` is Podman, run by a user who is not root."""

    def __init__(self, runtime, cache, *, gpus=0, container=""):
        self.prefix = _as_rootless_user() if runtime == "rootless" else []
        self.runtime = "podman" if self.prefix else runtime
        # Unlike pytest's own folders, other users may enter this one.
        root = Path(tempfile.mkdtemp(prefix="servegate-"))
        root.chmod(0o777)
        super().__init__(root, gpus=gpus, site=f'runtime = "{self.runtime}"\n[container]\n{container}')
        (self.root / "cache").symlink_to(cache)
        if self.runtime == "podman":
            load_into_podman(standin_image(), self.prefix)
        if self.runtime == "enroot":
            self.env |= enroot_env()

    def cell(self, **fields):
        fields["env"] = {"PROJECT": self.model, **fields.get("env", {})}
        cell = self.engine(**fields) if self.runtime == "process" else self.container(**fields)
        return {key: value for key, value in cell.items() if key != "runtime"}

    def start(self, *arguments, env=None, program=SERVEGATE):
        return super().start(*arguments, env=env, program=(*self.prefix, *program))

    def containers(self, prefix=None):
        if self.runtime != "podman":
            return super().containers(prefix)
        listed = json.loads(podman("ps", "-a", "--format=json", prefix=self.prefix))
        return [it["Id"] for it in listed if self.model in (it["Labels"] or {}).get("servegate.cell", "")]

    def server_pids(self):
        """Of the stand-in, as the host numbers them."""
        return [
            process.pid for process in marked(self.model) if "/standin/" in " ".join(process.info["cmdline"])
        ]

    def processes(self):
        """Rootless Podman keeps a process of its own, which holds the user's namespace."""
        left = [argv for argv in super().processes() if argv not in (["catatonit", "-P"], ["podman"])]
        return left + [process.info["cmdline"] for process in marked(self.model)]


def marked(model):
    """The processes of cells whose `env` has PROJECT."""
    everyone = psutil.process_iter(["environ", "cmdline"])
    return [each for each in everyone if (each.info["environ"] or {}).get("PROJECT") == model]
