"""Something wrong in a catalog, and where it is."""

import difflib
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

FieldPath = tuple[str, ...]


@dataclass(frozen=True, slots=True)
class Place:
    file: Path | str
    """A file, or the option that gave the value."""
    line: int | None = None

    def __str__(self) -> str:
        file = shown(self.file) if isinstance(self.file, Path) else self.file
        return f"{file}:{self.line}" if self.line else file


@dataclass(frozen=True)
class Problem:
    file: Path | str
    line: int | None
    field: str
    message: str

    @classmethod
    def at(cls, place: Place, path: FieldPath, message: str) -> "Problem":
        # NAME=value, written as a key, could hold a secret.
        return cls(place.file, place.line, ".".join(key.partition("=")[0] for key in path), message)

    def __str__(self) -> str:
        parts = (str(Place(self.file, self.line)), self.field, self.message)
        return printable(": ".join(part for part in parts if part))


def printable(text: str) -> str:
    """Keep a message on one line, whatever the file held."""
    return "".join(char if char.isprintable() else repr(char)[1:-1] for char in text)


def quoted(text: str) -> str:
    return repr(text if len(text) <= 60 else text[:57] + "...")


def nearest(word: str, choices: Iterable[str]) -> str | None:
    by_lower = {choice.lower(): choice for choice in choices}
    close = difflib.get_close_matches(word[:200].lower(), by_lower, n=1)
    return by_lower[close[0]] if close else None


def hint(word: str, choices: Iterable[str]) -> str:
    """The end of a message: the nearest choice, or else all of them."""
    known = list(dict.fromkeys(choices))
    if close := nearest(word, known):
        return f"; did you mean '{close}'?"
    return f"; choose from {', '.join(known)}" if 0 < len(known) <= 30 else ""


def shown(path: Path) -> str:
    """From the working folder where it is below that, as a person would type it."""
    return str(path.relative_to(Path.cwd()) if path.is_relative_to(Path.cwd()) else path)
