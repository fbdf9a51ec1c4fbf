"""One replay of agent traces at one concurrency."""

import re
import shutil
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from servegate.assets import weights
from servegate.backends.launch import Checkpoint
from servegate.catalog.cell import Cell
from servegate.client.client import Client, run_watched
from servegate.client.endpoint import Endpoint, Watch
from servegate.context import Context
from servegate.diagnosis import log
from servegate.gates.base import Case
from servegate.gates.traces import agentx, corpus, tap, validity
from servegate.gates.traces.agentx import AgentX
from servegate.gates.traces.records import Traffic, read_records
from servegate.gates.traces.spec import Traces
from servegate.gates.workloads.measurement import Perf
from servegate.gates.workloads.metrics import metrics, peak_concurrency, record_requests, seconds
from servegate.gates.workloads.objective import attained
from servegate.record.masking import Masker
from servegate.record.store import write_atomically
from servegate.record.verdict import FaultError, Verdict, fault_error
from servegate.registry import backend_for
from servegate.runtimes.base import Exit, Instance

_POLL = 0.05
_IDLE_LIMIT = agentx.BUILD_TIMEOUT + 300
"""Seconds that AgentX may go without a request. It gives up on building its prompts before that."""
_DROPPED = re.compile(r"rejected_by_maxctx ([\d,]+)")

_fetched: set[tuple[Path, str, str | None]] = set()
"""A cell's points share their tokenizer and corpus."""


class Replay:
    """Runs AgentX against a server, and reads its records into a `Perf`."""

    def __init__(self, spec: Traces, case: Case, cell: Cell, context: Context, tokenizer: str) -> None:
        self._spec, self._case, self._cell = spec, case, cell
        self._site, self._seed = context.options.site, context.options.seed
        self._cell_folder, self._subfolder = context.folder.absolute(), f"perf/{case.test}"
        self._folder = self._cell_folder / self._subfolder
        self._log = self._folder / "agentx.log"
        self._tokenizer = str(local) if (local := cell.locate(tokenizer)).is_dir() else tokenizer
        self._figures: corpus.TraceFigures | None = None
        self._agentx: AgentX | None = None

    def prepare(self, progress: Callable[[str], None]) -> None:
        """All that needs no server: check the traces, install AgentX, and load the tokenizer."""
        self._install(progress)
        self._fetch(progress)

    def _install(self, progress: Callable[[str], None]) -> None:
        backend = backend_for(self._cell)
        if "ignore_eos" in backend.dialect.unsupported:
            cause = f"a trace replay needs `ignore_eos`, which the {self._cell.backend} backend refuses"
            advice = "Use a fixed-length workload, or another backend."
            raise fault_error(Verdict.CONFIG, cause, advice=advice)
        self._figures = corpus.inspect(self._spec, self._cell)
        self._check_fit(backend.requested(self._cell).context_length)
        local = [Checkpoint(self._tokenizer)] if Path(self._tokenizer).is_dir() else []
        for checkpoint in local or backend.checkpoints(self._cell):
            # The node's own copy is the pinned revision, and needs no hub.
            if checkpoint.repo == self._tokenizer and (found := weights.find(checkpoint, self._site)):
                self._tokenizer = str(weights.ready(found, self._site, progress).path)
        self._agentx = AgentX(self._site, progress)

    def _fetch(self, progress: Callable[[str], None]) -> None:
        assert self._agentx
        named = None if self._figures else self._spec.traces
        if (key := (self._agentx.cache, self._tokenizer, named)) not in _fetched:
            progress(f"loading the tokenizer{f' and {named}' if named else ''}")
            self._agentx.fetch(self._tokenizer, named)
            _fetched.add(key)

    def run(self, endpoint: Endpoint, watch: Watch) -> Perf:
        try:
            return self._replay(endpoint, watch)
        finally:
            # Only now, as AgentX's files have been read.
            Masker(endpoint.secrets).files(list(self._folder.rglob("*")))

    def _replay(self, endpoint: Endpoint, watch: Watch) -> Perf:
        if self._agentx is None:
            run_watched(watch, lambda: self._install(watch.progress), beat=True)
        if not Path(self._tokenizer).is_dir():
            run_watched(watch, lambda: self._fetch(watch.progress), beat=True)
        assert self._agentx
        self._check_fit(endpoint.context_length)
        shutil.rmtree(self._folder, ignore_errors=True)
        self._folder.mkdir(parents=True)
        traffic = Traffic()
        with agentx.scratch_folder() as scratch:
            source = corpus.locate(self._spec, self._cell)
            if source:
                run_watched(watch, lambda: corpus.stage(source, scratch / "traces"), beat=True)
            argv = agentx.arguments(
                endpoint,
                scratch / "traces" if source else self._spec.traces,
                tokenizer=self._tokenizer,
                concurrency=self._case.concurrency,
                benchmark_duration=self._spec.duration,
                random_seed=self._seed,
                num_dataset_entries=len(self._figures.traces) if self._figures else agentx.ENTRIES,
                output_artifact_dir=self._folder,
            )
            try:
                with self._agentx.running(
                    argv, scratch, self._log, key=endpoint.api_key, offline=bool(source)
                ) as process:
                    ended = self._follow(process, scratch, traffic, endpoint, watch)
            finally:
                # The same lines as agentx.log, but with no secret taken out.
                shutil.rmtree(self._folder / "logs", ignore_errors=True)
                # Also after a fault: the prompts are cached by now, and no later run would be told.
                dropped = self._dropped(self._agentx, endpoint.context_length)
        if ended.lost or not (traffic.warmup.sent or traffic.warm):
            verdict = Verdict.NODE if ended.lost else Verdict.CONFIG
            raise self._failure(verdict, ended.lost or "AgentX ended before it sent a request")
        return self._perf(traffic, ended, dropped)

    def _check_fit(self, context_length: int | None) -> None:
        smallest = min(trace.peak_context for trace in self._figures.traces) if self._figures else 0
        if context_length and smallest > context_length:
            cause = f"no trace fits a context of {context_length} tokens: the smallest needs {smallest}"
            advice = "Raise the context length, or use shorter traces."
            raise fault_error(Verdict.CONFIG, cause, advice=advice)

    def _follow(
        self, process: Instance, scratch: Path, traffic: Traffic, endpoint: Endpoint, watch: Watch
    ) -> Exit:
        def until(reached: Callable[[], bool]) -> None:
            asked = time.monotonic()
            shown = None
            while not reached():
                over = process.exit() is not None
                tokens = traffic.follow(scratch / tap.EVENTS)
                if over:
                    return
                if tokens or not traffic.waiting:
                    watch.beat()
                watch.check()
                if tokens or traffic.waiting:
                    asked = time.monotonic()
                elif time.monotonic() - asked > _IDLE_LIMIT:
                    raise self._failure(Verdict.INTERNAL, f"AgentX sent nothing for {_IDLE_LIMIT} s")
                if (status := self._status(traffic)) != shown:
                    watch.progress(shown := status)
                time.sleep(_POLL)

        until(lambda: traffic.warm)
        if traffic.warm:
            with watch.measuring():
                (scratch / tap.GO).touch()
                until(lambda: traffic.ended is not None)
        if traffic.profiled.waiting:
            # AgentX gives up sooner than the watchdog. A frozen engine must still be called hung.
            run_watched(watch, lambda: Client(endpoint).generates(2 * self._cell.timeouts.stall + 30))
        until(lambda: False)
        ended = process.exit()
        assert ended
        return ended

    def _status(self, traffic: Traffic) -> str:
        if traffic.ended:
            return "collecting the replay's records"
        if traffic.began:
            elapsed = min(time.time() - traffic.began, self._spec.duration)
            return f"{elapsed:.0f}/{self._spec.duration:g} s, {traffic.profiled.ended} requests"
        return f"{traffic.warmup.ended} warm-up requests" if traffic.warmup.sent else "building the prompts"

    def _dropped(self, tool: AgentX, context_length: int | None) -> int | None:
        """How many traces were too long for the server. None where that cannot be told."""
        if context_length is None:
            return 0
        if self._figures:
            return sum(trace.peak_context > context_length for trace in self._figures.traces)
        # AgentX tells only when it builds the prompts, not when it finds them in its cache.
        memo = tool.cache / "dropped" / f"{self._spec.traces}-{context_length}"
        if found := _DROPPED.search(log.ends(self._log)):
            count = found[1].replace(",", "")
            with suppress(OSError):
                write_atomically(memo, count)
            return int(count)
        with suppress(OSError, ValueError):
            return int(memo.read_text())
        return None

    def _perf(self, traffic: Traffic, ended: Exit, dropped: int | None) -> Perf:
        records = read_records(self._folder)
        rows = records.rows
        problems = validity.problems(records, traffic, self._spec.duration)
        if ended.code != 0 or not records.summarized:
            unfinished = f"AgentX did not finish (exit code {ended.code})"
            problems.append(f"{unfinished}: see {self._subfolder}/agentx.log")
        figures = metrics(rows, gpus=self._cell.gpus.count, gaps_ms=records.gaps_ms)
        figures |= attained(rows, self._spec.objective, asked=traffic.profiled.sent, window=seconds(rows))
        if any(row.error is None for row in rows) and records.theoretical_hit_rate is not None:
            figures["theoretical_hit_rate"] = records.theoretical_hit_rate
        departures = self._departures(dropped)
        comparison = [f"not comparable with InferenceX: {'; '.join(departures)}"] if departures else []
        client = {
            "dropped_traces": dropped,
            "context_overflows": traffic.profiled.overflows,
            "cancelled_requests": traffic.profiled.waiting,
            "warmup_requests": traffic.warmup.sent,
            "peak_concurrency": peak_concurrency(rows),
        }
        return record_requests(
            rows,
            self._cell_folder,
            self._subfolder,
            protocol={
                "client": agentx.REQUIREMENT,
                "traces": f"sha256:{self._figures.sha256}" if self._figures else self._spec.traces,
                "dropped_traces": dropped,
                "duration": self._spec.duration,
                "seed": self._seed,
                "warmup_per_lane": agentx.WARMUP_PER_LANE,
                "tokenizer": self._spec.tokenizer,
                **self._spec.objective_protocol(),
            },
            concurrency=self._case.concurrency,
            agentic=True,
            metrics=figures,
            problems=problems,
            notes=comparison + validity.notes(records, traffic, missed=bool(self._spec.objective)),
            comparable=not departures,
            client={name: value for name, value in client.items() if value is not None},
        )

    def _departures(self, dropped: int | None) -> list[str]:
        found = ["local traces"] if self._figures else []
        if self._spec.duration != agentx.DURATION:
            found.append(f"{self._spec.duration:g} s instead of {agentx.DURATION} s")
        if self._seed != agentx.SEED:
            found.append(f"seed {self._seed} instead of {agentx.SEED}")
        if dropped != 0:
            among = f" of {len(self._figures.traces)}" if self._figures else ""
            count = dropped or "an unknown number of"
            found.append(f"{count}{among} traces dropped as too long for the context")
        return found

    def _failure(self, verdict: Verdict, cause: str) -> FaultError:
        errors = [line for line in log.last_lines(self._log, 200) if re.search(r"\bERROR\b|Error\b", line)]
        evidence = log.clip(errors[0]) if errors else ""
        error = fault_error(verdict, cause, evidence=evidence, advice=f"Read {self._subfolder}/agentx.log.")
        error.fault.log_tail = log.tail(self._log)
        return error
