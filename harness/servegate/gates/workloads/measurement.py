"""What a perf point measured, and what a baseline keeps of it."""

from collections.abc import Sequence
from pathlib import Path

from pydantic import Field, FiniteFloat, JsonValue

from servegate.gates.baseline import BaselineEntry, finite
from servegate.gates.workloads.spec import METRICS
from servegate.record.masking import Masker
from servegate.record.result import Measurement, Outcome, Provenance


class Perf(Measurement):
    """One workload at one concurrency."""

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
    """Keyed by the names in `METRICS`. One that could not be measured is absent."""
    problems: list[str] = Field(default_factory=list)
    """Why these numbers would mislead. Any entry makes the point invalid."""
    comparable: bool = True
    """False for a trace replay that departs from InferenceX's protocol."""
    client: dict[str, float] = Field(default_factory=dict)
    """The load generator's readings of itself."""
    requests_file: str | None = None
    """Relative to the cell's folder."""

    def figures(self) -> dict[str, float]:
        counts = {name: getattr(self, name) for name in ("concurrency", "requests", "failed_requests")}
        return counts | {name: self.metrics[name] for name in METRICS if name in self.metrics}

    def marks(self, outcome: Outcome, used: Provenance) -> list[str]:
        return [] if self.comparable else ["not comparable"]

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
