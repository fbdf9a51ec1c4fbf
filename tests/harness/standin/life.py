"""From the command line to a listening server, and on to its exit."""

import argparse
import asyncio
import os
import signal
import sys
from pathlib import Path

from standin import atom, faults, flags
from standin.atomesh import Mesh
from standin.config import Config
from standin.engine import Engine
from standin.journal import Journal, clock, log
from standin.routes import Routes
from standin.settings import from_environment
from standin.wire import HOST, listen


def main(argv):
    settings = from_environment()
    if argv[:2] == ["lmcache", "server"]:
        server = _lmcache(flags.parse("lmcache", argv[2:]), settings)
    elif argv[:2] == ["atomesh", "launch"]:
        server = _atomesh(flags.parse("atomesh", argv[2:]), settings)
    elif argv[1:2] == ["serve"] and argv[0] in flags.TABLES:
        config = Config(argv[0], flags.parse(argv[0], argv[2:], august=atom.is_august(settings)), settings)
        for path in filter(None, (config.weights, config.draft)):
            if not Path(path).exists():
                sys.exit(f"OSError: {path} is not a local folder, and the hub is out of reach")
        server = _engine(config, settings)
    else:
        server = _engine(_by_dialect(argv, settings), settings)
    try:
        asyncio.run(server)
    except OSError as error:
        sys.exit(f"{type(error).__name__}: [Errno {error.errno}] {os.strerror(error.errno)}")


def _by_dialect(argv, settings):
    parser = argparse.ArgumentParser(prog="standin", allow_abbrev=False)
    parser.add_argument("--dialect", choices=["vllm", "sglang", "atom", "transformers"], default="vllm")
    parser.add_argument("--port", required=True)
    parser.add_argument("--served-model-name", default="stand-in")
    own, rest = parser.parse_known_args(argv)
    name, port = own.served_model_name, own.port
    lead = {
        "sglang": ["--model-path", name, "--port", port],
        "atom": ["--model", name, "--server-port", port],
    }.get(own.dialect, [name, "--port", port])
    return Config(
        own.dialect, flags.parse(own.dialect, lead + rest, august=atom.is_august(settings)), settings
    )


async def _engine(config, settings):
    journal = Journal(
        settings.starts, port=config.port, model=config.name, host=config.host, role=config.role
    )
    _obey_signals(settings, journal, stubborn=settings.fault == "ignore_sigterm")
    engine = Engine(config, settings, journal)
    handle = Routes(engine).handle
    log(f"Loading {config.weights} (a stand-in for {config.dialect})")
    if config.dialect == "atom" and (conflict := atom.conflict(config)):
        log(conflict)
        journal.exit(1)
    if config.dialect == "sglang":
        await listen(config.port, handle, config.host)
    await engine.transfer.open()
    await _connect_to_sidecar(config)
    await _idle(settings, journal, float("inf") if settings.fault == "never_ready" else settings.start_s)
    if settings.fault == "exit_start":
        faults.die(settings, journal)
    for line in _start_lines(config):
        log(line)
    engine.ready = True
    clock(settings, "ready")
    if config.dialect != "sglang":
        await listen(config.port, handle, config.host)
    await _idle(settings, journal, float("inf"))


async def _lmcache(options, settings):
    """The sidecar. Faults and START_S are the engine's alone."""

    async def handle(exchange):
        found = exchange.path == "/healthcheck"
        exchange.send({"status": "healthy"} if found else {"detail": "Not Found"}, 200 if found else 404)

    port = options.get("http_port", 8080)
    journal = Journal(settings.starts, port=port, model="lmcache")
    _obey_signals(settings, journal, stubborn=False)
    await listen(options.get("port", 5555), _internal)
    await listen(port, handle)
    log(f"LMCache server is running with {options.get('l1_size_gb')} GB")
    await _idle(settings, journal, float("inf"))


async def _atomesh(options, settings):
    """The router. Its port opens once its workers are up. Faults and START_S are the engine's alone."""
    host, port, mesh = options.get("host", HOST), options.get("port", 30000), Mesh(options)
    journal = Journal(settings.starts, port=port, model="atomesh", host=host, role="router")
    _obey_signals(settings, journal, stubborn=False)
    idle = asyncio.create_task(_idle(settings, journal, float("inf")))
    if problem := await mesh.await_workers():
        log(f"Error: {problem}")
        journal.exit(1)
    await listen(port, mesh.handle, host)
    log(f"Starting server on {host}:{port}")
    await idle


async def _internal(exchange):
    exchange.send("This is not the HTTP port.", 400)


async def _connect_to_sidecar(config):
    extra = config.flags.get("kv_transfer_config", {}).get("kv_connector_extra_config", {})
    if port := extra.get("lmcache.mp.port"):
        log(f"Connecting to LMCache on port {port}")
        _, writer = await asyncio.open_connection(HOST, port)
        writer.close()


def _obey_signals(settings, journal, *, stubborn):
    def stop():
        clock(settings, "stop")
        log("Ignoring the signal" if stubborn else "Shutting down")
        if not stubborn:
            journal.exit(0)

    for number in (signal.SIGTERM, signal.SIGINT):
        asyncio.get_running_loop().add_signal_handler(number, stop)


async def _idle(settings, journal, seconds):
    while seconds > 0:
        await asyncio.sleep(min(seconds, 1))
        seconds -= 1
        if settings.parent and os.getppid() != settings.parent:
            journal.exit(1)


def _start_lines(config):
    if config.dialect == "vllm":
        yield f"INFO Available KV cache memory: {config.pool / 2**18:.2f} GiB"  # 4 KiB a token
        yield f"INFO GPU KV cache size: {config.pool:,} tokens"
        times = config.pool / config.context
        yield f"INFO Maximum concurrency for {config.context:,} tokens per request: {times:.2f}x"
    elif config.dialect == "sglang":
        if os.environ.get("SGLANG_EXTERNAL_MODEL_PACKAGE"):
            yield "[atom] ATOM model class for StandInForCausalLM is <class 'atom.models.StandIn'>"
        for rank in range(config.tp):
            yield (
                f"[TP{rank}] max_total_num_tokens={config.pool}, chunked_prefill_size=8192, "
                f"max_prefill_tokens=16384, max_running_requests={config.slots}, "
                f"context_len={config.context}, available_gpu_mem=8.16 GB"
            )
        yield "The server is fired up and ready to roll!"
    elif config.dialect == "atom":
        yield from atom.start_lines(config)
    yield f"Starting server on {config.host}:{config.port}"
