"""Sends new prompts through the router, and reads what each worker did with them."""

import random
from collections.abc import Sequence
from dataclasses import asdict

from servegate import clock
from servegate.backends.disaggregation import Disaggregation, KvCounters
from servegate.client.client import Client
from servegate.diagnosis import log
from servegate.gates.base import Service
from servegate.gates.kv_transfer.measurement import KvTransfer, WorkerKv

_PROMPTS = 8
"""For each worker of the larger role."""
_WORDS = 200
_ANSWER_TOKENS = 4
"""More than one, or prefill alone could answer."""
_CATCH_UP = 3
"""Seconds for counters that move only after a reply has been sent."""
_COMMON = "time year people way day man thing life child world school state family group country hand part"


def prove_transfer(service: Service, backend: Disaggregation) -> KvTransfer:
    workers, watch = service.workers, service.watch
    roles = [worker.member.role for worker in workers]
    prompts = _PROMPTS * max(map(roles.count, roles))
    words = min(_WORDS, (service.endpoint.context_length or 4 * _WORDS) // 4)

    def read(offsets: Sequence[int]) -> list[KvCounters]:
        return [
            backend.kv_counters(
                worker.member.cell,
                Client(worker.endpoint).fetch,
                log.read(worker.instance.log, offset, 16 * log.CHUNK).decode(errors="replace"),
            )
            for worker, offset in zip(workers, offsets, strict=True)
        ]

    service.pause(backend.dialect.counter_lag)
    offsets = [log.size(worker.instance.log) for worker in workers]
    before, tokens = read(offsets), 0
    for number in range(prompts):
        watch.progress(f"{number}/{prompts} prompts")
        # Never seeded: no cache on any worker may have seen them.
        prompt = " ".join(random.SystemRandom().choices(_COMMON.split(), k=words))
        body = {
            "prompt": prompt,
            "max_tokens": _ANSWER_TOKENS,
            **backend.dialect.exact_length(_ANSWER_TOKENS),
        }
        tokens += service.complete(body).prompt_tokens or words
    service.pause(backend.dialect.counter_lag)
    deadline = clock.monotonic() + _CATCH_UP
    while True:
        grown = [
            WorkerKv(name=worker.member.name, role=str(worker.member.role), **_growth(old, new))
            for worker, old, new in zip(workers, before, read(offsets), strict=True)
        ]
        proof = KvTransfer(prompts=prompts, prompt_tokens=tokens, unit=backend.moved_unit, workers=grown)
        if proof.complete or clock.monotonic() > deadline:
            return proof
        service.pause(0.5)


def _growth(before: KvCounters, after: KvCounters) -> dict[str, float | None]:
    """A counter has no series until it first moves."""
    return {
        name: now - (getattr(before, name) or 0) if now is not None else None
        for name, now in asdict(after).items()
    }
