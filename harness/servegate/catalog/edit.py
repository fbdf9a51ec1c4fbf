"""Changes an image or a revision in a catalog file, and leaves every other byte as it was."""

import json
import re
import shutil
import tempfile
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

from servegate.catalog.parser import Parser, UnreadableError, read_text
from servegate.catalog.spec import Place
from servegate.catalog.tree import Map, Scalar, children, text_of
from servegate.errors import InputError

_PLAIN = re.compile(r"(?![-+.\deE_]+$|0[xo]|(?i:null|true|false|yes|no|on|off)$)\w([\w./@:+-]*\w)?")
"""Text that every YAML reader takes as text."""


@dataclass(frozen=True)
class PinSite:
    """A place where a file names an image, or names or could name a model's revision."""

    kind: Literal["image", "revision"]
    owner: str
    """The cell's id for an image, and the model's name for a revision."""
    value: str | None
    """None where the model has no revision."""
    repo: str | None
    """The model's, for a revision."""
    scalar: Scalar = field(repr=False)
    """The value, or the `repo` after which a revision goes."""
    lead: str | None = field(default=None, repr=False)
    """What goes before a revision that is added."""

    @property
    def line(self) -> int:
        return self.scalar.place.line or 1


def pin_sites(file: Path) -> list[PinSite]:
    """In file order. A value that aliases repeat is listed once."""
    return _sites(file, read_text(file))


def rewrite(file: Path, changes: Mapping[PinSite, str]) -> None:
    """Give these sites of the file their new values: all of them, or none."""
    text = read_text(file)
    before = _sites(file, text)
    if not changes.keys() <= set(before):
        raise InputError(f"{Place(file)}: changed while it was being pinned; run the command again")
    edited = text
    for start, end, new in sorted({_edit(text, *change) for change in changes.items()}, reverse=True):
        edited = edited[:start] + new + edited[end:]
    if edited == text:
        return

    raw = file.read_bytes()
    encoding = json.detect_encoding(raw)
    try:
        expected = [changes.get(site, site.value) for site in before]
        exact = [site.value for site in _sites(file, edited)] == expected
    except UnreadableError:
        exact = False
    if not exact or text.encode(encoding) != raw:
        wanted = ", ".join(f"{site.kind}: {value} (line {site.line})" for site, value in changes.items())
        raise InputError(f"{Place(file)}: cannot be edited safely; write these by hand: {wanted}")
    _replace(file.resolve(), edited.encode(encoding))


def _sites(file: Path, text: str) -> list[PinSite]:
    found: dict[object, PinSite] = {}
    for root in Parser(file).documents(text):
        model = children(root).get("model")
        name = text_of(children(model).get("name")).lower()
        if isinstance(model, Map) and (site := _revision(text, name, model)):
            found.setdefault((site.scalar.span, site.repo), site)
        for key, cell in children(children(root).get("cells")).items():
            router = children(children(cell).get("roles")).get("router")
            for image in (children(part).get("image") for part in (cell, router)):
                # One with braces is a for_each pattern, which stands for several images.
                if isinstance(image, Scalar) and text_of(image) and "{" not in image.text:
                    site = PinSite("image", f"{name}-{key.lower()}", image.text, None, image)
                    found.setdefault(image.span, site)
    return list(found.values())


def _revision(text: str, name: str, model: Map) -> PinSite | None:
    repo, revision = model.items.get("repo"), model.items.get("revision")
    if not isinstance(repo, Scalar) or not text_of(repo) or not isinstance(revision, Scalar | None):
        return None
    if revision:
        return PinSite("revision", name, text_of(revision) or None, repo.text, revision)
    written = re.split(r"\r\n|\r|\n", text)[(repo.place.line or 1) - 1]
    newline = next(iter(re.findall(r"\r\n|\r|\n", text)), "\n")
    lead = ", " if model.flow else newline + " " * (len(written) - len(written.lstrip()))
    return PinSite("revision", name, None, repo.text, repo, lead)


def _edit(text: str, site: PinSite, value: str) -> tuple[int, int, str]:
    start, end = site.scalar.span
    safe = value if _PLAIN.fullmatch(value) else json.dumps(value)
    if site.lead:
        if site.lead != ", ":
            last = start + len(text[start:end].rstrip())
            end = last + len(re.split(r"[\r\n]", text[last:], maxsplit=1)[0])
        return end, end, f"{site.lead}revision: {safe}"
    if start == end:
        start = text.rindex(":", 0, start + 1) + 1
        return start, start, f" {safe}"
    # The span also holds the value's anchor and quotes, which stay.
    inner = text.rfind(site.scalar.text, start, end)
    if inner < 0:
        return start, end, safe
    return inner, inner + len(site.scalar.text), safe if site.scalar.plain else value


def _replace(file: Path, content: bytes) -> None:
    try:
        with tempfile.TemporaryDirectory(dir=file.parent, prefix=".pin-") as folder:
            new = Path(folder) / file.name
            new.write_bytes(content)
            shutil.copymode(file, new)
            new.replace(file)
    except OSError as error:
        raise InputError(f"{Place(file)}: cannot be written: {error.strerror}") from None
