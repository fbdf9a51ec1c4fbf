"""Something wrong in a user's file, and where it is."""

from dataclasses import dataclass
from pathlib import Path

from servegate.text import escaped, shown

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
    message: str
    line: int | None = None
    field: str = ""

    @classmethod
    def at(cls, place: Place, path: FieldPath, message: str) -> "Problem":
        # NAME=value, written as a key, could hold a secret.
        return cls(place.file, message, place.line, ".".join(key.partition("=")[0] for key in path))

    def __str__(self) -> str:
        parts = (str(Place(self.file, self.line)), self.field, self.message)
        return escaped(": ".join(part for part in parts if part))
