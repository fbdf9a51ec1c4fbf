"""Turns a measurement's checks into its one judgement."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import get_args

from servegate.record.judgement import Check, GateBasis, Judgement, Paired
from servegate.record.verdict import Verdict

_STRONGEST_FIRST: tuple[GateBasis, ...] = ("baseline", "threshold", "inconclusive")
_VERDICTS = (Verdict.PASSED, Verdict.REGRESSED, Verdict.INVALID)
EPSILON = 1e-9
"""Limits are inclusive, and rounding in a sum or a quotient must not decide one."""
LIMIT_ADVICE = (
    "If an earlier run met this limit, `servegate compare` or `servegate bisect` finds what changed."
)
BASELINE_ADVICE = (
    "Give the results folder to `servegate compare` to see what has changed since the baseline. "
    "If it is the image, `servegate bisect` finds the first bad one."
)


@dataclass
class JudgementBuilder:
    """Collects checks, the most telling first."""

    checks: list[Check] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    paired: Paired | None = None
    _advice: list[str] = field(default_factory=list)

    def add(self, check: Check, advice: str = "") -> None:
        """`advice` is shown if this is the check that fails the test."""
        # Any other would count as a pass.
        if check.verdict not in _VERDICTS or check.gate not in get_args(GateBasis):
            allowed = f"its verdict may be {'/'.join(_VERDICTS)}, its gate {'/'.join(get_args(GateBasis))}"
            raise ValueError(f"the check of {check.metric} says {check.verdict} by {check.gate}; {allowed}")
        self.checks.append(check)
        self._advice.append(advice)

    def not_compared(self, differing: Sequence[str]) -> str:
        """Notes that the baseline's protocol differs in these ways. Gives the same as part of a reason."""
        why = f"it was measured with other settings ({'; '.join(differing)})"
        fix = "To gate on the new ones, run `servegate baseline add --replace`."
        self.notes.append(f"Not compared with the baseline: {why}. {fix}")
        return f"not compared with the baseline: {why}"

    def close(self, gate: GateBasis | None = None, reason: str | None = None) -> Judgement:
        """`gate` and `reason` describe a pass, and by default follow from the checks.

        A proven regression outranks a check that could not tell.
        """
        if gate is None:
            found = {check.gate for check in self.checks}
            gate = next((basis for basis in _STRONGEST_FIRST if basis in found), "none")
        if reason is None:
            reason = "; ".join(check.text for check in self.checks) or "measured, ungated"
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
