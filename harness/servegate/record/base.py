"""The bases of every stored type."""

from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING

from pydantic import BaseModel, ConfigDict, JsonValue

if TYPE_CHECKING:
    from servegate.record.result import Outcome, Provenance


class Record(BaseModel):
    """Unknown keys are kept, so that a release can add fields without a new schema."""

    model_config = ConfigDict(extra="allow", populate_by_name=True, serialize_by_alias=True)

    def _type_extras(self, types: type[BaseModel]) -> None:
        """Give the keys that belong to gates their types. Those of a gate that is not installed stay JSON."""
        assert self.model_extra is not None
        self.model_extra.update(types.model_validate(self.model_extra))


class Measurement(Record):
    """What a gate measured. An outcome stores it under the gate's `kind`."""

    protocol: dict[str, JsonValue] = {}
    """How it was measured: all that must be equal before two are compared."""
    notes: list[str] = []

    @property
    def partial(self) -> bool:
        """It ended early, and so makes no baseline."""
        return False

    def figures(self) -> Mapping[str, float | None]:
        """For junit, the reports and the baseline. By default, each field that is a number."""
        return {name: value for name, value in self if type(value) in (int, float)}

    def marks(self, outcome: "Outcome", used: "Provenance") -> Iterable[str]:
        """A word or two for each thing that a reader must know before quoting the figures."""
        return ()

    def files(self) -> Mapping[str, str]:
        """What to read after a failure: labels, and paths within the cell's folder."""
        return {}

    def conditions(self, used: "Provenance") -> dict[str, JsonValue]:
        """All that a run must share with a baseline to be held against it."""
        return self.protocol
