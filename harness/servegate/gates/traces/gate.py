"""Measures a replay of agent traces."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from servegate.backends.rules.rule import Rule, RuleContext
from servegate.catalog.cell import Cell
from servegate.catalog.spec import Problems
from servegate.config.options import Options
from servegate.gates.base import Case, Service
from servegate.gates.traces.spec import Traces
from servegate.gates.workloads.gate import WorkloadGate
from servegate.gates.workloads.measurement import Perf
from servegate.record.verdict import FaultError

if TYPE_CHECKING:
    from servegate.gates.traces.replay import Replay

_WARMUP_SECONDS = 1200
"""A round guess, which docs/ci.md states."""
_CORPUS_TOKENS = {"_256k": 256_000, "": 1_000_000}
"""About the longest request of an AgentX corpus, by the end of its name."""


def _corpus_context(context: RuleContext) -> Problems:
    length = context.requested.context_length or 0
    for name, load in TracesGate.workloads(context.cell).items():
        longest = next(size for end, size in _CORPUS_TOKENS.items() if load.traces.endswith(end))
        if load.traces.startswith("semianalysis_") and 0 < length < longest:
            fix = "raise the context, or take a corpus that is capped below it"
            yield ("perf", name, "traces"), f"its requests reach {longest:,} tokens, not {length:,}; {fix}"


class TracesGate(WorkloadGate):
    """Has AgentX replay the traces, where `PerfGate` uses our own load client."""

    name = "traces"
    settings_type = dict[str, Traces]
    rules = (Rule("corpus_context", "Dropping the longest traces changes the workload", _corpus_context),)

    settings: Traces

    @classmethod
    def cases_of(cls, name: str, workload: Traces) -> Iterator[Case]:
        seconds = workload.duration + min(workload.duration, _WARMUP_SECONDS)
        return (Case(cls.name, name, level, True, seconds, level) for level in workload.concurrency)

    @classmethod
    def describe_workload(cls, cell: Cell, workload: Traces) -> str:
        try:
            found = _inspect(workload, cell)
        except FaultError as error:
            found = str(error)
        return f"{workload.duration:g} s of {workload.traces}{f' ({found})' if found else ''}"

    @classmethod
    def check_inputs(cls, cell: Cell, case: Case, options: Options | None) -> str | None:
        # `doctor` makes the offline checks too.
        return None if options else _inspect(cls.workloads(cell)[case.name], cell)

    @classmethod
    def restored(cls, cell: Cell, cases: Sequence[Case], folder: Path) -> Cell:
        found = {
            name: load.model_copy(update={"traces": str(path)})
            for name, load in cls.workloads(cell).items()
            if (path := cell.locate(load.traces)).exists()
        }
        return cell.model_copy(update={"perf": cell.perf | found})

    def preflight(self) -> None:
        self._replay().prepare(self.context.status.progress)

    def run(self, service: Service) -> Perf:
        return self._replay().run(service.endpoint, service.watch)

    def profile(self, service: Service) -> bool:
        self.context.note("Trace replays are not profiled; --cell-profile needs a fixed-length workload.")
        return False

    def _replay(self) -> Replay:
        from servegate.gates.traces.replay import Replay

        tokenizer = self.settings.tokenizer or str(self.weights or self.cell.model.repo)
        return Replay(self.settings, self.case, self.cell, self.context, tokenizer)


def _inspect(workload: Traces, cell: Cell) -> str:
    from servegate.gates.traces.corpus import inspect

    return str(inspect(workload, cell) or "")
