"""Judges an evaluation against its threshold and its baseline."""

from collections.abc import Sequence

from servegate.catalog.cell import Speculation
from servegate.gates.accuracy.baseline import ALPHA, FEWEST_LOSSES, TaskBaseline, describe, passing_edge
from servegate.gates.accuracy.measurement import Accuracy, Answer
from servegate.gates.accuracy.spec import AccuracyTask
from servegate.gates.accuracy.symptoms import BROKEN, DEGENERATE, NOT_THE_ENGINES, AnswerReview, Symptom
from servegate.gates.accuracy.threshold import Threshold, at_most
from servegate.gates.baseline import Baseline, differences
from servegate.gates.judgement import (
    BASELINE_ADVICE,
    EPSILON,
    LIMIT_ADVICE,
    JudgementBuilder,
    figure,
    figures,
)
from servegate.record.activity import Counters
from servegate.record.judgement import Check, GateBasis, Judgement
from servegate.record.verdict import Verdict

FEWEST_LOOPS = 10
"""A small healthy model can loop on each of a handful of questions."""
FEWEST_OVERRUNS = 3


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
    stops_by_token: bool = False,
    output: bool = True,
) -> Judgement:
    """`shortened`: the threshold was set for a higher limit.

    `stops_by_token`: the engine may run past a stop string and still be healthy.
    `output`: answers that loop or run past a stop string can fail it, whatever the score.
    """
    builder, review = JudgementBuilder(), AnswerReview(spec, accuracy, answers, name)
    shortened = shortened and accuracy.planned < accuracy.total
    task = baseline.entries("accuracy").get(name) if baseline else None
    gate: GateBasis = "none"
    reason = f"score {_score(figure(accuracy.score))} on {_extent(accuracy)}, ungated"
    below = False

    ignores_stops = output and _check_stops(builder, review, stops_by_token)
    if accuracy.empty >= accuracy.questions:
        gate = "none" if spec.threshold is None else "threshold"
        _all_empty(builder, review, gate)
    if spec.threshold is not None:
        comparable = shortened and task and not differences(task.protocol, accuracy.protocol)
        usual = task.usual_score(answers) if task and comparable else None
        check = _check_threshold(builder, review, Threshold(spec.threshold, shortened, usual))
        gate, reason = check.gate, check.text
        below = accuracy.score < spec.threshold - EPSILON
        if shortened:
            builder.notes.append(
                f"Shortened to {accuracy.planned} of {accuracy.total} questions: this run cannot clear a "
                "threshold that was set for more, and misses it only by more than chance explains."
            )
    if accuracy.questions < accuracy.planned:
        builder.notes.append(
            f"Stopped early, so the score covers {accuracy.questions} of {accuracy.planned} questions. "
            f"Set `accuracy.{name}.early_stop` to false for the full score."
        )
        if all(check.verdict is Verdict.PASSED for check in builder.checks):
            text = f"only {accuracy.questions} of {accuracy.planned} questions were answered"
            check = Check(metric="questions", gate=gate, verdict=Verdict.INVALID, text=text)
            builder.add(check, "Run it again.")

    if baseline and not task:
        builder.notes.append(f"The baseline has no task `{name}`; add one with `servegate baseline add`.")
    elif task:
        check = _check_baseline(builder, review, task)
        reason = f"{reason.removesuffix(', ungated')}; {check.text}"
        if (check.gate == "baseline" and not below) or gate == "none":
            gate = check.gate
    if gate != "baseline" and spec.threshold is None and (cut := review.having([Symptom.CUT], correct=True)):
        builder.notes.append(
            f"The score gives credit for {len(cut)} of {len(answers)} answers that were cut off."
        )
    held = gate == "baseline" or (bool(spec.threshold) and not below)
    _check_degeneracy(builder, review, held or not output)
    _check_acceptance(builder, speculation, counters)

    judgement = builder.close(gate, reason)
    judgement.shortened = shortened
    if ignores_stops:
        judgement.samples = review.overrun_samples()
    elif judgement.verdict.red:
        first = NOT_THE_ENGINES if judgement.verdict is Verdict.INVALID else DEGENERATE
        judgement.samples = review.samples(first)
    return judgement


def _check_stops(builder: JudgementBuilder, review: AnswerReview, stops_by_token: bool) -> bool:
    """Whether the answers prove the engine to ignore stop strings."""
    if not (overran := len(review.overran)):
        return False
    text = f"{overran} of {len(review.answers)} answers went on past a stop string"
    if stops_by_token or overran < min(FEWEST_OVERRUNS, len(review.answers)):
        why = ", as they may where stop strings are matched by token" * stops_by_token
        builder.notes.append(f"{text}{why}. They were cut there before grading.")
        return False
    text = f"the engine ignored the stop strings: {text}"
    builder.add(
        Check(metric="past_stop", gate="none", verdict=Verdict.REGRESSED, text=text, value=overran),
        "They were cut there before grading, but other clients get all of it. "
        "In answers.jsonl, `past_stop` holds what was cut.",
    )
    return True


def _all_empty(builder: JudgementBuilder, review: AnswerReview, gate: GateBasis) -> None:
    count = len(review.answers)
    text = f"all {count} answers are empty" if count else "nothing was answered"
    check = Check(metric="empty", gate=gate, verdict=Verdict.INVALID, text=text, value=count)
    if 2 * len(review.having(DEGENERATE)) > count:
        check.verdict, check.text = Verdict.REGRESSED, f"{text}: {review.describe(DEGENERATE)}"
    builder.add(check, BROKEN if check.verdict is Verdict.REGRESSED else review.remedy(NOT_THE_ENGINES))


def _check_degeneracy(builder: JudgementBuilder, review: AnswerReview, held: bool) -> None:
    """`held`: a gate was met, so the model is known to be as good as it should be."""
    count, broken = len(review.answers), len(review.having(DEGENERATE))
    if not broken or any(check.verdict is Verdict.REGRESSED for check in builder.checks):
        return
    most = broken >= FEWEST_LOOPS and at_most(count - broken, count, 0.5) <= ALPHA
    every = count > 1 and len(review.having((Symptom.RUN, Symptom.BLANK))) == count
    text = review.describe(DEGENERATE)
    if (most or every) and not held:
        check = Check(metric="degenerate", gate="none", verdict=Verdict.REGRESSED, text=text, value=broken)
        builder.add(check, BROKEN)
    else:
        builder.notes.append(f"{text}.")


def _check_threshold(builder: JudgementBuilder, review: AnswerReview, threshold: Threshold) -> Check:
    accuracy = review.accuracy
    score, limit = figures(accuracy.score, threshold.score)
    count, right = accuracy.questions, round(accuracy.score * accuracy.questions)
    met = threshold.met(right, count)
    side = "meets" if met else "is below"
    text = f"score {_score(score)} {side} the threshold of {limit} on {_extent(accuracy)}"
    check = Check(metric="score", gate="threshold", verdict=Verdict.PASSED, text=text)
    check.value, check.limit = accuracy.score, threshold.score
    cut = len(review.having([Symptom.CUT], correct=True))
    looped = len(review.having(DEGENERATE, correct=True))
    excused = len(review.having(NOT_THE_ENGINES, correct=False))
    advice = ""
    if not threshold.missed(right - cut - looped, count):
        if threshold.shortened:
            check.gate = "inconclusive"
            check.text += (
                ", but a shortened run cannot clear a threshold set for more questions"
                if met
                else ", but the run was shortened, and the choice of questions can explain that"
            )
    elif threshold.missed(right - looped + excused, count):
        check.verdict = Verdict.REGRESSED
        advice = review.blame(threshold.score * count - right + looped, LIMIT_ADVICE)
        if threshold.shortened and not met:
            check.text += ", by more than chance explains in a shortened run"
        if broken := review.describe(DEGENERATE):
            check.text += f", but only with credit for broken output: {broken}" if met else f": {broken}"
    elif threshold.missed(right, count):
        check.verdict, advice = Verdict.INVALID, review.remedy(NOT_THE_ENGINES, correct=False)
        check.text += f"; {review.describe(NOT_THE_ENGINES, correct=False)}, which could explain it"
        if review.having([Symptom.CUT], correct=False):
            check.text += f": raise {review.setting}.max_tokens"
    else:
        check.verdict, advice = Verdict.INVALID, review.remedy(NOT_THE_ENGINES)
        check.text += (
            f", {'but' if met else 'and'} it rests on {cut + looped} answers that were cut off; "
            f"without credit for them it is {(right - cut - looped) / count:.4f}"
        )
    builder.add(check, advice)
    return check


def _check_baseline(builder: JudgementBuilder, review: AnswerReview, task: TaskBaseline) -> Check:
    """Adds the baseline's checks, and gives the one on the score."""
    accuracy, answers = review.accuracy, review.answers
    check = Check(metric="score", gate="inconclusive", verdict=Verdict.PASSED, text="", value=accuracy.score)
    if differing := differences(task.protocol, accuracy.protocol):
        check.text = builder.not_compared(differing)
        builder.add(check)
        return check
    if (paired := task.compare(answers)) is None:
        check.text = "not compared with the baseline: no question is shared"
        builder.notes.append(f"{check.text.capitalize()}.")
        builder.add(check)
        return check

    broken = review.describe(DEGENERATE)
    if accuracy.truncated and (cut := task.compare_truncation(answers)).p_value <= ALPHA:
        rise = Check(
            metric="truncated",
            gate="baseline",
            verdict=Verdict.REGRESSED,
            text=f"{cut.after} of {paired.questions} answers were truncated, against {figure(cut.before)} "
            f"in the baseline at equal max_tokens (p = {cut.p_value:.2g}){f': {broken}' if broken else ''}",
            value=cut.after,
            reference=cut.before,
        )
        builder.add(rise, "Answers that used to end now go on until max_tokens. Read how they end.")

    builder.paired = paired
    check.gate, check.text = "baseline", f"against the baseline, {describe(paired)}"
    check.value, check.reference, check.limit = paired.after, paired.before, passing_edge(paired)
    advice = ""
    if paired.p_value <= ALPHA:
        check.verdict, check.text = Verdict.REGRESSED, f"score fell {check.text}"
        advice = review.blame(paired.drop * paired.questions, BASELINE_ADVICE)
        # Truncation and a stop string are no excuse here: the baseline had the same.
        excuses = (Symptom.EMPTY, Symptom.MISREAD)
        if _explain_drop(task, answers, review.having(excuses)):
            check.verdict, advice = Verdict.INVALID, review.remedy(excuses)
            check.text += f"; {review.describe(excuses)}, which could explain it"
        elif broken:
            check.text += f"; {broken}"
    elif accuracy.truncated and task.rests_on_truncated(answers):
        check.verdict, advice = Verdict.INVALID, review.remedy([Symptom.CUT])
        check.text = f"the score rests on answers that were cut off, and falls without them; {check.text}"
        if len(review.having(DEGENERATE, correct=True)) > len(review.having([Symptom.CUT], correct=True)):
            check.verdict, check.text, advice = Verdict.REGRESSED, f"{broken}: {check.text}", BROKEN
    elif paired.before * paired.questions < FEWEST_LOSSES - EPSILON:
        check.gate = "inconclusive"
        check.text = f"the baseline has too few right answers on {paired.questions} questions to show a drop"
    elif paired.interval[1] < 0:
        builder.notes.append(f"A gain over the baseline: {describe(paired)}.")
    if paired.questions < accuracy.questions:
        builder.notes.append(
            f"The baseline holds only {paired.questions} of these {accuracy.questions} questions."
        )
    builder.add(check, advice)
    return check


def _explain_drop(task: TaskBaseline, answers: Sequence[Answer], excused: Sequence[Answer]) -> bool:
    if not (left_out := {answer.index for answer in excused}):
        return False
    rest = task.compare([answer for answer in answers if answer.index not in left_out])
    return rest is None or rest.p_value > ALPHA


def _score(shown: str) -> str:
    """A bare 0 or 1 looks like an index."""
    return f"{shown}.0000" if shown.isdecimal() else shown


def _extent(accuracy: Accuracy) -> str:
    text = f"{accuracy.questions} questions"
    if accuracy.questions < accuracy.planned:
        text = f"{accuracy.questions} of {accuracy.planned} questions, stopped early"
    if accuracy.truncated or accuracy.empty:
        text += f" ({accuracy.truncated} truncated, {accuracy.empty} empty)"
    return text


def _check_acceptance(builder: JudgementBuilder, speculation: Speculation | None, counters: Counters) -> None:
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
        builder.add(check, advice)
