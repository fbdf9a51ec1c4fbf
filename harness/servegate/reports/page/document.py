"""Puts the page together: markup, style, data and scripts in one file that may load nothing."""

import base64
import hashlib
from importlib.resources import files

from jinja2 import Environment, StrictUndefined

from servegate.reports import causes
from servegate.reports.inputs import Inputs
from servegate.reports.page import data
from servegate.reports.page.cells import CellView, began, cells_of, nodes_of, with_glyph
from servegate.reports.status import headline, tally, unjudged
from servegate.text import counted, inert


def page(inputs: Inputs) -> str:
    cells = cells_of(inputs)
    rows = [row for cell in cells for row in cell.rows]
    # A run that the summary counts as red is named, though the grid shows a later one.
    mended = sum(not cell.verdict.red and any(row.red for row in cell.replaced) for cell in cells)
    before = f" in the latest runs, {mended} red before" if mended else ""
    days = sorted(f"{began(run.result):%Y-%m-%d}" for cell in cells for run in cell.runs)
    plotly = (files("plotly") / "package_data" / "plotly.min.js").read_text(encoding="utf-8")
    scripts = [plotly, "\n".join(map(_own, ("charts.js", "page.js")))]
    text, thinned = data.to_json(cells)
    environment = Environment(
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        finalize=lambda value: inert(value) if type(value) is str else value,
    )
    return environment.from_string(_own("page.html.j2")).render(
        headline=headline(rows) + before + causes.news(rows) + unjudged(rows),
        rows=rows,
        causes=causes,
        places={cell.id: at for at, cell in enumerate(cells)},
        bad_nodes=inputs.bad_nodes,
        tally=tally(row.verdict for row in rows),
        days=" to ".join(dict.fromkeys([*days[:1], *days[-1:]])),
        backends=sorted({cell.backend for cell in cells}, key=lambda name: (name == "unknown", name)),
        grid=_grid(cells),
        nodes=nodes_of(cells),
        thinned=thinned,
        with_glyph=with_glyph,
        counted=counted,
        style=_own("page.css"),
        data=text,
        scripts=scripts,
        hashes=[base64.b64encode(hashlib.sha256(each.encode()).digest()).decode() for each in scripts],
    )


def _grid(cells: list[CellView]) -> dict[str, list[tuple[int, CellView]]]:
    """Models with a new failure first, then other red ones. The number is the cell's place in the data."""
    models: dict[str, list[tuple[int, CellView]]] = {}
    for at, cell in enumerate(cells):
        models.setdefault(cell.model, []).append((at, cell))

    def urgency(model: str) -> tuple[bool, bool]:
        return min((cell.history != "new", not cell.verdict.red) for _, cell in models[model])

    return {model: models[model] for model in sorted(models, key=urgency)}


def _own(name: str) -> str:
    return (files(__package__) / name).read_text(encoding="utf-8")
