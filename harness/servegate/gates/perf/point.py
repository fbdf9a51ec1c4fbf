"""Measures one fixed-length workload at one load, or searches for its capacity."""

import math
import secrets
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from functools import cache, partial
from random import Random
from typing import Any

from pydantic import JsonValue

from servegate.catalog.cell import Cell
from servegate.client.endpoint import Endpoint, Watch
from servegate.context import Context
from servegate.gates.base import Case
from servegate.gates.perf import arrivals, validity
from servegate.gates.perf.calibration import calibrate
from servegate.gates.perf.search import Trial, search
from servegate.gates.perf.spec import FixedLength, Range, bounds
from servegate.gates.workloads.measurement import Perf, Step
from servegate.gates.workloads.metrics import metrics, peak_concurrency, record_requests, seconds
from servegate.gates.workloads.objective import attained
from servegate.gates.workloads.spec import LATENCIES
from servegate.loadgen.messages import BatchResult, RequestRow
from servegate.loadgen.pool import Enough, WorkerPool, processes_for, usable_cores
from servegate.loadgen.prompts import RequestSpec, Scale, Target
from servegate.record.activity import Counters
from servegate.record.verdict import Verdict, fault_error
from servegate.registry import backend_for

CLIENT = "servegate-1"
"""To be raised by any change to prompts or timing after which old figures no longer compare."""

_ERROR_LENGTH = 300
_MEASURED = "measured"

Send = Callable[..., BatchResult]
Drain = Callable[..., None]


class _ProbeError(Exception):
    """A request failed before the prompts' length was known."""


class Point:
    """Measures a workload: calibrates the prompts, warms up, and times the requests."""

    def __init__(self, spec: FixedLength, case: Case, cell: Cell, context: Context) -> None:
        self._spec, self._case, self._cell, self._context = spec, case, cell, context
        self._level = spec.search.concurrency[0] if spec.search else case.level or 1
        self._concurrency, self._dialect = spec.streams_at(self._level), backend_for(cell).dialect
        self._requests, self._warmup = spec.requests_at(self._level), spec.warmup_at(self._level)
        self._token_ids = self._dialect.token_ids and spec.api == "completions" and spec.prompts != "text"
        self._pool: WorkerPool | None = None

    def prepare(self) -> WorkerPool:
        """Refuse a workload that the engine cannot take, and start the client's processes, once."""
        if self._spec.prompts == "token_ids" and not self._token_ids:
            who = "the chat API" if self._spec.api == "chat" else "this engine"
            cause = f"`prompts: token_ids` was asked for, but {who} takes only text"
            raise fault_error(Verdict.CONFIG, cause, advice="Use `prompts: auto` or `prompts: text`.")
        if self._pool is None:
            self._pool = WorkerPool(self._concurrency, processes_for(self._concurrency, usable_cores()))
        return self._pool

    def run(self, endpoint: Endpoint, watch: Watch, counters: Callable[[], Counters] = Counters) -> Perf:
        try:
            self._check_fit(endpoint)
            return self._measure(self.prepare(), endpoint, watch, counters)
        finally:
            self.close()

    def close(self) -> None:
        if self._pool:
            self._pool.close()
            self._pool = None

    def _check_fit(self, endpoint: Endpoint) -> None:
        needed = bounds(self._spec.input)[1] + bounds(self._spec.output)[1]
        if endpoint.context_length and needed > endpoint.context_length:
            raise fault_error(
                Verdict.CONFIG,
                f"input and output come to {needed} tokens, and the context holds {endpoint.context_length}",
                advice="Shorten the workload, or raise the engine's context length.",
            )
        if endpoint.api_key and not endpoint.api_key.isprintable():
            raise fault_error(Verdict.CONFIG, "the API key holds a line break or another control character")

    def _measure(
        self, pool: WorkerPool, endpoint: Endpoint, watch: Watch, counters: Callable[[], Counters]
    ) -> Perf:
        target = Target(
            url=endpoint.url,
            headers=endpoint.headers,
            chat=self._spec.api == "chat",
            token_ids=self._token_ids,
            seed=self._context.options.seed,
            nonce=secrets.randbits(128),
        )
        probes: list[RequestRow] = []

        def count(words: int) -> int:
            probe = RequestSpec(len(probes), words, 1, words, 0, 0, self._fields(endpoint, 1))
            pool.load(target, [probe], watch)
            probes.extend(_redacted(pool.run(watch, "length probes"), endpoint).rows)
            if probes[-1].error:
                raise _ProbeError
            return probes[-1].input_tokens

        try:
            scale = Scale() if self._token_ids else calibrate(count, *bounds(self._spec.input))
        except _ProbeError:
            problems = validity.failures(probes, len(probes), "requests to calibrate the prompts")
            return self._perf(probes[-1:], problems=problems)

        def send(
            noun: str,
            count: int,
            streams: int,
            due: list[float] | None = None,
            enough: Enough | None = None,
            tokens: int = 0,
            patience: float = 0,
        ) -> BatchResult:
            specs = self._request_specs(endpoint, scale, noun, count, tokens)
            pool.load(target, specs, watch, concurrency=streams, due=due)
            with watch.measuring() if noun == _MEASURED else nullcontext():
                shown = "requests" if noun == _MEASURED else f"{noun} requests"
                result = pool.run(watch, shown, enough=enough, patience=patience)
            return _redacted(result, endpoint)

        def drain(rows: Sequence[RequestRow], tokens: int = 0) -> None:
            """A server may work on after a hang-up. This waits behind what is left, so no test has to."""
            patience = arrivals.drain_seconds(rows)
            if patience and counters() != Counters():
                patience = 0  # They show the watchdog that work, and a real hang too.
            send("queue-draining", 1, 1, tokens=tokens, patience=patience)

        warmup = BatchResult()
        if self._warmup:
            warmup = send("warm-up", self._warmup, min(math.ceil(self._level), self._concurrency))
        problems = validity.failures(warmup.rows, self._warmup, "warm-up requests")
        if not self._spec.search:
            return self._one_level(send, drain, scale, problems)
        if problems:
            return self._perf(warmup.rows, problems=[problems[0] + self._hint(warmup.rows)])
        with watch.measuring():
            perf = self._search(send, drain, scale)
        drain([])
        return perf

    def _one_level(self, send: Send, drain: Drain, scale: Scale, warmup_problems: list[str]) -> Perf:
        rate, burstiness, overload = self._case.rate, self._spec.burstiness, None
        if rate:
            due = arrivals.due_times(rate, burstiness, self._requests, self._context.options.seed)
            hopeless = partial(arrivals.hopeless, rate=rate, burstiness=burstiness)
            result = send(_MEASURED, self._requests, self._concurrency, due, hopeless)
            overload = arrivals.overload(result, rate, burstiness, self._concurrency)
        else:
            result = send(_MEASURED, self._requests, self._concurrency)
        rows = result.rows
        client_problems, notes = validity.bottleneck(rows, result.load_stats)
        failures = [failed + self._hint(rows) for failed in validity.failures(rows, self._requests)]
        failures += warmup_problems
        if self._spec.allows_failures(self._level) and _any_answered(rows):
            notes, failures = failures + notes, []
        problems = [
            *failures,
            *self._wrong_lengths(rows, scale),
            *validity.too_few(self._requests, self._concurrency),
            *client_problems,
        ]
        found = metrics(rows, gpus=self._cell.gpus.count, gaps_ms=result.gaps_ms)
        found |= attained(rows, self._spec.objective, asked=self._requests, window=seconds(rows))
        if any(row.abandoned for row in rows):
            # Those that ended are the fast ones.
            found = {name: value for name, value in found.items() if name not in (*LATENCIES, "user_tok_s")}
        perf = self._perf(
            rows,
            problems=problems,
            metrics=found,
            notes=notes + validity.unstreamed(rows) + validity.bundled(rows),
            client=validity.client_stats(rows, result.load_stats),
            overload=overload,
            concurrency=peak_concurrency(rows) if rate else self._concurrency,
        )
        if perf.abandoned_requests:
            drain(rows)
        return perf

    def _search(self, send: Send, drain: Drain, scale: Scale) -> Perf:
        spec, objective = self._spec, self._spec.objective
        assert spec.search
        assert objective
        low, high = spec.search.concurrency
        tried: dict[int, tuple[Trial, BatchResult]] = {}

        def run(concurrency: int, full: bool) -> Step:
            trial = Trial(concurrency, objective, spec.requests, full=full)
            result = send(f"c{concurrency}", trial.planned, concurrency, None, trial.enough)
            tried[concurrency] = trial, result
            # Once this is answered, the server has heard of the hang-ups, and its queue is empty.
            drain(result.rows, tokens=1)
            return trial.step(result.rows)

        floor, ceiling = (spec.limits_at(side, None).get("capacity", 0) for side in ("at_least", "at_most"))
        found = search(low, high, run, (math.ceil(floor), math.floor(ceiling) + 1))
        trial, result = tried[found.capacity or low]
        rows = list(filter(trial.counts, result.rows))
        # The answer rests on the two ends of the bracket.
        ends = [tried[level][1] for level in (found.capacity, found.missed_at) if level]
        client = [validity.bottleneck(end.rows, end.load_stats) for end in ends]
        only_misses = found.capacity or (floor and _any_answered(result.rows))
        errors = validity.failures(ends[-1].rows, 0, f"requests at concurrency {found.missed_at or high}")
        hint = self._hint([row for _, step in tried.values() for row in step.rows])
        problems = [
            *([] if only_misses else [error + hint for error in errors]),
            *self._wrong_lengths([row for end in ends for row in end.rows], scale),
            *(problem for problems, _ in client for problem in problems),
        ]
        # Uncounted requests overlap both ends of the counted ones, so this is the time that these alone took.
        window = sum(row.e2e_ms for row in rows) / 1000 / trial.concurrency
        figures = metrics(rows, gpus=self._cell.gpus.count, gaps_ms=result.gaps_ms, window=window)
        figures |= attained(rows, objective, asked=len(rows), window=window)
        return self._perf(
            rows or result.rows,
            problems=problems,
            metrics=figures | {"capacity": found.capacity},
            notes=errors * bool(only_misses)
            + client[0][1]
            + validity.unstreamed(rows)
            + validity.bundled(rows),
            client=validity.client_stats(result.rows, result.load_stats),
            search=found,
            concurrency=trial.concurrency,
        )

    def _wrong_lengths(self, rows: Sequence[RequestRow], scale: Scale) -> list[str]:
        overshoot = backend_for(self._cell).overshoot(self._cell)
        return validity.wrong_lengths(rows, None if self._token_ids else scale, overshoot)

    def _hint(self, rows: Sequence[RequestRow]) -> str:
        """Readiness is shown with a text prompt, so token ids may be all that the server fails on."""
        refused = self._token_ids and all(row.error and not row.chunks for row in rows)
        return " (the prompts were token ids; if the server takes only text, set `prompts: text`)" * refused

    def _request_specs(
        self, endpoint: Endpoint, scale: Scale, phase: str, count: int, tokens: int
    ) -> list[RequestSpec]:
        random = Random(f"{self._context.options.seed} {phase}")
        fields = cache(partial(self._fields, endpoint))
        shared = max(0, scale.units(self._spec.shared_prefix)) if self._spec.shared_prefix else 0
        specs = []
        for index in range(count):
            input_ = random.randint(*bounds(self._spec.input))
            output = tokens or random.randint(*bounds(self._spec.output))
            units = scale.units(input_)
            common = min(shared, units - 1)
            specs.append(RequestSpec(index, input_, output, units, common, random.random(), fields(output)))
        return specs

    def _fields(self, endpoint: Endpoint, output: int) -> dict[str, JsonValue]:
        fields: dict[str, JsonValue] = {
            "model": endpoint.model,
            "stream": True,
            "stream_options": {"include_usage": True},
            "temperature": 0,
            "max_tokens": output,
            **self._dialect.exact_length(output),
        }
        return {name: value for name, value in fields.items() if name not in self._dialect.unsupported}

    def _perf(self, rows: Sequence[RequestRow], **fields: Any) -> Perf:
        spec = self._spec
        load: dict[str, JsonValue] = {"burstiness": spec.burstiness} if spec.rate else {}
        if spec.search and spec.objective:
            load = {"search": list(spec.search.concurrency), "share": spec.objective.share}
            load["requests"] = spec.requests
        return record_requests(
            rows,
            self._context.folder,
            f"perf/{self._case.test}",
            protocol={
                "client": CLIENT,
                "api": self._spec.api,
                "prompts": "token_ids" if self._token_ids else "text",
                "input": _length(self._spec.input),
                "output": _length(self._spec.output),
                "shared_prefix": self._spec.shared_prefix,
                "requests": self._requests,
                "warmup": self._warmup,
                **spec.objective_protocol(),
                **load,
            },
            rate=self._case.rate,
            **{"concurrency": math.ceil(self._level)} | fields,
        )


def _any_answered(rows: Sequence[RequestRow]) -> bool:
    return any(row.error is None for row in rows)


def _length(length: int | Range) -> JsonValue:
    return {"min": length.min, "max": length.max} if isinstance(length, Range) else length


def _redacted(result: BatchResult, endpoint: Endpoint) -> BatchResult:
    """Cut only after redacting, which would miss half a key."""
    for row in result.rows:
        if row.error is not None:
            row.error = " ".join(endpoint.redact(row.error).split())[:_ERROR_LENGTH]
    return result
