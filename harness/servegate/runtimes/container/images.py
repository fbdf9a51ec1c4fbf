"""Finds and pulls images, as a step of its own, and says whose fault it is when one cannot be had."""

import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import ClassVar

from servegate.catalog.names import is_pinned
from servegate.record.verdict import FaultError, Verdict, fault_error

REFUSED = re.compile(
    r"^(?!.*(?:proxy authentication|failed to (?:register|extract) layer|command not found)).*(?:"
    r"manifest unknown|name unknown|(?<!host )not found|does not exist|no matching manifest"
    r"|no match for platform|invalid (?:image )?reference|invalid checksum digest"
    r"|(?<!permission )denied|unauthorized|authentication required|no basic auth credentials)",
    re.IGNORECASE | re.DOTALL,
)
"""A registry's answers that no retry and no other node would change. An outage has too many wordings."""


@dataclass(frozen=True)
class Image:
    id: str
    digest: str
    """`name@sha256:...` for an image from a registry, and otherwise its id."""
    env: dict[str, str]


class BuildError(Exception):
    """The builder's own last word."""


class ImageStore(ABC):
    """One runtime's images on this node. It can be pickled."""

    program: ClassVar[str]

    @abstractmethod
    def find(self, reference: str) -> Image | None:
        """Without the network."""

    @abstractmethod
    def pull(self, reference: str, progress: Callable[[str], None]) -> None:
        """Raises what `pull_error` gives."""

    @abstractmethod
    def build(self, context: Path, tag: str, args: Mapping[str, str]) -> Iterator[bytes]:
        """The builder's output. Raises BuildError."""

    def obtain(self, reference: str, progress: Callable[[str], None]) -> Image:
        """Pulled if it is not here. A tag from a registry is pulled again, since it may have moved."""
        present = self.find(reference)
        if present and (is_pinned(reference) or present.digest == present.id):
            return present
        try:
            self.pull(reference, progress)
        except FaultError:
            if not present:
                raise
            progress("the registry does not answer; using the copy that is here")
        if image := self.find(reference):
            return image
        raise self.pull_error(reference, "the pull ended without an image")

    def pull_error(self, reference: str, reason: str) -> FaultError:
        if REFUSED.search(reason):
            return self.no_such_image(reference, reason)
        advice = f"Check this node's network, and the free space for images. {self.other_way(reference)}"
        return fault_error(Verdict.NODE, f"the pull of {reference} failed", evidence=reason, advice=advice)

    def no_such_image(self, reference: str, reason: str) -> FaultError:
        advice = f"Check the name, and {self.login} to a private registry. {self.other_way(reference)}"
        cause = f"the image {reference} is not here and cannot be pulled"
        return fault_error(Verdict.CONFIG, cause, evidence=reason, advice=advice)

    def refuse_id(self, reference: str) -> None:
        if reference.startswith("sha256:"):
            raise self.no_such_image(reference, "an image id cannot be pulled")

    @property
    def login(self) -> str:
        return f"`{self.program} login`"

    def other_way(self, reference: str) -> str:
        """A loaded image has no digest, so a pinned name does not find it."""
        naming = ", and name it with --cell-image=<tag or id>" if "@" in reference else ""
        return f"Or bring the image with `{self.program} load`{naming}."


def repository(reference: str) -> str:
    """Without its tag and digest."""
    return re.sub(r":[^/:]*$", "", reference.partition("@")[0])


def split_registry(reference: str) -> tuple[str, str]:
    """The registry and the rest, as Docker reads a name: one with no host is on its hub."""
    host, slash, rest = reference.partition("/")
    if not (slash and (host == "localhost" or re.search("[.:]", host))):
        host, rest = "docker.io", reference
    return host, f"library/{rest}" if host == "docker.io" and "/" not in rest else rest


def variables(lines: Iterable[str]) -> dict[str, str]:
    return dict(line.partition("=")[::2] for line in lines if "=" in line)
