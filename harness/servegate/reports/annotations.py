"""Failures as GitHub Actions annotations."""

from collections.abc import Sequence

from servegate.reports import phrases
from servegate.reports.rows import Row, complete
from servegate.reports.status import incidents, names_of
from servegate.text import inert

_MESSAGE = str.maketrans({"%": "%25", "\r": "%0D", "\n": "%0A"})
_PROPERTY = _MESSAGE | str.maketrans({":": "%3A", ",": "%2C"})


def annotations(rows: Sequence[Row]) -> list[str]:
    """One for each cause, not each test: GitHub shows only ten a step."""
    return [_annotation(group) for group in incidents(row for row in complete(rows) if row.red)]


def _annotation(group: list[Row]) -> str:
    row = group[0]
    title = f"{row.cell} {names_of(group)}".strip() + f": {row.verdict}"
    lines = (row["cause"] or row.verdict, row["evidence"], row["advice"], phrases.place(row), row["repro"])
    message = inert("\n".join(filter(None, lines)))
    return f"::error title={inert(title).translate(_PROPERTY)}::{message.translate(_MESSAGE)}"
