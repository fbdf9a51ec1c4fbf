"""A real image registry on loopback, which wants a login."""

import base64
import json
import shutil
import subprocess
import uuid
from contextlib import contextmanager

import pytest
import requests

from support.images import docker, standin_image
from support.project import until
from support.standin import free_port

# bcrypt of "pass", for the user "user".
HTPASSWD = "user:$2b$04$Fw9AUzGv2bPs2s4SRWcgRetm2ROrtovrJLFYiC59MKel3lH2ywb6y"


def variant(tag, **env):
    """The stand-in's image with more variables baked in, and so with a digest of its own."""
    lines = [f"FROM {standin_image()}", *(f"ENV {name}={value}" for name, value in env.items())]
    docker("build", "-q", "-t", tag, "-", input="\n".join(lines))
    return tag


@contextmanager
def running_registry(folder):
    """Its address, and the environment of a user who has logged in to it."""
    if not shutil.which("docker-registry"):
        pytest.skip("needs Debian's docker-registry")
    address = f"127.0.0.1:{free_port()}"
    (folder / "users").write_text(HTPASSWD)
    config = {
        "version": "0.1",
        "storage": {"filesystem": {"rootdirectory": str(folder / "data")}},
        "http": {"addr": address},
        "auth": {"htpasswd": {"realm": "tests", "path": str(folder / "users")}},
    }
    (folder / "registry.yml").write_text(json.dumps(config))
    (folder / "config.json").write_text(
        json.dumps({"auths": {address: {"auth": base64.b64encode(b"user:pass").decode()}}})
    )

    def answers():
        try:
            return requests.get(f"http://{address}/v2/", timeout=5).status_code == 401
        except requests.ConnectionError:
            return False

    quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
    with subprocess.Popen(["docker-registry", "serve", folder / "registry.yml"], **quiet) as process:
        try:
            until(answers)
            yield address, {"DOCKER_CONFIG": str(folder)}
        finally:
            process.kill()


def publish(registry, tag):
    """Push a new image under the tag, and forget it here. Gives its digest."""
    variant(tag, BUILD=uuid.uuid4().hex)
    pushed = docker("--config", registry[1]["DOCKER_CONFIG"], "push", tag)
    docker("rmi", tag)
    return pushed.partition("digest: ")[2].split()[0]
