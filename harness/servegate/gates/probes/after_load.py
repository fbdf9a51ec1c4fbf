"""Known answers before, during and after a burst that fills the KV pool."""

import asyncio
import math
from dataclasses import replace

from servegate import clock
from servegate.backends.flags import integer
from servegate.client.reply import RequestError
from servegate.gates.probes.codes import Codes, Question
from servegate.gates.probes.ladder import ALPHA, Condition, Grade, Ladder, Trial, chance
from servegate.gates.probes.plan import BURST_SECONDS, BURST_STREAMS
from servegate.gates.probes.sender import Answer, Send
from servegate.gates.probes.spec import SHORTEST
from servegate.text import percent

BEFORE, AFTER, ASKERS = 96, 32, 8
"""Questions, and how many of them are asked at once."""
_SHORTEST_SECONDS, _BLIND_SECONDS = 3, 60
_POOLS = 1.2
"""What the burst holds at once, so that some requests wait and some are preempted."""
_FEWEST_STREAMS = 16
_PROMPT_TOKENS, _BLIND_TOKENS, _OUTPUT_TOKENS = 32768, 4096, 1024
# ATOM loads nothing under 8192 tokens back from the host.
_EVICTED, _EVICTED_TOKENS = 10, 20000
_PAUSE = 0.1
_STRETCH = 16
"""Answers in a row."""


def probe_after_load(ladder: Ladder, codes: Codes, seconds: float | None, *, offloads: bool) -> None:
    # One batch only, as it cannot be asked again later.
    before = codes.short("before", BEFORE, 1, ASKERS)
    if not ladder.require(before):
        return
    burst = _Burst(codes, seconds)
    long = [codes.question(burst.fitting(_EVICTED_TOKENS), 0) for _ in range(_EVICTED * offloads)]
    cold = Condition("cold", lambda: codes.ask(long), 1)
    evicts = offloads and ladder.holds(cold)
    during = Condition("during load", burst.run, 2)
    if not ladder.fails(during, before):
        _try_worst_stretch(ladder, during, before)
    if burst.broken:
        ladder.fails(Condition("the burst's own requests", burst.trials, 1), before, "during load")
    if ladder.fails(codes.short("after load", AFTER, 4, ASKERS), before):
        # Damage that lasts is the graver finding, and explains the other.
        ladder.failures.reverse()
    elif evicts:
        again = [replace(question, earlier=question.body) for question in long]
        ladder.fails(Condition("offload hit", lambda: codes.ask(again), 1), cold)
    if not burst.sent:
        ladder.untold = (
            f"the server answered none of the burst's requests: {burst.error or 'it was too short'}"
        )
    elif not burst.pool:
        ladder.notes.append(f"The burst sent {burst.sent:,} tokens. The size of the KV pool is unknown.")
    elif burst.sent < burst.pool:
        share = percent(burst.sent / burst.pool)
        ladder.notes.append(
            f"The burst reached {share} of the KV pool. To fill it, raise probes.after_load.seconds."
        )


def _try_worst_stretch(ladder: Ladder, during: Condition, before: Condition) -> None:
    """A fault in one part of the pool spoils the answers only while that part is handed out."""
    wrong = [trial.grade in (Grade.WRONG, Grade.CORRUPT) for trial in during.trials]
    starts = range(len(wrong) - _STRETCH + 1)
    worst = max(starts, key=lambda at: sum(wrong[at : at + _STRETCH]), default=0)
    stretch = slice(worst, worst + _STRETCH)
    # Bonferroni, as the worst of many is picked.
    if starts and len(starts) * chance((sum(wrong[stretch]), _STRETCH), before.counts()) < ALPHA:
        ladder.fails(Condition("its worst stretch", lambda: during.trials[stretch], 1), before, during.label)


class _Burst:
    """Long prompts with long replies, which are not graded, each beside a short question, which is."""

    def __init__(self, codes: Codes, seconds: float | None) -> None:
        self._codes, self._sender, self._seconds = codes, codes.sender, seconds
        self.pool = integer(codes.sender.service.settings.get("kv_pool_tokens"))
        self.sent = 0
        """Prompt tokens whose reply has begun."""
        self.error: RequestError | None = None
        self.broken: list[Trial] = []
        """One for each long request that the server took and broke off."""
        self._requests = 0
        self._tokens = self.fitting(_PROMPT_TOKENS if self.pool else _BLIND_TOKENS)
        self._streams = min(
            max(math.ceil(_POOLS * (self.pool or 0) / self._tokens), _FEWEST_STREAMS), BURST_STREAMS
        )
        self._over = False

    def fitting(self, tokens: int) -> int:
        context = self._sender.endpoint.context_length or _BLIND_TOKENS
        return min(tokens, context // 2, max(self.pool // _FEWEST_STREAMS, SHORTEST) if self.pool else tokens)

    def run(self) -> list[Trial]:
        answered = self._sender.run(self._run)
        self._sender.settle([*(answer for _, answer in answered), *filter(None, [self.error])])
        return [self._codes.grade(question, answer, crowded=True) for question, answer in answered]

    def trials(self) -> list[Trial]:
        return [*self.broken, *[Trial(Grade.RIGHT, {}, "")] * (self._requests - len(self.broken))]

    async def _run(self, send: Send) -> list[tuple[Question, Answer]]:
        answered: list[tuple[Question, Answer]] = []
        start, sent, self._over = clock.monotonic(), self.sent, False

        async def ask() -> None:
            question = self._codes.question()
            answered.append((question, await send(question.body, lambda: None)))

        async def keep_asking() -> None:
            while not self._over:
                await ask()
                await asyncio.sleep(_PAUSE)

        async def keep_loading() -> None:
            while True:
                # A full server takes requests in turn, so only this spreads the questions over its pool.
                asking.append(beside := asyncio.ensure_future(ask()))
                await self._load(send)
                await asyncio.shield(beside)

        asking = [asyncio.ensure_future(keep_asking()) for _ in range(ASKERS)]
        loads = [asyncio.ensure_future(keep_loading()) for _ in range(self._streams)]
        try:
            while not self._is_over(clock.monotonic() - start, self.sent - sent):
                await asyncio.sleep(_PAUSE)
        finally:
            self._over = True
            # The engine drops a request whose connection is closed.
            for load in loads:
                load.cancel()
        await asyncio.gather(*asking)
        return answered

    def _is_over(self, seconds: float, sent: int) -> bool:
        if self._seconds or not self.pool:
            return seconds >= (self._seconds or _BLIND_SECONDS)
        return seconds >= (_SHORTEST_SECONDS if sent >= _POOLS * self.pool else BURST_SECONDS)

    async def _load(self, send: Send) -> None:
        output = min(_OUTPUT_TOKENS, self._tokens // 4)
        fields = self._sender.endpoint.dialect.exact_length(output) | {"max_tokens": output}
        begun = False

        def count() -> None:
            nonlocal begun
            self.sent, begun = self.sent + self._tokens * (not begun), True

        self._requests += 1
        body = self._sender.prompt(self._codes.load(self._tokens), stream=True, **fields)
        if isinstance(answer := await send(body, count), RequestError):
            self.error = answer
            if (trial := self._sender.failed(body, answer)).grade is Grade.WRONG:
                # The first stands for all, as each holds a long prompt.
                self.broken.append(self.broken[0] if self.broken else trial)
            await asyncio.sleep(10 * _PAUSE)
