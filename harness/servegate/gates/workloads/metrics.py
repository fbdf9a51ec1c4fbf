"""From per-request rows to the metrics and the record of a point."""

import json
from collections.abc import Sequence
from dataclasses import asdict
from itertools import accumulate
from pathlib import Path
from statistics import fmean
from typing import Any

import numpy as np

from servegate.gates.workloads.measurement import Perf
from servegate.loadgen.messages import RequestRow
from servegate.record.store import write_atomically


def record_requests(rows: Sequence[RequestRow], folder: Path, subfolder: str, **fields: Any) -> Perf:
    """Write the rows below a cell's `folder`, and return a `Perf` of their totals and the other `fields`."""
    began = min((row.started for row in rows), default=0)

    def line(row: RequestRow) -> str:
        values = asdict(row) | {"started": row.started - began, "tpot_ms": row.tpot_ms}
        return json.dumps({key: round(v, 6) if isinstance(v, float) else v for key, v in values.items()})

    requests_file = f"{subfolder}/requests.jsonl"
    write_atomically(folder / requests_file, "".join(f"{line(row)}\n" for row in rows))
    good = [row for row in rows if row.error is None]
    return Perf(
        requests=len(rows),
        failed_requests=sum(row.failed for row in rows),
        abandoned_requests=sum(row.abandoned for row in rows),
        input_tokens=sum(row.input_tokens for row in good),
        output_tokens=sum(row.output_tokens for row in good),
        seconds=seconds(rows),
        requests_file=requests_file,
        **fields,
    )


def metrics(
    rows: Sequence[RequestRow], *, gpus: int, gaps_ms: Sequence[float] = (), window: float = 0
) -> dict[str, float]:
    """Keyed as `spec.METRICS`, without those that the rows cannot give.

    `gaps_ms` are the times between chunks. Failed requests add to the window and the error rate alone.
    """
    if not rows:
        return {}
    good = [row for row in rows if row.error is None]
    found = {"error_rate": sum(row.failed for row in rows) / len(rows)}
    found |= _spread("ttft", [row.ttft_ms for row in good if row.ttft_ms is not None])
    found |= _spread("tpot", [tpot for row in good if (tpot := row.tpot_ms) is not None])
    found |= _spread("itl", gaps_ms)
    found |= _spread("e2e", [row.e2e_ms for row in good])
    if good and (window := window or seconds(rows)) > 0:
        found["request_s"] = len(good) / window
        found["output_tok_s"] = sum(row.output_tokens for row in good) / window
        found["total_tok_s"] = sum(row.input_tokens + row.output_tokens for row in good) / window
        if gpus > 0:
            found |= {f"{name}_gpu": found[name] / gpus for name in ("output_tok_s", "total_tok_s")}
    if "mean_tpot_ms" in found:
        found["user_tok_s"] = 1000 / found["mean_tpot_ms"]
    if connects := [row.connect_ms for row in rows if row.connect_ms is not None]:
        found["mean_connect_ms"] = fmean(connects)
    return found


def seconds(rows: Sequence[RequestRow]) -> float:
    """From the first request sent to the last token."""
    return max(row.ended for row in rows) - min(row.started for row in rows) if rows else 0


def peak_concurrency(rows: Sequence[RequestRow]) -> int:
    steps = sorted(step for row in rows for step in ((row.started, 1), (row.ended, -1)))
    return max(accumulate(change for _, change in steps), default=0)


def _spread(name: str, values: Sequence[float]) -> dict[str, float]:
    if not len(values):
        return {}
    sample = np.asarray(values)
    median, p90, p95, p99 = np.percentile(sample, (50, 90, 95, 99))
    figures = {"mean": sample.mean(dtype=np.float64), "median": median, "p90": p90, "p95": p95, "p99": p99}
    return {f"{statistic}_{name}_ms": float(value) for statistic, value in figures.items()}
