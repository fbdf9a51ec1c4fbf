"""Finds what a run would refuse of a task, with no network and no server."""

import tempfile
from contextlib import closing, suppress
from functools import cache
from pathlib import Path

from servegate.gates.accuracy.data import ARITHMETIC, GSM8K_TASKS, DataUnavailable, arithmetic_splits
from servegate.gates.accuracy.evaluation import Evaluation
from servegate.gates.accuracy.spec import AccuracyTask
from servegate.record.verdict import Fault, FaultError, Verdict, fault_error

_DECIDING = {"task", "api", "shots", "filter"}


def check_task(spec: AccuracyTask, name: str) -> None:
    """Raises `FaultError`, with the field at fault in the cell's task `name`."""
    # lm-eval takes seconds to import.
    usual = spec.task in GSM8K_TASKS or (
        spec.task == ARITHMETIC and (spec.shots or 0) <= len(arithmetic_splits()["train"])
    )
    if (spec.filter is not None or not usual) and (
        fault := _refusal(spec.model_dump_json(include=_DECIDING))
    ):
        cause = ": ".join(filter(None, (f"accuracy.{name}.{fault.cause}", fault.evidence)))
        raise fault_error(Verdict.CONFIG, cause, advice=fault.advice or "Mend the task, or name another.")


@cache
def _refusal(settings: str) -> Fault | None:
    """Many cells share a task."""
    from servegate.gates.accuracy.task import check_definition

    spec = AccuracyTask.model_validate_json(settings).model_copy(update={"limit": 1})
    try:
        if check_definition(spec):
            _build_a_prompt(spec)
    except FaultError as error:
        # Any other is this machine's trouble, and says nothing of the task.
        return error.fault if error.fault.verdict is Verdict.CONFIG else None
    return None


def _build_a_prompt(spec: AccuracyTask) -> None:
    with (
        tempfile.TemporaryDirectory(prefix="servegate-") as folder,
        suppress(DataUnavailable),
        closing(Evaluation(spec, None, folder=Path(folder), name="task")) as evaluation,
    ):
        evaluation.await_prepared(lambda _: None)
