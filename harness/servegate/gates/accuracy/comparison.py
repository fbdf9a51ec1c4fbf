"""Two runs of an accuracy task side by side, for `servegate compare`."""

from collections.abc import Iterator

from servegate.gates.accuracy.baseline import TaskBaseline, ending
from servegate.gates.accuracy.measurement import Accuracy, whole_answers
from servegate.gates.accuracy.paired import ALPHA, compare_answers, compare_truncation, describe
from servegate.gates.base import Runs
from servegate.gates.baseline import differences

_FLIPS_EACH_WAY = 5


def compare_tasks(test: str, before: Runs[Accuracy], after: Runs[Accuracy]) -> Iterator[str]:
    old, new = before.measurements[0], after.measurements[0]
    if differing := differences(old.protocol, new.protocol):
        yield f"{test}: not compared: the protocols differ ({'; '.join(differing)})"
        return
    earlier, answers = whole_answers(before.folder, old), whole_answers(after.folder, new)
    task = TaskBaseline(protocol=old.protocol)
    if earlier:
        task.add("A", earlier)
    # A baseline keeps less of each answer than a result does.
    task.right = task.wrong = {answer.index: ending(answer) for answer in earlier}
    if (paired := compare_answers(task, answers)) is None:
        yield f"{test}: not compared: no question is shared"
        return
    worse, better = paired.p_value <= ALPHA, paired.interval[1] < 0
    yield f"{test}: {'B is worse' if worse else 'B is better' if better else 'no clear change'}"
    yield f"  {describe(paired)}"
    if (cut := compare_truncation(task, answers)).before or cut.after:
        yield f"  truncated: {cut.before:.0f} -> {cut.after}{', a significant rise' * (cut.p_value <= ALPHA)}"
    for word, count in (("lost", paired.lost), ("gained", paired.gained)):
        flips = [flip for flip in paired.flips if flip.lost == (word == "lost")][:_FLIPS_EACH_WAY]
        for flip in flips:
            yield f"  {word}, question {flip.index}: {flip.question}"
            yield from (f"    expected: {flip.target}", f"    A: {flip.before}", f"    B: {flip.after}")
        if count > len(flips):
            yield f"  and {count - len(flips)} more {word}"
