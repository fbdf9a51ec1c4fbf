"""Gives this user the files that a container's root has left in a mounted folder."""

import os
import tempfile
import time
from collections.abc import Mapping
from pathlib import Path

from servegate.record.verdict import FaultError
from servegate.runtimes.docker.container import ContainerInstance
from servegate.runtimes.docker.container_spec import ContainerSpec

# The folder is ours, and its owner as the container sees it is right under any mapping of users.
_CHOWN = 'chown -hR "$(stat -c %u:%g "$0")" "$0"'
_LIMIT = 60


def reclaim(folder: Path, image: str, labels: Mapping[str, str]) -> str | None:
    """Gives what went wrong, if anything is still another user's."""
    if not _foreign(folder):
        return None
    spec = ContainerSpec(image, ("sh", "-c", _CHOWN, str(folder)), {}, writable=(folder,), labels=labels)
    with tempfile.NamedTemporaryFile() as log:
        try:
            container = ContainerInstance("chown", spec, Path(log.name))
            deadline = time.monotonic() + _LIMIT
            while not container.exit() and time.monotonic() < deadline:
                time.sleep(0.05)
            container.stop(1)
        except FaultError as error:
            return f"{folder} holds files of the container's user: {error}."
    return f"{folder} holds files of the container's user; remove them as root." if _foreign(folder) else None


def _foreign(folder: Path) -> bool:
    return os.geteuid() != 0 and any(path.lstat().st_uid != os.geteuid() for path in folder.rglob("*"))
