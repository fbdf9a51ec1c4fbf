"""Which questions two sides answered differently, for `servegate compare`."""

from collections.abc import Iterator

from servegate.gates.accuracy.baseline import ALPHA, TaskBaseline, describe, ending
from servegate.gates.accuracy.measurement import Accuracy, whole_answers
from servegate.gates.base import Runs
from servegate.gates.baseline import differences

_FLIPS_COMPARED = 5


def compare_tasks(test: str, before: Runs[Accuracy], after: Runs[Accuracy]) -> Iterator[str]:
    old = before.measurements[0]
    if differing := differences(old.protocol, after.measurements[0].protocol):
        yield f"{test}: not compared: they were measured with other settings ({'; '.join(differing)})"
        return
    task = TaskBaseline(protocol=old.protocol)
    if earlier := whole_answers(before.folder, old):
        task.add("A", earlier)
    # A baseline keeps less of each answer than a result does.
    task.right = task.wrong = {answer.index: ending(answer) for answer in earlier}
    yield from compare_with_baseline(test, task, after)


def compare_with_baseline(test: str, stored: TaskBaseline, after: Runs[Accuracy]) -> Iterator[str]:
    answers = whole_answers(after.folder, after.measurements[0])
    if (paired := stored.compare(answers)) is None:
        yield f"{test}: not compared: no question is shared"
        return
    worse, better = paired.p_value <= ALPHA, paired.interval[1] < 0
    yield f"{test}: {'B is worse' if worse else 'B is better' if better else 'no clear change'}"
    yield f"  {describe(paired)}"
    if (cut := stored.compare_truncation(answers)).before or cut.after:
        yield f"  truncated: {cut.before:.0f} -> {cut.after}{', a significant rise' * (cut.p_value <= ALPHA)}"
    for word, count in (("lost", paired.lost), ("gained", paired.gained)):
        flips = [flip for flip in paired.flips if flip.lost == (word == "lost")][:_FLIPS_COMPARED]
        for flip in flips:
            yield f"  {word}, question {flip.index}: {flip.question}"
            yield from (f"    expected: {flip.target}", f"    A: {flip.before}", f"    B: {flip.after}")
        if count > len(flips):
            yield f"  and {count - len(flips)} more {word}"
