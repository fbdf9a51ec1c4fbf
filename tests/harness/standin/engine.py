"""Generation: the queue, the cache, the pace of tokens, the counters, and faults on the way."""

import asyncio
import json
import math
import time
from collections import Counter

from standin import atom, faults, transfer
from standin.cache import PrefixCache
from standin.journal import append, clock
from standin.logprobs import Logprobs
from standin.model import Model
from standin.request import RefusalError, Request
from standin.response import Response
from standin.settings import REQUEST_FAULTS

ENGINE_ERROR = RefusalError(500, "EngineCore encountered an issue. See stack trace for the root cause.")
FATAL = ("crash", "oom", "flood")


class Engine:
    def __init__(self, config, settings, journal):
        self.config, self.settings, self.journal = config, settings, journal
        self.model = Model(settings, forced=config.forced)
        host_tier = config.offload and settings.tier != "off"
        self.cache = PrefixCache(config.pool, config.block_size, host_tier=host_tier * settings.host_pool)
        self.slots = asyncio.Semaphore(config.slots)
        self.counts = Counter()
        self.ready = False
        self.frozen = False
        self.transfer = transfer.for_engine(self)

    async def generate(self, exchange, *, chat):
        arrived = time.monotonic()
        try:
            body = json.loads(exchange.body)
            append(self.settings.record, body)
            clock(self.settings, "request")
            request = Request(body, self.config, chat=chat)
        except (ValueError, LookupError, TypeError, AttributeError) as error:
            raise RefusalError(400, f"Malformed request: {error!r}") from error
        fault = self._fault()
        if self.transfer.address or self.config.role:
            await self._meet(exchange, request)
        if request.parcel is not None and fault in ("http_500", "error_event"):
            self.transfer.pack(request, None)
        if fault == "http_500" or (fault == "error_event" and not request.stream):
            raise ENGINE_ERROR.with_traceback(None)
        queued = self.slots.locked()
        self.counts["waiting"] += 1
        async with self.slots:
            held = Counter(running=1, held_tokens=len(request.tokens))
            self.counts["waiting"] -= 1
            self.counts.update(held)
            try:
                await self._run(exchange, request, fault, time.monotonic() if queued else arrived)
                clock(self.settings, "reply")
            finally:
                self.counts.subtract(held)

    async def _meet(self, exchange, request):
        # SGLang 1.0.1 load_inquirer.py:149-171: a request that waits for the peer is a waiting one.
        self.counts["waiting"] += 1
        try:
            await self._until(0)
            await self.transfer.meet(exchange, request)
        finally:
            self.counts["waiting"] -= 1

    def _fault(self):
        """The fault that strikes the request that has just come, if any."""
        self.counts["requests"] += 1
        past = self.counts["requests"] - self.settings.fault_after
        if self.settings.fault not in REQUEST_FAULTS or past < 1:
            return None
        if past == 1 and self.settings.fault in ("freeze", "error_event", "http_500", "short_output"):
            faults.announce(self.settings)
        self.frozen = self.settings.fault == "freeze"
        return self.settings.fault

    async def _run(self, exchange, request, fault, started):
        config, settings = self.config, self.settings
        on_gpu, on_host = self.transfer.admit(request)
        if request.scores_prompt:  # Both engines compute every token whose logprob is asked for.
            on_gpu = on_host = 0
        # Decode reports prefill's hits: vLLM 0.32 output_processor.py:741, ATOM ffdf3bb5d scheduler.py:1315.
        hits = request.received["hits"] if request.received else (on_gpu, on_host)
        corrupt = bool(hits[1]) and settings.tier == "corrupt"
        reply = self.model.reply(request, reasoning=config.reasoning and request.chat, corrupt=corrupt)
        if fault == "short_output" and request.min_tokens > 1:
            reply.tokens, reply.reason = reply.tokens[: len(reply.tokens) // 2], "eos"
        shape = atom.AtomResponse if config.dialect == "atom" else Response
        response = shape(config, request, reply, sum(hits))
        if request.logprobs is not None or request.echo or request.token_ids:
            response.extended = Logprobs(config.dialect, settings, request, reply.tokens).added_to
        send = exchange.events if request.stream else lambda events: None
        if request.stream:
            exchange.open_stream()
        send(response.opening())
        first = started + (settings.ttft_ms + settings.crowd_ms * (self.counts["running"] - 1)) / 1000
        await self._until(first)
        self.counts.update(prompt=len(request.tokens), gpu_hits=on_gpu, host_hits=on_host)
        if request.received:
            self.counts["received"] += len(request.tokens) - on_gpu - on_host
        handed = {}
        if request.parcel is not None and fault != "error_event":
            handed = self.transfer.pack(request, hits, fatal=fault in FATAL)
            fault = None if fault in FATAL else fault  # It strikes once decode asks for the KV.

        steps = self._steps(len(reply.tokens))
        if fault in (*FATAL, "error_event"):
            steps, response.cut_off = steps[:1], True
        due = []
        for start, end in steps:
            # Times count from the first token, so that a late wake-up does not add up.
            when = first + (end - 1) * settings.itl_ms / 1000
            if when > time.monotonic():
                send(due)
                due = []
                await self._until(when)
                if exchange.abandoned:
                    raise ConnectionResetError
            self.counts["generated"] += end - start
            if request.stream:
                due += response.tokens(start, end)
        send(due)
        self.counts.update(finished=1, finished_prompt=len(request.tokens), verified=len(steps[1:]))
        self.counts.update(finished_output=steps[-1][1] if steps else 0)
        self.counts.update(("accepted", end - start - 1) for start, end in steps[1:])

        if fault in FATAL:
            faults.die(settings, self.journal)
        elif fault == "error_event":
            exchange.events([ENGINE_ERROR.body("vllm"), "[DONE]"], last=True)
        elif request.stream:
            exchange.events(response.closing(), last=True)
        else:
            exchange.send(response.whole() | handed)

    def _steps(self, length):
        """The tokens of each forward pass: one, then the acceptance length's worth at a time."""
        accept = self.config.accept
        ends = [min(length, 1 + int(step * accept)) for step in range(math.ceil((length - 1) / accept) + 1)]
        return list(zip([0, *ends], ends, strict=False)) if length else []

    async def _until(self, when):
        await asyncio.sleep(when - time.monotonic())
        if self.frozen:
            await asyncio.Event().wait()
