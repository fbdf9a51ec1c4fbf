"""Readies a cell's measurements while its server loads, takes them, and has them judged."""

import random
import shutil
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from typing import TYPE_CHECKING

from servegate.assets.weights import Weights
from servegate.backends.registry import backend_for
from servegate.backends.tiers.capacity import tier_tokens
from servegate.catalog.cell import Cell
from servegate.client.client import Client
from servegate.client.stop_strings import stops_work
from servegate.config.options import Options
from servegate.diagnosis import log
from servegate.gates import judgement as required
from servegate.gates.accuracy.data import Data, DataUnavailable, prepare_data
from servegate.gates.accuracy.evaluation import Evaluation
from servegate.gates.accuracy.judgement import judge_accuracy
from servegate.gates.accuracy.measurement import Answer, read_answers
from servegate.gates.accuracy.symptoms import overruns
from servegate.gates.accuracy.task_files import carry
from servegate.gates.accuracy.threshold import should_stop_early
from servegate.gates.base import Case
from servegate.gates.baseline import Baseline, baseline_path, load_baseline
from servegate.gates.offload.gate import judge_offload
from servegate.gates.offload.proof import prove_offload
from servegate.gates.perf.point import Point
from servegate.gates.perf.profiler import profiling
from servegate.gates.perf.spec import FixedLength
from servegate.gates.traces.spec import Traces
from servegate.gates.workloads.judgement import judge_perf
from servegate.progress import Status
from servegate.record.result import Outcome
from servegate.record.verdict import Fault, FaultError, Verdict
from servegate.runner.deployment import PROFILES
from servegate.runner.recorder import Recorder
from servegate.runner.repro import BASELINE
from servegate.serving.supervisor import Supervisor

if TYPE_CHECKING:
    from servegate.gates.traces.replay import Replay

_PROFILED_TOKENS = 32
"""A trace grows with every decode step."""


class Bench:
    def __init__(
        self, cell: Cell, cases: Sequence[Case], options: Options, recorder: Recorder, status: Status
    ):
        self.left_out: dict[Case, Fault] = {}
        """Optional tasks whose data cannot be had, and tests that lack a gate which is required."""
        self._cell = cell
        self._pending = [case for case in cases if case.kind not in ("custom", "quick_check")]
        self._options = options
        self._recorder = recorder
        self._status = status
        self._baseline: Baseline | None = None
        self._tokenizer = cell.model.repo
        self._data: dict[str, Data] = {}
        self._evaluations: dict[Case, Evaluation] = {}
        self._loads: dict[Case, Point | Replay] = {}

    def check_inputs(self) -> None:
        """Baselines, data sets, task names and trace files: all before anything large is fetched."""
        options, folder = self._options, self._recorder.folder
        if options.baselines and (baseline := load_baseline(options.baselines, self._cell.id)):
            self._baseline = baseline
            (folder / BASELINE).mkdir(exist_ok=True)
            shutil.copy(baseline_path(options.baselines, self._cell.id), folder / BASELINE)
        elif options.no_baseline and any(case.kind != "offload" for case in self._pending):
            self._recorder.note(options.no_baseline)
        for case in self._pending if options.require_gate else ():
            if fault := required.foreseen(self._cell, case.outcome(Verdict.PASSED), self._baseline):
                self.left_out[case] = fault
        self._pending = [case for case in self._pending if case not in self.left_out]
        for case in list(self._pending):
            if case.kind == "accuracy":
                self._check_task(case)
            elif case.kind == "perf" and case.agentic:
                replay = self._load(case)
                assert not isinstance(replay, Point)
                replay.prepare(self._status.progress)
                self._dismiss(case)

    def get_ready(self, weights: Sequence[Weights]) -> None:
        """Start the workers that the server's start will hide."""
        if weights:
            self._tokenizer = str(weights[0].path)
        for case in self._pending:
            if case.kind == "accuracy":
                self._evaluation(case)
        if first := next((case for case in self._pending if case.kind == "perf" and not case.agentic), None):
            point = self._load(first)
            assert isinstance(point, Point)
            point.prepare()

    def check(self) -> None:
        for evaluation in self._evaluations.values():
            evaluation.check()

    def measure(self, case: Case, supervisor: Supervisor, outcome: Outcome) -> None:
        """Fills `outcome` as it goes, so that a crash keeps the timeline that led up to it."""
        take = {"accuracy": self._accuracy, "perf": self._perf, "offload": self._offload}[case.kind]
        try:
            take(case, supervisor, outcome)
        finally:
            self._dismiss(case)
        assert outcome.judgement
        outcome.verdict = outcome.judgement.verdict

    def done(self, case: Case) -> None:
        with suppress(ValueError):
            self._pending.remove(case)

    def profile(
        self, case: Case, supervisor: Supervisor, outcome: Outcome, reclaim: Callable[[], None]
    ) -> None:
        """One short, unmeasured round of the point's requests, under the engine's profiler."""
        spec, root = self._cell.perf[case.name], self._recorder.folder / PROFILES
        if not isinstance(spec, FixedLength):
            self._recorder.note(
                "Trace replays are not profiled; --cell-profile needs a fixed-length workload."
            )
            return
        short = {"requests": case.concurrency, "warmup": 0, "output": _PROFILED_TOKENS}
        point = self._point(spec.model_copy(update=short), case, name=f"{case.name}-profiled")
        try:
            with supervisor.watch(self._status.progress) as watch, profiling(supervisor.endpoint, watch):
                point.run(supervisor.endpoint, watch)
        except FaultError as error:
            said = f": {error.fault.evidence}" if error.fault.evidence else "."
            self._recorder.note(f"{case.test} has no profile: {error}{said}")
            return
        finally:
            point.close()
        reclaim()
        taken = {other.profile for other in self._recorder.result.outcomes}
        # Files only: ATOM makes a folder for each rank as it starts, and writes the next trace there too.
        names = [path.relative_to(root) for path in root.rglob("*") if path.is_file()]
        try:
            for name in (name for name in names if f"{PROFILES}/{name.parts[0]}" not in taken):
                (root / case.test / name).parent.mkdir(parents=True, exist_ok=True)
                (root / name).rename(root / case.test / name)
                outcome.profile = f"{PROFILES}/{case.test}"
        except OSError as error:
            self._recorder.note(f"The traces of {case.test} stay in {PROFILES}/: {error}.")

    def close(self) -> None:
        for case in [*self._evaluations, *self._loads]:
            self._dismiss(case)

    def _dismiss(self, case: Case) -> None:
        """A worker measures once, so a retry gets a new one."""
        if worker := self._evaluations.pop(case, None) or self._loads.pop(case, None):
            worker.close()

    def _check_task(self, case: Case) -> None:
        spec, options = self._cell.accuracy[case.name], self._options
        if (file := self._cell.locate(spec.task)).is_file():
            for left in carry(file, self._recorder.folder, case.name, self._recorder.masker):
                self._recorder.note(f"Not kept with the results, so `servegate repro` needs it here: {left}.")
        try:
            data = prepare_data(
                spec, data_dir=options.data, site=options.site, progress=self._status.progress
            )
            self._data[case.name] = data
            if (evaluation := self._evaluation(case)).needs_wait:
                evaluation.await_prepared(self._status.progress)
        except DataUnavailable as error:
            if not spec.optional:
                raise
            self.left_out[case] = error.fault.model_copy(update={"verdict": Verdict.SKIPPED})
            self._dismiss(case)
            self.done(case)

    def _evaluation(self, case: Case) -> Evaluation:
        if case not in self._evaluations:
            spec = self._cell.accuracy[case.name]
            if (file := self._cell.locate(spec.task)).is_file():
                spec = spec.model_copy(update={"task": str(file)})
            data, folder = self._data[case.name], self._recorder.folder
            self._evaluations[case] = Evaluation(spec, data, folder=folder, name=case.name)
        return self._evaluations[case]

    def _load(self, case: Case) -> "Point | Replay":
        if case not in self._loads:
            spec = self._cell.perf[case.name]
            self._loads[case] = (
                self._replay(spec, case) if isinstance(spec, Traces) else self._point(spec, case)
            )
        return self._loads[case]

    def _point(self, spec: FixedLength, case: Case, name: str | None = None) -> Point:
        assert case.concurrency
        return Point(
            spec,
            case.concurrency,
            seed=self._options.seed,
            dialect=backend_for(self._cell).dialect,
            folder=self._recorder.folder,
            name=name or case.name,
            gpus=self._cell.gpus.count,
            overshoot=backend_for(self._cell).overshoot(self._cell),
        )

    def _replay(self, spec: Traces, case: Case) -> "Replay":
        from servegate.gates.traces.replay import Replay

        assert case.concurrency
        return Replay(
            spec,
            case.concurrency,
            cell=self._cell,
            site=self._options.site,
            seed=self._options.seed,
            folder=self._recorder.folder,
            name=case.name,
            gpus=self._cell.gpus.count,
            tokenizer=spec.tokenizer or self._tokenizer,
        )

    def _accuracy(self, case: Case, supervisor: Supervisor, outcome: Outcome) -> None:
        spec, evaluation = self._cell.accuracy[case.name], self._evaluation(case)
        shortened = spec.shortened
        if spec.threshold_limit is None:
            # A repro of a result whose cell was stored without it.
            shortened = f"accuracy.{case.name}.limit" in self._recorder.result.used.overridden
        earlier = self._baseline.accuracy.get(case.name) if self._baseline else None
        lost = partial(should_stop_early, spec, shortened=shortened, baseline=earlier)
        with supervisor.watch(self._status.progress) as watch:
            try:
                accuracy = evaluation.run(supervisor.endpoint, watch, lost)
            finally:
                outcome.activity = watch.activity()
        outcome.accuracy = accuracy
        answers = read_answers(self._recorder.folder, accuracy)
        outcome.judgement = judge_accuracy(
            spec,
            accuracy,
            answers,
            name=case.name,
            baseline=self._baseline,
            speculation=self._cell.speculation,
            counters=outcome.activity.counters,
            shortened=shortened,
            stops_by_token=bool(overruns(answers, spec))
            and self._stops_by_token(supervisor, answers, chat=spec.api == "chat"),
        )

    def _stops_by_token(self, supervisor: Supervisor, answers: Sequence[Answer], *, chat: bool) -> bool:
        """Whether answers ran past a stop string only because it was spelt in other tokens, as on ATOM."""
        if self._cell.backend not in ("atom", "custom"):
            return False
        # ATOM's word for a stop string that it did match.
        if any(answer.finish_reason == "stop_sequence" for answer in answers):
            return True
        with supervisor.watch(self._status.progress) as watch:
            works = stops_work(supervisor.endpoint, watch, chat=chat)
        return self._cell.backend == "atom" if works is None else works

    def _perf(self, case: Case, supervisor: Supervisor, outcome: Outcome) -> None:
        load, used = self._load(case), self._recorder.result.used
        with supervisor.watch(self._status.progress, telemetry=True) as watch:
            try:
                perf = load.run(supervisor.endpoint, watch)
            finally:
                outcome.activity = activity = watch.activity()
        if activity.counters.hit_rate is not None:
            perf.metrics["hit_rate"] = activity.counters.hit_rate
        if activity.energy and activity.energy.joules is not None and perf.output_tokens:
            perf.metrics["joules_per_token"] = activity.energy.joules / perf.output_tokens
        outcome.perf = perf
        outcome.judgement = judge_perf(
            self._cell.perf[case.name],
            perf,
            test=case.test,
            points=sum(len(workload.concurrency) for workload in self._cell.perf.values()),
            gpu_model=used.gpus[0].model if used.gpus else "",
            gpu_count=len(used.gpus),
            forced_acceptance=used.forced_acceptance,
            baseline=self._baseline,
            counters=activity.counters,
        )

    def _offload(self, _case: Case, supervisor: Supervisor, outcome: Outcome) -> None:
        with supervisor.watch(self._status.progress) as watch:
            # A fresh seed: a server that was attached to may have seen an earlier run's prompts.
            seed, forced = random.getrandbits(64), bool(self._recorder.result.used.forced_acceptance)
            outcome.offload = prove_offload(supervisor, watch, seed, forced=forced)
        outcome.offload.tier_tokens = tier_tokens(
            self._cell,
            self._recorder.result.used,
            log=log.ends(self._recorder.folder / "server.log"),
            metrics=Client(supervisor.endpoint).fetch("/metrics"),
        )
        outcome.judgement = judge_offload(outcome.offload)
