"""Turns a measurement's checks into its one judgement."""

from dataclasses import dataclass, field

from servegate.catalog.cell import Cell
from servegate.gates.baseline import Baseline
from servegate.record.judgement import Check, GateBasis, Judgement, Paired
from servegate.record.result import Outcome
from servegate.record.verdict import NO_GATE, Fault, Verdict

EPSILON = 1e-9
"""Limits are inclusive, and rounding in a sum or a quotient must not decide one."""


@dataclass
class JudgementBuilder:
    """Collects checks, the most telling first."""

    checks: list[Check] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    paired: Paired | None = None
    _advice: list[str] = field(default_factory=list)

    def add(self, check: Check, advice: str = "") -> None:
        """`advice` is shown if this is the check that fails the test."""
        self.checks.append(check)
        self._advice.append(advice)

    def close(self, gate: GateBasis, reason: str) -> Judgement:
        """`gate` and `reason` describe a pass. A proven regression outranks a check that could not tell."""
        judgement = Judgement(
            verdict=Verdict.PASSED,
            gate=gate,
            reason=reason,
            checks=self.checks,
            paired=self.paired,
            notes=self.notes,
        )
        for verdict in (Verdict.REGRESSED, Verdict.INVALID):
            for check, advice in zip(self.checks, self._advice, strict=True):
                if check.verdict is verdict:
                    failed = {"verdict": verdict, "gate": check.gate, "reason": check.text, "advice": advice}
                    return judgement.model_copy(update=failed)
        return judgement


def figures(value: float, limit: float) -> tuple[str, str]:
    """Both numbers, with enough digits to tell them apart."""
    for digits in range(4, 11):
        shown = figure(value, digits), figure(limit, digits)
        if shown[0] != shown[1]:
            return shown
    return figure(value), figure(limit)


def figure(value: float, digits: int = 4) -> str:
    return f"{value:.0f}" if abs(value) >= 10 ** (digits - 1) else f"{value:.{digits}g}"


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
