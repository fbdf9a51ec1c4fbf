"""The baseline file: what earlier runs of one cell measured."""

import json
import re
from collections import Counter
from collections.abc import Mapping, Sequence
from datetime import datetime
from pathlib import Path
from typing import Annotated

from pydantic import Field, FiniteFloat, JsonValue, StringConstraints, ValidationError

from servegate.errors import InputError
from servegate.gates.accuracy.measurement import Answer
from servegate.gates.workloads.measurement import Perf
from servegate.record.base import Record
from servegate.record.result import Provenance
from servegate.record.store import write_atomically

SCHEMA = 1
ROW = 100
TEXT_BUDGET = 40_000
"""Characters of answers for each task, shared among its questions."""
ENDING = 200

MARKS = {(True, False): ".", (False, False): "x", (True, True): "c", (False, True): "t"}
"""By (correct, truncated)."""
CORRECT, WHOLE, NOT_ASKED = ".c", ".x", "-"

MarkRow = Annotated[str, StringConstraints(pattern=r"^[.xct-]+$")]


class BaselineRun(Record):
    """Where a stored measurement came from. None of it limits what the baseline is compared with."""

    started: datetime
    servegate: str = ""
    host: str = ""
    image: str | None = None
    image_digest: str | None = None
    overlay: str | None = None
    revision: str | None = None
    gpus: str = ""
    driver: str | None = None
    command: str = ""
    env: dict[str, str] = Field(default_factory=dict)


class TaskBaseline(Record):
    protocol: dict[str, JsonValue]
    runs: dict[str, list[MarkRow]] = Field(default_factory=dict)
    """By run: one mark for each question, in rows of `ROW`."""
    right: dict[int, str] = Field(default_factory=dict)
    """By question: how a right answer ended."""
    wrong: dict[int, str] = Field(default_factory=dict)

    def add(self, run: str, answers: Sequence[Answer]) -> None:
        marks = [NOT_ASKED] * (max(answer.index for answer in answers) + 1)
        length = min(ENDING, TEXT_BUDGET // len(answers))
        for answer in answers:
            marks[answer.index] = MARKS[answer.correct, answer.truncated]
            (self.right if answer.correct else self.wrong).setdefault(answer.index, ending(answer, length))
        self.runs[run] = ["".join(marks[start : start + ROW]) for start in range(0, len(marks), ROW)]

    def history(self) -> list[str]:
        """For each question, its marks in the runs."""
        runs = ["".join(rows) for rows in self.runs.values()]
        longest = max(map(len, runs), default=0)
        columns = zip(*(run.ljust(longest, NOT_ASKED) for run in runs), strict=True)
        return list(map("".join, columns))


class PointBaseline(Record):
    protocol: dict[str, JsonValue]
    """The workload's, with the GPUs and any forced acceptance length."""
    runs: dict[str, dict[str, FiniteFloat]] = Field(default_factory=dict)
    """By run: the point's metrics."""

    def values(self, metric: str) -> dict[str, float]:
        return {run: metrics[metric] for run, metrics in self.runs.items() if metrics.get(metric, 0) > 0}


class Baseline(Record):
    schema_version: int = Field(default=SCHEMA, alias="schema")
    cell: str
    runs: dict[str, BaselineRun] = Field(default_factory=dict)
    accuracy: dict[str, TaskBaseline] = Field(default_factory=dict)
    perf: dict[str, PointBaseline] = Field(default_factory=dict)


def ending(answer: Answer, length: int = ENDING) -> str:
    """The end of an answer, which is the part that is graded."""
    text = answer.text.strip()
    shown = f"...{text[len(text) - length :]}" if len(text) > length else text or "(empty)"
    if answer.truncated:
        shown += " [truncated]"
    return shown if answer.correct or not text else f"{shown} [read as {answer.extracted[:24]}]"


def baseline_path(folder: Path, cell_id: str) -> Path:
    if not re.fullmatch(r"\w[\w.-]*", cell_id):
        raise InputError(f"{cell_id!r} is not a cell id, so it cannot name a baseline file")
    return folder / f"{cell_id}.json"


def load_baseline(folder: Path, cell_id: str) -> Baseline | None:
    """The cell's baseline, or None where it has none."""
    path = baseline_path(folder, cell_id)
    fix = "restore it, or delete it and run `servegate baseline add` again"
    try:
        stored = json.loads(path.read_bytes())
        schema = stored.get("schema") if isinstance(stored, dict) else None
        if isinstance(schema, int) and schema > SCHEMA:
            raise InputError(f"{path}: schema {schema} is from a newer servegate; upgrade to read it")
        if schema != SCHEMA:
            raise InputError(f"{path}: schema: expected {SCHEMA}, so this is not a baseline; {fix}")
        return Baseline.model_validate(stored)
    except FileNotFoundError:
        return None
    except OSError as error:
        raise InputError(f"{path}: {error.strerror}; give a readable folder of baselines") from None
    except ValidationError as error:
        first = error.errors()[0]
        raise InputError(f"{path}: {'.'.join(map(str, first['loc']))}: {first['msg']}; {fix}") from None
    except (ValueError, RecursionError) as error:
        raise InputError(f"{path}: damaged ({error}); {fix}") from None


def save_baseline(folder: Path, baseline: Baseline) -> Path:
    """Sorted keys and one fact a line, so that a new run shows in git as added lines."""
    stored = baseline.model_dump(mode="json")
    for name, task in baseline.accuracy.items():
        # Numeric keys sort as numbers.
        stored["accuracy"][name] |= {"right": task.right, "wrong": task.wrong}
    ordered = {key: json.loads(json.dumps(value, sort_keys=True)) for key, value in stored.items()}
    path = baseline_path(folder, baseline.cell)
    write_atomically(path, json.dumps(ordered, indent=1) + "\n")
    return path


SHOWN = 60


def differences(before: Mapping[str, JsonValue], after: Mapping[str, JsonValue]) -> list[str]:
    """One `key: old -> new` for each setting that differs, with dotted keys for nested ones."""
    found = []
    for key in sorted({*before, *after}):
        old, new = before.get(key), after.get(key)
        if isinstance(old, dict) and isinstance(new, dict):
            found += [f"{key}.{inner}" for inner in differences(old, new)]
        elif old != new:
            found.append(f"{key}: {_show(old)} -> {_show(new)}")
    return found


def perf_conditions(
    protocol: Mapping[str, JsonValue], gpu_model: str, gpu_count: int, forced_acceptance: float | None
) -> dict[str, JsonValue]:
    """All that must be equal before two perf points are compared."""
    return {
        **protocol,
        "gpu_model": gpu_model,
        "gpu_count": gpu_count,
        "forced_acceptance": forced_acceptance,
    }


def point_conditions(perf: Perf, used: Provenance) -> dict[str, JsonValue]:
    """The conditions of a stored point."""
    model = used.gpus[0].model if used.gpus else ""
    return perf_conditions(perf.protocol, model, len(used.gpus), used.forced_acceptance)


def hardware(used: Provenance) -> str:
    models = Counter(f"{gpu.model} ({gpu.arch})" for gpu in used.gpus)
    return ", ".join(f"{count} x {model}" for model, count in sorted(models.items())) or "no GPU"


def _show(value: JsonValue) -> str:
    text = "unset" if value is None else json.dumps(value)
    return text if len(text) <= SHOWN else f"{text[:SHOWN]}..."
