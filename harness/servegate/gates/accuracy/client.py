"""Streams an evaluation's requests. The first one that fails ends them all. Worker only."""

import asyncio
import re
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import aiohttp

from servegate.client.client import Body, streamed
from servegate.client.endpoint import Endpoint
from servegate.client.reply import KEY_ADVICE, Reply, RequestError
from servegate.client.streams import complete, open_session
from servegate.gates.accuracy.measurement import LmEvalJob
from servegate.record.verdict import FaultError, Verdict, fault_error

# Longer than any shipped stall limit, so that the watchdog is the one to name a hang.
_QUEUE_SECONDS = 1800
_SECONDS_PER_TOKEN = 0.5
_BEAT_SECONDS = 0.2
_KEEP_STOP = ("include_stop_str_in_output", "no_stop_trim")  # vLLM's and SGLang's
_KIMI_THOUGHT_END = "<|close|>think<|sep|>"
_KIMI_ANSWER_START = "<|open|>response<|sep|>"
_KIMI_ANSWER_END = re.compile(r"<\|close\|>(?:response|message)<\|sep\|>|<\|end_of_msg\|>")


@dataclass
class EvalClient:
    """Keeps the task's `concurrency` of requests in flight."""

    job: LmEvalJob
    endpoint: Endpoint
    beat: Callable[[], None]
    answered: Callable[[int, Reply], None]
    _last_beat: float = 0

    def run(self, bodies: Sequence[Body]) -> None:
        try:
            asyncio.run(self._send_all(bodies))
        except ExceptionGroup as group:
            raise group.exceptions[0] from None

    async def _send_all(self, bodies: Sequence[Body]) -> None:
        waiting = enumerate(bodies)
        async with open_session(self.endpoint) as session, asyncio.TaskGroup() as group:
            for _ in range(min(self.job.spec.concurrency, len(bodies))):
                group.create_task(self._run_slot(session, waiting))

    async def _run_slot(self, session: aiohttp.ClientSession, waiting: Iterator[tuple[int, Body]]) -> None:
        timeout = self.job.spec.timeout or _QUEUE_SECONDS + _SECONDS_PER_TOKEN * self.job.spec.max_tokens
        for index, body in waiting:
            try:
                async with asyncio.timeout(timeout):
                    reply = await complete(session, self.endpoint, streamed(body, self.endpoint), self._beat)
            except RequestError as error:
                raise self._failed(index, error) from None
            except TimeoutError:
                cause = f"question {index} got no whole answer within {timeout:g} s"
                advice = f"Raise accuracy.{self.job.name}.timeout, or lower its concurrency."
                raise fault_error(Verdict.INVALID, cause, advice=advice) from None
            _split_thought(reply, body)
            _cut_at_stop(reply, body)
            self.answered(index, reply)

    def _beat(self) -> None:
        if time.monotonic() - self._last_beat > _BEAT_SECONDS:
            self._last_beat = time.monotonic()
            self.beat()

    def _failed(self, index: int, error: RequestError) -> FaultError:
        evidence = self.endpoint.excerpt(error.evidence)
        if not error.refused:
            advice = "A failed request says nothing of accuracy, so there is no score. See the server's log."
            cause = f"question {index} failed: {error}"
            return fault_error(Verdict.INVALID, cause, evidence=evidence, advice=advice)
        setting = f"accuracy.{self.job.name}"
        if error.unauthorized:
            advice = KEY_ADVICE
        elif any(word in evidence.lower() for word in ("context", "too long", "too large", "max_model_len")):
            advice = f"Lower {setting}.max_tokens or {setting}.shots, or raise the server's context length."
        else:
            advice = f"Check that the server takes {setting}.api and {setting}.gen_kwargs."
        cause = f"the server refused question {index}: {error}"
        return fault_error(Verdict.CONFIG, cause, evidence=evidence, advice=advice)


def _split_thought(reply: Reply, body: Body) -> None:
    """Older ATOM parts Kimi-K3's reasoning from its answer only in a chat that is not streamed."""
    thought, ended, rest = reply.text.partition(_KIMI_THOUGHT_END)
    if ended and "messages" in body and not reply.reasoning:
        answer = _KIMI_ANSWER_END.split(rest.removeprefix(_KIMI_ANSWER_START))[0]
        reply.reasoning, reply.text = thought.strip(), answer.strip()


def _cut_at_stop(reply: Reply, body: Body) -> None:
    """ATOM streams the stop string itself, and runs past one whose tokens are not those that it expects."""
    given = body.get("stop")
    stops = [stop for stop in (given if isinstance(given, list) else [given]) if isinstance(stop, str)]
    reply.cut(stops, keep=any(map(body.get, _KEEP_STOP)))
