"""The base of every catalog type."""

from pydantic import BaseModel, ConfigDict


class Spec(BaseModel):
    """Immutable, and strict about unknown keys."""

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)

    source: str | None = None
    """Where these flags or thresholds come from."""
