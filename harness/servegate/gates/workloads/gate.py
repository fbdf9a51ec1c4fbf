"""A model still serves fast: one test for each concurrency of each workload under a cell's `perf`."""

from abc import abstractmethod
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any, ClassVar, get_args

from servegate.catalog.cell import Cell
from servegate.gates.base import Case, Gate, Runs, Service, Summary
from servegate.gates.workloads.judgement import judge_perf
from servegate.gates.workloads.measurement import Perf, PointBaseline
from servegate.record.judgement import Judgement
from servegate.text import number, percent


def _details(figures: Mapping[str, float]) -> Iterator[str]:
    if "joules_per_token" in figures and "joules_per_token_limit" not in figures:
        yield f"{number(figures['joules_per_token'])} J/token"
    ideal, hits = figures.get("theoretical_hit_rate"), figures.get("hit_rate")
    if ideal is not None:
        yield f"theoretical hit rate {percent(ideal, 1)}"
    if hits is not None and "requests" in figures and (hits or ideal is not None):
        yield f"hit rate {percent(hits, 1)}"
    if failed := figures.get("failed_requests"):
        yield f"{number(failed)} of {number(figures.get('requests', 0))} requests failed"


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
    )
    fixture = "perf_point"
    test = "tests/perf/test_perf.py::test_perf"
    order = 40
    timed = True
    agentic: ClassVar[bool] = False

    @classmethod
    @abstractmethod
    def seconds(cls, workload: Any, concurrency: int) -> float:
        """A round guess at one point's time."""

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
            for level in load.concurrency:
                yield Case(cls.name, name, level, cls.agentic, cls.seconds(load, level), level)

    def lacking_limit(self) -> str | None:
        limits = [*self.settings.at_least.values(), *self.settings.at_most.values()]
        if any(not isinstance(limit, dict) or self.case.concurrency in limit for limit in limits):
            return None
        return f"`perf.{self.case.name}.at_least` or `at_most`"

    def measure(self, service: Service) -> Perf:
        perf, activity = self.run(service), service.watch.activity()
        if activity.counters.hit_rate is not None:
            perf.metrics["hit_rate"] = activity.counters.hit_rate
        if activity.energy and activity.energy.joules is not None and perf.output_tokens:
            perf.metrics["joules_per_token"] = activity.energy.joules / perf.output_tokens
        self._counters = activity.counters
        self._conditions = perf.conditions_on([gpu.model for gpu in service.gpus], service.forced_acceptance)
        return perf

    def judge(self, measured: Perf, checks: Collection[str]) -> Judgement:
        return judge_perf(
            self.settings.model_copy(update={} if "limits" in checks else {"at_least": {}, "at_most": {}}),
            measured,
            test=self.case.test,
            points=sum(len(workload.concurrency) for workload in self.cell.perf.values()),
            conditions=self._conditions,
            baseline=self.baseline if "baseline" in checks else None,
            counters=self._counters,
        )

    @classmethod
    def describe(cls, cell: Cell, cases: Sequence[Case]) -> Iterator[str]:
        for name, load in cls.workloads(cell).items():
            if levels := ", ".join(str(case.concurrency) for case in cases if case.name == name):
                limits = ", ".join([*load.at_least, *load.at_most])
                rest = f"concurrency {levels}, {f'limits on {limits}' if limits else 'no limits'}"
                yield f"perf     {name}: {cls.describe_workload(cell, load)}, {rest}"

    @classmethod
    def compare(cls, test: str, before: Runs[Perf], after: Runs[Perf]) -> Iterator[str]:
        # Here, as reading a catalog loads every gate and should not wait for numpy.
        from servegate.gates.workloads.comparison import compare_points

        return compare_points(test, before, after)
