"""`source:target`, as a cell and the site file write a mount."""

import os
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from servegate.catalog.spec import FieldPath, Problems

LEASED_ONLY = "each server is given only the GPUs that servegate reserves for it"
_MODES = ("ro", "rw")
_FORM = "write source:target, with :rw at its end if the server may write there"


@dataclass(frozen=True)
class Mount:
    """A file or folder of the host, in a container."""

    source: Path
    target: Path
    writable: bool = False

    @classmethod
    def parse(cls, text: str, locate: Callable[[str], Path]) -> Self:
        """With no target, it is seen at its own path. `locate` gives a source's full path."""
        source, target, mode = _parts(text)
        own = source if source.startswith("/") and "$" not in source else locate(source)
        return cls(locate(source), Path(os.path.normpath(target or own)), mode == "rw")

    def __str__(self) -> str:
        return f"{self.source}:{self.target}{'' if self.writable else ':ro'}"

    @property
    def written(self) -> str:
        """As a catalog has it."""
        return f"{self.source}:{self.target}{':rw' * self.writable}"


def _parts(text: str) -> tuple[str, str, str]:
    source, *rest = map(str.strip, text.split(":"))
    mode = rest.pop() if rest and rest[-1] in _MODES else "ro"
    return source, ":".join(rest), mode


def shows_gpus(path: str | Path) -> bool:
    return bool(re.fullmatch("/+dev(/kfd|/dri(/.*)?)?", os.path.normpath(path)))


def mount_problems(mounts: Sequence[str], field: FieldPath) -> Problems:
    taken = set()
    for number, text in enumerate(mounts):
        source, target, _ = _parts(text)
        path, place = (*field, str(number)), os.path.normpath(target or source)
        if not source or ":" in target or not text.isprintable():
            yield path, _FORM
        elif (target and not target.startswith("/")) or not place.strip("/"):
            yield path, f"the target must be a full path in the container, other than /; {_FORM}"
        elif shows_gpus(source):
            yield path, f"remove it; {LEASED_ONLY}"
        elif place in taken:
            yield path, f"an earlier mount has the target {place}; remove one of the two"
        taken.add(place)
