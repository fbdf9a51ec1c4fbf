"""Loads the lm-eval task that a cell names, and refuses what cannot be gated. Worker only."""

import difflib
import errno
import functools
import traceback
from pathlib import Path
from typing import Any

import datasets
import lm_eval.tasks
import lm_eval.utils
from lm_eval.tasks._yaml_loader import load_yaml

from servegate import bundled
from servegate.assets.outage import is_outage
from servegate.gates.accuracy import arithmetic, gsm8k
from servegate.gates.accuracy.data import DataUnavailable
from servegate.gates.accuracy.rows import read_rows
from servegate.gates.accuracy.spec import AccuracyTask
from servegate.record.verdict import FaultError, Verdict, fault_error

# Indexing lm-eval's thousands of tasks takes longer than all the rest of the start.
_KNOWN_FILES = {
    gsm8k.NAME: Path(lm_eval.tasks.__file__).parent / "gsm8k" / "gsm8k.yaml",
    **{name: bundled.FIXTURES / "tasks" / f"{name}.yaml" for name in (gsm8k.INFERENCEX, arithmetic.NAME)},
}


def load_task(spec: AccuracyTask, data: Path | None) -> Any:
    """The task, set up as the `lm_eval` command would with the cell's settings as its flags."""
    # lm-eval compiles a template anew for every example of every prompt.
    lm_eval.utils.env.from_string = functools.cache(lm_eval.utils.env.from_string)
    try:
        task = _build(spec.task, data)
    except (FaultError, MemoryError):
        raise
    except Exception as error:
        if getattr(error, "errno", None) in (errno.ENOSPC, errno.EDQUOT):
            raise
        traceback.print_exception(error)
        raise _unloadable(spec.task, error) from None

    settings: dict[str, Any] = {**spec.gen_kwargs, "max_gen_toks": spec.max_tokens}
    if spec.stop is not None:
        settings["until"] = list(spec.stop)
    task.config.generation_kwargs.pop("max_tokens", None)
    task.set_config("generation_kwargs", settings, update=True)
    task.set_config("num_fewshot", _shots(spec, task))
    task.set_fewshot_seed(spec.seed)
    return task


def _build(name: str, data: Path | None) -> Any:
    path = _find(name)
    # Checked first, because resolving a task's functions runs its imports.
    _check_gateable(name, load_yaml(path, resolve_func=False))
    config = load_yaml(path)
    splits = None
    if name == arithmetic.NAME:
        splits = arithmetic.splits()
    elif data and (config.get("dataset_path"), config.get("dataset_name")) == (gsm8k.REPO, "main"):
        splits = {split: read_rows(data / f"{split}.jsonl") for split in gsm8k.HASHES}
    if splits:

        def checked_rows(**_metadata: object) -> Any:
            return datasets.DatasetDict(
                {key: datasets.Dataset.from_list(rows) for key, rows in splits.items()}
            )

        config["custom_dataset"] = checked_rows
    (task,) = lm_eval.tasks.TaskManager(include_defaults=False).load(config)["tasks"].values()
    return task


def _find(name: str) -> Path:
    if name in _KNOWN_FILES:
        return _KNOWN_FILES[name]
    if name.endswith((".yaml", ".yml")):
        path = Path(name).expanduser().absolute()
        if not path.is_file():
            raise fault_error(Verdict.CONFIG, f"task: there is no file {path}")
        return path
    manager = lm_eval.tasks.TaskManager()
    if name in manager.all_subtasks:
        return Path(manager.task_index[name].yaml_path)
    names = [*manager.all_subtasks, gsm8k.INFERENCEX, arithmetic.NAME]
    nearest = " or ".join(difflib.get_close_matches(name.lower(), names, n=3))
    advice = f"Did you mean {nearest}?" if nearest else "`lm_eval ls subtasks` lists the tasks."
    if name in manager.all_tasks:
        raise fault_error(
            Verdict.CONFIG, f"task: {name} is a group of tasks; name one of them", advice=advice
        )
    raise fault_error(Verdict.CONFIG, f"task: lm-eval has no task {name}", advice=advice)


def _check_gateable(name: str, config: dict[str, Any]) -> None:
    output_type = config.get("output_type", "generate_until")
    if not isinstance(config.get("task"), str):
        reason = "does not define exactly one task"
    elif output_type != "generate_until":
        reason = f"is scored by loglikelihood ({output_type}); only generation tasks can be gated"
    elif config.get("unsafe_code"):
        reason = "would run the model's code on this machine"
    elif config.get("doc_to_image") or config.get("doc_to_audio"):
        reason = "needs images or sound; only text is sent"
    elif config.get("repeats", 1) != 1:
        reason = "votes over several answers to each question; only single answers can be gated"
    else:
        return
    raise fault_error(Verdict.CONFIG, f"task: {name} {reason}")


def _unloadable(name: str, error: Exception) -> FaultError:
    reason = " ".join(f"{type(error).__name__}: {error}".split())
    if (outage := is_outage(error)) or isinstance(error, datasets.exceptions.DatasetNotFoundError):
        advice = "Run it once where the hub can be reached; lm-eval keeps data sets in HF_HOME."
        return DataUnavailable.of(name, reason, advice, outage=outage)
    return fault_error(Verdict.CONFIG, f"task: lm-eval cannot load {name}", evidence=reason)


def _shots(spec: AccuracyTask, task: Any) -> int:
    own: int | None = task.get_config("num_fewshot")
    if own == 0 and spec.shots:
        raise fault_error(Verdict.CONFIG, f"shots: {spec.task} is defined with no examples; remove `shots`")
    shots = (own or 0) if spec.shots is None else spec.shots
    if shots and shots > (available := len(examples(task))):
        raise fault_error(
            Verdict.CONFIG, f"shots: {shots} asked for, but {spec.task} has {available} examples"
        )
    return shots


def examples(task: Any) -> list[dict[str, object]]:
    return list(task.sampler.df) if hasattr(task, "sampler") else []
