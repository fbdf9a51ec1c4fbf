"""The perf points that can be trusted, with the facts that label them."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace

from pydantic import JsonValue

from servegate.analysis.topology import defined, whole, workers
from servegate.catalog.parallel import long_name
from servegate.catalog.roles import DECODE
from servegate.gates.workloads.measurement import Perf
from servegate.record.result import Outcome, Result
from servegate.reports.properties import figures, trusted


@dataclass(frozen=True)
class ExportedPoint:
    """One perf point of one run."""

    result: Result
    outcome: Outcome
    perf: Perf
    figures: dict[str, float]
    role: str = DECODE
    """With roles, the one whose flags and sizes it gives."""

    @property
    def roles(self) -> dict[str, "ExportedPoint"]:
        return {role: replace(self, role=role) for role in workers(self.result)}

    @property
    def repo(self) -> str:
        return str(defined(self.result, "model", "repo") or self.result.model)

    @property
    def gpus(self) -> int:
        """Of all roles."""
        count = whole(defined(self.result, "gpus", "count"))
        return count if workers(self.result) else len(self.result.used.gpus) or count

    @property
    def worker_gpus(self) -> int:
        own = workers(self.result).get(self.role)
        return own.gpus if own else self.gpus

    @property
    def tensor_parallel(self) -> int:
        within = ("roles", self.role) if workers(self.result) else ()
        return whole(defined(self.result, *within, "gpus", "tensor_parallel")) or self.worker_gpus or 1

    def length(self, side: str) -> int | None:
        """Of a range its top, by which InferenceX names a workload too."""
        given = self.perf.protocol.get(side)
        return whole(given.get("max") if isinstance(given, dict) else given) or None

    def flag(self, *names: str) -> JsonValue:
        """A role's own comes first, even where it is null."""
        for args in (defined(self.result, "roles", self.role, "args"), defined(self.result, "args")):
            written = args.items() if isinstance(args, dict) else ()
            given = {long_name(key): value for key, value in written}
            if found := [given[name] for name in names if name in given]:
                return found[0]
        return None

    def count(self, *names: str) -> int:
        """A flag that gives a number of ranks."""
        return whole(self.flag(*names)) or 1


def points(results: Iterable[Result]) -> Iterator[ExportedPoint]:
    """Those of a set concurrency, by which both formats name a point."""
    for result in results:
        for outcome in result.outcomes:
            perf = outcome.measurement
            if (
                isinstance(perf, Perf)
                and not (perf.problems or perf.rate or perf.search)
                and trusted(outcome)
            ):
                yield ExportedPoint(result, outcome, perf, figures(outcome))
