"""A failure on one screen: what happened, whose fault it is, and what to do next."""

import re
from collections.abc import Iterator
from pathlib import Path

from servegate.record.judgement import Flip, Judgement, Sample
from servegate.record.result import Outcome, Result
from servegate.record.verdict import NO_GATE, OWN_TEST, Verdict
from servegate.text import ending, excerpt, inert, printable, shown

WHOSE = {
    Verdict.REGRESSED: "the engine, image or flags",
    Verdict.INVALID: "the measurement",
    Verdict.CRASHED: "the engine",
    Verdict.HUNG: "the engine",
    Verdict.NODE: "the machine",
    Verdict.CONFIG: "the cell or the command line",
    Verdict.FLAKY: "the engine",
    Verdict.CANCELLED: "whatever stopped the run",
    Verdict.INTERNAL: "servegate (a bug)",
}
TAIL_LINES = 12
TAIL_WIDTH = 160
FLIPS = 3
CHECKS = 4


def explain(result: Result, outcome: Outcome, folder: Path | None) -> str:
    head = f"{printable(result.cell)} {printable(outcome.test)}: {printable(outcome.verdict)}"
    lines = [f"{head}: {printable(outcome.cause, 600)}"]
    for label, text in _fields(result, outcome, folder):
        if text:
            lines.append(f"  {label:<10}{printable(text, 2000 if label == 'repro' else 600)}")
    return inert("\n".join(lines))


def explained(text: str, label: str) -> list[str]:
    """The fields with this label in a text that `explain` wrote, such as that of a junit file's failure."""
    return re.findall(rf"^  {label:<10}(.+)", text, re.MULTILINE)


def other_misses(outcome: Outcome) -> list[str]:
    """The checks that failed besides the one that is the cause."""
    checks = outcome.judgement.checks if outcome.judgement and not outcome.fault else ()
    return [each.text for each in checks if each.verdict.red and each.text != outcome.cause][:CHECKS]


def is_test_error(outcome: Outcome) -> bool:
    """An error in the code of a user's own test."""
    return outcome.verdict is Verdict.CONFIG and bool(outcome.fault and outcome.fault.signature == OWN_TEST)


def other_culprit(result: Result, outcome: Outcome) -> str:
    """Who is at fault, where the verdict alone would name another."""
    if is_test_error(outcome):
        return "the test itself"
    fault = outcome.fault
    refused = fault and fault.signature != NO_GATE and (fault.deterministic or fault.log_tail)
    if refused and outcome.verdict is Verdict.CONFIG and result.used.image_digest:
        return "the cell, or the image if the same cell ran on an earlier one"
    return (fault and fault.culprit) or ""


def blamed_role(outcome: Outcome) -> str:
    fault, judgement = outcome.fault, outcome.judgement
    return (fault and fault.role) or (judgement and judgement.role) or ""


def blamed_node(result: Result, outcome: Outcome) -> str:
    return (outcome.fault and outcome.fault.host) or result.used.host


def with_role(whose: str, role: str) -> str:
    return f"{whose} ({role})" if whose and role else whose


def _fields(result: Result, outcome: Outcome, folder: Path | None) -> Iterator[tuple[str, str]]:
    fault, judgement, used = outcome.fault, outcome.judgement, result.used
    first = next((each.test for each in result.outcomes if fault and each.fault == fault), outcome.test)
    if first != outcome.test:
        yield from (("details", f"as for {first}"), ("repro", outcome.repro))
        return
    role, host = blamed_role(outcome), fault.host if fault else None
    yield "fault", with_role(other_culprit(result, outcome) or WHOSE.get(outcome.verdict, ""), role)
    yield "evidence", fault.evidence if fault else ""
    if judgement and not fault:
        yield from (("also", text) for text in other_misses(outcome))
        yield from (("" if at else "evidence", line) for at, line in enumerate(judgement.evidence))
    yield "advice", outcome.advice
    for at, line in enumerate(excerpt(fault.log_tail if fault else (), TAIL_WIDTH)[-TAIL_LINES:]):
        yield "" if at else "log", f"| {line}"
    suspects = [each for each in used.processes if each.role == role and host in (None, each.host)]
    # One that failed its rehearsal has no other log.
    logs = ((f"{each.name}.log", f"rehearsal-{each.name}.log") for each in suspects)
    yield (
        "see",
        ", ".join(
            tried if folder and not (folder / own).exists() and (folder / tried).exists() else own
            for own, tried in logs
        ),
    )
    if judgement:
        yield from _answers(judgement)
    for label, file in outcome.measurement.files().items() if outcome.measurement else ():
        yield label, shown(folder / file) if folder else file
    if tries := [each.fault.verdict for each in result.attempts if each.test == outcome.test]:
        yield "retried", f"after {', '.join(tries)}"
    yield "node", (host or used.host) + (f", Slurm job {used.slurm_job}" if used.slurm_job else "")
    yield "artifacts", shown(folder) if folder else ""
    yield "repro", outcome.repro


def _answers(judgement: Judgement) -> Iterator[tuple[str, str]]:
    lost = [flip for flip in judgement.paired.flips if flip.lost] if judgement.paired else []
    for flip in lost[:FLIPS]:
        yield "lost", _question(flip)
        yield "", f"was: {ending(flip.before, 80)}"
        yield "", f"now: {ending(flip.after, 80)}"
    if lost and judgement.gate == "baseline":
        return
    for sample in judgement.samples:
        yield "asked", _question(sample)
        yield "", f"got: {ending(sample.text, 100)}"


def _question(asked: Flip | Sample) -> str:
    return f"#{asked.index} (expects {ending(asked.target, 20)}) {printable(asked.question, 70)}"
