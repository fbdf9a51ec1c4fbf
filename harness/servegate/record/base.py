"""The base of every stored type."""

from pydantic import BaseModel, ConfigDict


class Record(BaseModel):
    """Unknown keys are kept, so that a release can add fields without a new schema."""

    model_config = ConfigDict(extra="allow", populate_by_name=True, serialize_by_alias=True)
