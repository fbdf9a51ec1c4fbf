"""A failure on one screen: what happened, whose fault it is, and what to do next."""

from collections.abc import Iterator
from pathlib import Path

from servegate.record.judgement import Paired
from servegate.record.result import Outcome, Result
from servegate.record.verdict import Fault, Verdict
from servegate.reports.properties import shown
from servegate.reports.text import ending, inert, printable

WHOSE = {
    Verdict.REGRESSED: "the engine, image or flags under test: measured, and worse",
    Verdict.INVALID: "the measurement: its numbers would mislead",
    Verdict.CRASHED: "the engine: it died",
    Verdict.HUNG: "the engine: it stopped making progress, or never came up",
    Verdict.NODE: "the machine, not the engine or the cell",
    Verdict.CONFIG: "the cell's definition or the command line",
    Verdict.FLAKY: "the engine: it failed, then passed on a retry",
    Verdict.CANCELLED: "whatever stopped the run: the test never reached its end",
    Verdict.INTERNAL: "servegate: this is a bug",
}
TAIL_LINES = 12
TAIL_WIDTH = 160
FLIPS = 3
CHECKS = 4


def explain(result: Result, outcome: Outcome, folder: Path | None) -> str:
    head = f"{printable(result.cell)} {printable(outcome.test)}: {outcome.verdict}"
    lines = [f"{head}: {printable(outcome.cause, 600)}"]
    for label, text in _fields(result, outcome, folder):
        if text:
            lines.append(f"  {label:<10}{printable(text, 2000 if label == 'repro' else 600)}")
    return inert("\n".join(lines))


def _fields(result: Result, outcome: Outcome, folder: Path | None) -> Iterator[tuple[str, str]]:
    fault, judgement, used = outcome.fault, outcome.judgement, result.used
    yield "fault", WHOSE.get(outcome.verdict, "")
    yield "evidence", fault.evidence if fault else ""
    if judgement and not fault:
        others = [each.text for each in judgement.checks if each.verdict.red and each.text != outcome.cause]
        yield from (("also", text) for text in others[:CHECKS])
    yield "advice", outcome.advice
    if fault and fault.log_tail:
        yield from _log(result, outcome, fault)
    if judgement and judgement.paired:
        yield from _flips(judgement.paired)
    if tries := [each.fault.verdict for each in result.attempts if each.test == outcome.test]:
        yield "retried", f"after {', '.join(tries)}"
    yield "node", used.host + (f", Slurm job {used.slurm_job}" if used.slurm_job else "")
    yield "artifacts", shown(folder) if folder else ""
    yield "repro", outcome.repro


def _log(result: Result, outcome: Outcome, fault: Fault) -> Iterator[tuple[str, str]]:
    same = (each for each in result.outcomes if each.fault and each.fault.log_tail == fault.log_tail)
    first = next(same, outcome)
    if first.test != outcome.test:
        yield "log", f"as for {first.test}"
        return
    lines = [line for each in fault.log_tail if (line := printable(each, TAIL_WIDTH))][-TAIL_LINES:]
    for at, line in enumerate(lines):
        yield "" if at else "log", f"| {line}"


def _flips(paired: Paired) -> Iterator[tuple[str, str]]:
    for flip in [each for each in paired.flips if each.lost][:FLIPS]:
        yield "lost", f"#{flip.index} (expects {ending(flip.target, 20)}) {printable(flip.question, 70)}"
        yield "", f"was: {ending(flip.before, 80)}"
        yield "", f"now: {ending(flip.after, 80)}"
