"""How KV gets from a prefill worker to a decode worker. Decode asks for it on a side port, and waits.

Citations are of SGLang 1.0.1 (under srt/), vLLM 0.32 (nixl/ is in distributed/kv_transfer/kv_connector/v1/)
and ATOM ffdf3bb5d (see atom.py; mooncake_connector.py is in kv_transfer/disaggregation/mooncake/).
What is said on the side port is the stand-in's own.
"""

import asyncio
import json
import os
import time
import traceback
import uuid
from collections import defaultdict
from contextlib import closing, suppress

from standin import faults
from standin.journal import log
from standin.request import RefusalError
from standin.wire import HOST, call, listen

BROKEN = (OSError, asyncio.IncompleteReadError)


def for_engine(engine):
    config = engine.config
    kinds = {("vllm", "NixlConnector"): Nixl, ("atom", "mooncake"): Atom}
    if config.dialect == "sglang" and config.role:
        return Sglang(engine)
    return kinds.get((config.dialect, config.connector), Transfer)(engine)


class Parcel:
    """One prompt's KV, on the prefill worker."""

    def __init__(self):
        self.asked, self.packed = asyncio.Event(), asyncio.Event()
        self.content, self.fatal = None, False


class Transfer:
    """A plain server's: nothing comes and nothing goes."""

    address = None

    def __init__(self, engine):
        self.engine, self.config, self.settings = engine, engine.config, engine.settings
        self.parcels = defaultdict(Parcel)

    async def open(self):
        if self.address:
            await listen(self.address[1], self._hand_out, self.address[0])

    async def meet(self, exchange, request):
        """Waits for the peer. Sets `request.parcel` if KV is to go, or `request.received` if it came."""

    def admit(self, request):
        """The prompt's tokens that are counted as found on the GPU and on the host."""
        cached = self.config.prefix_caching
        return self.engine.cache.admit(request.tokens, request.salt) if cached else (0, 0)

    def pack(self, request, hits, *, fatal=False):
        """Lets decode have the KV, or with no `hits` tells it of a failure. Gives the reply's new fields."""
        parcel = self.parcels[request.parcel]
        parcel.content, parcel.fatal = hits and {"hits": hits}, fatal
        parcel.packed.set()
        return self._announce(request, hits) if hits else {}

    def _announce(self, request, hits):
        return {}

    async def _hand_out(self, exchange):
        if exchange.path == "/health":
            return exchange.send({})
        key = json.loads(exchange.body)
        parcel = self.parcels[key]
        parcel.asked.set()
        await parcel.packed.wait()
        self.parcels.pop(key, None)
        if parcel.fatal:
            faults.die(self.settings, self.engine.journal)
        return exchange.send(parcel.content)

    async def _fetch(self, host, port, key):
        """The parcel's content, or None if prefill has failed the request. Raises if prefill is gone."""
        try:
            status, reader, writer = await call(host, port, "POST /kv", key)
            with closing(writer):
                content = json.loads(await reader.read())
            if content is None and self.settings.kv == "follow":
                raise ConnectionAbortedError(f"the peer answered {status} with no KV")
        except BROKEN:
            if self.settings.kv == "follow":
                log(f"{traceback.format_exc()}RuntimeError: KV transfer from {host}:{port} failed")
                self.engine.journal.exit(1)
            raise
        return content


class Sglang(Transfer):
    """Both workers get the request at once, and meet in its room."""

    def __init__(self, engine):
        super().__init__(engine)
        if self.config.role == "prefill":  # managers/disagg_service.py:41-44
            self.address = self.config.host, self.config.flags.get("disaggregation_bootstrap_port", 8998)

    async def meet(self, exchange, request):
        room, prefill = request.body.get("bootstrap_room"), self.config.role == "prefill"
        if room is None and not prefill:  # managers/scheduler.py:3938-3952
            raise RefusalError(
                400, "Invalid request: Disaggregated request received without bootstrap room id."
            )
        if room is None and request.max_tokens > 1:  # managers/scheduler.py:4089-4099
            raise RefusalError(400, "A prefill request without a bootstrap host has no decode to continue it")
        if room is None or request.body.get("bootstrap_host") == "2.2.2.2":  # disaggregation/prefill.py:630
            return
        try:
            await (self._await_decode if prefill else self._await_prefill)(exchange, request, room)
        except RefusalError as error:
            # disaggregation/prefill.py:1925-1942, decode.py:3860-3887, common/conn.py:168
            message = (
                f"{'Prefill bootstrap' if prefill else 'Decode transfer'} failed for request rank=0 "
                f"with exception KVTransferError(bootstrap_room={room}): {error.message}"
            )
            log(message)
            raise RefusalError(500, message) from None

    async def _await_decode(self, exchange, request, room):
        request.max_tokens, request.min_tokens = 1, min(request.min_tokens, 1)  # managers/scheduler.py:3501
        late = _late(room, "BOOTSTRAP", "Bootstrapping")  # disaggregation/common/conn.py:3160-3182
        await _first(exchange, self.parcels[room].asked.wait(), late)
        request.parcel = room

    async def _await_prefill(self, exchange, request, room):
        peer = request.body["bootstrap_host"], request.body.get("bootstrap_port") or 8998
        late = _late(room, "WAITING", "WaitingForInput")  # disaggregation/common/conn.py:3744-3759
        content = await _first(exchange, _or_stall(self._fetch(*peer, room)), _heartbeat(*peer), late)
        if content is None:  # disaggregation/common/conn.py:321
            raise RefusalError(500, "Failed to get kvcache from prefill instance, it might be dead")
        if self.settings.kv != "recompute":
            request.received = content

    def admit(self, request):
        # disaggregation/decode.py:3699-3709: decode counts prefill's hits as its own.
        return request.received["hits"] if request.received else super().admit(request)

    def _announce(self, request, hits):
        # The captures' megabytes are those of whole prompts, cached tokens too.
        self.engine.counts.update(sent=len(request.tokens), transfers=1)
        return {}


class Nixl(Transfer):
    """The router takes prefill's `kv_transfer_params` to decode. They decide, whatever `kv_role` is."""

    def __init__(self, engine):
        super().__init__(engine)
        host = os.environ.get("VLLM_NIXL_SIDE_CHANNEL_HOST", HOST)  # nixl/base_scheduler.py:76-80
        self.address = host, int(os.environ.get("VLLM_NIXL_SIDE_CHANNEL_PORT", 5600))

    async def meet(self, exchange, request):
        params = request.body.get("kv_transfer_params") or {}
        if params.get("do_remote_decode"):  # nixl/pull_scheduler.py:212
            request.parcel = uuid.uuid4().hex
        elif params.get("do_remote_prefill") and self.settings.kv != "recompute":  # nixl/pull_scheduler.py:59
            request.received = await self._receive(exchange, request, params)

    async def _receive(self, exchange, request, params):
        fetch = self._fetch(params["remote_host"], params["remote_port"], params["remote_request_id"])
        try:
            return await asyncio.wait_for(fetch, 5)  # nixl/base_worker.py:1044
        except (*BROKEN, asyncio.TimeoutError):  # noqa: UP041 (an image's Python may be 3.10)
            log("ERROR NIXL transfer failure: handshake_failed")  # nixl/base_worker.py:1261
            # config/kv_transfer.py:88, v1/core/sched/scheduler.py:3418, generate/base/serving.py:207
            log("ERROR Failing 1 request(s) due to KV load failure (failure_policy=fail)")
            raise RefusalError(500, "Internal server error") from None

    def _announce(self, request, hits):
        params = {  # nixl/pull_scheduler.py:278-292
            "do_remote_prefill": True,
            "do_remote_decode": False,
            "remote_block_ids": [[0]],
            "remote_engine_id": str(os.getpid()),
            "remote_request_id": request.parcel,
            "remote_host": self.address[0],
            "remote_port": self.address[1],
            "tp_size": self.config.tp,
        }
        return {"kv_transfer_params": params}


class Atom(Nixl):
    """The same relay. ATOM's side port is open on every interface (mooncake_connector.py:1102); not this."""

    def __init__(self, engine):
        super().__init__(engine)
        port = self.config.transfer.get("handshake_port", 6301)
        self.address = (os.environ.get("ATOM_HOST_IP", HOST), port) if self.config.role == "prefill" else None

    async def _receive(self, exchange, request, params):
        # Nothing in mooncake_connector.py reports a failed receive, or gives up on one.
        fetch = self._fetch(params["remote_host"], params["remote_handshake_port"], params["transfer_id"])
        content, length = await _first(exchange, _or_stall(fetch)), len(request.tokens)
        log(  # scheduler.py:1720-1730
            f"{time.strftime('[atom %H:%M:%S]')} [PD-TRANSITION] seq {self.engine.counts['requests']}: "
            f"num_tokens={length + 1}, num_prompt={length}, blocks={-(-length // self.config.block_size)}, "
            f"first_token=0, last_5_tids={[*request.tokens[-4:], 0]}"
        )
        return content

    def admit(self, request):
        # scheduler.py:1231-1233,1328-1330: it never gets to the cache's counters, at :1863.
        if request.received:
            return 0, 0
        hits = super().admit(request)
        # scheduler.py:1375-1380
        log(f"Scheduled prefill batch: 1 reqs, {len(request.tokens) - sum(hits)} new tokens")
        return hits

    def _announce(self, request, hits):
        params = {  # mooncake_connector.py:421-440
            "do_remote_prefill": True,
            "do_remote_decode": False,
            "remote_block_ids": [0],
            "remote_host": self.address[0],
            "remote_handshake_port": self.address[1],
            "tp_size": self.config.tp,
            "dp_rank": 0,
            "transfer_id": request.parcel,
        }
        return {"kv_transfer_params": params}


async def _first(exchange, *waits):
    """The outcome of the first to end. A client that leaves ends them all."""
    tasks = [asyncio.ensure_future(each) for each in waits]
    try:
        while not exchange.abandoned:
            done, _ = await asyncio.wait(tasks, timeout=0.2, return_when=asyncio.FIRST_COMPLETED)
            if done:
                return done.pop().result()
        raise ConnectionResetError
    finally:
        for task in tasks:
            task.cancel()


async def _or_stall(fetch):
    """Prefill pushes the KV, so its death only means that none comes."""
    with suppress(*BROKEN):
        return await fetch
    return await asyncio.Event().wait()


def _sglang_env(name, default):
    return float(os.environ.get(f"SGLANG_DISAGGREGATION_{name}", default))  # environ.py:877-882


async def _late(room, name, state):
    await asyncio.sleep(seconds := _sglang_env(f"{name}_TIMEOUT", 300))
    raise RefusalError(500, f"Request {room} timed out after {seconds:.1f}s in KVPoll.{state}")


async def _heartbeat(host, port):
    """disaggregation/common/conn.py:2716-2759,2837. A worker whose scheduler alone is stuck still answers."""
    failures = 0
    while failures < _sglang_env("HEARTBEAT_MAX_FAILURE", 2):
        await asyncio.sleep(_sglang_env("HEARTBEAT_INTERVAL", 5))
        failures += 1
        with suppress(*BROKEN, asyncio.TimeoutError):
            *_, writer = await asyncio.wait_for(call(host, port, "GET /health"), 3)
            writer.close()
            failures = 0
    raise RefusalError(500, f"Lost connection with prefill instance (bootstrap_addr: {host}:{port})")
