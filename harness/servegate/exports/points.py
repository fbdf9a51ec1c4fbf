"""The perf points that can be trusted, with the facts that exports and charts label them by."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from pydantic import JsonValue

from servegate.gates.workloads.measurement import Perf
from servegate.record.result import KINDS, Outcome, Result
from servegate.record.verdict import Verdict
from servegate.reports.properties import figures


def trusted(outcome: Outcome) -> bool:
    """The judgement counts too: `known_failure` may stand for an invalid measurement."""
    measured = (Verdict.PASSED, Verdict.REGRESSED)
    if outcome.perf and outcome.perf.problems:
        return False
    if outcome.judgement and outcome.judgement.verdict not in measured:
        return False
    return outcome.lacks_gate or outcome.verdict in (*measured, Verdict.FLAKY, Verdict.KNOWN_FAILURE)


def defined(result: Result, *keys: str) -> JsonValue:
    """A field of the stored cell, or None. It is not validated, so that any release's can be read."""
    value: JsonValue = result.definition
    for key in keys:
        value = value.get(key) if isinstance(value, dict) else None
    return value


def tier(result: Result) -> str:
    return str(
        result.used.offload.tier if result.used.offload else defined(result, "offload", "tier") or "none"
    )


@dataclass(frozen=True)
class ExportedPoint:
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
        given = (
            {key.replace("_", "-"): value for key, value in args.items()} if isinstance(args, dict) else {}
        )
        return next((given[name] for name in names if name in given), None)

    def count(self, *names: str) -> int:
        """A flag that gives a number of ranks."""
        return _whole(self.flag(*names)) or 1


def points(results: Iterable[Result]) -> Iterator[ExportedPoint]:
    for result in results:
        for outcome in result.outcomes:
            if outcome.perf and outcome.kind in KINDS and trusted(outcome):
                yield ExportedPoint(result, outcome, outcome.perf, figures(outcome))


def _whole(value: JsonValue) -> int:
    return int(str(value)) if str(value).isdecimal() else 0
