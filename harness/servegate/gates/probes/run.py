"""Runs one probe, and turns what it found into a measurement with the requests that show it."""

import json
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from servegate.backends.disaggregation import Disaggregation
from servegate.backends.flags import integer
from servegate.catalog.cell import Cell
from servegate.client.client import Body
from servegate.client.reply import KEY_ADVICE, RequestError
from servegate.gates.base import Service
from servegate.gates.probes import plan, recall
from servegate.gates.probes.after_load import probe_after_load
from servegate.gates.probes.codes import Codes
from servegate.gates.probes.ladder import Condition, Failure, Grade, Ladder, Trial
from servegate.gates.probes.logprobs import NanError, UnsupportedError, measure_logprobs, passages_hash
from servegate.gates.probes.measurement import Probe
from servegate.gates.probes.sampling import probe_sampling
from servegate.gates.probes.sender import Sender
from servegate.gates.probes.tools import probe_tools
from servegate.record.store import write_atomically
from servegate.record.verdict import Verdict, fault_error
from servegate.registry import backend_for
from servegate.text import printable

_UNKNOWN_CONTEXT = 4096
_UNKNOWN_OVERSHOOT = 8
"""A server that we know nothing of may send its last speculative step whole, as ATOM does."""
_NEXT_TURN = 128
_SHOWN = 160


class ProbeRun:
    def __init__(self, name: str, cell: Cell, service: Service, folder: Path, weights: Path | None) -> None:
        assert cell.probes
        self._name, self._cell, self._probes = name, cell, cell.probes
        self._folder, self._endpoint = folder, service.endpoint
        self._context = service.endpoint.context_length or _trained_context(weights)
        self._ladder = Ladder(service.watch.progress)
        self._sender = Sender(service, cell.probes.named()[name].api, prefer_chat=name == "tools")
        self._measured: Probe | None = None

    def measure(self) -> Probe:
        try:
            self._measured = self._logprobs() if self._name == "logprobs" else self._climbed()
        except RequestError as error:
            if not error.refused:
                raise
            advice = (
                KEY_ADVICE if error.unauthorized else f"Check that the server takes probes.{self._name}.api."
            )
            cause, evidence = f"the server refused the probe: {error}", self._endpoint.excerpt(error.evidence)
            raise fault_error(Verdict.CONFIG, cause, evidence=evidence, advice=advice) from None
        return self._measured

    def so_far(self) -> Probe:
        """Where the server died, what it was being asked is the trigger, unless less had failed before."""
        if self._measured:
            return self._measured
        probe, current = self._of_ladder(), self._ladder.current
        probe.trigger = probe.trigger or (current.label if current else self._name)
        probe.requests = probe.requests or self._save(None, self._sender.last)
        return probe

    def _climbed(self) -> Probe:
        ladder, sender, cell, probes = self._ladder, self._sender, self._cell, self._probes
        backend = backend_for(cell)
        if self._name == "sampling":
            unknown = self._endpoint.dialect.stops_by_token is None
            probe_sampling(ladder, sender, _UNKNOWN_OVERSHOOT if unknown else backend.overshoot(cell))
        elif self._name == "tools":
            probe_tools(
                ladder, sender, backend.requested(cell), probes.length.up_to if probes.length else None
            )
        elif self._name == "concurrency":
            recall.probe_concurrency(ladder, Codes(sender), plan.levels(cell))
        elif self._name == "cache" and probes.cache:
            codes, context = Codes(sender), self._context or _UNKNOWN_CONTEXT
            tokens = min(probes.cache.length, context // 2, context - codes.budget - _NEXT_TURN)
            recall.probe_cache(ladder, codes, tokens)
        elif self._name == "length" and probes.length:
            codes, up_to = Codes(sender), probes.length.up_to
            if not (self._context or up_to):
                ladder.notes.append(
                    "The server's context is unknown. To go further, set probes.length.up_to."
                )
            # SGLang wants a few tokens to spare.
            room = self._context and self._context - codes.budget - 8
            recall.probe_length(ladder, codes, min(filter(None, (up_to, room)), default=_UNKNOWN_CONTEXT))
        elif probes.after_load:
            probe_after_load(ladder, Codes(sender), probes.after_load.seconds, offloads=cell.offloads)
        ladder.close()
        return self._of_ladder()

    def _logprobs(self) -> Probe:
        try:
            logprobs, worst = measure_logprobs(self._sender, self._scorer())
        except NanError as error:
            failure = f"the logprobs hold NaN: {self._endpoint.excerpt(str(error))}"
            return Probe(failures=[failure], trigger="NaN", requests=self._save(None, self._sender.last))
        return Probe(
            protocol={"passages": passages_hash()},
            logprobs=logprobs,
            evidence=list(map(self._endpoint.redact, worst.evidence)),
            requests=self._save(worst.generated, worst.scored),
        )

    def _scorer(self) -> Sender:
        """Behind a router only a prefill worker reads a prompt, and no router passes its logprobs on."""
        backend, service = backend_for(self._cell), self._sender.service
        if not isinstance(backend, Disaggregation):
            return self._sender
        if not service.workers or (fields := backend.alone(self._cell)) is None:
            raise UnsupportedError(
                "a prompt's logprobs need a prefill worker that answers without the router"
            )
        return Sender(replace(service, endpoint=service.workers[0].endpoint), "completions", fields=fields)

    def _of_ladder(self) -> Probe:
        ladder, redact = self._ladder, self._endpoint.redact
        probe = Probe(
            steps=[condition.step() for condition in ladder.conditions if condition.trials],
            failures=[redact(self._failure(each)) for each in ladder.failures],
            untold=ladder.untold and redact(ladder.untold),
            notes=list(map(redact, ladder.notes)),
        )
        if ladder.failures:
            first = ladder.failures[0]
            bad, probe.trigger = _bad(first.condition), first.trigger
            probe.evidence = [
                self._shown("good", it, first.control) for it in first.control.graded(Grade.RIGHT)[:1]
            ]
            probe.evidence.append(self._shown("bad", bad, first.condition))
            probe.requests = self._save(bad.earlier, bad.request)
        return probe

    def _failure(self, failure: Failure) -> str:
        own, control = failure.condition.step(), failure.control.step()
        if failure.condition.graded(Grade.LEAK):
            return f"{self._where(own.label)}, a reply holds another request's code"
        against = f"against {control.right} of {control.asked} ({self._where(control.label)})"
        where = self._where(failure.trigger)
        corrupt = len(failure.condition.graded(Grade.CORRUPT))
        return (
            f"{where}: {own.right} of {own.asked} right{f' and {corrupt} corrupt' * bool(corrupt)}, {against}"
        )

    def _where(self, label: str) -> str:
        unit = "at {} tokens" if self._name == "length" else "at concurrency {}"
        return unit.format(label) if label.isdecimal() else label

    def _shown(self, kind: str, trial: Trial, condition: Condition) -> str:
        said = printable(self._endpoint.redact(trial.said), 10**6)
        said = said if len(said) <= _SHOWN else f"{said[: _SHOWN // 2]} … {said[-_SHOWN // 2 :]}"
        remark = f" ({self._endpoint.excerpt(trial.remark)})" if kind == "bad" else ""
        return f'{kind}, {self._where(condition.label)}: "{said}"{remark}'

    def _save(self, earlier: Body | None, request: Body | None) -> list[str]:
        """Each is a body as it was sent."""
        bodies = {"first.json": earlier, "request.json": request}
        paths = {f"probes/{self._name}/{name}": body for name, body in bodies.items() if body}
        for path, body in paths.items():
            write_atomically(self._folder / path, self._endpoint.redact(json.dumps(body, indent=1)) + "\n")
        return list(paths)


def _bad(condition: Condition) -> Trial:
    grades = (Grade.LEAK, Grade.CORRUPT, Grade.WRONG, Grade.WEAK)
    return next(trial for grade in grades for trial in condition.graded(grade))


def _trained_context(weights: Path | None) -> int | None:
    """For an engine that does not say how long its context is."""
    with suppress(OSError, ValueError, AttributeError):
        config = json.loads((weights / "config.json").read_bytes()) if weights else {}
        return integer((config.get("text_config") or config).get("max_position_embeddings"))
    return None
