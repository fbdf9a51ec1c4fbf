"""A model still serves fast: one test for each point of each workload under a cell's `perf`."""

from abc import abstractmethod
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any, get_args

from servegate.catalog.cell import Cell
from servegate.gates.base import Case, Gate, Lead, Runs, Service, Standing, Summary
from servegate.gates.workloads.judgement import judge_perf
from servegate.gates.workloads.measurement import Perf, PointBaseline, Step
from servegate.record.judgement import Judgement
from servegate.record.result import Outcome, Result
from servegate.text import number, percent


def _details(figures: Mapping[str, float]) -> Iterator[str]:
    if (capacity := figures.get("capacity")) is not None:
        above = figures.get("capacity_missed_at")
        end = f"{number(above)} misses the objective" if above else "the top of the search range"
        found = f"capacity {number(capacity)}{'' if above else ' or more'} ({end})"
        # A limit has shown the figure already.
        yield f"{'concurrency' if above else 'that is'} {end}" if "capacity_limit" in figures else found
    if "attainment" in figures and "goodput_s" in figures:
        if "attainment_limit" not in figures:
            yield f"attainment {percent(figures['attainment'], 1)}"
        yield f"goodput {number(figures['goodput_s'])} requests/s"
    if "joules_per_token" in figures and "joules_per_token_limit" not in figures:
        yield f"{number(figures['joules_per_token'])} J/token"
    ideal, hits = figures.get("theoretical_hit_rate"), figures.get("hit_rate")
    if ideal is not None:
        yield f"theoretical hit rate {percent(ideal, 1)}"
    if hits is not None and "requests" in figures and (hits or ideal is not None):
        yield f"hit rate {percent(hits, 1)}"
    if failed := figures.get("failed_requests"):
        yield f"{number(failed)} of {number(figures.get('requests', 0))} requests failed"


def _step(step: Step) -> str:
    failed = f", {step.failed} failed" if step.failed else ""
    inside = f"{step.counted - step.missed}/{step.counted}"
    return f"{step.concurrency} {'met' if step.passed else 'missed'} ({inside}{failed})"


class WorkloadGate(Gate[Perf]):
    """A subclass gives one kind of workload its `settings_type`, and sends its requests."""

    kind = "perf"
    measurement_type = Perf
    baseline_type = PointBaseline
    checks = ("limits", "baseline")
    summary = Summary(
        "Performance",
        "requests",
        columns={
            "Total tok/s": "{total_tok_s}",
            "Output tok/s": "{output_tok_s}",
            "Mean TTFT ms": "{mean_ttft_ms}",
            "Mean TPOT ms": "{mean_tpot_ms}",
        },
        lines=[
            ["{total_tok_s} total tok/s", "{output_tok_s} output tok/s"],
            ["mean TTFT {mean_ttft_ms} ms", "mean TPOT {mean_tpot_ms} ms"],
        ],
        noun="perf point",
        details=_details,
        trends=dict.fromkeys(("total_tok_s", "output_tok_s", "capacity"), True)
        | dict.fromkeys(("mean_ttft_ms", "mean_tpot_ms"), False),
    )
    fixture = "perf_point"
    test = "tests/perf/test_perf.py::test_perf"
    order = 40
    timed = True

    @classmethod
    @abstractmethod
    def cases_of(cls, name: str, workload: Any) -> Iterator[Case]: ...

    @classmethod
    @abstractmethod
    def describe_workload(cls, cell: Cell, workload: Any) -> str: ...

    @abstractmethod
    def run(self, service: Service) -> Perf: ...

    @classmethod
    def workloads(cls, cell: Cell) -> dict[str, Any]:
        own = get_args(cls.settings_type)[1]
        return {name: load for name, load in cell.perf.items() if type(load) is own}

    @classmethod
    def cases(cls, cell: Cell) -> Iterator[Case]:
        for name, load in cls.workloads(cell).items():
            yield from cls.cases_of(name, load)

    def lacking_limit(self) -> str | None:
        if any(self.settings.limits_at(side, self.case.level) for side in ("at_least", "at_most")):
            return None
        return f"`perf.{self.case.name}.at_least` or `at_most`"

    def measure(self, service: Service) -> Perf:
        perf, activity = self.run(service), service.watch.activity()
        if activity.counters.hit_rate is not None:
            perf.metrics["hit_rate"] = activity.counters.hit_rate
        # Energy also went into tokens that these did not count.
        whole = not (perf.search or perf.abandoned_requests)
        if activity.energy and activity.energy.joules is not None and perf.output_tokens and whole:
            perf.metrics["joules_per_token"] = activity.energy.joules / perf.output_tokens
        if perf.search:
            perf.notes.append(f"steps: {', '.join(map(_step, perf.search.steps))}")
        self._counters = activity.counters
        self._conditions = perf.conditions_on([gpu.model for gpu in service.gpus], service.forced_acceptance)
        return perf

    def judge(self, measured: Perf, checks: Collection[str]) -> Judgement:
        return judge_perf(
            self.settings.model_copy(update={} if "limits" in checks else {"at_least": {}, "at_most": {}}),
            measured,
            test=self.case.test,
            points=sum(len(workload.levels.values) or 1 for workload in self.cell.perf.values()),
            conditions=self._conditions,
            baseline=self.baseline if "baseline" in checks else None,
            counters=self._counters,
        )

    @classmethod
    def describe(cls, cell: Cell, cases: Sequence[Case]) -> Iterator[str]:
        for name, load in cls.workloads(cell).items():
            if not (own := [case for case in cases if case.name == name]):
                continue
            parts = [cls.describe_workload(cell, load)]
            if levels := ", ".join(f"{case.level:g}" for case in own if case.level):
                parts.append(f"{load.levels.key} {levels}")
            if load.objective:
                parts.append(
                    "objective " + " and ".join(f"{k} {v:g}" for k, v in load.objective.limits.items())
                )
            limits = ", ".join([*load.at_least, *load.at_most])
            yield f"perf     {name}: {', '.join(parts)}, {f'limits on {limits}' if limits else 'no limits'}"

    @classmethod
    def properties(cls, outcome: Outcome) -> Mapping[str, str]:
        if not (perf := outcome.perf):
            return {}
        return {"overload": perf.overload or "", "thin_percentiles": ", ".join(perf.thin_percentiles)}

    @classmethod
    def compare(cls, test: str, before: Runs[Perf], after: Runs[Perf]) -> Iterator[str]:
        # Here, as reading a catalog loads every gate and should not wait for numpy.
        from servegate.gates.workloads.comparison import compare_points

        return compare_points(test, before, after)

    @classmethod
    def compare_with_baseline(cls, test: str, stored: PointBaseline, after: Runs[Perf]) -> Iterator[str]:
        from servegate.gates.workloads.comparison import compare_with_baseline

        return compare_with_baseline(test, stored, after)

    @classmethod
    def standing(cls, metric: str, result: Result, outcome: Outcome) -> Standing | None:
        from servegate.gates.workloads.ranking import standing

        return standing(metric, result, outcome)

    @classmethod
    def lead(cls, metric: str, first: Runs[Perf], second: Runs[Perf]) -> Lead | None:
        from servegate.gates.workloads.ranking import lead

        return lead(metric, first, second)
