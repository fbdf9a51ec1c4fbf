"""One row for each test, with its junit properties, as JSON and as CSV."""

import csv
import io
import json
from collections.abc import Sequence

from pydantic import JsonValue

from servegate.catalog.command_line import as_written
from servegate.reports.properties import ALWAYS
from servegate.reports.rows import LISTS, Row
from servegate.text import inert, inert_csv, inert_json

_FIRST = ("cell", "test", "verdict")
_TEXTS = {*ALWAYS, *LISTS, "test", "model", "cause", "evidence", "advice", "node", "slurm_job", "artifacts"}
"""Junit has no types, and these are text even where they read as a number."""
_TEXTS |= {"since", "last_green"}


def to_json(rows: Sequence[Row]) -> str:
    return inert_json(json.dumps([_record(row) for row in rows], indent=1)) + "\n"


def to_csv(rows: Sequence[Row]) -> str:
    records = [_record(row) for row in rows]
    columns = list(dict.fromkeys([*_FIRST, *(name for record in records for name in record)]))
    output = io.StringIO()
    writer = csv.writer(output, lineterminator="\n")
    writer.writerow(map(inert_csv, columns))
    for record in records:
        values = (record.get(name, "") for name in columns)
        writer.writerow(inert_csv(value) if isinstance(value, str) else value for value in values)
    return inert(output.getvalue())


def _record(row: Row) -> dict[str, JsonValue]:
    # A later release's verdict is red here, as in every view.
    facts = dict.fromkeys(_FIRST, "") | dict(row.facts) | {"verdict": row.verdict.value}
    return {name: text if name in _TEXTS else as_written(text) for name, text in facts.items()}
