"""What a perf point measured, and what a baseline keeps of it."""

from collections.abc import Sequence
from pathlib import Path

from pydantic import Field, FiniteFloat, JsonValue

from servegate.gates.baseline import BaselineEntry, finite
from servegate.gates.workloads.spec import METRICS
from servegate.record import Record
from servegate.record.masking import Masker
from servegate.record.result import Measurement, Outcome, Provenance

ENOUGH_REQUESTS = {"p90": 44, "p95": 90, "p99": 459}
"""With fewer, a server that is slow that often shows no slow request in over 1% of runs. MLPerf's rule."""


class Step(Record):
    """One concurrency that a search tried."""

    concurrency: int
    passed: bool
    full: bool
    """It was not cut short."""
    sent: int
    counted: int
    missed: int
    """Of those that were counted."""
    failed: int
    """Of those that were sent."""


class Bracket(Record):
    """What a search found."""

    capacity: int
    """0 where the lowest of the range missed the objective."""
    missed_at: int | None
    """None where the highest met it."""
    steps: list[Step]


class Perf(Measurement):
    """One workload at one concurrency or rate. Of a search, the step at its capacity, or else its lowest."""

    protocol: dict[str, JsonValue]
    """The workload and the client: all that must be equal before two points are compared."""
    concurrency: int
    """For a rate, the most that were in flight."""
    rate: float | None = None
    overload: str | None = None
    """How it showed that the server did not keep up with the rate."""
    search: Bracket | None = None
    agentic: bool = False
    requests: int
    failed_requests: int
    abandoned_requests: int = 0
    """Those that the client gave up. They are among `requests`, and not among `failed_requests`."""
    input_tokens: int = 0
    output_tokens: int = 0
    seconds: float = 0
    metrics: dict[str, float] = Field(default_factory=dict)
    """Keyed by the names in `METRICS`. One that could not be measured is absent."""
    problems: list[str] = Field(default_factory=list)
    """Why these numbers would mislead. Any entry makes the point invalid."""
    comparable: bool = True
    """False for a trace replay that departs from InferenceX's protocol."""
    client: dict[str, float] = Field(default_factory=dict)
    """The load generator's readings of itself."""
    requests_file: str | None = None
    """Relative to the cell's folder."""

    @property
    def partial(self) -> bool:
        return bool(self.overload)

    @property
    def answered(self) -> int:
        return self.requests - self.failed_requests - self.abandoned_requests

    @property
    def thin_percentiles(self) -> list[str]:
        return [name for name, enough in ENOUGH_REQUESTS.items() if 0 < self.answered < enough]

    def figures(self) -> dict[str, float]:
        found = {"rate": self.rate} if self.rate else {"concurrency": self.concurrency}
        found |= {"requests": self.requests, "failed_requests": self.failed_requests}
        found |= {name: self.metrics[name] for name in METRICS if name in self.metrics}
        if self.search and "capacity" in found:
            found["capacity"] = self.search.capacity
            found |= {"capacity_missed_at": self.search.missed_at} if self.search.missed_at else {}
        return found

    def marks(self, outcome: Outcome, used: Provenance) -> list[str]:
        return ["not comparable"] * (not self.comparable) + ["overloaded"] * bool(self.overload)

    def files(self) -> dict[str, str]:
        return {"requests": self.requests_file} if self.requests_file else {}

    def conditions(self, used: Provenance) -> dict[str, JsonValue]:
        return self.conditions_on([gpu.model for gpu in used.gpus], used.forced_acceptance)

    def conditions_on(self, gpu_models: Sequence[str], forced: float | None) -> dict[str, JsonValue]:
        """All that must be equal before two perf points are compared."""
        model, count = gpu_models[0] if gpu_models else "", len(gpu_models)
        return {**self.protocol, "gpu_model": model, "gpu_count": count, "forced_acceptance": forced}


class PointBaseline(BaselineEntry):
    runs: dict[str, dict[str, FiniteFloat]] = Field(default_factory=dict)
    """By run: the point's metrics."""

    def take(self, run: str, measured: Perf, folder: Path, masker: Masker) -> None:
        self.runs[run] = finite(measured.metrics)

    def values(self, name: str) -> dict[str, float]:
        """Those that have a logarithm."""
        return {run: value for run, value in super().values(name).items() if value > 0}
