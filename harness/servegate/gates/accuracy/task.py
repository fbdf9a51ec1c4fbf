"""Loads the lm-eval task that a cell names, refuses what cannot be gated, and grades. Slow to import."""

import dataclasses
import errno
import functools
import traceback
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import datasets
import lm_eval.api.metrics
import lm_eval.tasks
import lm_eval.utils
from lm_eval.api.registry import metric_agg_registry
from lm_eval.tasks._yaml_loader import load_yaml

from servegate import bundled
from servegate.assets.outage import is_outage
from servegate.client.reply import Reply
from servegate.gates.accuracy.data import (
    ARITHMETIC,
    GSM8K,
    GSM8K_HASHES,
    GSM8K_INFERENCEX,
    GSM8K_REPO,
    DataUnavailable,
    arithmetic_splits,
    read_rows,
)
from servegate.gates.accuracy.measurement import Answer, Graded
from servegate.gates.accuracy.spec import AccuracyTask
from servegate.gates.accuracy.task_files import locate_data
from servegate.record.verdict import FaultError, Verdict, fault_error
from servegate.text import nearest

# Indexing lm-eval's thousands of tasks takes longer than all the rest of the start.
_KNOWN_FILES = {
    GSM8K: Path(lm_eval.tasks.__file__).parent / "gsm8k" / "gsm8k.yaml",
    **{name: bundled.FIXTURES / "tasks" / f"{name}.yaml" for name in (GSM8K_INFERENCEX, ARITHMETIC)},
}

_PREFERRED_FILTER = "flexible-extract"
_MEANS = ("mean", "nanmean")
_FILE_FORMATS = ("json", "csv", "parquet", "text", "arrow")
_index = functools.cache(lm_eval.tasks.TaskManager)
_refusal = functools.partial(fault_error, Verdict.CONFIG)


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


def check_definition(spec: AccuracyTask) -> bool:
    """Refuses what its file shows, and runs none of its code. True where its data needs no network."""
    try:
        _check_gateable(spec.task, config := load_yaml(_find(spec.task), resolve_func=False))
        # A class of its own may have other filters and metrics than its file.
        if "class" not in config:
            _gated_filter(spec, [each["name"] for each in config.get("filter_list") or [{"name": "none"}]])
            _check_shots(spec, config.get("num_fewshot"))
            if (metrics := config.get("metric_list")) and not any(map(_may_be_gated, metrics)):
                raise _no_metric(spec, (Path(each["metric"]).name for each in metrics))
    except FaultError:
        raise
    except Exception as error:  # noqa: BLE001 - a file may hold anything
        raise _unloadable(spec.task, error) from None
    on_disk = config.get("dataset_path") in _FILE_FORMATS and "://" not in str(config.get("dataset_kwargs"))
    return spec.task == ARITHMETIC or (on_disk and not config.keys() & {"class", "custom_dataset"})


def _may_be_gated(metric: dict[str, Any]) -> bool:
    default = getattr(metric_agg_registry.get(metric["metric"], None), "__name__", "mean")
    # A `!function` has a path here, and its own name only once it is imported.
    aggregation = metric.get("aggregation", default)
    return (aggregation in _MEANS or "/" in aggregation) and bool(metric.get("higher_is_better", True))


def _build(name: str, data: Path | None) -> Any:
    path = _find(name)
    # Checked first, because resolving a task's functions runs its imports.
    _check_gateable(name, load_yaml(path, resolve_func=False))
    locate_data(config := load_yaml(path), path)
    splits = None
    if name == ARITHMETIC:
        splits = arithmetic_splits()
    elif data and (config.get("dataset_path"), config.get("dataset_name")) == (GSM8K_REPO, "main"):
        splits = {split: read_rows(data / f"{split}.jsonl") for split in GSM8K_HASHES}
    if splits:

        def checked_rows(**_metadata: object) -> Any:
            tables = {key: datasets.Dataset.from_list(rows) for key, rows in splits.items()}
            return datasets.DatasetDict(tables)

        config["custom_dataset"] = checked_rows
    (task,) = lm_eval.tasks.TaskManager(include_defaults=False).load(config)["tasks"].values()
    return task


def _find(name: str) -> Path:
    if name in _KNOWN_FILES:
        return _KNOWN_FILES[name]
    if name.endswith((".yaml", ".yml")):
        path = Path(name).expanduser().absolute()
        if not path.is_file():
            raise _refusal(f"task: there is no file {path}")
        return path
    manager = _index()
    if name in manager.all_subtasks:
        return Path(manager.task_index[name].yaml_path)
    names = [*manager.all_subtasks, GSM8K_INFERENCEX, ARITHMETIC]
    close = nearest(name, names)
    advice = f"Did you mean {close}?" if close else "`lm_eval ls subtasks` lists the tasks."
    if name in manager.all_tasks:
        raise _refusal(f"task: {name} is a group of tasks; name one of them", advice=advice)
    raise _refusal(f"task: lm-eval has no task {name}", advice=advice)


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
    raise _refusal(f"task: {name} {reason}")


def _unloadable(name: str, error: Exception) -> FaultError:
    reason = " ".join(f"{type(error).__name__}: {error}".split())
    if (outage := is_outage(error)) or isinstance(error, datasets.exceptions.DatasetNotFoundError):
        advice = "Run it once where the hub can be reached; lm-eval keeps data sets in HF_HOME."
        return DataUnavailable.of(name, reason, advice, outage=outage)
    return _refusal(f"task: lm-eval cannot load {name}", evidence=reason)


def _shots(spec: AccuracyTask, task: Any) -> int:
    own: int | None = task.get_config("num_fewshot")
    _check_shots(spec, own)
    shots = (own or 0) if spec.shots is None else spec.shots
    if shots and shots > (available := len(examples(task))):
        raise _refusal(f"shots: {shots} asked for, but {spec.task} has {available} examples")
    return shots


def _check_shots(spec: AccuracyTask, own: int | None) -> None:
    if own == 0 and spec.shots:
        raise _refusal(f"shots: {spec.task} is defined with no examples; remove `shots`")


def _gated_filter(spec: AccuracyTask, names: list[str]) -> str:
    if spec.filter is None:
        return _PREFERRED_FILTER if _PREFERRED_FILTER in names else names[0]
    if spec.filter not in names:
        close = nearest(spec.filter, names)
        cause = f"filter: {spec.task} has no filter {spec.filter}, only {', '.join(names)}"
        raise _refusal(cause, advice=f"Did you mean {close}?" if close else "Name one of those.")
    return spec.filter


def _no_metric(spec: AccuracyTask, metrics: Iterable[str]) -> FaultError:
    cause = f"task: {spec.task} is not scored by its share of right answers, so it cannot be gated"
    return _refusal(cause, evidence=f"its metrics: {', '.join(metrics)}")


def examples(task: Any) -> list[dict[str, object]]:
    return list(task.sampler.df) if hasattr(task, "sampler") else []


class Grader:
    """Applies a task's filters and gated metric to one reply at a time, so that a run can end early."""

    def __init__(self, task: Any, spec: AccuracyTask) -> None:
        self._task = task
        self._spec = spec
        self._filters = {ensemble.name: ensemble for ensemble in task._filters}
        self.filter = _gated_filter(spec, list(self._filters))
        self.metric = self._gated_metric()
        self.reasoning_fallback = bool((task.config.metadata or {}).get("reasoning_fallback"))

    def graded_text(self, reply: Reply) -> str:
        return reply.text or (reply.reasoning if self.reasoning_fallback else "")

    def grade(self, instance: Any, reply: Reply) -> Graded:
        # lm-eval fills in the instance itself later, for its own files.
        copy = dataclasses.replace(instance, resps=[self.graded_text(reply)], filtered_resps={})
        correct = {}
        for name, ensemble in self._filters.items():
            ensemble.apply([copy])
            correct[name] = self._is_correct(copy.doc, copy.filtered_resps[name])
        question = copy.doc.get("question")
        answer = Answer(
            index=copy.doc_id,
            question=question if isinstance(question, str) else str(self._task.doc_to_text(copy.doc)),
            target=str(self._task.doc_to_target(copy.doc)).rpartition("#### ")[2],
            text=reply.text,
            extracted=str(copy.filtered_resps[self.filter]),
            correct=correct[self.filter],
            reasoning=reply.reasoning,
            past_stop=reply.past_stop or "",
            finish_reason=reply.finish_reason,
            prompt_tokens=reply.prompt_tokens,
            completion_tokens=reply.completion_tokens,
            truncated=reply.truncated(self._spec.max_tokens),
            empty=not reply.text.strip(),
        )
        return Graded(answer=answer, correct=correct)

    def _is_correct(self, doc: dict[str, Any], extracted: object) -> bool:
        value = self._task.process_results(doc, [extracted]).get(self.metric)
        if value not in (0, 1):
            cause = f"task: {self._spec.task} does not mark answers right or wrong, so it cannot be gated"
            raise _refusal(cause, evidence=f"{self.metric} gave {value!r}")
        return bool(value)

    def _gated_metric(self) -> str:
        aggregations, higher = self._task.aggregation(), self._task.higher_is_better()
        for metric, aggregation in aggregations.items():
            if getattr(aggregation, "__name__", None) in _MEANS and higher.get(metric):
                return str(metric)
        raise _no_metric(self._spec, aggregations)
