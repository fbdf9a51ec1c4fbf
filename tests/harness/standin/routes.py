"""The routes that each engine has, and no others."""

import asyncio
import gzip
import json
import os
import time
from pathlib import Path

from standin import atom, metrics
from standin.request import RefusalError
from standin.tokenizer import encode, encode_chat

VERSION = "0.0.0+standin"
GENERATION = {"POST /v1/completions": False, "POST /v1/chat/completions": True}


class Routes:
    def __init__(self, engine):
        self.engine, self.config = engine, engine.config
        self.profile_dir = None
        self.table = self._table()

    async def handle(self, exchange):
        route, key = f"{exchange.method} {exchange.path}", self.config.api_key
        try:
            if key and "/v1/" in route and exchange.headers.get("authorization") != f"Bearer {key}":
                exchange.send({"error": "Unauthorized"}, 401)
            elif not self.engine.ready and route != "GET /v1/models":
                exchange.send("", 503)
            elif (
                self.config.dialect == "sglang"
                and route.endswith("_profile")
                and not self._is_admin(exchange)
            ):
                exchange.send({"error": "Restart with --admin-api-key to enable."}, 403)
            elif self.config.dialect == "sglang" and self.engine.frozen and "/health" in route:
                # It generates a token for this, and gives up after 20 s.
                await asyncio.sleep(20)
                exchange.send("", 503)
            elif route in GENERATION:
                await self.engine.generate(exchange, chat=GENERATION[route])
            elif route in self.table:
                exchange.send(self.table[route](exchange))
            else:
                exchange.send({"detail": "Not Found"}, 404)
        except RefusalError as refusal:
            exchange.send(refusal.body(self.config.dialect), refusal.status)

    def _is_admin(self, exchange):
        key = self.config.flags.get("admin_api_key", os.environ.get("SGLANG_ADMIN_API_KEY"))
        return key and exchange.headers.get("authorization") == f"Bearer {key}"

    def _table(self):
        config, dialect = self.config, self.config.dialect
        health = {"status": "ok"} if dialect == "transformers" else ""
        table = {"GET /health": lambda _: health, "GET /v1/models": self.models}
        if config.metrics and dialect != "transformers":
            table["GET /metrics"] = lambda _: metrics.exposition(self.engine)
        if config.profile_dir:
            table |= {"POST /start_profile": self.start_profile, "POST /stop_profile": self.stop_profile}
        if dialect == "vllm":
            table |= {"POST /tokenize": self.tokenize, "GET /version": lambda _: {"version": VERSION}}
            if os.environ.get("VLLM_SERVER_DEV_MODE") == "1":
                table["POST /reset_prefix_cache"] = self.reset_prefix_cache
        elif dialect == "sglang":
            table |= dict.fromkeys(["POST /tokenize", "POST /v1/tokenize"], self.tokenize)
            table |= dict.fromkeys(["GET /server_info", "GET /get_server_info"], self.sglang_info)
            table |= dict.fromkeys(["GET /flush_cache", "POST /flush_cache"], self.flush_cache)
            # SGLang 1.0.1 http_server.py:865-904
            model = {"model_path": config.weights, "served_model_name": config.name, "is_generation": True}
            table |= dict.fromkeys(["GET /model_info", "GET /get_model_info"], lambda _: model)
            table["GET /v1/loads"] = self.sglang_loads
            table["GET /health_generate"] = table["GET /health"]
        elif dialect == "atom":
            table |= atom.routes(self.engine)
        return table

    def models(self, _):
        config = self.config
        entry = {"id": config.name, "object": "model", "created": 0, "owned_by": config.dialect}
        if config.dialect in ("vllm", "sglang"):
            root = config.weights if config.dialect == "vllm" else config.name
            entry |= {"root": root, "parent": None, "max_model_len": config.context}
        return {"object": "list", "data": [entry]}

    def tokenize(self, exchange):
        body = json.loads(exchange.body)
        tokens = encode_chat(body["messages"]) if "messages" in body else encode(body["prompt"])
        if body.get("add_special_tokens") is False:
            tokens = tokens[1:]
        return {"count": len(tokens), "max_model_len": self.config.context, "tokens": tokens}

    def sglang_loads(self, _):
        counts, use = self.engine.counts, round(metrics.kv_use(self.engine), 4)
        load = {
            "num_running_reqs": counts["running"],
            "num_waiting_reqs": counts["waiting"],
            "token_usage": use,
        }
        return {"loads": [{"dp_rank": 0, **load}]}

    def sglang_info(self, _):
        config = self.config
        state = {"memory_usage": {"token_capacity": config.pool}}
        if config.draft_tokens and self.engine.counts["generated"]:
            state["avg_spec_accept_length"] = config.accept
        resolved = {name: value for name, value in config.flags.items() if name != "tensor_parallel_size"}
        return resolved | {
            "served_model_name": config.name,
            "tp_size": config.tp,
            "page_size": config.block_size,
            "context_length": config.flags.get("context_length"),
            "kv_cache_dtype": config.kv_dtype,
            "mem_fraction_static": config.fraction,
            "api_key": config.api_key or None,
            "speculative_num_draft_tokens": config.draft_tokens + 1 if config.draft_tokens else None,
            "max_total_num_tokens": config.pool,
            "internal_states": [state],
            "version": VERSION,
        }

    def reset_prefix_cache(self, exchange):
        self.engine.cache.flush(host=exchange.query.get("reset_external") == "true")
        return ""

    def flush_cache(self, _):
        if self.engine.counts["running"]:
            raise RefusalError(400, "Cache not flushed: requests are running or waiting.")
        # SGLang resets the whole radix tree, of which HiCache's host pool is a part.
        self.engine.cache.flush(host=True)
        return "Cache flushed.\n"

    def start_profile(self, exchange):
        asked = json.loads(exchange.body or "{}").get("output_dir")
        sglang = self.config.dialect == "sglang"
        self.profile_dir = Path(asked if asked and sglang else self.config.profile_dir)
        return "Start profiling.\n" if sglang else ""

    def stop_profile(self, _):
        if not self.profile_dir:
            raise RefusalError(500, "Profiling is not in progress.")
        self.profile_dir.mkdir(parents=True, exist_ok=True)
        trace = self.profile_dir / f"standin-{time.time_ns()}.pt.trace.json.gz"
        trace.write_bytes(gzip.compress(b'{"traceEvents": []}'))
        self.profile_dir = None
        return "Stop profiling.\n" if self.config.dialect == "sglang" else ""
