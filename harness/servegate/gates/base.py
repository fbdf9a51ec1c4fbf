"""The tests that a cell has."""

from dataclasses import dataclass

from servegate.catalog.cell import Cell
from servegate.gates.traces.spec import Traces
from servegate.record.result import Kind, Outcome
from servegate.record.verdict import Fault, Verdict


@dataclass(frozen=True)
class Case:
    kind: Kind
    name: str
    concurrency: int | None = None
    agentic: bool = False

    @property
    def test(self) -> str:
        return self.name if self.concurrency is None else f"{self.name}-c{self.concurrency}"

    @property
    def markers(self) -> tuple[str, ...]:
        kind = {"accuracy": ("accuracy",), "quick_check": ("accuracy",), "custom": ()}.get(
            self.kind, ("perf",)
        )
        return (*kind, "agentic") if self.agentic else kind

    def outcome(self, verdict: Verdict, fault: Fault | None = None) -> Outcome:
        return Outcome(
            test=self.test,
            kind=self.kind,
            name=self.name,
            concurrency=self.concurrency,
            verdict=verdict,
            fault=fault,
        )


def cases_of(cell: Cell | None) -> list[Case]:
    if cell is None:
        # What a broken cell meant to measure is unknown, so it answers to either marker.
        return [Case("accuracy", "accuracy"), Case("perf", "perf")]
    offloads = cell.offload is not None and cell.offload.tier != "none"
    cases = [
        *(Case("accuracy", name, agentic=cell.agentic) for name in cell.accuracy),
        *([Case("offload", "offload", agentic=cell.agentic)] if offloads else []),
        *(
            Case("perf", name, concurrency, agentic=isinstance(workload, Traces))
            for name, workload in cell.perf.items()
            for concurrency in workload.concurrency
        ),
    ]
    # Beside other tests, the quick check is part of the server's start.
    return [Case("quick_check", "quick_check")] if cell.quick_check and not cases else cases
