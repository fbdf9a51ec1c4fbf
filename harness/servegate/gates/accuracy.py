"""Judges an evaluation against its threshold and its baseline."""

from collections.abc import Sequence

from servegate.catalog.accuracy import AccuracyTask
from servegate.catalog.cell import Speculation
from servegate.gates.baseline import Baseline, TaskBaseline
from servegate.gates.paired import (
    ALPHA,
    FEWEST_LOSSES,
    compare_answers,
    compare_truncation,
    describe,
    passing_edge,
)
from servegate.gates.protocol import differences
from servegate.gates.ruling import EPSILON, Ruling, figure, figures
from servegate.gates.speculation import check_speculation
from servegate.record.accuracy import Accuracy, Answer
from servegate.record.activity import Counters
from servegate.record.judgement import Check, Gate, Judgement
from servegate.record.verdict import Verdict

LOCATE = "Read the wrong answers, then find what changed with `servegate compare` or `servegate bisect`."


def judge_accuracy(
    spec: AccuracyTask,
    accuracy: Accuracy,
    answers: Sequence[Answer],
    *,
    name: str,
    baseline: Baseline | None,
    speculation: Speculation | None,
    counters: Counters,
    shortened: bool,
) -> Judgement:
    """`shortened`: the limit came from the command line, so the threshold was set on more questions."""
    ruling = Ruling()
    shortened = shortened and accuracy.planned < accuracy.total
    budget = _budget_advice(spec, accuracy, name)
    gate: Gate = "none"
    reason = f"score {figure(accuracy.score)} on {_extent(accuracy)}, ungated"

    if accuracy.empty >= accuracy.questions:
        text = f"all {accuracy.questions} answers are empty" if accuracy.questions else "nothing was answered"
        gate = "none" if spec.threshold is None else "threshold"
        check = Check(metric="empty", gate=gate, verdict=Verdict.INVALID, text=text, value=accuracy.empty)
        ruling.add(check, budget)
    if spec.threshold is not None:
        check = _threshold(spec.threshold, accuracy, answers, name, shortened)
        ruling.add(check, budget if check.verdict is Verdict.INVALID else LOCATE)
        gate, reason = check.gate, check.text
        if shortened:
            ruling.notes.append(
                f"Shortened to {accuracy.planned} of {accuracy.total} questions: "
                "this run cannot clear a threshold that was set on the full set."
            )
    if accuracy.questions < accuracy.planned:
        ruling.notes.append(
            f"Stopped early, so the score covers {accuracy.questions} of {accuracy.planned} questions. "
            f"Set `accuracy.{name}.early_stop` to false for the full score."
        )
        if all(check.verdict is Verdict.PASSED for check in ruling.checks):
            text = f"only {accuracy.questions} of {accuracy.planned} questions were answered"
            ruling.add(
                Check(metric="questions", gate=gate, verdict=Verdict.INVALID, text=text), "Run it again."
            )

    if baseline and name not in baseline.accuracy:
        ruling.notes.append(f"The baseline has no task `{name}`; add one with `servegate baseline add`.")
    elif baseline:
        check = _against(ruling, baseline.accuracy[name], accuracy, answers, budget)
        reason = f"{reason.removesuffix(', ungated')}; {check.text}"
        if check.gate == "baseline" or gate == "none":
            gate = check.gate
    check_speculation(ruling, speculation, counters)
    return ruling.close(gate, reason)


def _threshold(
    threshold: float, accuracy: Accuracy, answers: Sequence[Answer], name: str, shortened: bool
) -> Check:
    score, limit = figures(accuracy.score, threshold)
    check = Check(
        metric="score",
        gate="threshold",
        verdict=Verdict.PASSED,
        text="",
        value=accuracy.score,
        limit=threshold,
    )
    if accuracy.score >= threshold - EPSILON:
        check.text = f"score {score} meets the threshold of {limit} on {_extent(accuracy)}"
        if shortened:
            check.gate = "inconclusive"
            check.text += ", but a shortened run cannot clear a threshold set on the full set"
        return check
    check.verdict = Verdict.REGRESSED
    check.text = f"score {score} is below the threshold of {limit} on {_extent(accuracy)}"
    excused = sum(not answer.correct and (answer.truncated or answer.empty) for answer in answers)
    if excused and accuracy.score + excused / accuracy.questions >= threshold - EPSILON:
        check.verdict = Verdict.INVALID
        check.text += f", and those could explain it: raise accuracy.{name}.max_tokens"
    elif shortened:
        check.text += "; the run was shortened, and the threshold was set on the full set"
    return check


def _against(
    ruling: Ruling, task: TaskBaseline, accuracy: Accuracy, answers: Sequence[Answer], budget: str
) -> Check:
    """Adds the baseline's checks, and gives the one on the score."""
    check = Check(metric="score", gate="inconclusive", verdict=Verdict.PASSED, text="", value=accuracy.score)
    differing = differences(task.protocol, accuracy.protocol)
    paired = None if differing else compare_answers(task, answers)
    if paired is None:
        why = f"its protocol differs ({'; '.join(differing)})" if differing else "no question is shared"
        check.text = f"not compared with the baseline: {why}"
        ruling.notes.append(f"Not compared with the baseline: {why}.")
        ruling.add(check)
        return check

    if accuracy.truncated and (cut := compare_truncation(task, answers)).p_value <= ALPHA:
        rise = Check(
            metric="truncated",
            gate="baseline",
            verdict=Verdict.REGRESSED,
            text=f"{cut.after} of {paired.questions} answers were truncated, against {figure(cut.before)} "
            f"in the baseline under the same budget (p = {cut.p_value:.2g})",
            value=cut.after,
            reference=cut.before,
        )
        ruling.add(rise, "The engine now runs on where it used to stop. Look for loops in those answers.")

    ruling.paired = paired
    check.gate, check.text = "baseline", f"against the baseline, {describe(paired)}"
    check.value, check.reference = paired.after, paired.before
    check.limit = passing_edge(paired)
    advice = LOCATE
    if paired.p_value <= ALPHA:
        check.verdict, check.text = Verdict.REGRESSED, f"score fell {check.text}"
        if _empty_answers_explain(task, answers):
            check.verdict, advice = Verdict.INVALID, budget
            check.text += f"; {accuracy.empty} empty answers could explain it"
    elif paired.before * paired.questions < FEWEST_LOSSES - EPSILON:
        check.gate = "inconclusive"
        check.text = f"the baseline has too few right answers on {paired.questions} questions to show a drop"
    elif paired.interval[1] < 0:
        ruling.notes.append(f"A gain over the baseline: {describe(paired)}.")
    if paired.questions < accuracy.questions:
        ruling.notes.append(
            f"The baseline holds only {paired.questions} of these {accuracy.questions} questions."
        )
    ruling.add(check, advice)
    return check


def _empty_answers_explain(task: TaskBaseline, answers: Sequence[Answer]) -> bool:
    """Truncation is no excuse here: the baseline had the same budget."""
    spoken = [answer for answer in answers if answer.truncated or not answer.empty]
    if len(spoken) == len(answers):
        return False
    rest = compare_answers(task, spoken)
    return rest is None or rest.p_value > ALPHA


def _extent(accuracy: Accuracy) -> str:
    text = f"{accuracy.questions} questions"
    if accuracy.questions < accuracy.planned:
        text = f"{accuracy.questions} of {accuracy.planned} questions, stopped early"
    if accuracy.truncated or accuracy.empty:
        text += f" ({accuracy.truncated} truncated, {accuracy.empty} empty)"
    return text


def _budget_advice(spec: AccuracyTask, accuracy: Accuracy, name: str) -> str:
    advice = f"Raise `accuracy.{name}.max_tokens` (now {spec.max_tokens})."
    if accuracy.empty > accuracy.truncated:
        advice += (
            f" Answers that are empty without being truncated point to `accuracy.{name}.stop`, "
            "the chat template or the reasoning parser."
        )
    return advice
