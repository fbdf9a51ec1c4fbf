"""ROCm/ATOM's accuracy catalogs and workflow matrices, with what its CI scripts add to them."""

import re
from pathlib import Path
from typing import Annotated, Any, NamedTuple

from pydantic import AliasChoices, BaseModel, Field, NonNegativeInt, PositiveInt

from servegate.catalog.cell import Speculation, Timeouts
from servegate.catalog.checks import arch_of
from servegate.catalog.names import tidy
from servegate.errors import InputError
from servegate.importers import lm_eval_command
from servegate.importers.cells import Archs, EngineName, ImportedCells, Note, ServerFlags
from servegate.importers.document import read_document, reading
from servegate.importers.lm_eval_command import Task

Fraction = Annotated[float, Field(ge=0, le=1)]

_PLUGIN = {"SGLANG_EXTERNAL_MODEL_PACKAGE": "atom.plugin.sglang.models"}
_DEFAULTS_SWITCH = "SGLANG_DEFAULT_SERVER_ARGS"


class _CiScript(NamedTuple):
    """What the script that runs an engine adds to each entry."""

    env: dict[str, str]
    before: str = ""
    after: str = ""
    timeouts: Timeouts = Timeouts()


_CI_SCRIPTS: dict[EngineName, _CiScript] = {
    # .github/scripts/atom_test.sh
    "atom": _CiScript(env={}, timeouts=Timeouts(start=2700)),
    # .github/scripts/atom_sglang_test.sh
    "sglang": _CiScript(
        before="--trust-remote-code --kv-cache-dtype fp8_e4m3 --mem-fraction-static 0.8 --page-size 1"
        " --disable-radix-cache",
        env={
            "AITER_QUICK_REDUCE_QUANTIZATION": "INT4",
            "SGLANG_AITER_FP8_PREFILL_ATTN": "0",
            "SGLANG_USE_AITER": "1",
            "ATOM_ENABLE_DS_QKNORM_QUANT_FUSION": "1",
            **_PLUGIN,
            "TORCHINDUCTOR_COMPILE_THREADS": "128",
        },
        timeouts=Timeouts(start=3600),
    ),
    # .github/scripts/atom_oot_test.sh
    "vllm": _CiScript(
        before="--async-scheduling --load-format fastsafetensors --trust-remote-code --kv-cache-dtype fp8"
        """ --compilation-config '{"cudagraph_mode": "FULL_AND_PIECEWISE"}'""",
        after="--no-enable-prefix-caching",
        env={
            "SAFETENSORS_FAST_GPU": "1",
            "VLLM_RPC_TIMEOUT": "1800000",
            "VLLM_CACHE_ROOT": "/root/.cache/vllm",
            "TORCHINDUCTOR_CACHE_DIR": "/root/.cache/inductor",
        },
    ),
}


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


def import_atom(file: Path, imported: ImportedCells) -> None:
    if not (rows := _rows(read_document(file))):
        expected = "a list, or a matrix, of maps with model_path"
        raise InputError(f"{file}: holds no ATOM entries; expected {expected}")
    for number, given in enumerate(rows, 1):
        name = ""
        if isinstance(given, dict):
            name = given.get("model_name", "")
            # A matrix leaves a value blank to get the script's default.
            given = {key: value for key, value in given.items() if value not in (None, "")}
        with reading(f"{file}: entry {number}" + (f" ({name})" if name else "")):
            _add(AtomEntry.model_validate(given), file, imported)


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


def _add(row: AtomEntry, file: Path, imported: ImportedCells) -> None:
    name = row.model_name or row.model_path
    note, source = imported.note_for(name), f"ROCm/ATOM, {file.name}: {name}"
    for key in row.model_extra or ():
        note(f"{key} is not known, and is left out")
    if row.accuracy_baseline is not None:
        note("accuracy_baseline is left out; a baseline here is a stored run (servegate baseline add)")
    server = _server(row, imported.engine, note)
    rate = row.mtp_accept_threshold
    imported.add(
        row.model_path,
        ["ci", imported.engine, *_distinctive(name, row.model_path)],
        server,
        _arch(row, note),
        source=source,
        note=row.baseline_note,
        tags=("atom_ci", tidy(f"atom_{tidy(row.test_level)}")) if row.test_level else ("atom_ci",),
        timeouts=_CI_SCRIPTS[imported.engine].timeouts,
        accuracy=_accuracy(row, source, note),
        speculation=None if rate is None else Speculation(min_rate=rate, source=source),
        expect_log=("ATOM model class for",) if _PLUGIN.items() <= server.env.items() else (),
    )


def _distinctive(name: str, repo: str) -> list[str]:
    """The words of an entry's name, less those that only repeat its model's."""
    known = tidy(repo).split("_")
    words = [re.findall("[a-z0-9]+", word) for word in name.lower().split()]
    return [part for parts in words for part in parts if len(parts) == 1 or part not in known]


def _server(row: AtomEntry, engine: EngineName, note: Note) -> ServerFlags:
    script, server = _CI_SCRIPTS[engine], ServerFlags(engine, note)
    # The scripts also take a backslash and an n as the end of a line.
    lines = (line.strip() for line in re.split(r"\n|\\n", row.env_vars))
    pairs = [line.partition("=") for line in lines if line and not line.startswith("#")]
    if not all(equals for _, equals, _ in pairs):
        raise InputError("env_vars: each line must be NAME=value")
    env = {name: value for name, _, value in pairs}
    if _DEFAULTS_SWITCH in env and engine != "sglang":
        raise InputError(f"{_DEFAULTS_SWITCH} is for SGLang; try --backend sglang")
    for text in (env.pop(_DEFAULTS_SWITCH, script.before), row.extra_args, script.after):
        server.add_command_line(text)
    server.add_env(script.env | env)
    return server


def _accuracy(row: AtomEntry, source: str, note: Note) -> dict[str, Task]:
    with reading("client_command"):
        tasks = lm_eval_command.read_command(row.client_command, note)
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


def _arch(row: AtomEntry, note: Note) -> Archs:
    if arch := arch_of(f"{row.runner} {row.model_name}"):
        return (arch,)
    if row.runner:
        note(f"runner {row.runner} names no GPU, so any architecture is allowed; set gpus.arch")
    return ()
