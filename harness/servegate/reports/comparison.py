"""The text of `servegate compare`."""

from collections.abc import Iterator

from servegate.analysis.comparison import Comparison, Contrast
from servegate.analysis.config_diff import COMPONENT, unknown
from servegate.gates.accuracy.paired import ALPHA, CONFIDENCE, describe
from servegate.gates.judgement import figure
from servegate.gates.workloads.band import SMALLEST_DROP, higher_is_better
from servegate.gates.workloads.comparison import MetricDelta
from servegate.record.judgement import Paired
from servegate.text import escaped, inert

FLIPS_EACH_WAY = 5
ONE_RUN = (
    "With one run a side, a perf interval covers only the scatter among that run's requests. It leaves out\n"
    "how one run differs from the next, which is often more: repeat both, then give --attempts."
)


def render(comparison: Comparison) -> str:
    lines = list(map(escaped, _setup(comparison)))
    for contrast in comparison.contrasts:
        lines += ["", *map(escaped, _contrast(contrast))]
    if any(contrast.shifts and contrast.runs == (1, 1) for contrast in comparison.contrasts):
        lines += ["", ONE_RUN]
    return inert("\n".join(lines))


def _setup(comparison: Comparison) -> Iterator[str]:
    for name, (folder, result) in (("A", comparison.before), ("B", comparison.after)):
        details = (f"{result.started:%Y-%m-%d %H:%M}", result.used.host, result.used.image)
        yield f"{name}: {result.cell} in {folder} ({', '.join(filter(None, details))})"
    yield ""
    old, new = unknown(comparison.before.result), unknown(comparison.after.result)
    for name, side, own, other in (("A", comparison.before, old, new), ("B", comparison.after, new, old)):
        if kinds := ", ".join(kind for kind in own if kind != COMPONENT):
            why = "ran on a server that was already up" if side.result.used.url else "started no server"
            yield f"{name} {why}, so these are unknown and may differ: {kinds}."
        elif own and not other:
            yield f"{name} was not rehearsed, so the versions of its packages are unknown."
    if not comparison.moves:
        whole = {*old, *new} <= {COMPONENT}
        yield f"No difference in {'image, argv, env, revision or hardware' if whole else 'what is known'}."
        return
    yield "What differs, A -> B:"
    for kind, name, before, after in comparison.moves:
        yield f"  {f'{kind} {name}'.strip()}: {_value(before)} -> {_value(after)}"
    moved = [move.kind for move in comparison.moves]
    if "image" in moved:
        # Its packages only say what is new in it.
        moved = [kind for kind in moved if kind != COMPONENT]
    if len(moved) > 1:
        kinds = ", ".join(dict.fromkeys(moved))
        yield f"Warning: more than one thing moved ({kinds}), so a change below cannot be put down to one."


def _value(value: str | None) -> str:
    return "unset" if value is None else value or '""'


def _contrast(contrast: Contrast) -> Iterator[str]:
    if contrast.refusal:
        yield f"{contrast.test}: not compared: {contrast.refusal}"
    elif paired := contrast.paired:
        worse, better = paired.p_value <= ALPHA, paired.interval[1] < 0
        yield f"{contrast.test}: {'B is worse' if worse else 'B is better' if better else 'no clear change'}"
        yield f"  {describe(paired)}"
        if (cut := contrast.truncation) and (cut.before or cut.after):
            rise = ", a significant rise" if cut.p_value <= ALPHA else ""
            yield f"  truncated: {cut.before:.0f} -> {cut.after}{rise}"
        yield from _flips(paired)
    else:
        runs = "" if contrast.runs == (1, 1) else " ({} against {} runs)".format(*contrast.runs)
        yield f"{contrast.test}{runs}:"
        yield f"  {'':<16}{'A':>10}{'B':>10}{'change':>9}  {CONFIDENCE:.0%} interval"
        yield from map(_shift, contrast.shifts)
    for note in contrast.notes:
        yield f"  note: {note}"


def _flips(paired: Paired) -> Iterator[str]:
    for word, count in (("lost", paired.lost), ("gained", paired.gained)):
        flips = [flip for flip in paired.flips if flip.lost == (word == "lost")][:FLIPS_EACH_WAY]
        for flip in flips:
            yield f"  {word}, question {flip.index}: {flip.question}"
            yield f"    expected: {flip.target}"
            yield f"    A: {flip.before}"
            yield f"    B: {flip.after}"
        if count > len(flips):
            yield f"  and {count - len(flips)} more {word}"


def _shift(shift: MetricDelta) -> str:
    row = f"  {shift.metric:<16}{figure(shift.before):>10}{figure(shift.after):>10}{shift.change:>+9.1%}  "
    if shift.interval is None:
        return f"{row}none: too few per-request rows"
    low, high = shift.interval
    row += f"{low:+.1%} to {high:+.1%}"
    if low <= 0 <= high or abs(shift.change) < SMALLEST_DROP:
        return row
    return f"{row}  {'better' if (low > 0) == higher_is_better(shift.metric) else 'worse'}"
