"""Sends a probe's requests, some at once, while the watchdog looks on."""

import asyncio
import re
from collections.abc import Awaitable, Callable, Iterable, Sequence
from functools import cached_property
from typing import TypeVar

from pydantic import JsonValue

from servegate import clock
from servegate.client.client import Body, Client, chat_body, streamed
from servegate.client.reply import Reply, RequestError
from servegate.client.streams import complete, open_session
from servegate.gates.base import Service
from servegate.gates.loops import loop_in
from servegate.gates.probes.ladder import Grade, Trial
from servegate.record.activity import Counters

T = TypeVar("T")
Answer = Reply | RequestError
Send = Callable[[Body, Callable[[], None]], Awaitable[Answer]]
"""Takes a body, and what to call as its tokens come."""

THINKING_TOKENS = 4096
_POLL = 0.2
_SECONDS_PER_TOKEN = 0.2
"""Allowed for a reply that is not streamed, where no counters show that the engine is at work."""
_BUSY = (408, 429, 503)


class Sender:
    def __init__(
        self, service: Service, api: str | None, *, prefer_chat: bool = False, fields: Body | None = None
    ) -> None:
        """`fields` go into every body."""
        self._fields = fields or {}
        self.service, self.endpoint = service, service.endpoint
        self.last: Body | None = None
        """The latest request, for a server that dies."""
        self._api, self._prefer_chat = api, prefer_chat
        self._silent_until = 0.0

    @cached_property
    def chat(self) -> bool:
        if self._api:
            return self._api == "chat"
        hello: Body = chat_body("Hello") if self._prefer_chat else {"prompt": "Hello"}
        (answer,) = self.all([self.body(hello | {"max_tokens": 1})])
        if self._prefer_chat:
            # As for a model that has no chat template.
            return not (isinstance(answer, RequestError) and answer.refused)
        return isinstance(answer, RequestError) and answer.status in (404, 405, 501)

    @cached_property
    def thinking(self) -> int:
        """Tokens to allow before the answer: none, unless the model thinks first."""
        question = chat_body(
            "A pen costs 17 coins and a book 25. What do both cost? Reply with the number only."
        )
        (answer,) = self.all([self.body(question | {"max_tokens": 48})]) if self.chat else (None,)
        thinks = isinstance(answer, Reply) and (
            answer.reasoning or answer.truncated(48) or "think>" in answer.text
        )
        return self.endpoint.reply_budget(THINKING_TOKENS) if thinks else 0

    def body(self, fields: Body, *, stream: bool = True) -> Body:
        """Whole, as it is sent. Greedy, unless the fields say otherwise."""
        body = Client(self.endpoint).greedy(self._fields | fields)
        return streamed(body, self.endpoint) if stream else body

    def prompt(self, text: str, *, stream: bool = True, **fields: JsonValue) -> Body:
        return self.body((chat_body(text) if self.chat else {"prompt": text}) | fields, stream=stream)

    def all(self, bodies: Sequence[Body], streams: int = 1) -> list[Answer]:
        """Each stream sends the next body as soon as its last one is answered."""
        answers: dict[int, Answer] = {}
        waiting = enumerate(bodies)

        async def stream(send: Send) -> None:
            for index, body in waiting:
                answers[index] = await send(body, lambda: None)

        self.run(lambda send: asyncio.gather(*(stream(send) for _ in range(streams))))
        self.settle(answers.values())
        return [answers[index] for index in range(len(bodies))]

    def run(self, work: Callable[[Send], Awaitable[T]]) -> T:
        return asyncio.run(self._watched(work))

    def settle(self, answers: Iterable[Answer]) -> None:
        """A server that is dying has crashed, and has not merely answered wrong."""
        errors = [answer for answer in answers if isinstance(answer, RequestError)]
        for error in errors:
            if error.unauthorized:
                raise error
        if not all(error.refused for error in errors):
            self.service.watch.settle()

    def failed(self, body: Body, error: RequestError, *, crowded: bool = True) -> Trial:
        """A server may turn a request down, but not break one. Only a `crowded` one may be unavailable."""
        # ATOM's word for a prompt that it has no room for.
        declined = error.refused or error.status in _BUSY or "unschedulable" in error.evidence
        declined &= crowded or error.status != 503
        said = self.endpoint.redact(error.evidence)
        return Trial(Grade.VOID if declined else Grade.WRONG, body, said, str(error), error)

    @cached_property
    def _has_counters(self) -> bool:
        return self.service.counters() != Counters()

    async def _watched(self, work: Callable[[Send], Awaitable[T]]) -> T:
        watch = self.service.watch

        async def send(body: Body, beat: Callable[[], None]) -> Answer:
            def both() -> None:
                watch.beat()
                beat()

            self.last = body
            if not body.get("stream") and not self._has_counters:
                self._silent_until = clock.monotonic() + _SECONDS_PER_TOKEN * int(str(body["max_tokens"]))
            try:
                return await complete(session, self.endpoint, body, both)
            except RequestError as error:
                return error
            finally:
                watch.beat()

        async with open_session(self.endpoint) as session:
            task, self._silent_until = asyncio.ensure_future(work(send)), 0
            try:
                while not task.done():
                    if clock.monotonic() < self._silent_until:
                        watch.beat()
                    watch.check()
                    await asyncio.wait([task], timeout=_POLL)
            finally:
                task.cancel()
                await asyncio.gather(task, return_exceptions=True)
            return task.result()


def is_corrupt(reply: Reply) -> bool:
    """Logits that are NaN give token 0 again and again, which most vocabularies have for `!`."""
    return bool(re.fullmatch("!{8,}", (reply.reasoning + reply.text).strip()))


def still_thinking(reply: Reply, body: Body) -> bool:
    """The budget ended in the middle of sane reasoning, so the reply is neither right nor wrong."""
    budget = int(str(body["max_tokens"]))
    return reply.truncated(budget) and not loop_in(reply.reasoning + reply.text, reply.completion_tokens)
