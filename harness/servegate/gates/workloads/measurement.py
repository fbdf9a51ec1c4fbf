"""What a perf point measured."""

from pydantic import Field, JsonValue

from servegate.record.base import Record


class Perf(Record):
    protocol: dict[str, JsonValue]
    """The workload and the client: all that must be equal before two points are compared."""
    concurrency: int
    agentic: bool = False
    requests: int
    failed_requests: int
    input_tokens: int = 0
    output_tokens: int = 0
    seconds: float = 0
    metrics: dict[str, float] = Field(default_factory=dict)
    """Keyed by the names in `catalog.perf.METRICS`. One that could not be measured is absent."""
    problems: list[str] = Field(default_factory=list)
    """Why these numbers would mislead. Any entry makes the point invalid."""
    notes: list[str] = Field(default_factory=list)
    comparable: bool = True
    """False for a trace replay that departs from InferenceX's protocol."""
    client: dict[str, float] = Field(default_factory=dict)
    """The load generator's readings of itself."""
    requests_file: str | None = None
    """Relative to the cell's folder."""
