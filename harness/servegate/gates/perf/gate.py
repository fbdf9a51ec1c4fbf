"""Measures workloads of fixed lengths with our own load client."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import replace
from typing import TYPE_CHECKING

from servegate.backends.rules.general import CONTEXT_LENGTH
from servegate.backends.rules.rule import Rule, RuleContext
from servegate.catalog.cell import Cell
from servegate.catalog.spec import Problems
from servegate.gates.base import PREFILL_TOK_S, SECONDS_PER_TOKEN, Case, Service
from servegate.gates.perf.spec import FixedLength, Range, bounds
from servegate.gates.workloads.gate import WorkloadGate
from servegate.gates.workloads.measurement import Perf
from servegate.record.verdict import FaultError

if TYPE_CHECKING:
    from servegate.gates.perf.point import Point

_SEARCH_ROUNDS = 30
"""A round guess, which docs/ci.md states."""
_PROFILED_TOKENS = 32
"""A trace grows with every decode step."""


def _seconds(workload: FixedLength, requests: int, streams: float) -> float:
    decode = math.ceil(requests / math.ceil(streams)) * bounds(workload.output)[1] * SECONDS_PER_TOKEN
    return decode + requests * bounds(workload.input)[1] / PREFILL_TOK_S


def _search_seconds(workload: FixedLength) -> float:
    """As if it ended at a quarter of its range's top."""
    streams = max(1, workload.streams_at(None) // 4)
    return _seconds(workload, max(_SEARCH_ROUNDS * streams, 4 * (workload.requests or 100)), streams)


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
    _streams = 1

    @classmethod
    def cases_of(cls, name: str, workload: FixedLength) -> Iterator[Case]:
        if workload.search:
            yield Case(
                cls.name,
                name,
                seconds=_search_seconds(workload),
                connections=workload.streams_at(None),
                search=True,
            )
        for level in workload.levels.values:
            requests, warmup = workload.requests_at(level), workload.warmup_at(level)
            case = Case(cls.name, name, connections=workload.streams_at(level))
            if workload.rate:
                # The warm-up, the arrivals, and the last reply.
                seconds = _seconds(workload, warmup, level) + requests / level + _seconds(workload, 1, 1)
                yield replace(case, rate=level, seconds=seconds)
            else:
                yield replace(
                    case, concurrency=int(level), seconds=_seconds(workload, requests + warmup, level)
                )

    @classmethod
    def describe_workload(cls, cell: Cell, workload: FixedLength) -> str:
        lengths = (workload.input, workload.output)
        text = "{} in, {} out".format(*(f"{n.min}-{n.max}" if isinstance(n, Range) else n for n in lengths))
        if workload.search and workload.objective:
            low, high = workload.search.concurrency
            return (
                f"{text}, search of concurrency {low} to {high} for attainment {workload.objective.share:g}"
            )
        return text if workload.burstiness == 1 else f"{text}, burstiness {workload.burstiness:g}"

    def warm_up(self) -> None:
        self._point = self._point or self._new_point(self.settings, self.case)
        self._point.prepare()

    def run(self, service: Service) -> Perf:
        self._point = self._point or self._new_point(self.settings, self.case)
        perf = self._point.run(service.endpoint, service.watch, service.counters)
        self._streams = max(1, perf.concurrency)
        return perf

    def profile(self, service: Service) -> bool:
        """One short, unmeasured round of the point's requests, under the engine's profiler."""
        from servegate.gates.perf.profiler import profiling

        streams = self.case.concurrency or self._streams
        short = {"requests": streams, "warmup": 0, "output": _PROFILED_TOKENS, "rate": None, "search": None}
        name = self.case.name if self.case.concurrency else self.case.test
        case = Case(self.name, f"{name}-profiled", streams)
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
