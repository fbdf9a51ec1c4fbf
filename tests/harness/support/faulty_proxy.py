"""A proxy on loopback that passes every route to an engine, and plants one fault in its generations.

    with faulty_proxy(server.url, lambda call: call.prompt_tokens > 20_000, damages.garbage) as proxy:
        project.run(f"--cell-url={proxy.url}")

The condition is any function of a `Call`. It is asked as each piece of the reply passes, and once it
holds the rest of that reply is damaged. For a `BeforeEngine` damage it is asked once, on arrival.
"""

import asyncio
import json
import random
import socket
import threading
from collections import Counter
from contextlib import contextmanager, suppress
from itertools import islice

import aiohttp
from aiohttp import web

from standin.tokenizer import text_of
from support.damages import BeforeEngine, message_of

GENERATION = ("/v1/completions", "/v1/chat/completions")
PASSED_HEADERS = ("Authorization", "Content-Type")
BLOCK = 256
"""Characters. A shorter prefix is no hit."""


class Call:
    """One generation request, and what the proxy knows of it."""

    def __init__(self, proxy, body):
        self.proxy, self.body, self.text = proxy, body, _prompt_text(body)
        self.streamed = bool(body.get("stream"))
        self.luck = random.random()
        """`call.luck < 0.2` holds for a fifth of the requests."""
        self.prompt_tokens = 0
        self.in_flight = 0
        """The most requests at once, this one included, since it came."""
        self.joins_decode = any(other.said or not other.streamed for other in proxy.calls)
        """It came while another was being answered."""
        self.number = len(proxy.prompts)
        """Requests before it."""
        self.tokens_before, self.longest_before = proxy.tokens, proxy.longest
        """The tokens of all earlier requests, in and out, and of the longest earlier prompt."""
        self.hit_tokens = self.hit_age = 0
        """How much of its start was seen before, and how many tokens have passed since that was last used."""
        self.said = ""
        self.struck = False
        self.damaged = Counter()
        """For a damage to count what it has done to this reply."""

    @property
    def repeats(self):
        return self.text in islice(self.proxy.prompts, self.number)

    @property
    def extends(self):
        """A whole earlier prompt is the start of this one."""
        earlier = islice(self.proxy.prompts, self.number)
        return any(len(text) < len(self.text) and self.text.startswith(text) for text in earlier)


class FaultyProxy:
    def __init__(self, upstream, when, damage, port):
        self.upstream, self.when, self.damage = upstream, when, damage
        self.url = f"http://127.0.0.1:{port}"
        self.struck = 0
        """Requests that met the condition."""
        self.calls, self.prompts = set(), []
        self.tokens = self.longest = 0
        self.last_said = ""
        self.hung = False
        self.gone = asyncio.Event()
        self._blocks = {}
        self._tokenizes = True
        self._sample = (4, 1)
        """The characters and tokens of the longest prompt whose usage has come."""

    async def serve(self, listener):
        app = web.Application(client_max_size=0)
        app.router.add_route("*", "/{path:.*}", self._handle)
        # Cancelling a handler closes its connection to the engine, which so sees the client leave.
        runner = web.AppRunner(app, handler_cancellation=True, shutdown_timeout=0.01, access_log=None)
        options = {"connector": aiohttp.TCPConnector(limit=0, keepalive_timeout=2)}
        async with aiohttp.ClientSession(timeout=aiohttp.ClientTimeout(), **options) as self._session:
            await runner.setup()
            await web.SockSite(runner, listener, backlog=4096).start()
            await self.gone.wait()
            await runner.cleanup()

    async def _handle(self, request):
        try:
            data, call = await request.read(), None
            if request.path in GENERATION:
                # The engine is the one to refuse what is malformed.
                with suppress(ValueError, LookupError, TypeError, AttributeError):
                    call = Call(self, json.loads(data))
            return await (self._generate(request, call) if call else self._forward(request, data, None))
        except (aiohttp.ClientError, ConnectionError):
            if request.transport:
                request.transport.abort()
            return web.Response(status=502)

    async def _generate(self, request, call):
        self.calls.add(call)
        self.prompts.append(call.text)
        for each in self.calls:
            each.in_flight = max(each.in_flight, len(self.calls))
        try:
            call.prompt_tokens = await self._count(request, call)
            self._remember(call)
            if isinstance(self.damage, BeforeEngine) and self._strikes(call):
                self.damage.apply(call)
            await self._stall_if_down()
            return await self._forward(request, json.dumps(call.body).encode(), call)
        finally:
            self.calls.discard(call)
            self.last_said = call.said or self.last_said

    async def _count(self, request, call):
        """By the engine's tokenizer. ATOM has no route to it, so there it is scaled from earlier usage."""
        prompt = call.body.get("prompt")
        if isinstance(prompt, list) and prompt and isinstance(prompt[0], int):
            return len(prompt)
        if self._tokenizes:
            asked = {"prompt": call.text} | {name: call.body[name] for name in call.body.keys() & {"model"}}
            url = f"{self.upstream}/tokenize"
            async with self._session.post(url, json=asked, headers=_headers(request)) as reply:
                if reply.ok:
                    return (await reply.json())["count"]
                self._tokenizes = reply.status != 404
        return len(call.text) * self._sample[1] // self._sample[0]

    def _remember(self, call):
        key = None
        for end in range(BLOCK, len(call.text) + 1, BLOCK):
            key = hash((key, call.text[end - BLOCK : end]))
            # An engine computes every token whose logprob is asked for.
            if key in self._blocks and not call.body.get("echo"):
                call.hit_tokens = call.prompt_tokens * end // len(call.text)
                call.hit_age = self.tokens - self._blocks[key]
            self._blocks[key] = self.tokens
        self.tokens += call.prompt_tokens
        self.longest = max(self.longest, call.prompt_tokens)

    async def _forward(self, request, data, call):
        url, headers = self.upstream + request.path_qs, _headers(request)
        async with self._session.request(request.method, url, data=data or None, headers=headers) as reply:
            if not (call and reply.ok and reply.content_type == "text/event-stream"):
                body = await reply.read()
                body = await self._passed(call, body) if call and reply.ok else body
                return web.Response(body=body, status=reply.status, headers=_headers(reply))
            response, rest = web.StreamResponse(headers=_headers(reply)), b""
            await response.prepare(request)
            async for piece in reply.content.iter_any():
                *lines, rest = (rest + piece).split(b"\n")
                for index, line in enumerate(lines):
                    if line.startswith(b"data: {"):
                        lines[index] = b"data: " + await self._passed(call, line[6:])
                await response.write(b"".join(line + b"\n" for line in lines))
            return response

    async def _passed(self, call, data):
        """A whole reply or one event, as the client is to get it."""
        event = json.loads(data)
        if usage := event.get("usage"):
            self.tokens += usage["completion_tokens"]
            self._sample = max(self._sample, (len(call.text), usage["prompt_tokens"]))
        for choice in event.get("choices") or []:
            call.said += choice.get("text") or message_of(choice).get("content") or ""
            # A chat's opening event comes before the engine has batched the request.
            opening = "role" in choice.get("delta", {}) and not call.said
            if not opening and not isinstance(self.damage, BeforeEngine) and self._strikes(call):
                self.damage(call, choice)
        await self._stall_if_down()
        return json.dumps(event).encode() if call.struck else data

    def _strikes(self, call):
        if not call.struck and self.when(call):
            call.struck = True
            self.struck += 1
        return call.struck

    async def _stall_if_down(self):
        if self.hung or self.gone.is_set():
            await asyncio.Event().wait()


@contextmanager
def faulty_proxy(upstream, when=lambda call: False, damage=None):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        proxy, loop = FaultyProxy(upstream, when, damage, listener.getsockname()[1]), asyncio.new_event_loop()
        thread = threading.Thread(target=loop.run_until_complete, args=[proxy.serve(listener)], daemon=True)
        thread.start()
        try:
            yield proxy
        finally:
            loop.call_soon_threadsafe(proxy.gone.set)
            thread.join()
            loop.close()


def _prompt_text(body):
    if "messages" in body:
        return "".join(f"{message['role']}\n{text_of(message)}\n" for message in body["messages"])
    return body["prompt"] if isinstance(body["prompt"], str) else str(body["prompt"])[:-1]


def _headers(message):
    return {name: message.headers[name] for name in PASSED_HEADERS if name in message.headers}
