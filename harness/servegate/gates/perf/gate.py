"""Measures workloads of fixed lengths with our own load client."""

from __future__ import annotations

import math
from dataclasses import replace
from typing import TYPE_CHECKING

from servegate.backends.rules.general import CONTEXT_LENGTH
from servegate.backends.rules.rule import Rule, RuleContext
from servegate.catalog.cell import Cell
from servegate.catalog.spec import Problems
from servegate.gates.base import Case, Service
from servegate.gates.perf.spec import FixedLength, Range, bounds
from servegate.gates.workloads.gate import WorkloadGate
from servegate.gates.workloads.measurement import Perf
from servegate.record.verdict import FaultError

if TYPE_CHECKING:
    from servegate.gates.perf.point import Point

# Round guesses, which docs/ci.md states.
_SECONDS_PER_TOKEN, _PREFILL_TOK_S = 0.04, 8000
_PROFILED_TOKENS = 32
"""A trace grows with every decode step."""


def _context_length(context: RuleContext) -> Problems:
    length = context.requested.context_length or 0
    for name, load in PerfGate.workloads(context.cell).items():
        if 0 < length < (longest := bounds(load.input)[1] + bounds(load.output)[1]):
            room = f"{longest} tokens do not fit {context.context_flag} {length}"
            yield ("perf", name), f"{room}; shorten it or raise that"


def _token_ids(context: RuleContext) -> Problems:
    for name, load in PerfGate.workloads(context.cell).items():
        if load.prompts == "token_ids" and not context.dialect.token_ids:
            who = "a router" if context.cell.role else context.cell.backend
            yield ("perf", name, "prompts"), f"{who} takes only text; use `auto` or `text`"


class PerfGate(WorkloadGate):
    """Its load client starts with `warm_up`, so that it is ready when the server is."""

    name = "perf"
    settings_type = dict[str, FixedLength]
    rules = (
        replace(CONTEXT_LENGTH, check=_context_length),
        Rule("token_ids", "The server rejects a prompt of token ids", _token_ids),
    )

    settings: FixedLength
    _point: Point | None = None

    @classmethod
    def seconds(cls, workload: FixedLength, concurrency: int) -> float:
        warmup = concurrency if workload.warmup is None else workload.warmup
        requests = (workload.requests or 10 * concurrency) + warmup
        decode = math.ceil(requests / concurrency) * bounds(workload.output)[1] * _SECONDS_PER_TOKEN
        return decode + requests * bounds(workload.input)[1] / _PREFILL_TOK_S

    @classmethod
    def describe_workload(cls, cell: Cell, workload: FixedLength) -> str:
        lengths = (workload.input, workload.output)
        return "{} in, {} out".format(*(f"{n.min}-{n.max}" if isinstance(n, Range) else n for n in lengths))

    def warm_up(self) -> None:
        self._point = self._point or self._new_point(self.settings, self.case)
        self._point.prepare()

    def run(self, service: Service) -> Perf:
        self._point = self._point or self._new_point(self.settings, self.case)
        return self._point.run(service.endpoint, service.watch)

    def profile(self, service: Service) -> bool:
        """One short, unmeasured round of the point's requests, under the engine's profiler."""
        from servegate.gates.perf.point import profiling

        short = {"requests": self.case.concurrency, "warmup": 0, "output": _PROFILED_TOKENS}
        case = replace(self.case, name=f"{self.case.name}-profiled")
        self._point = self._new_point(self.settings.model_copy(update=short), case)
        try:
            with profiling(service.endpoint, service.watch):
                self._point.run(service.endpoint, service.watch)
        except FaultError as error:
            said = f": {error.fault.evidence}" if error.fault.evidence else "."
            self.context.note(f"{self.case.test} has no profile: {error}{said}")
            return False
        return True

    def close(self) -> None:
        point, self._point = self._point, None
        if point:
            point.close()

    def _new_point(self, spec: FixedLength, case: Case) -> Point:
        from servegate.gates.perf.point import Point

        return Point(spec, case, self.cell, self.context)
