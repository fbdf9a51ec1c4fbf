"""Holds speculative decoding to its floors: a broken draft leaves the score as it was."""

from servegate.catalog.cell import Speculation
from servegate.gates.ruling import EPSILON, Ruling, figure, figures
from servegate.record.activity import Counters
from servegate.record.judgement import Check
from servegate.record.verdict import Verdict


def check_speculation(ruling: Ruling, speculation: Speculation | None, counters: Counters) -> None:
    floors = speculation or Speculation()
    for metric, setting, value, floor in (
        ("acceptance_length", "min_length", counters.acceptance_length, floors.min_length),
        ("acceptance_rate", "min_rate", counters.acceptance_rate, floors.min_rate),
    ):
        label = metric.replace("_", " ")
        check = Check(
            metric=metric, gate="threshold", verdict=Verdict.PASSED, text="", value=value, limit=floor
        )
        advice = ""
        if floor is None:
            if value is None and speculation is None:
                continue
            check.gate = "none"
            check.text = f"{label} {'unavailable' if value is None else figure(value)}, ungated"
        elif value is None:
            check.verdict = Verdict.INVALID
            check.text = f"{label} is unavailable, so its floor of {figure(floor)} cannot be checked"
            advice = (
                "The engine counted no draft. Check that speculative decoding and the engine's metrics "
                f"are on, or remove `speculation.{setting}`."
            )
        else:
            shown, limit = figures(value, floor)
            met = value >= floor - EPSILON
            check.verdict = Verdict.PASSED if met else Verdict.REGRESSED
            check.text = f"{label} {shown} {'meets' if met else 'is below'} its floor of {limit}"
            advice = "Too few draft tokens are accepted. Check the draft model and the speculation flags."
        ruling.add(check, advice)
