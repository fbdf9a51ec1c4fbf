"""The base of every catalog type."""

from collections.abc import Iterator
from typing import ClassVar

from pydantic import BaseModel, ConfigDict

from servegate.catalog.problem import FieldPath

Problems = Iterator[tuple[FieldPath, str]]
"""For each thing that is wrong, the path to its field and what to do about it."""


class Spec(BaseModel):
    """Immutable, and strict about unknown keys."""

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)

    lone_field: ClassVar[str | None] = None
    """The field that a lone value stands for, as in `gpus: 8`."""
    name_field: ClassVar[str | None] = None
    """The field that defaults to the key under which this one is written."""
    told_by: ClassVar[str | None] = None
    """Where several types may stand in one place, the field that only this one has."""

    source: str | None = None
    """Where these flags or thresholds come from."""

    def problems(self) -> Problems:
        """What a gate's settings must hold beyond the types of their fields."""
        return iter(())
