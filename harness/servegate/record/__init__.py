"""What a run stores: verdicts, measurements and the result."""

from pydantic import BaseModel, ConfigDict


class Record(BaseModel):
    """The base of every stored type. Unknown keys are kept, so that new fields need no new schema."""

    model_config = ConfigDict(extra="allow", populate_by_name=True, serialize_by_alias=True)

    def _type_extras(self, types: type[BaseModel]) -> None:
        """Give the keys that belong to gates their types. Those of a gate that is not installed stay JSON."""
        assert self.model_extra is not None
        self.model_extra.update(types.model_validate(self.model_extra))
