"""ATOM's router, for prefill and decode only. Citations are of ATOM ffdf3bb5d, under atom/mesh/src/.

Not imitated: retries, the circuit breaker, health checks, its metrics, and any policy but round robin.
"""

import asyncio
import itertools
import json
from contextlib import closing, suppress
from urllib.parse import urlsplit

from standin.journal import log
from standin.routes import GENERATION
from standin.transfer import BROKEN
from standin.wire import call


class Mesh:
    def __init__(self, flags):
        self.prefill = [words[0] for words in flags.get("prefill", [])]
        self.workers = self.prefill + flags.get("decode", [])
        self.models = None
        self.pairs = zip(itertools.cycle(self.prefill), itertools.cycle(flags.get("decode", [])))

    async def await_workers(self):
        """What is wrong with them, if anything: routers/http_pd_router.rs:392-445."""
        for url in self.workers:
            while not await _is_healthy(url):
                await asyncio.sleep(0.1)
        for url in self.prefill:
            self.models = json.loads((await _ask(url, "GET /v1/models"))[1])
            role = json.loads((await _ask(url, "GET /kv_transfer_info"))[1]).get("kv_role")
            if role != "kv_producer":
                return f"{url} is not a prefill (kv_role={role}, expected kv_producer)"
        return None if self.prefill else "ATOM PD mode requires at least one prefill worker"

    async def handle(self, exchange):
        route, count = f"{exchange.method} {exchange.path}", len(self.workers)
        if route in GENERATION:
            await self._relay(exchange, route)
        elif route == "GET /health":
            exchange.send("OK")
        elif route == "GET /v1/models":
            exchange.send(self.models)
        elif route == "GET /readiness":  # server.rs:41-78
            exchange.send({"status": "ready", "healthy_workers": count, "total_workers": count})
        else:
            exchange.send("", 404)

    async def _relay(self, exchange, route):
        """routers/http_pd_router.rs:969-1195, and core/placement/backend/atom.rs for prefill's request."""
        body, (prefill, decode) = json.loads(exchange.body), next(self.pairs)
        if isinstance(body.get("prompt"), list) and not all(isinstance(x, str) for x in body["prompt"]):
            return exchange.send("Failed to deserialize the JSON body into the target type: prompt", 422)
        if body.get("model") not in (None, self.models["data"][0]["id"]):
            return _fail(exchange, 503, "model_not_found", f"Model not found: {body['model']}")
        first = {name: value for name, value in body.items() if name != "stream_options"}
        first |= {name: 1 for name in ("max_completion_tokens",) if name in body}
        params = {"do_remote_decode": True, "do_remote_prefill": False}
        first |= {"stream": False, "max_tokens": 1, "kv_transfer_params": params}
        role = "prefill"
        try:
            status, text = await _ask(prefill, route, first)
            if status != 200:
                return _fail(exchange, status, "prefill_error", f"Prefill server error ({status}): {text}")
            role, body["kv_transfer_params"] = "decode", json.loads(text)["kv_transfer_params"]
            status, reader, writer = await call(*_address(decode), route, body)
        except BROKEN as error:
            return _fail(exchange, 502, f"{role}_server_error", f"{role.title()} server error: {error!r}")
        with closing(writer):
            if status != 200:
                text = (await reader.read()).decode()
                return _fail(exchange, status, "decode_error", text)
            if not body.get("stream"):
                return exchange.send(json.loads(await reader.read()))
            exchange.open_stream()
            while (chunks := await reader.read(1 << 16)) and not exchange.abandoned:
                exchange.write(chunks)
                if chunks.endswith(b"\r\n0\r\n\r\n"):
                    return None
            raise ConnectionResetError


def _address(url):
    return urlsplit(url).hostname, urlsplit(url).port


async def _ask(url, route, body=None):
    status, reader, writer = await call(*_address(url), route, body)
    with closing(writer):
        return status, (await reader.read()).decode()


async def _is_healthy(url):
    with suppress(*BROKEN):
        return (await _ask(url, "GET /health"))[0] == 200
    return False


def _fail(exchange, status, code, message):
    log(f"ERROR {message}")
    exchange.send({"error": {"code": code, "message": message}}, status)
