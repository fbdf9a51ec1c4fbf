"""A model still answers correctly: one test for each task under a cell's `accuracy`."""

import math
from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

from servegate.backends.rules.general import CONTEXT_LENGTH, STRING_BOOLEAN, string_booleans
from servegate.backends.rules.rule import Rule, RuleContext
from servegate.catalog.cell import Cell, Speculation
from servegate.catalog.spec import Problems
from servegate.config.options import Options
from servegate.errors import InputError
from servegate.gates.accuracy.baseline import TaskBaseline
from servegate.gates.accuracy.comparison import compare_tasks, compare_with_baseline
from servegate.gates.accuracy.data import ARITHMETIC, DataUnavailable, prepare_data
from servegate.gates.accuracy.evaluation import Evaluation
from servegate.gates.accuracy.judgement import judge_accuracy
from servegate.gates.accuracy.measurement import Accuracy, read_answers
from servegate.gates.accuracy.spec import AccuracyTask
from servegate.gates.accuracy.symptoms import overruns
from servegate.gates.accuracy.task_check import check_task
from servegate.gates.accuracy.task_files import keep_task, restore_task
from servegate.gates.accuracy.threshold import should_stop_early
from servegate.gates.base import SECONDS_PER_TOKEN, Case, Gate, Service, Summary
from servegate.record.judgement import Judgement
from servegate.record.verdict import FaultError, Verdict

# Round guesses, which docs/ci.md states.
_QUESTIONS, _ANSWER_TOKENS = 1319, 512
_EXTENT = "{questions} questions, {truncated} truncated, {empty} empty"


def _string_boolean(context: RuleContext) -> Problems:
    for name, task in context.cell.accuracy.items():
        yield from string_booleans(task.gen_kwargs, ("accuracy", name, "gen_kwargs"))


def _context_length(context: RuleContext) -> Problems:
    length = context.requested.context_length or 0
    for name, task in context.cell.accuracy.items():
        if 0 < length <= task.max_tokens:
            room = f"{task.max_tokens} leaves no room for a prompt in {context.context_flag} {length}"
            yield ("accuracy", name, "max_tokens"), f"{room}; lower it or raise that"


def _forced(context: RuleContext) -> Problems:
    if not context.cell.accuracy:
        return
    fix = "a cell that forces acceptance cannot have accuracy tasks; move them to an unforced cell"
    if context.cell.speculation and context.cell.speculation.forced:
        yield ("speculation", "forced"), fix
    elif forced := context.backend.forced(replace(context.command, env=context.env)):
        yield forced.field, fix


def _located(cell: Cell, task: AccuracyTask) -> AccuracyTask:
    return task.model_copy(update={"task": str(file)}) if (file := cell.locate(task.task)).is_file() else task


class AccuracyGate(Gate[Accuracy]):
    """Has lm-eval put one task to the server, and judges the answers."""

    name = "accuracy"
    settings_type = dict[str, AccuracyTask]
    measurement_type = Accuracy
    baseline_type = TaskBaseline
    checks = ("threshold", "baseline", "acceptance", "output")
    summary = Summary(
        "Accuracy",
        "score",
        columns={"Score": f"**{{score}}**<br>{_EXTENT}"},
        lines=[[f"score {{score}} on {_EXTENT}"]],
        noun="score",
        trends={"score": True},
    )
    rules = (
        replace(STRING_BOOLEAN, check=_string_boolean),
        replace(CONTEXT_LENGTH, check=_context_length),
        Rule("forced_accuracy", "Forced acceptance keeps wrong draft tokens", _forced, firm=True),
    )
    fixture = "accuracy_task"
    test = "tests/accuracy/test_accuracy.py::test_accuracy"
    order = 20
    compare = staticmethod(compare_tasks)
    compare_with_baseline = staticmethod(compare_with_baseline)

    settings: AccuracyTask
    _data: Path | None
    _evaluation: Evaluation | None = None

    @classmethod
    def cases(cls, cell: Cell) -> Iterator[Case]:
        for name, task in cell.accuracy.items():
            rounds = math.ceil(min(task.limit or _QUESTIONS, _QUESTIONS) / task.concurrency)
            seconds = rounds * min(task.max_tokens, _ANSWER_TOKENS) * SECONDS_PER_TOKEN
            yield Case(cls.name, name, agentic=cell.agentic, seconds=seconds, connections=task.concurrency)

    def lacking_limit(self) -> str | None:
        return f"`accuracy.{self.case.name}.threshold`" if self.settings.threshold is None else None

    def preflight(self) -> None:
        context, progress = self.context, self.context.status.progress
        if (file := self.cell.locate(self.settings.task)).is_file():
            for left in keep_task(file, context.folder, self.case.name, context.masker):
                context.note(f"Not copied to the results, so `servegate repro` needs the original: {left}.")
        try:
            self._data = prepare_data(self.settings, context.options, progress)
            if (evaluation := self._started()).needs_wait:
                evaluation.await_prepared(progress)
        except DataUnavailable as error:
            if not self.settings.optional:
                raise
            raise FaultError(error.fault.model_copy(update={"verdict": Verdict.SKIPPED})) from None

    def warm_up(self) -> None:
        self._started()

    def poll(self) -> None:
        if self._evaluation:
            self._evaluation.check()

    def measure(self, service: Service) -> Accuracy:
        from servegate.client.stop_strings import stops_work

        spec, endpoint, watch = self.settings, service.endpoint, service.watch
        stop_early = partial(should_stop_early, spec, shortened=self._shortened, baseline=self.stored)
        accuracy = self._started().run(endpoint, watch, stop_early if "threshold" in self.expected else None)
        self._counters = watch.activity().counters
        self._answers = answers = read_answers(self.context.folder, accuracy)
        # Answers may have run past a stop string only because it was spelt in other tokens, as on ATOM.
        self._stops_by_token = False
        if (by_token := endpoint.dialect.stops_by_token) is not False and overruns(answers, spec):
            # ATOM's word for a stop string that it did match.
            matched = any(answer.finish_reason == "stop_sequence" for answer in answers)
            works = matched or stops_work(endpoint, watch, chat=spec.api == "chat")
            self._stops_by_token = bool(by_token if works is None else works)
        return accuracy

    def judge(self, measured: Accuracy, checks: Collection[str]) -> Judgement:
        spec, floors = self.settings, self.cell.speculation
        return judge_accuracy(
            spec if "threshold" in checks else spec.model_copy(update={"threshold": None}),
            measured,
            self._answers,
            name=self.case.name,
            baseline=self.baseline if "baseline" in checks else None,
            speculation=floors if "acceptance" in checks or not floors else Speculation(),
            counters=self._counters,
            shortened=self._shortened,
            stops_by_token=self._stops_by_token,
            output="output" in checks,
        )

    def close(self) -> None:
        """lm-eval's process measures once, so a retry gets a new one."""
        evaluation, self._evaluation = self._evaluation, None
        if evaluation:
            evaluation.close()

    @property
    def _shortened(self) -> bool:
        if self.settings.threshold_limit is None:
            # A repro of a result whose cell was stored without it.
            return f"accuracy.{self.case.name}.limit" in self.context.overridden
        return self.settings.shortened

    def _started(self) -> Evaluation:
        if self._evaluation is None:
            spec = _located(self.cell, self.settings)
            self._evaluation = Evaluation(spec, self._data, folder=self.context.folder, name=self.case.name)
        return self._evaluation

    @classmethod
    def describe(cls, cell: Cell, cases: Sequence[Case]) -> Iterator[str]:
        for case in cases:
            task = cell.accuracy[case.name]
            shots = "" if task.shots is None else f", {task.shots}-shot"
            questions = f"{task.limit} questions" if task.limit else "all questions"
            gate = "no threshold" if task.threshold is None else f"threshold {task.threshold:g}"
            yield f"accuracy {case.name}: {task.task} on {task.api}{shots}, {questions}, {gate}"

    @classmethod
    def check_inputs(cls, cell: Cell, case: Case, options: Options | None) -> str | None:
        task = cell.accuracy[case.name]
        if options is None:
            check_task(_located(cell, task), case.name)
            return None
        try:
            folder = prepare_data(task, options, lambda _: None)
        except DataUnavailable as error:
            if not task.optional:
                raise
            return f"{error}; this task is optional"
        return str(folder or ("generated" if task.task == ARITHMETIC else "as the lm-eval task names it"))

    @classmethod
    def restored(cls, cell: Cell, cases: Sequence[Case], folder: Path) -> Cell:
        tasks = {}
        for name, task in cell.accuracy.items():
            file = restore_task(folder, name) or cell.locate(task.task)
            if file.exists():
                task = task.model_copy(update={"task": str(file)})
            elif task.task.endswith((".yaml", ".yml")) and any(case.name == name for case in cases):
                lack = "no such file, and the results hold no copy of this task"
                raise InputError(f"{task.task}: {lack}; run this where that file is")
            tasks[name] = task
        return cell.model_copy(update={"accuracy": tasks})
