"""What CI shows: a summary for someone on a phone (counts, failures, each gate's table), and annotations."""

import re
import shlex
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from servegate import registry
from servegate.record.verdict import Verdict
from servegate.reports import causes, phrases, status
from servegate.reports.causes import BadNode, Cause
from servegate.reports.rows import Row, complete
from servegate.text import counted, inert, listed, markdown

GITHUB_LIMIT = 1024 * 1024
"""GitHub drops a step's whole summary above this many bytes."""
LIMIT = 1_000_000
_FOR_THE_CUT = 400
"""Bytes kept for saying what was left out."""
_FOLD_ABOVE = 40
"""Lines of one section or, where failures must keep the screen, of all together."""
_MOST_STEPS = 3

_MESSAGE = str.maketrans({"%": "%25", "\r": "%0D", "\n": "%0A"})
_PROPERTY = _MESSAGE | str.maketrans({":": "%3A", ",": "%2C"})


@dataclass
class _Section:
    """A list or a table of the summary, which may be cut to fit."""

    title: str
    noun: str
    lines: list[str]
    columns: Sequence[str] = ()

    def text(self, lines: Sequence[str], fold_above: int) -> str:
        head = [_cells(self.columns), _cells(["---"] * len(self.columns))] if self.columns else []
        body = "\n".join([*head, *lines])
        if len(self.lines) <= fold_above:
            return f"### {self.title}\n\n{body}\n\n"
        title = f"{self.title}: {counted(len(lines), self.noun)}"
        return f"<details><summary>{title}</summary>\n\n{body}\n\n</details>\n\n"


def summary(
    rows: Sequence[Row], *, planned: Sequence[str] = (), bad_nodes: Sequence[BadNode] = (), limit: int = LIMIT
) -> str:
    """At most `limit` bytes, which go first to a line for each cause, then to details, then to tables."""
    rows = complete(rows, planned)
    failures = causes.causes(rows)
    sign = "❌" if status.exit_status(rows) else "✅"
    tally = status.tally(row.verdict for row in rows) or "No test has a result."
    tally += f". Against earlier runs: {marks}." if (marks := causes.tally(rows)) else ""
    headline = status.headline(rows) + causes.news(rows) + status.unjudged(rows)
    text = f"## {sign} servegate: {headline}\n\n{tally}\n\n"
    text += "### Failures\n\n" if failures else ""
    findings = _findings(rows, bad_nodes)
    room = limit - _size(text) - _size(findings) - _FOR_THE_CUT
    blocks = _fitting(map(_cause, failures), room)
    room -= sum(map(_size, blocks))
    details = _fitting(map(_details, failures[: len(blocks)]), room)
    room -= sum(map(_size, details))
    text += "".join(block + "".join(details[at : at + 1]) for at, block in enumerate(blocks)) + findings
    cut = [(len(failures) - len(blocks), "failure"), (len(blocks) - len(details), "failure detail")]
    sections = list(_sections(rows, failures))
    crowded = failures and sum(len(section.lines) for section in sections) > _FOLD_ABOVE
    for section in sections:
        fold_above = 0 if crowded else _FOLD_ABOVE
        lines = _fitting(section.lines, room - _size(section.text([], fold_above)) - 10)
        cut.append((len(section.lines) - len(lines), section.noun))
        if lines:
            text += (part := section.text(lines, fold_above))
            room -= _size(part)
    if left_out := ", ".join(counted(count, noun) for count, noun in cut if count):
        text += f"**Cut to fit:** {left_out}. `servegate report --format html` shows everything.\n"
    return (text.rstrip() + "\n").encode()[: max(limit, 0)].decode(errors="ignore")


def append_summary(path: Path, rows: Sequence[Row], *, planned: Sequence[str] = ()) -> None:
    """Add to what earlier commands of the step wrote, within what they left of GitHub's limit."""
    with path.open("ab") as file:
        used = path.stat().st_size
        if text := summary(rows, planned=planned, limit=min(LIMIT, GITHUB_LIMIT - used - 2)):
            file.write((f"\n\n{text}" if used else text).encode())


def _cause(cause: Cause) -> str:
    row = cause.first
    what = f"**{row.verdict}**{_after_colon(row['cause'])}"
    hit = list(cause.hit())
    if len(cause.cells) == 1:
        mark = f"{_mark(hit[0][0])}: " if hit[0][0] else ""
        return f"❌ {mark}{_name(row.cell, status.names_of(cause.rows))}: {what}\n\n"
    lines = (
        f"- {_mark(label) or 'Cells'}: {', '.join(markdown(cell, 100) for cell in cells)}\n"
        for label, cells in hit
    )
    return f"❌ {counted(len(cause.cells), 'cell')}: {what}\n\n{''.join(lines)}"


def _mark(label: str) -> str:
    mark, _, since = label.partition(" ")
    return f"**{markdown(mark)}** {markdown(since)}".rstrip() if label else ""


def _after_colon(cause: str) -> str:
    return f": {markdown(cause, 300)}" if cause else ""


def _details(cause: Cause) -> str:
    """Of the first cell. Those of a failure that is not new have been read before, and are folded."""
    row = cause.first
    several = len(cause.cells) > 1
    fields = {
        "Fault": markdown(phrases.whose(row), 200),
        "Shown for": markdown(", ".join(filter(None, (f"{row.cell} {row.test}", phrases.place(row)))))
        * several,
        "Evidence": f"<code>{markdown(row['evidence'], 400)}</code>" if row["evidence"] else "",
        "Advice": markdown(row["advice"], 400, code=True),
        "Ran on": "" if several else markdown(phrases.place(row), 200),
        "Artifacts": "" if several else markdown(row["artifacts"], 200),
        **{label: markdown(text, 1500) for label, text in cause.remarks()},
    }
    text = "".join(f"- {label}: {value}\n" for label, value in fields.items() if value) + "\n"
    text += _fenced("\n".join(filter(None, (_repro(row), row["bisect"]))))
    if row["history"] in ("known", "flaky"):
        return "\n" * several + f"<details><summary>Details</summary>\n\n{text}</details>\n\n"
    return text


def _repro(row: Row) -> str:
    """Results that were downloaded are no longer in the folder that their command names."""
    found = re.fullmatch(r"(servegate repro )(?:'[^']*'|\S+)( --test=.*| '--test=.*|)", row["repro"])
    if not (found and row["artifacts"]):
        return row["repro"]
    here = f"{found[1]}{shlex.quote(row['artifacts'])}{found[2]}"
    return here if here == row["repro"] else f"{here}  # where it ran: {row['repro']}"


def _fenced(code: str) -> str:
    fence = "`" * max(3, 1 + max(map(len, re.findall("`+", code)), default=0))
    return f"{fence}\n{inert(code)}\n{fence}\n\n" if code else ""


def _findings(rows: Sequence[Row], bad_nodes: Sequence[BadNode]) -> str:
    """What else the history shows, in a few lines. The tables have the rest."""
    lines = [
        f"- {label}: {markdown(listed(tests, status.MOST_NAMES), 1000)}"
        for label, tests in causes.green_marks(rows)
    ]
    for row in (stepped := causes.stepped(rows))[:_MOST_STEPS]:
        lines.append(f"- Lasting step in {_name(row.cell, row.test)}, {markdown(causes.main_step(row))}")
    if more := stepped[_MOST_STEPS:]:
        lines.append(f"- Lasting steps in {counted(len(more), 'more test')}")
    lines += [f"- Node {markdown(str(node), 1000)}" for node in bad_nodes]
    text = "### From the history\n\n" + "\n".join(lines) + "\n\n" if lines else ""
    if bad_nodes:
        text += "To keep jobs off it, add to `[slurm]` in `servegate.toml`, or take its runner offline:\n\n"
        text += _fenced(causes.exclusion(bad_nodes))
    return text


def _sections(rows: list[Row], failures: Sequence[Cause]) -> Iterator[_Section]:
    shared = [group for cause in failures if cause.cells[1:] for group in status.incidents(cause.rows)]
    yield _Section(
        "Failed cells", "failure", list(map(_failed_cell, shared)), ("Test", "Verdict", "Ran on", "Next")
    )
    steps = [_steps_row(row) for row in causes.stepped(rows)]
    yield _Section("Lasting steps", "test", steps, ("Test", "Step", "Changed at the latest"))
    rates = [f"- {_name(cell, test)}: {rate}" for (cell, test), rate in status.failure_rates(rows).items()]
    yield _Section("Repeated tests", "failure rate", rates)
    rows = sorted(rows, key=causes.urgency)
    for shown in {id(gate.summary): gate.summary for gate in registry.gates().values()}.values():
        lines = [_table_row(row, shown.columns.values()) for row in rows if phrases.summary_of(row) is shown]
        yield _Section(shown.title, shown.noun, lines, ("Test", *shown.columns, "Gate", "Verdict"))
    green = [row for row in rows if not row.red]
    rest = [row for row in green if not (row.verdict is Verdict.PASSED and phrases.summary_of(row))]
    yield _Section("Other tests", "other test", [_other(group) for group in status.incidents(rest)])
    yield _Section("Notes", "note", list(_notes(rows)))


def _failed_cell(group: list[Row]) -> str:
    row = group[0]
    steps = [f"<code>{markdown(command, 2000)}</code>" for command in (_repro(row), row["bisect"]) if command]
    steps += [f"changed: {markdown(causes.changed(row.items('changed')), 1500)}"] if row["changed"] else []
    place = markdown(phrases.place(row, role=True), 200)
    return _cells([_name(row.cell, status.names_of(group)), _verdict(row), place, "<br>".join(steps)])


def _steps_row(row: Row) -> str:
    changed = markdown(causes.changed(row.items("step_changed")), 1500)
    return _cells([_name(row.cell, row.test), "<br>".join(map(markdown, row.items("steps"))), changed])


def _other(group: list[Row]) -> str:
    row = group[0]
    return f"- {_name(row.cell, status.names_of(group))}: {row.verdict}{_after_colon(row['cause'])}"


def _table_row(row: Row, templates: Iterable[str]) -> str:
    figures = [phrases.filled(template, row, markdown) for template in templates]
    gate = "<br>".join([*(map(markdown, phrases.gates(row) or ["none"])), *phrases.details(row)])
    marks = "".join(f"<br>*{markdown(mark, 40)}*" for mark in row.items("marks"))
    return _cells([_name(row.cell, row.test), *figures, gate, _verdict(row) + marks])


def _verdict(row: Row) -> str:
    verdict = f"❌ **{row.verdict}**" if row.red else row.verdict.value
    return f"{verdict}, {markdown(phrases.history(row))}" if row["history"] else verdict


def _notes(rows: list[Row]) -> Iterator[str]:
    for text, cells in phrases.shared_remarks(rows).items():
        yield f"- **{markdown(listed(cells, status.MOST_NAMES))}**: {markdown(text, code=True)}"
    for cell, own in status.by_cell(rows).items():
        for text in dict.fromkeys(text for row in own for text in phrases.own_remarks(row)):
            tests = status.names_of([row for row in own if text in phrases.own_remarks(row)])
            yield f"- {_name(cell, tests)}: {markdown(text, code=True)}"


def _name(cell: str, test: str) -> str:
    return f"**{markdown(cell, 100)}** {markdown(test, 150)}".rstrip()


def _cells(texts: Iterable[str]) -> str:
    return f"| {' | '.join(texts)} |"


def _fitting(texts: Iterable[str], room: int) -> list[str]:
    kept = []
    for text in texts:
        room -= _size(text)
        if room < 0:
            break
        kept.append(text)
    return kept


def _size(text: str) -> int:
    """With the line end that may follow it."""
    return len(text.encode()) + 1


def annotations(rows: Sequence[Row]) -> list[str]:
    """GitHub Actions annotations: one for each cause, not each test, as it shows only ten a step."""
    commands = []
    for cause in causes.causes(complete(rows)):
        row, several = cause.first, len(cause.cells) > 1
        who = (
            counted(len(cause.cells), "cell")
            if several
            else f"{row.cell} {status.names_of(cause.rows)}".strip()
        )
        title = inert(f"{who}: {', '.join(filter(None, (row.verdict, phrases.history(row))))}")
        cells, place = listed(cause.cells, 50) * several, phrases.place(row, role=True)
        lines = (
            row["cause"] or row.verdict,
            cells,
            row["evidence"],
            row["advice"],
            place,
            row["repro"],
            row["bisect"],
        )
        message = inert("\n".join(filter(None, lines)))
        commands.append(f"::error title={title.translate(_PROPERTY)}::{message.translate(_MESSAGE)}")
    return commands
