"""MAD's perf CSV: one row for each metric of each point."""

import csv
import io
from collections.abc import Iterable

from servegate.analysis.topology import command_line, first_of_each_role, topology
from servegate.exports.points import ExportedPoint
from servegate.reports.properties import marks
from servegate.text import inert, inert_csv, printable

COLUMNS = (
    *("hf_pipeline_tag", "model", "benchmark", "tp", "inp", "out", "dtype", "num_prompts", "max_concurrency"),
    *("bs", "cmd", "performance", "metric", "unit"),
    *("variant", "kv_cache_dtype"),
    *("backend", "verdict", "marks", "forced_acceptance"),
)
"""MAD's vLLM header, what its SGLang and ATOM headers add, and ours, which madengine passes through."""
METRICS = {
    "total_tok_s": ("throughput_tot", "tok/sec"),
    "output_tok_s": ("throughput_gen", "tok/sec"),
    "median_ttft_ms": ("median_ttft", "ms"),
    "median_tpot_ms": ("median_tpot", "ms"),
    "median_itl_ms": ("median_itl", "ms"),
    "median_e2e_ms": ("median_e2el", "ms"),
    "acceptance_length": ("accept_length", "tokens"),
}


def to_csv(points: Iterable[ExportedPoint]) -> str:
    output, points = io.StringIO(), list(points)
    columns = (*COLUMNS, "topology") if any(point.roles for point in points) else COLUMNS
    writer = csv.DictWriter(output, columns, lineterminator="\n")
    writer.writeheader()
    for point in points:
        labels = {name: _as_text(value) for name, value in _labels(point).items() if value is not None}
        for name, (metric, unit) in METRICS.items():
            if name in point.figures:
                writer.writerow(labels | {"performance": point.figures[name], "metric": metric, "unit": unit})
    return inert(output.getvalue())


def _labels(point: ExportedPoint) -> dict[str, object]:
    result, perf = point.result, point.perf
    commands = [command_line(each.argv, each.env) for each in first_of_each_role(result).values()]
    server = " & ".join(commands) or command_line(result.used.argv, result.used.env)
    return {
        "model": point.repo.rstrip("/").rpartition("/")[2],
        "benchmark": "agentic" if perf.agentic else "serving",
        "tp": point.tensor_parallel,
        "inp": point.length("input"),
        "out": point.length("output"),
        "dtype": point.flag("--dtype") or "auto",
        "num_prompts": perf.requests,
        "max_concurrency": perf.concurrency,
        "cmd": f"{server};{point.outcome.repro}",
        "variant": result.cell,
        "kv_cache_dtype": point.flag("--kv-cache-dtype"),
        "backend": result.backend,
        "verdict": point.outcome.verdict,
        "marks": "; ".join(marks(result, point.outcome)),
        "forced_acceptance": result.used.forced_acceptance,
        "topology": topology(result) or None,
    }


def _as_text(value: object) -> str:
    return inert_csv(printable(str(value), 20_000))
