"""A task's baseline, and how answers compare with it, question by question."""

import math
from collections import Counter
from collections.abc import Iterable, Sequence
from pathlib import Path
from statistics import NormalDist, fmean
from typing import Annotated, NamedTuple

from pydantic import Field, StringConstraints

from servegate.gates.accuracy.measurement import Accuracy, Answer, whole_answers
from servegate.gates.baseline import BaselineEntry
from servegate.record.judgement import Flip, Paired
from servegate.record.masking import Masker

ROW = 100
TEXT_BUDGET = 40_000
"""Characters of answers for each task, shared among its questions."""
ENDING = 200
MARKS = {(True, False): ".", (False, False): "x", (True, True): "c", (False, True): "t"}
"""By (correct, truncated)."""
CORRECT, WHOLE, NOT_ASKED = ".c", ".x", "-"

MarkRow = Annotated[str, StringConstraints(pattern=r"^[.xct-]+$")]

ALPHA = 0.01
POWER = 0.8
CONFIDENCE = 0.95
FEWEST_LOSSES = math.ceil(-math.log2(ALPHA))
"""Fewer lost answers than this cannot be significant, even with none gained."""
FLIPS_EACH_WAY = 15
FINEST_STEP = 60
"""Shares of runs are counted in these parts at most, which is exact for any mix of up to six runs."""

_z = NormalDist().inv_cdf


class Pair(NamedTuple):
    """One question: in how many of the baseline's runs it went well, and whether it did now."""

    good: int
    runs: int
    now: bool

    @property
    def loss(self) -> float:
        return self.good / self.runs - self.now


class Truncation(NamedTuple):
    """Truncated answers among the shared questions. `before` is the mean of the baseline's runs."""

    before: float
    after: int
    p_value: float


class TaskBaseline(BaselineEntry):
    """What a baseline keeps of a task: one character for each question of each run."""

    runs: dict[str, list[MarkRow]] = Field(default_factory=dict)
    """By run: one mark for each question, in rows of `ROW`."""
    right: dict[int, str] = Field(default_factory=dict)
    """By question: how a right answer ended."""
    wrong: dict[int, str] = Field(default_factory=dict)

    def take(self, run: str, measured: Accuracy, folder: Path, masker: Masker) -> None:
        self.add(run, masker.record(whole_answers(folder, measured)))

    def redact(self, masker: Masker) -> None:
        self.right, self.wrong = masker.record((self.right, self.wrong))

    def add(self, run: str, answers: Sequence[Answer]) -> None:
        marks = [NOT_ASKED] * (max(answer.index for answer in answers) + 1)
        length = min(ENDING, TEXT_BUDGET // len(answers))
        for answer in answers:
            marks[answer.index] = MARKS[answer.correct, answer.truncated]
            (self.right if answer.correct else self.wrong).setdefault(answer.index, ending(answer, length))
        self.runs[run] = ["".join(marks[start : start + ROW]) for start in range(0, len(marks), ROW)]

    def history(self) -> list[str]:
        """For each question, its marks in the runs."""
        runs = ["".join(rows) for rows in self.runs.values()]
        longest = max(map(len, runs), default=0)
        columns = zip(*(run.ljust(longest, NOT_ASKED) for run in runs), strict=True)
        return list(map("".join, columns))

    def compare(self, answers: Sequence[Answer]) -> Paired | None:
        """None where the two have no question in common."""
        outcomes = list(zip(self._marks(answers), [answer.correct for answer in answers], strict=True))
        tally = _tally(outcomes, CORRECT)
        if not (count := tally.total()):
            return None
        net = math.fsum(pair.loss * times for pair, times in tally.items())
        squares = math.fsum(pair.loss**2 * times for pair, times in tally.items())
        # Agresti and Min's added count keeps the interval from closing when nothing flipped.
        margin = _z((1 + CONFIDENCE) / 2) * math.sqrt(squares + 1 - net**2 / count)
        flipped = {
            outcome: pair.loss
            for outcome in set(outcomes)
            if (pair := _pair(*outcome, CORRECT)).runs and abs(pair.loss) >= 0.5
        }
        moved = [(flipped[each], now) for each, now in zip(outcomes, answers, strict=True) if each in flipped]
        moved.sort(key=lambda flip: (-abs(flip[0]), flip[1].index))
        lost = [now for loss, now in moved if loss > 0]
        gained = [now for loss, now in moved if loss < 0]
        after = sum(times for pair, times in tally.items() if pair.now)
        return Paired(
            questions=count,
            before=(after + net) / count,
            after=after / count,
            drop=net / count,
            interval=(max(-1, (net - margin) / count), min(1, (net + margin) / count)),
            confidence=CONFIDENCE,
            p_value=p_value(tally),
            detectable=min(1, _detectable(max(0, squares - abs(net))) / count),
            lost=len(lost),
            gained=len(gained),
            flips=[self._flip(now) for now in (*lost[:FLIPS_EACH_WAY], *gained[:FLIPS_EACH_WAY])],
        )

    def compare_truncation(self, answers: Sequence[Answer]) -> Truncation:
        whole = [not answer.truncated for answer in answers]
        tally = _tally(zip(self._marks(answers), whole, strict=True), WHOLE)
        before = math.fsum((1 - pair.good / pair.runs) * times for pair, times in tally.items())
        return Truncation(before, sum(times for pair, times in tally.items() if not pair.now), p_value(tally))

    def rests_on_truncated(self, answers: Sequence[Answer]) -> bool:
        """Whether the score falls against the baseline once truncated answers get no credit."""
        earned = [answer.correct and not answer.truncated for answer in answers]
        if not (credited := sum(answer.correct for answer in answers) - sum(earned)):
            return False
        # The baseline loses its own such credit, or a rerun would fail. Not where that is most of the score.
        good = CORRECT if credited > sum(earned) else MARKS[True, False]
        return p_value(_tally(zip(self._marks(answers), earned, strict=True), good)) <= ALPHA

    def usual_score(self, answers: Sequence[Answer]) -> float | None:
        """The baseline's score on these questions, with any that it lacks taken as right."""
        pairs = [_pair(marks, False, CORRECT) for marks in self._marks(answers)]
        return fmean(pair.good / pair.runs if pair.runs else 1 for pair in pairs) if pairs else None

    def _marks(self, answers: Sequence[Answer]) -> list[str]:
        history = dict(enumerate(self.history()))
        return [history.get(answer.index, "") for answer in answers]

    def _flip(self, now: Answer) -> Flip:
        return Flip(
            index=now.index,
            question=_start(now.question, 2 * ENDING),
            target=now.target if len(now.target) <= ENDING else f"...{now.target[-ENDING:]}",
            before=_start((self.wrong if now.correct else self.right).get(now.index, ""), 2 * ENDING),
            after=ending(now),
            lost=not now.correct,
        )


def ending(answer: Answer, length: int = ENDING) -> str:
    """The end of an answer, which is the part that is graded."""
    text = answer.text.strip()
    shown = f"...{text[len(text) - length :]}" if len(text) > length else text or "(empty)"
    if answer.truncated:
        shown += " [truncated]"
    return shown if answer.correct or not text else f"{shown} [read as {answer.extracted[:24]}]"


def p_value(tally: Counter[Pair]) -> float:
    """The one-sided chance of a net loss this large with nothing wrong, which can mean two things.

    Either this run is one more like the baseline's, and any of a question's outcomes could have been its
    own; or it is a different image of equal quality, and each difference could have had the other sign.
    Both exact tests must reject. Against one run, both are McNemar's.
    """
    moving = {pair: times for pair, times in tally.items() if 0 < pair.good + pair.now <= pair.runs}
    rerun = _tail(
        ((1, 1 - (pair.good + pair.now) / (pair.runs + 1), times) for pair, times in moving.items()),
        sum(times for pair, times in moving.items() if not pair.now),
    )
    scale = min(FINEST_STEP, math.lcm(*(pair.runs for pair in moving)))
    steps = [(round(pair.loss * scale), times) for pair, times in moving.items()]
    signs = _tail(
        ((abs(step), 0.5, times) for step, times in steps if step),
        sum(step * times for step, times in steps if step > 0),
    )
    return min(1.0, max(rerun, signs))


def _tail(coins: Iterable[tuple[int, float, int]], observed: int) -> float:
    """The chance that coins, given as (worth, chance of heads, how many), sum to at least `observed`."""
    if observed == 0:
        return 1.0
    import numpy as np

    chances = np.ones(1)
    for worth, heads, times in coins:
        for _ in range(times):
            grown = np.zeros(len(chances) + worth)
            grown[:-worth] = chances * (1 - heads)
            grown[worth:] += chances * heads
            chances = grown
    return float(chances[observed:].sum())


def _detectable(noise: float) -> float:
    """The losses m that are caught with `POWER`: m = z(alpha) sqrt(noise + m) + z(power) sqrt(noise)."""
    strict, slack = _z(1 - ALPHA), _z(POWER) * math.sqrt(noise)
    root = (strict + math.sqrt(strict**2 + 4 * (noise + slack))) / 2
    # The added answer allows for the exact test's steps.
    return max(FEWEST_LOSSES, root**2 - noise + 1)


def _pair(marks: str, now: bool, good: str) -> Pair:
    return Pair(sum(map(marks.count, good)), len(marks) - marks.count(NOT_ASKED), now)


def _tally(outcomes: Iterable[tuple[str, bool]], good: str) -> Counter[Pair]:
    """Of the questions that the baseline holds. `good` lists the marks that count as going well."""
    tally: Counter[Pair] = Counter()
    for outcome, times in Counter(outcomes).items():
        if (pair := _pair(*outcome, good)).runs:
            tally[pair] += times
    return tally


def _start(text: str, length: int) -> str:
    return text if len(text) <= length else f"{text[:length]}..."


def passing_edge(paired: Paired) -> float:
    """About the lowest score that passes with this many flips. For charts: `p_value` decides."""
    error = (paired.interval[1] - paired.interval[0]) / (2 * _z((1 + CONFIDENCE) / 2))
    return max(0, paired.before - max(_z(1 - ALPHA) * error, (FEWEST_LOSSES - 1) / paired.questions))


def describe(paired: Paired) -> str:
    """One line, in points of the score."""
    low, high = paired.interval
    return (
        f"{paired.before:.4f} -> {paired.after:.4f} on {paired.questions} shared questions: "
        f"{0 - 100 * paired.drop:+.2f} points ({paired.confidence:.0%} interval {-100 * high:+.2f} to "
        f"{-100 * low:+.2f}), {paired.lost} lost and {paired.gained} gained, p = {paired.p_value:.2g}; "
        f"smallest detectable drop: {100 * paired.detectable:.2f} points"
    )
