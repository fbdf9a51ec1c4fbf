"""One accuracy task, from building its prompts to its score."""

import errno
import time
import traceback
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path

from servegate.client.endpoint import Dialect, Endpoint, Watch
from servegate.gates.accuracy.data import ARITHMETIC, GSM8K_TASKS, DataUnavailable
from servegate.gates.accuracy.measurement import (
    Accuracy,
    Answer,
    Graded,
    LmEvalJob,
    LmEvalReport,
    PromptsBuilt,
)
from servegate.gates.accuracy.spec import AccuracyTask
from servegate.record.masking import Masker
from servegate.record.store import write_atomically
from servegate.record.verdict import Fault, FaultError, Verdict, fault_error
from servegate.worker import Channel, Worker

StopEarly = Callable[[Sequence[Answer], int], bool]

_POLL_SECONDS = 0.2
_PREPARE_SECONDS = 3600
_FINISH_SECONDS = 300
_ENVIRONMENT = {
    "TQDM_DISABLE": "1",
    "HF_DATASETS_DISABLE_PROGRESS_BARS": "1",
    "HF_UPDATE_DOWNLOAD_COUNTS": "0",
    "HF_HUB_ETAG_TIMEOUT": "10",
    "HF_HUB_DOWNLOAD_TIMEOUT": "30",
    # Its only arithmetic is a mean, and starting a thread for each of a GPU node's cores is slow.
    "OPENBLAS_NUM_THREADS": "1",
}


class Evaluation:
    """Starts lm-eval at once, so that its imports and prompts hide behind the server's start."""

    def __init__(self, spec: AccuracyTask, data: Path | None, *, folder: Path, name: str) -> None:
        self.needs_wait = spec.task not in (*GSM8K_TASKS, ARITHMETIC) or spec.filter is not None
        """Only the worker can tell that the task and its data are good."""
        self._spec = spec
        self._name = name
        self._answers_file = Path("accuracy", name, "answers.jsonl")
        self._output = folder.absolute() / self._answers_file.parent
        self._log = self._output / "lm_eval.log"
        self._plan: PromptsBuilt | None = None
        self._error: FaultError | None = None
        self._finished = False
        self._graded: dict[int, Graded] = {}
        job = LmEvalJob(spec=spec, name=name, data=data, output=self._output)
        try:
            self._output.mkdir(parents=True, exist_ok=True)
            self._worker = Worker("lm-eval's process", _run_lm_eval, job, log=self._log, env=_ENVIRONMENT)
        except OSError as error:
            raise fault_error(Verdict.NODE, f"lm-eval cannot be started: {error}") from None

    def check(self) -> None:
        """Raises `FaultError` if preparing has failed. Does not wait."""
        while not self._finished and self._receive(0):
            pass

    def await_prepared(
        self, progress: Callable[[str], None], tick: Callable[[], None] = lambda: None
    ) -> PromptsBuilt:
        self.check()
        if self._plan is None:
            progress(f"preparing {self._name}")
        self._await(lambda: self._plan is not None, _PREPARE_SECONDS, "build the prompts", tick)
        assert self._plan
        return self._plan

    def run(self, endpoint: Endpoint, watch: Watch, should_stop_early: StopEarly | None = None) -> Accuracy:
        """Asks the questions. `should_stop_early` gets the answers so far and the planned count."""

        def beat_and_check() -> None:
            watch.beat()
            watch.check()

        try:
            self._check_context(endpoint)
            plan = self.await_prepared(watch.progress, beat_and_check)
            with watch.measuring():
                # A backend's own dialect may hold a function that cannot be pickled.
                dialect = Dialect(unsupported=endpoint.dialect.unsupported)
                self._worker.send(replace(endpoint, dialect=dialect, admin_key=None))
                count = self._collect(plan.planned, watch, should_stop_early)
            if count == plan.planned:
                # Every answer is in, so the server no longer matters.
                self._await(lambda: self._finished, _FINISH_SECONDS, "write its results", watch.beat)
            self._graded = {index: self._graded[index] for index in range(count)}
        finally:
            self.close()
            unsaved = self._save(Masker(endpoint.secrets))
        if unsaved:
            raise unsaved
        return self._accuracy(plan, count)

    def close(self) -> None:
        self._finished = True
        self._worker.close()

    def _check_context(self, endpoint: Endpoint) -> None:
        if endpoint.context_length is not None and self._spec.max_tokens >= endpoint.context_length:
            raise fault_error(
                Verdict.CONFIG,
                f"max_tokens {self._spec.max_tokens} leaves no room for a question "
                f"in the server's context of {endpoint.context_length} tokens",
                advice=f"Lower accuracy.{self._name}.max_tokens, or raise the server's context length.",
            )

    def _await(self, done: Callable[[], bool], seconds: float, what: str, tick: Callable[[], None]) -> None:
        deadline = time.monotonic() + seconds
        while not done():
            if time.monotonic() > deadline:
                cause = f"lm-eval did not {what} within {seconds} s"
                raise fault_error(Verdict.INTERNAL, cause, advice=f"See {self._log}.")
            tick()
            self._receive(_POLL_SECONDS)

    def _collect(self, planned: int, watch: Watch, should_stop_early: StopEarly | None) -> int:
        """Returns how many questions count. The request timeout and the watchdog bound the wait."""
        # Short answers come back first and are more often wrong, so only an unbroken run is fair.
        unbroken: list[Answer] = []
        watch.progress(f"0/{planned} questions")
        while len(unbroken) < planned:
            watch.check()
            if (report := self._receive(_POLL_SECONDS)) is None:
                continue
            watch.beat()
            if report.graded is None:
                continue
            watch.progress(f"{len(self._graded)}/{planned} questions")
            before = len(unbroken)
            while len(unbroken) in self._graded:
                unbroken.append(self._graded[len(unbroken)].answer)
            grew = before < len(unbroken) < planned
            if should_stop_early and grew and should_stop_early(tuple(unbroken), planned):
                break
        return len(unbroken)

    def _receive(self, timeout: float) -> LmEvalReport | None:
        if self._error:
            raise self._error
        try:
            report: LmEvalReport | None = self._worker.receive(timeout)
        except FaultError as death:
            report = LmEvalReport(fault=death.fault)
        if report is None:
            return None
        if fault := report.fault:
            if fault.verdict is Verdict.INTERNAL:
                fault.advice = f"Please report this, with {self._log}."
            fault.deterministic = fault.verdict is Verdict.CONFIG
            self._error = DataUnavailable(fault) if report.data_unavailable else FaultError(fault)
            raise self._error
        if report.graded:
            self._graded[report.graded.answer.index] = report.graded
        self._plan = report.plan or self._plan
        self._finished |= report.finished
        return report

    def _save(self, masker: Masker) -> FaultError | None:
        """Returns its failure instead of raising it, so as not to hide an earlier one."""
        path = self._output / self._answers_file.name
        answers = masker.record([self._graded[index].answer for index in sorted(self._graded)])
        masker.files([self._log])
        try:
            write_atomically(path, "".join(answer.model_dump_json() + "\n" for answer in answers))
        except OSError as error:
            return fault_error(Verdict.NODE, f"{path} cannot be written: {error.strerror}")
        return None

    def _accuracy(self, plan: PromptsBuilt, count: int) -> Accuracy:
        graded = list(self._graded.values())
        return Accuracy(
            protocol=plan.protocol,
            score=sum(one.answer.correct for one in graded) / count,
            scores={name: sum(one.correct[name] for one in graded) / count for name in graded[0].correct},
            questions=count,
            planned=plan.planned,
            total=plan.total,
            truncated=sum(one.answer.truncated for one in graded),
            empty=sum(one.answer.empty for one in graded),
            answers_file=self._answers_file.as_posix(),
        )


def _run_lm_eval(parent: Channel, job: LmEvalJob) -> None:
    """Runs in the worker, which alone imports lm-eval."""
    try:
        from servegate.gates.accuracy.lm_eval_run import LmEvalRun

        LmEvalRun(job, parent.send, parent.receive).run()
        parent.send(LmEvalReport(finished=True))
    except FaultError as error:
        parent.send(LmEvalReport(fault=error.fault, data_unavailable=isinstance(error, DataUnavailable)))
    except Exception as error:  # noqa: BLE001
        parent.send(LmEvalReport(fault=_unexpected(error)))


def _unexpected(error: Exception) -> Fault:
    evidence = f"{type(error).__name__}: {error}"
    if isinstance(error, MemoryError) or getattr(error, "errno", None) in (errno.ENOSPC, errno.EDQUOT):
        return Fault(verdict=Verdict.NODE, cause="lm-eval ran out of disk or memory", evidence=evidence)
    traceback.print_exception(error)
    return Fault(verdict=Verdict.INTERNAL, cause="lm-eval failed", evidence=evidence)
