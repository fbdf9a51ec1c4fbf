"""`--cell-require-gate`: a measurement that nothing could have failed is no pass."""

from servegate.catalog.cell import Cell
from servegate.gates.baseline import Baseline
from servegate.record.judgement import Judgement
from servegate.record.result import Outcome
from servegate.record.verdict import NO_GATE, Fault, Verdict


def foreseen(cell: Cell, test: Outcome, baseline: Baseline | None) -> Fault | None:
    """For a task or point that is known to have no gate before it is measured."""
    if test.kind == "accuracy":
        gated = cell.accuracy[test.name].threshold is not None or (
            baseline and test.test in baseline.accuracy
        )
        key = f"accuracy.{test.name}.threshold"
    elif test.kind == "perf":
        load = cell.perf[test.name]
        limits = [*load.at_least.values(), *load.at_most.values()]
        gated = any(not isinstance(limit, dict) or test.concurrency in limit for limit in limits) or (
            baseline and test.test in baseline.perf
        )
        key = f"perf.{test.name}.at_least` or `at_most"
    else:
        return None
    if gated:
        return None
    return _fault(
        "it has neither a threshold nor a baseline, so it was not measured",
        f"Set `{key}`, or run it once without the flag and store that with `servegate baseline add`.",
    )


def found(judgement: Judgement) -> Fault | None:
    """For a measurement that passed."""
    if judgement.gate not in ("none", "inconclusive"):
        return None
    return _fault(
        f"its gate is {judgement.gate}: {judgement.reason}",
        "Run it as its threshold or baseline was measured. If these figures are right, "
        "`servegate baseline add` takes them; --replace drops runs of another protocol.",
    )


def _fault(why: str, advice: str) -> Fault:
    cause = f"--cell-require-gate is given, and {why}"
    return Fault(verdict=Verdict.CONFIG, cause=cause, advice=advice, signature=NO_GATE, deterministic=True)
