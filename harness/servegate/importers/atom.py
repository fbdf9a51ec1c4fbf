"""ROCm/ATOM's accuracy catalogs and workflow matrices."""

from pathlib import Path
from typing import Annotated, Any

from pydantic import AliasChoices, BaseModel, Field, NonNegativeInt, PositiveInt

from servegate.catalog.cell import Speculation
from servegate.catalog.names import tidy
from servegate.errors import InputError
from servegate.importers import atom_mesh, atom_perf, lm_eval_command
from servegate.importers.atom_ci import CiJob, resolved
from servegate.importers.cells import ImportedCells, Note, Target, note_unknown
from servegate.importers.document import read_document, reading, sound
from servegate.importers.lm_eval_command import Task

Fraction = Annotated[float, Field(ge=0, le=1)]


class AtomEntry(BaseModel, extra="allow", protected_namespaces=(), coerce_numbers_to_str=True):
    """One model's entry in an accuracy catalog or a workflow matrix."""

    model_path: str = Field(min_length=1)
    model_name: str = ""
    extra_args: str = Field("", validation_alias=AliasChoices("extraArgs", "extra_args"))
    env_vars: str = ""
    threshold: Fraction | None = Field(
        None, validation_alias=AliasChoices("accuracy_threshold", "accuracy_test_threshold")
    )
    mtp_accept_threshold: Fraction | None = None
    accuracy_baseline: float | None = None
    accuracy_baseline_model: str = ""
    baseline_note: str | None = Field(None, validation_alias="_baseline_note")
    runner: str | list[str] = ""
    test_level: str = ""
    client_command: str = ""
    lm_eval_num_fewshot: NonNegativeInt = 3
    lm_eval_num_concurrent: PositiveInt = 65
    lm_eval_use_chat_completions: bool = False
    lm_eval_extra_model_args: str = ""


def import_atom(file: Path, imported: ImportedCells, target: Target) -> None:
    data = read_document(file)
    if atom_mesh.holds_pairs(data):
        atom_mesh.import_catalog(file, data, imported, target)
        return
    if atom_perf.engine_of(data):
        atom_perf.import_catalog(file, data, imported, target)
        return
    if not (rows := _rows(data)):
        with reading(str(file)):
            sound(data)
        expected = "a perf or prefill/decode catalog, or a list or a matrix of maps with model_path"
        raise InputError(f"{file}: holds no ATOM entries; expected {expected}")
    for number, given in enumerate(rows, 1):
        name = ""
        if isinstance(given, dict):
            name = given.get("model_name", "")
            # A matrix leaves a value blank to get the script's default.
            given = {key: value for key, value in given.items() if value not in (None, "")}
        with imported.entry(f"{file}: entry {number}" + (f" ({name})" if name else "")):
            _add(AtomEntry.model_validate(sound(given)), file, imported, target)


def _rows(data: Any) -> list[Any]:
    """The entries of a catalog, a workflow, its matrix, or one row of that."""
    if not isinstance(data, dict):
        return data if isinstance(data, list) else []
    if "model_path" in data:
        return [data]
    if isinstance(jobs := data.get("jobs"), dict):
        # Other jobs have matrices of their own.
        rows = (row for job in jobs.values() for row in _rows(job))
        return [row for row in rows if isinstance(row, dict) and "model_path" in row]
    return next((_rows(data[key]) for key in ("strategy", "matrix", "include") if key in data), [])


def _add(row: AtomEntry, file: Path, imported: ImportedCells, target: Target) -> None:
    job = CiJob(row.model_name or row.model_path, row.model_path, row.extra_args, row.env_vars, row.runner)
    note, source = imported.note_for(job.name), f"ROCm/ATOM, {file.name}: {job.name}"
    note_unknown(row, note)
    if row.accuracy_baseline is not None:
        note("accuracy_baseline is left out; a baseline here is a stored run (servegate baseline add)")
    server, rate = job.server(target, note), row.mtp_accept_threshold
    job.add_to(
        imported,
        "ci",
        server,
        source=source,
        note=row.baseline_note,
        tags=("atom_ci", tidy(f"atom_{tidy(row.test_level)}")) if row.test_level else ("atom_ci",),
        accuracy=_accuracy(row, server.env, source, note),
        speculation=None if rate is None else Speculation(min_rate=rate, source=source),
    )


def _accuracy(row: AtomEntry, env: dict[str, str], source: str, note: Note) -> dict[str, Task]:
    exported = {
        "LM_EVAL_NUM_FEWSHOT": str(row.lm_eval_num_fewshot),
        "LM_EVAL_NUM_CONCURRENT": str(row.lm_eval_num_concurrent),
    }
    with reading("client_command"):
        tasks = lm_eval_command.read_command(resolved(row.client_command, exported | env), note)
    if row.client_command and not tasks:
        note("client_command is not lm_eval on a local server, so it and its threshold are left out")
        return {"gsm8k": _default_task(row, note)}
    tasks = tasks or {"gsm8k": _default_task(row, note)}
    if row.threshold is None:
        note("there is no threshold, so accuracy is measured and not gated")
    else:
        gated = "gsm8k" if "gsm8k" in tasks else next(iter(tasks))
        tasks[gated] |= {"threshold": row.threshold, "source": source}
    return tasks


def _default_task(row: AtomEntry, note: Note) -> Task:
    return {
        "task": "gsm8k",
        "api": "chat" if row.lm_eval_use_chat_completions else "completions",
        "shots": row.lm_eval_num_fewshot,
        "concurrency": row.lm_eval_num_concurrent,
        **lm_eval_command.model_args(row.lm_eval_extra_model_args, note),
    }
