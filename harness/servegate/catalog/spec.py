"""The base of every catalog type, and how to say what is wrong in a user's file."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import ClassVar

from pydantic import BaseModel, ConfigDict

from servegate.text import escaped, shown

FieldPath = tuple[str, ...]
Problems = Iterator[tuple[FieldPath, str]]
"""For each thing that is wrong, the path to its field and what to do about it."""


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
    place: Place
    path: FieldPath = field(repr=False)
    message: str

    def __str__(self) -> str:
        # NAME=value, written as a key, could hold a secret.
        dotted = ".".join(key.partition("=")[0] for key in self.path)
        return escaped(": ".join(filter(None, (str(self.place), dotted, self.message))))


class Spec(BaseModel):
    """Immutable, and strict about unknown keys."""

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)

    lone_field: ClassVar[str | None] = None
    """The field that a lone value stands for, as in `gpus: 8`."""
    takes_all: ClassVar[bool] = False
    """Its fields are tests, and `all` stands for each of them with its defaults."""
    name_field: ClassVar[str | None] = None
    """The field that defaults to the key under which this one is written."""
    told_by: ClassVar[str | None] = None
    """Where several types may stand in one place, the field that only this one has."""

    source: str | None = None
    """Where these flags or thresholds come from."""

    def problems(self) -> Problems:
        """What a gate's settings must hold beyond the types of their fields."""
        return iter(())
