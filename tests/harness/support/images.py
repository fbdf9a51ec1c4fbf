"""The images that the tests run, built with no registry and tagged by what they are made from."""

import hashlib
import os
import shutil
import ssl
import subprocess
import tempfile
from contextlib import contextmanager
from functools import cache
from pathlib import Path

import pytest
from filelock import FileLock

from support.data import CHECKOUT

_BUNDLE = "/etc/ssl/certs/ca-certificates.crt"


def docker(*arguments, **options):
    done = subprocess.run(["docker", *map(str, arguments)], capture_output=True, text=True, **options)
    assert done.returncode == 0, f"docker {arguments[0]}: {done.stdout[-2000:]}{done.stderr[-2000:]}"
    return done.stdout.strip()


def _tag(name, *contents):
    return f"servegate-test/{name}:{hashlib.sha256(b''.join(contents)).hexdigest()[:12]}"


def _need(*programs):
    for program in programs:
        if not shutil.which(program):
            pytest.skip(f"needs {program} to build the test images")


@contextmanager
def _missing(tag):
    """Whether it has to be built. Other workers wait meanwhile, or each would tag an image of its own."""
    with FileLock(Path(tempfile.gettempdir(), f"{tag.replace('/', '-')}-{os.getuid()}.lock")):
        yield not docker("images", "-q", tag)


@cache
def base_image():
    """Debian with Python. It trusts the host's certificates, so that builds reach its package indexes."""
    _need("docker")
    if subprocess.run(["docker", "info"], capture_output=True).returncode:
        pytest.skip("needs a Docker daemon")
    bundle = Path(ssl.get_default_verify_paths().cafile or _BUNDLE)
    tag = _tag("base", bundle.read_bytes())
    with _missing(tag) as missing:
        if missing:
            _bootstrap(tag, bundle)
    return tag


def _bootstrap(tag, bundle):
    _need("mmdebstrap")
    with tempfile.TemporaryDirectory() as folder:
        archive = Path(folder, "base.tar")
        options = ["--variant=minbase", "--include=python3,python3-venv,ca-certificates"]
        hook = f"--customize-hook=upload {bundle} {_BUNDLE}"
        subprocess.run(["mmdebstrap", "-q", *options, hook, "bookworm", archive], check=True, timeout=600)
        env = f"ENV PATH=/usr/local/bin:/usr/bin:/bin SSL_CERT_FILE={_BUNDLE} PIP_CERT={_BUNDLE}"
        docker("import", "-c", env, archive, tag)


def _build(tag, dockerfile, context):
    options = ["--network=host", "--force-rm", f"--build-arg=BASE={base_image()}"]
    with _missing(tag) as missing:
        if missing:
            docker("build", *options, "-t", tag, "-f", dockerfile, context, timeout=1800)
    return tag


@cache
def standin_image():
    folder = CHECKOUT / "tests" / "harness" / "standin"
    files = [path for path in sorted(folder.rglob("*")) if path.is_file() and path.suffix != ".pyc"]
    tag = _tag("standin", base_image().encode(), *(path.read_bytes() for path in files))
    return _build(tag, folder / "Dockerfile", folder)


@cache
def engine_image(engine):
    """Real `vllm` or `sglang`, on CPU."""
    _need("micromamba")
    dockerfile = CHECKOUT / "dockerfiles" / f"{engine}_cpu.Dockerfile"
    tag = _tag(f"{engine}-cpu", base_image().encode(), dockerfile.read_bytes())
    with tempfile.TemporaryDirectory() as context:
        Path(context, "micromamba").mkdir()
        shutil.copy(shutil.which("micromamba"), Path(context, "micromamba"))
        return _build(tag, dockerfile, context)
