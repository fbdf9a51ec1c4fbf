"""The perf points that can be trusted, with the facts that label them."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from pydantic import JsonValue

from servegate.gates.workloads.measurement import Perf
from servegate.record.result import Outcome, Result
from servegate.reports.properties import defined, figures, trusted


@dataclass(frozen=True)
class ExportedPoint:
    """One perf point of one run."""

    result: Result
    outcome: Outcome
    perf: Perf
    figures: dict[str, float]

    @property
    def repo(self) -> str:
        return str(defined(self.result, "model", "repo") or self.result.model)

    @property
    def gpus(self) -> int:
        return len(self.result.used.gpus) or _whole(defined(self.result, "gpus", "count"))

    @property
    def tensor_parallel(self) -> int:
        return _whole(defined(self.result, "gpus", "tensor_parallel")) or self.gpus or 1

    def length(self, side: str) -> int | None:
        """Of a range its top, by which InferenceX names a workload too."""
        given = self.perf.protocol.get(side)
        return _whole(given.get("max") if isinstance(given, dict) else given) or None

    def flag(self, *names: str) -> JsonValue:
        args = defined(self.result, "args")
        written = args.items() if isinstance(args, dict) else ()
        given = {key.replace("_", "-"): value for key, value in written}
        return next((given[name] for name in names if name in given), None)

    def count(self, *names: str) -> int:
        """A flag that gives a number of ranks."""
        return _whole(self.flag(*names)) or 1


def points(results: Iterable[Result]) -> Iterator[ExportedPoint]:
    for result in results:
        for outcome in result.outcomes:
            if isinstance(perf := outcome.measurement, Perf) and not perf.problems and trusted(outcome):
                yield ExportedPoint(result, outcome, perf, figures(outcome))


def _whole(value: JsonValue) -> int:
    return int(str(value)) if str(value).isdecimal() else 0
