"""Made-up measurements and result folders, for the gates to judge."""

import json
from datetime import UTC, datetime, timedelta

from servegate.gates.accuracy.baseline import MARKS
from servegate.gates.accuracy.measurement import Accuracy, Answer
from servegate.gates.workloads.measurement import Perf
from servegate.record.result import GpuRecord, Outcome, Provenance, Result

PROTOCOL = {"task": "gsm8k", "shots": 5, "max_tokens": 256}
WORKLOAD = {"input": 128, "output": 64, "prompts": "token_ids"}
METRICS = {"output_tok_s": 1000.0, "median_ttft_ms": 50.0, "median_tpot_ms": 10.0}
MI355X = GpuRecord(index=0, arch="gfx950", model="MI355X", vram_bytes=288 * 2**30)

_KINDS = {mark: kind for kind, mark in MARKS.items()} | {"e": (False, False)}


def answers(marks):
    """One answer for each of a baseline's marks, and `e` for an empty one."""
    made = []
    for index, mark in enumerate(marks):
        correct, truncated = _KINDS[mark]
        value = "" if mark == "e" else str(index if correct else -1)
        made.append(
            Answer(
                index=index,
                question=f"What is {index} + 0?",
                target=str(index),
                text=value and f"It is {value}",
                extracted=value,
                correct=correct,
                truncated=truncated,
                empty=not value,
            )
        )
    return made


def accuracy(rows, **fields):
    measured = {
        "protocol": PROTOCOL,
        "score": sum(row.correct for row in rows) / len(rows),
        "questions": len(rows),
        "planned": len(rows),
        "total": max(1319, len(rows)),
        "truncated": sum(row.truncated for row in rows),
        "empty": sum(row.empty for row in rows),
        "answers_file": "accuracy/gsm8k/answers.jsonl",
    }
    return Accuracy(**measured | fields)


def perf(metrics=None, **fields):
    measured = {
        "protocol": WORKLOAD,
        "concurrency": 4,
        "requests": 40,
        "failed_requests": 0,
        "input_tokens": 40 * 128,
        "output_tokens": 40 * 64,
        "metrics": METRICS | (metrics or {}),
        "requests_file": "perf/short-c4/requests.jsonl",
    }
    return Perf(**measured | fields)


def write_run(
    folder, *, run=0, cell="demo-a", marks="." * 40, verdict="passed", task=None, point=None, **used
):
    """A cell's folder with one task and one point. `task` and `point` override fields of each."""
    rows, measured = answers(marks), perf(**point or {})
    scored = accuracy(rows, **task or {})
    ttft, tpot = measured.metrics["median_ttft_ms"], measured.metrics["median_tpot_ms"]
    requests = [
        {
            "ttft_ms": ttft * jitter,
            "tpot_ms": tpot * jitter,
            "e2e_ms": (ttft + 63 * tpot) * jitter,
            "input_tokens": 128,
            "output_tokens": 64,
            "error": None,
        }
        for jitter in (0.98 + index / 1000 for index in range(measured.requests))
    ]
    result = Result(
        servegate="0.1.0",
        cell=cell,
        model="demo",
        backend="vllm",
        started=datetime(2026, 1, 1, tzinfo=UTC) + timedelta(hours=run),
        used=Provenance(**{"host": "node1", "image": "engine:1", "gpus": [MI355X]} | used),
        outcomes=[
            Outcome(test="gsm8k", kind="accuracy", name="gsm8k", verdict=verdict, accuracy=scored),
            Outcome(test="short-c4", kind="perf", name="short", verdict=verdict, perf=measured),
        ],
    )
    for name, lines in (
        ("result.json", [result.model_dump_json()]),
        (scored.answers_file, [row.model_dump_json() for row in rows]),
        (measured.requests_file, map(json.dumps, requests)),
    ):
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text("".join(f"{line}\n" for line in lines))
    return folder
