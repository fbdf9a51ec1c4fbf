"""A model answers as well under a condition as without it: one test for each of a cell's `probes`."""

from __future__ import annotations

import math
from collections.abc import Collection, Iterator, Sequence
from typing import TYPE_CHECKING

from servegate.catalog.cell import Cell
from servegate.gates.base import Case, Gate, Runs, Service, Summary, not_applicable
from servegate.gates.judgement import figure
from servegate.gates.probes import plan
from servegate.gates.probes.judgement import judge_probe, trigger_of
from servegate.gates.probes.measurement import LogprobBaseline, Probe
from servegate.gates.probes.spec import Probes
from servegate.record.judgement import Judgement
from servegate.record.result import Outcome
from servegate.record.verdict import Verdict
from servegate.registry import backend_for

if TYPE_CHECKING:
    from servegate.gates.probes.run import ProbeRun

_PREFIX = "probe-"
"""Of a test's name, as an accuracy task may be called `tools` too."""
_FORCED = "under a forced acceptance length, only a reply's first token is the model's"
_NO_CACHE = "prefix caching is off"


class ProbesGate(Gate[Probe]):
    """It runs after all that measures, so that a probe which kills the server costs nothing else."""

    name = "probes"
    settings_type = Probes
    measurement_type = Probe
    baseline_type = LogprobBaseline
    checks = ("control", "baseline")
    summary = Summary("Probes", "ladder", {"Right answers": "{ladder}"}, lines=[["{ladder}"]], noun="probe")
    fixture = "probe_outcome"
    test = "tests/accuracy/test_probes.py::test_probe"
    order = 60

    settings: Probes
    _run: ProbeRun | None = None

    @classmethod
    def cases(cls, cell: Cell) -> Iterator[Case]:
        if not (probes := cell.probes):
            return
        for name in probes.named():
            streams = {"concurrency": plan.levels(cell)[-1], "after_load": 2 * plan.BURST_STREAMS}.get(
                name, 0
            )
            seconds = 0 if _ruled_out(cell, name) else plan.seconds(cell, probes, name)
            yield Case(cls.name, _PREFIX + name, agentic=cell.agentic, seconds=seconds, connections=streams)

    def preflight(self) -> None:
        if why := _ruled_out(self.cell, _name(self.case)):
            raise not_applicable(why)

    def measure(self, service: Service) -> Probe:
        from servegate.gates.probes.logprobs import UnsupportedError
        from servegate.gates.probes.run import ProbeRun

        self._run, name = None, _name(self.case)
        caching = service.settings.get("prefix_caching")
        if why := _why_not(name, forced=bool(service.forced_acceptance), caching=caching):
            raise not_applicable(why)
        self._run = ProbeRun(name, self.cell, service, self.context.folder, self.weights)
        try:
            return self._run.measure()
        except UnsupportedError as error:
            self._run, why = None, service.endpoint.excerpt(str(error))
            if self.stored:
                return Probe(untold=f"the baseline has logprobs, but now {why}")
            raise not_applicable(why) from None

    def so_far(self) -> Probe | None:
        return self._run.so_far() if self._run else None

    def judge(self, measured: Probe, checks: Collection[str]) -> Judgement:
        return judge_probe(measured, checks, self.stored)

    @classmethod
    def describe(cls, cell: Cell, cases: Sequence[Case]) -> Iterator[str]:
        assert cell.probes
        for case in cases:
            if why := _ruled_out(cell, name := _name(case)):
                yield f"probe    {name}: skipped, as {why}"
            else:
                minutes = math.ceil(case.seconds / 6) / 10
                yield f"probe    {name}: {plan.extent(cell, cell.probes, name)}roughly {minutes:g} min"

    @classmethod
    def properties(cls, outcome: Outcome) -> dict[str, str]:
        texts = {"probe": outcome.name.removeprefix(_PREFIX)}
        if probe := outcome.probes:
            texts["ladder"] = _ladder(probe)
        if outcome.verdict.red or outcome.verdict is Verdict.KNOWN_FAILURE:
            texts["trigger"] = trigger_of(probe, outcome.judgement) if probe else ""
        return texts

    @classmethod
    def compare(cls, test: str, before: Runs[Probe], after: Runs[Probe]) -> Iterator[str]:
        old, new = before.measurements[0], after.measurements[0]
        yield from (f"{test}:", f"  A: {_ladder(old)}", f"  B: {_ladder(new)}")
        if old.logprobs and new.logprobs and (apart := new.logprobs.distance(old.logprobs)) is not None:
            yield f"  their logprobs differ by {figure(apart)} on average"

    @classmethod
    def compare_with_baseline(cls, test: str, stored: LogprobBaseline, after: Runs[Probe]) -> Iterator[str]:
        """With its latest run."""
        latest = Probe(logprobs=stored.runs[max(stored.runs)])
        return cls.compare(test, Runs(after.folder, [latest]), after)


def _name(case: Case) -> str:
    return case.name.removeprefix(_PREFIX)


def _ladder(probe: Probe) -> str:
    if probe.logprobs:
        noise, decode = figure(probe.logprobs.noise, 3), figure(probe.logprobs.decode, 3)
        return f"noise {noise}, decode differs from prefill by {decode}"
    return ", ".join(map(str, probe.steps))


def _ruled_out(cell: Cell, name: str) -> str | None:
    """As far as the catalog tells."""
    forced = bool(cell.speculation and cell.speculation.forced)
    caching = backend_for(cell).requested(cell).prefix_caching if name == "cache" else None
    return _why_not(name, forced=forced, caching=caching)


def _why_not(name: str, *, forced: bool, caching: object) -> str | None:
    if forced and name in ("sampling", "logprobs", "tools"):
        return _FORCED
    return _NO_CACHE if name == "cache" and caching is False else None
