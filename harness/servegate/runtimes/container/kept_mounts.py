"""Copies a cell's small mounts into its results, for a repro on another machine."""

import re
import shutil
from collections.abc import Sequence
from contextlib import suppress
from itertools import islice
from pathlib import Path

from servegate.catalog.mounts import Mount
from servegate.record.result import MountRecord
from servegate.record.store import MOUNTS

_MOST_BYTES, _MOST_FILES = 1 << 20, 200
_PRIVATE = re.compile(
    r"(?i)(?:^|[._-])(?:token|secrets?|credentials?|passw\w*|netrc|(?:api)?keys?|pem|env|git)(?:$|[._-])|^id_"
)


def keep(mounts: Sequence[Mount], folder: Path, secrets: Sequence[str]) -> list[MountRecord]:
    records = []
    for number, mount in enumerate(mounts):
        record = MountRecord(source=str(mount.source), target=str(mount.target), writable=mount.writable)
        copy = Path(MOUNTS, str(number), mount.source.name)
        with suppress(OSError):
            if not mount.writable and _may_be_kept(mount.source.resolve(), secrets):
                (folder / copy).parent.mkdir(parents=True, exist_ok=True)
                (shutil.copytree if mount.source.is_dir() else shutil.copy)(mount.source, folder / copy)
                record.kept = str(copy)
        records.append(record)
    return records


def _may_be_kept(source: Path, secrets: Sequence[str]) -> bool:
    """It is small and made of plain files, and nothing suggests that it holds a credential."""
    paths = [source, *islice(source.rglob("*"), _MOST_FILES)]
    files = [path for path in paths if path.is_file()]
    needles = [secret.encode(errors="surrogateescape") for secret in secrets]
    return not (
        str(source).startswith((f"{Path.home().resolve()}/.", "/run/", "/etc/", "/proc/", "/sys/"))
        or any(_PRIVATE.search(path.name) for path in (source.parent, *paths))
        or any(path.is_symlink() or not (path.is_file() or path.is_dir()) for path in paths)
        or len(paths) > _MOST_FILES
        or sum(file.stat().st_size for file in files) > _MOST_BYTES
        or any(needle in file.read_bytes() for file in files for needle in needles)
    )
