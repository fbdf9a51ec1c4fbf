"""Python environments for tools and engines whose pins clash with ours."""

import hashlib
import json
import re
import shutil
import sys
from collections.abc import Sequence
from pathlib import Path
from subprocess import PIPE, STDOUT, TimeoutExpired

from servegate.config.site import Site
from servegate.node.locks import Progress, disk_faults, locked
from servegate.record.verdict import Verdict, fault_error
from servegate.worker import child

_INSTALL_TIMEOUT = 3600
_URL_LOGIN = re.compile(r"(?<=://)[^/\s]*@")


def environment(
    site: Site, name: str, requirements: Sequence[str], progress: Progress, *, python: str | None = None
) -> Path:
    """The `bin` folder of an environment, made on first use from the lines of a requirements file."""
    folder = _folder(site, name, requirements, python)
    if _complete(folder):
        return folder / "bin"
    with disk_faults(folder):
        folder.parent.mkdir(parents=True, exist_ok=True)
        with locked(folder.with_suffix(".lock"), f"another run to install {name}", site, progress):
            if not _complete(folder):
                progress(f"installing {name} into {folder}")
                # Built in place, since the scripts of an environment hold its path.
                shutil.rmtree(folder, ignore_errors=True)
                _uv(name, ["venv", "--no-project", "--python", python or sys.executable, str(folder)])
                install = ["pip", "install", "--python", str(folder / "bin/python"), "--requirements", "-"]
                _uv(name, install, "\n".join(requirements))
                (folder / ".complete").touch()
    return folder / "bin"


def find_environment(site: Site, name: str, requirements: Sequence[str]) -> Path | None:
    folder = _folder(site, name, requirements, None)
    return folder / "bin" if _complete(folder) else None


def _folder(site: Site, name: str, requirements: Sequence[str], python: str | None) -> Path:
    content = json.dumps([python or sys.version_info[:2], sorted(requirements)])
    key = hashlib.sha256(content.encode()).hexdigest()[:12]
    stem = re.sub(r"[^\w-]", "_", name)
    return site.cache.absolute() / "environments" / f"{stem}-{key}"


def _complete(folder: Path) -> bool:
    # The interpreter is a link, and what it points at may have been removed since.
    return (folder / ".complete").exists() and (folder / "bin/python").exists()


def _uv(name: str, args: Sequence[str], stdin: str = "") -> None:
    from uv import find_uv_bin

    argv = [find_uv_bin(), "--color", "never", "--no-progress", *args]
    with child(
        "uv", argv, stdin=PIPE, stdout=PIPE, stderr=STDOUT, encoding="utf-8", errors="replace"
    ) as process:
        try:
            output, _ = process.communicate(stdin, timeout=_INSTALL_TIMEOUT)
        except TimeoutExpired:
            output = f"uv had not finished after {_INSTALL_TIMEOUT} s"
    if process.returncode:
        evidence = _URL_LOGIN.sub("", "\n".join(output.strip().splitlines()[-8:]))
        advice = "Check the requirements, and that this node reaches a package index (UV_DEFAULT_INDEX)."
        raise fault_error(Verdict.NODE, f"could not install {name}", evidence=evidence, advice=advice)
