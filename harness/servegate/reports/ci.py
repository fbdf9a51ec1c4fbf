"""What CI shows: a summary for someone on a phone (counts, failures, each gate's table), and annotations."""

import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from servegate import registry
from servegate.record.verdict import Verdict
from servegate.reports import phrases, status
from servegate.reports.rows import Row, complete
from servegate.text import counted, inert, markdown

GITHUB_LIMIT = 1024 * 1024
"""GitHub drops a step's whole summary above this many bytes."""
LIMIT = 1_000_000
_FOR_THE_CUT = 400
"""Bytes kept for saying what was left out."""
_FOLD_ABOVE = 40

_MESSAGE = str.maketrans({"%": "%25", "\r": "%0D", "\n": "%0A"})
_PROPERTY = _MESSAGE | str.maketrans({":": "%3A", ",": "%2C"})


@dataclass
class _Section:
    """A list or a table of the summary, which may be cut to fit."""

    title: str
    noun: str
    lines: list[str]
    columns: Sequence[str] = ()

    def text(self, lines: Sequence[str]) -> str:
        head = [_cells(self.columns), _cells(["---"] * len(self.columns))] if self.columns else []
        body = "\n".join([*head, *lines])
        if len(self.lines) > _FOLD_ABOVE:
            body = f"<details><summary>{counted(len(lines), self.noun)}</summary>\n\n{body}\n\n</details>"
        return f"### {self.title}\n\n{body}\n\n"


def summary(rows: Sequence[Row], *, planned: Sequence[str] = (), limit: int = LIMIT) -> str:
    """At most `limit` bytes, which go first to a line for each failure, then to details, then to tables."""
    rows = complete(rows, planned)
    failures = status.incidents(row for row in rows if row.red)
    sign = "❌" if status.exit_status(rows) else "✅"
    tally = status.tally(row.verdict for row in rows) or "No test has a result."
    text = f"## {sign} servegate: {status.headline(rows)}{status.unjudged(rows)}\n\n{tally}\n\n"
    text += "### Failures\n\n" if failures else ""
    room = limit - _size(text) - _FOR_THE_CUT
    blocks = _fitting(map(_brief, failures), room)
    room -= sum(map(_size, blocks))
    listed = failures[: len(blocks)]
    details = _fitting((_details(group[0]) for group in listed), room)
    room -= sum(map(_size, details))
    text += "".join(block + "".join(details[at : at + 1]) for at, block in enumerate(blocks))
    cut = [(len(failures) - len(blocks), "failure"), (len(blocks) - len(details), "failure detail")]
    for section in _sections(rows):
        lines = _fitting(section.lines, room - _size(section.text([])) - 10)
        cut.append((len(section.lines) - len(lines), section.noun))
        if lines:
            text += (part := section.text(lines))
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


def _brief(group: list[Row]) -> str:
    row = group[0]
    name = _name(row.cell, status.names_of(group))
    cause = f": {markdown(row['cause'], 300)}" if row["cause"] else ""
    return f"❌ {name}: **{row.verdict}**{cause}\n\n" if row.red else f"- {name}: {row.verdict}{cause}"


def _details(row: Row) -> str:
    fields = {
        "Fault": markdown(phrases.whose(row), 200),
        "Evidence": f"<code>{markdown(row['evidence'], 400)}</code>" if row["evidence"] else "",
        "Advice": markdown(row["advice"], 400, code=True),
        "Ran on": markdown(phrases.place(row), 200),
        "Artifacts": markdown(row["artifacts"], 200),
    }
    text = "".join(f"- {label}: {value}\n" for label, value in fields.items() if value) + "\n"
    if repro := row["repro"]:
        fence = "`" * max(3, 1 + max(map(len, re.findall("`+", repro)), default=0))
        text += f"{fence}\n{inert(repro)}\n{fence}\n\n"
    return text


def _sections(rows: list[Row]) -> Iterator[_Section]:
    rates = [f"- {_name(cell, test)}: {rate}" for (cell, test), rate in status.failure_rates(rows).items()]
    yield _Section("Repeated tests", "failure rate", rates)
    for shown in {id(gate.summary): gate.summary for gate in registry.gates().values()}.values():
        lines = [_table_row(row, shown.columns.values()) for row in rows if phrases.summary_of(row) is shown]
        yield _Section(shown.title, shown.noun, lines, ("Test", *shown.columns, "Gate", "Verdict"))
    green = [row for row in rows if not row.red]
    rest = [row for row in green if not (row.verdict is Verdict.PASSED and phrases.summary_of(row))]
    yield _Section("Other tests", "other test", [_brief(group) for group in status.incidents(rest)])
    yield _Section("Notes", "note", list(_notes(rows)))


def _table_row(row: Row, templates: Iterable[str]) -> str:
    figures = [phrases.filled(template, row, markdown) for template in templates]
    gate = "<br>".join([*(phrases.gates(row) or ["none"]), *phrases.details(row)])
    verdict = f"❌ **{row.verdict}**" if row.red else row.verdict.value
    marks = "".join(f"<br>*{markdown(mark, 40)}*" for mark in row.items("marks"))
    return _cells([_name(row.cell, row.test), *figures, gate, verdict + marks])


def _notes(rows: list[Row]) -> Iterator[str]:
    for cell, own in status.by_cell(rows).items():
        yield from (f"- {_name(cell, '')}: {markdown(text, code=True)}" for text in phrases.cell_remarks(own))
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
    for group in status.incidents(row for row in complete(rows) if row.red):
        row = group[0]
        title = inert(f"{row.cell} {status.names_of(group)}".strip() + f": {row.verdict}")
        place = phrases.place(row, role=True)
        lines = row["cause"] or row.verdict, row["evidence"], row["advice"], place, row["repro"]
        message = inert("\n".join(filter(None, lines)))
        commands.append(f"::error title={title.translate(_PROPERTY)}::{message.translate(_MESSAGE)}")
    return commands
