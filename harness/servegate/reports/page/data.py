"""What the page's script draws, as JSON that fits a budget."""

import json
import math
import shlex
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any
from zlib import crc32

from servegate.analysis.topology import command_line, defined, topology, transport
from servegate.record.result import Outcome, ProcessRecord, Result
from servegate.record.verdict import Fault, Verdict
from servegate.registry import gate_of_kind
from servegate.reports import phrases
from servegate.reports.causes import urgency
from servegate.reports.inputs import Run
from servegate.reports.page.cells import CellView, answerable, began, verdict_of, with_glyph
from servegate.reports.properties import figures, marks, setting_apart, tier, trusted
from servegate.reports.rows import Row
from servegate.reports.status import failure_rates, incidents, names_of
from servegate.text import ending, excerpt, inert_json, printable, without_logins

BUDGET = 4_300_000
"""Bytes. With the charting library and the grid, the page stays under 10 MB."""
_SERIES = {"kv_use": 100, "running": 1, "waiting": 1, "hit_rate": 100, "power_w": 1}
"""Each is stored as a whole number, in these many parts."""
_CHARTED = ("user_tok_s", "total_tok_s_gpu", "total_tok_s", "median_ttft_ms", "median_tpot_ms")
_SHARES = {"median": 0.5, "p90": 0.9, "p95": 0.95, "p99": 0.99}
_Z = 1.959964


@dataclass(frozen=True)
class Detail:
    """How much of each cell the page keeps."""

    samples: int
    flips: int
    characters: int
    log_lines: int
    runs: int
    command: int


_DETAILS = (
    Detail(samples=120, flips=20, characters=600, log_lines=40, runs=200, command=8000),
    Detail(samples=40, flips=6, characters=300, log_lines=20, runs=60, command=4000),
    Detail(samples=16, flips=3, characters=160, log_lines=10, runs=30, command=1000),
    Detail(samples=8, flips=1, characters=100, log_lines=5, runs=10, command=300),
    Detail(samples=0, flips=0, characters=0, log_lines=2, runs=3, command=0),
)


def to_json(cells: Sequence[CellView]) -> tuple[str, Detail | None]:
    """With the detail that was kept, if some had to go. The text is safe inside a script element."""
    for detail in _DETAILS:
        parts, size = [], 0
        for cell in cells:
            text = json.dumps(_cell(cell, detail), separators=(",", ":"), ensure_ascii=False)
            parts.append(inert_json(text).replace("<", "\\u003c"))
            size += len(parts[-1].encode())
            if size > BUDGET and detail is not _DETAILS[-1]:
                break
        else:
            break
    return f"[{','.join(parts)}]", None if detail is _DETAILS[0] else detail


def wilson(score: float, questions: int) -> tuple[float, float]:
    """The 95% interval of a share, which stays within 0 and 1 on few questions."""
    spread = _Z**2 / questions
    reach = _Z * math.sqrt((score * (1 - score) + spread / 4) / questions)
    return (score + spread / 2 - reach) / (1 + spread), (score + spread / 2 + reach) / (1 + spread)


def _cell(cell: CellView, detail: Detail) -> dict[str, Any]:
    results, outcomes = cell.results, [outcome for _, outcome in cell.outcomes]
    known = [*(each.fault for each in outcomes), *(each.shutdown for each in results)]
    faults = {printable(each.cause, 1000): each for each in known if each}
    red = [row for row in cell.rows if row.red]
    # Where a cell's tests ran apart, the place that matters is that of a failure.
    first = (red or cell.rows)[0]
    rates = [f"{test}: {rate}" for (_, test), rate in failure_rates(cell.rows).items()]
    data: dict[str, Any] = {
        "id": cell.id,
        "key": cell.key,
        "model": cell.model,
        "backend": cell.backend,
        "verdict": with_glyph(cell.verdict),
        "image": first["image"],
        "place": phrases.place(first),
        "failures": [_failure(group, faults.get(group[0]["cause"]), detail) for group in incidents(red)],
        "tests": [_test(row) for row in cell.rows if not row.red or any(_test(row)[2:])],
        "notes": [*rates, *phrases.cell_remarks(cell.rows)],
        "scores": [_score(row) for row in cell.rows if row.figure("score") is not None],
        "ladders": [[row.test, with_glyph(row.verdict), row["ladder"]] for row in cell.rows if row["ladder"]],
        "history": [_past(run) for run in cell.runs[-detail.runs :]] if len(cell.runs) > 1 else [],
    }
    if results:
        gpus = results[-1].used.gpus
        data["gpus"] = printable(f"{len(gpus)} x {gpus[0].model}") if gpus else ""
        shape, over = topology(results[-1]), transport(results[-1])
        data["topology"] = printable(f"{shape}, over {over}" if over else shape)
        data["processes"] = [_process(each, detail) for each in results[-1].used.processes]
        if detail.command and not (used := results[-1].used).processes:
            variables = "\n".join(f"{name}={shlex.quote(value)}" for name, value in used.env.items())
            data["command"] = printable(without_logins(shlex.join(used.argv)), detail.command)
            data["variables"] = printable(without_logins(variables), detail.command, lines=True)
        data["tier"] = printable(tier(results[-1]))
        phases = dict.fromkeys(name for each in results for name in each.phases)
        totals = {name: sum(each.phases.get(name, 0) for each in results) for name in phases}
        data["phases"] = {printable(name): _short(seconds) for name, seconds in totals.items()}
        data["points"] = [
            _point(each) | _against_load(result, each) | {"marks": marks(result, each)}
            for result, each in cell.outcomes
            if each.measurement and figures(each).keys() & {"concurrency", "rate"} and trusted(each)
        ]
        data["timelines"] = [line for each in outcomes if (line := _timeline(each, detail.samples))]
        data["flips"] = [flips for each in outcomes if (flips := _flips(each, detail))]
    return {name: value for name, value in data.items() if value}


def _failure(group: list[Row], fault: Fault | None, detail: Detail) -> dict[str, Any]:
    row = min(group, key=urgency)
    tail = excerpt(fault.log_tail, 240)[-detail.log_lines :] if fault else []
    return {
        "tests": names_of(group),
        "verdict": with_glyph(row.verdict),
        "whose": phrases.whose(row),
        **(
            {"history": phrases.history(row), "changed": "\n".join(row.items("changed"))}
            if row["history"]
            else {}
        ),
        **({"node": row["node"]} if row["role"] else {}),
        **{name: row[name] for name in ("cause", "evidence", "advice", "artifacts", "repro", "bisect")},
        "log": "\n".join(tail),
    }


def _process(process: ProcessRecord, detail: Detail) -> list[str]:
    command = without_logins(command_line(process.argv, process.env))
    texts = (process.name, process.host, ", ".join(map(str, process.gpus)), f"{process.name}.log")
    return [*map(printable, texts), printable(command, detail.command) if detail.command else ""]


def _test(row: Row) -> list[Any]:
    gates = [*(phrases.gates(row) if phrases.summary_of(row) else ()), *phrases.details(row)]
    measured = ["; ".join(parts) for parts in (list(phrases.measurements(row)), gates) if parts]
    # A red test's cause is shown once, above the table.
    cause = [row["cause"]] if not row.red and (row.verdict is not Verdict.PASSED or not measured) else []
    lines = [*cause, *measured, *phrases.own_remarks(row), *row.items("steps")]
    history = [row["history"]] if row["history"] and (lines or not row.red) else []
    return [row.test, with_glyph(row.verdict), lines, [*history, *row.items("marks")]]


def _score(row: Row) -> dict[str, Any]:
    score, questions = row.figure("score") or 0, row.figure("questions") or 0
    is_share = 0 <= score <= 1 <= questions
    extent = phrases.filled("{questions} questions, {truncated} truncated, {empty} empty", row)
    return {
        "test": row.test,
        "verdict": with_glyph(row.verdict),
        "score": _short(score),
        "label": phrases.shown(row, "score"),
        "interval": list(map(_short, wilson(score, int(questions)))) if is_share else None,
        "limit": _short(row.figure("score_limit")),
        "baseline": _short(row.figure("score_baseline")),
        "extent": extent if questions else "",
        "marks": row.items("marks"),
    }


def _point(outcome: Outcome) -> dict[str, Any]:
    """Each metric is its value, then the threshold, the baseline and the band's edge, where it has them."""
    found, metrics = figures(outcome), {}
    for name, value in found.items():
        gates = [_short(found.get(f"{name}_{part}"), 7) for part in ("limit", "baseline", "edge")]
        if any(gate is not None for gate in gates):
            metrics[name] = [_short(value, 7), *gates]
        elif name in _CHARTED:
            metrics[name] = [_short(value)]
    return {
        "load": printable(outcome.name or outcome.test),
        "unit": (unit := "rate" if "rate" in found else "concurrency"),
        "level": found[unit],
        "verdict": with_glyph(outcome.verdict),
        "metrics": metrics,
    }


def _against_load(result: Result, outcome: Outcome) -> dict[str, Any]:
    """Each latency is its value, and the objective or limit on it. A `workload` has one chart."""
    found = figures(outcome)
    latencies: dict[str, list[Any]] = {}
    share = defined(result, "perf", outcome.name, "objective", "share")
    wanted = share if isinstance(share, int | float) else 1
    for latency in ("ttft_ms", "tpot_ms", "e2e_ms"):
        known = {name: part for each, part in _SHARES.items() if (name := f"{each}_{latency}") in found}
        bounds = {name: ("limit", found[f"{name}_limit"]) for name in known if f"{name}_limit" in found}
        objective = defined(result, "perf", outcome.name, "objective", latency)
        if known and isinstance(objective, int | float):
            bounds[min(known, key=lambda name: abs(known[name] - wanted))] = ("objective", objective)
        latencies |= {name: [_short(found[name]), *bounds.get(name, ())] for name in known}
    gate = gate_of_kind(outcome.kind)
    standing = gate.standing("output_tok_s", result, outcome) if gate else None
    workload = sorted(standing.workload.items()) if standing else ()
    return {"latencies": latencies, "workload": crc32(repr(workload).encode())}


def _timeline(outcome: Outcome, samples: int) -> dict[str, Any] | None:
    line = outcome.activity.timeline if outcome.activity else None
    if line is None or not line.seconds or not samples:
        return None
    last = len(line.seconds) - 1
    # The last sample is always kept: it may be the moment of a crash.
    kept = sorted({round(at * last / (samples - 1)) for at in range(samples)})
    series = {
        name: [round(value * scale) if (value := _short(values[at])) is not None else None for at in kept]
        for name, scale in _SERIES.items()
        if len(values := line.series.get(name, [])) > last and any(each is not None for each in values)
    }
    ended = outcome.fault.verdict if outcome.fault and not outcome.measurement else None
    seconds = [_short(line.seconds[at], 3) for at in kept]
    timeline = {"test": printable(outcome.test), "seconds": seconds, "series": series, "ended": ended}
    return timeline if series else None


def _flips(outcome: Outcome, detail: Detail) -> dict[str, Any] | None:
    paired = outcome.judgement.paired if outcome.judgement else None
    if paired is None or not (paired.lost or paired.gained):
        return None
    most = detail.characters
    questions = []
    for flip in paired.flips[: detail.flips]:
        answers = [ending(text, most) for text in (flip.target, flip.before, flip.after)]
        questions.append([flip.index, flip.lost, printable(flip.question, most), *answers])
    return {"test": printable(outcome.test), "lost": paired.lost, "gained": paired.gained, "shown": questions}


def _past(run: Run) -> list[Any]:
    result, scores, rates = run.result, {}, {}
    for outcome in filter(trusted, result.outcomes):
        apart = setting_apart(marks(result, outcome))
        name = printable(" ".join([outcome.test, *(f"[{mark}]" for mark in apart)]))
        found = outcome.measurement.figures() if outcome.measurement else {}
        if "score" in found:
            scores[name] = _short(found["score"])
        elif found.keys() & {"concurrency", "rate"}:
            rates[name] = _short(found.get("output_tok_s"))
    image = printable(result.used.image_digest or result.used.image or "")
    label = f"{image.partition('@')[0][-40:]} {image.partition('sha256:')[2][:8]}".strip()
    when = f"{began(result):%Y-%m-%d %H:%M:%S}"
    node = printable(", ".join(answerable(result)), 60)
    return [when, node, with_glyph(verdict_of(result)), label, scores, rates]


def _short(value: float | None, digits: int = 5) -> float | None:
    if value is None or not math.isfinite(value):
        return None
    rounded = float(f"{value:.{digits}g}")
    return int(rounded) if rounded.is_integer() else rounded
