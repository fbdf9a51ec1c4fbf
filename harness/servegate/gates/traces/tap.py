"""Runs inside AgentX's environment, and so imports nothing of servegate.

AgentX reports a request only once it has ended, and drops those that overflow the context. The
watchdog has to tell think time from a frozen engine, so this wraps three of its methods to log
events, and changes neither what is sent nor how it is timed.

    tap.py profile ARGS...            run AgentX
    tap.py fetch TOKENIZER [CORPUS]   load what that run will need
"""

import asyncio
import ctypes
import json
import os
import runpy
import shutil
import signal
import sys
import time
from importlib import import_module
from pathlib import Path
from typing import Any

PARENT = "SERVEGATE_TAP_PARENT"
KEY = "SERVEGATE_TAP_KEY"
EVENTS = "events.jsonl"
GO = "go"
"""A file that appears once the engine's counters have been read, so that profiling may begin."""
OUTAGE = os.EX_TEMPFAIL
"""The exit code of a fetch that failed because the hub is down."""

_PR_SET_PDEATHSIG = 1
_TOKEN_EVENTS_APART = 0.2


def main() -> None:
    scratch = Path(os.environ["TMPDIR"])
    _tether(scratch)
    _accept_tokenizer_folders()
    if sys.argv[1] == "fetch":
        _fetch(*sys.argv[2:])
    else:
        _Tap(scratch, os.environ.pop(KEY, "")).install()
        import_module("agentx_cli").main()


def _tether(scratch: Path) -> None:
    """End with servegate, and take every process of AgentX along."""
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    servegate, leader = int(os.environ[PARENT]), os.getpid()
    if os.getppid() != servegate:
        sys.exit(1)
    if os.fork() == 0:
        os.closerange(0, 3)
        try:
            while os.getppid() == leader:
                time.sleep(0.2)
            if not _runs(servegate):
                shutil.rmtree(scratch, ignore_errors=True)
        finally:
            os.killpg(0, signal.SIGKILL)


def _runs(pid: int) -> bool:
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(") ")[2][0] != "Z"
    except OSError:
        return False


def _accept_tokenizer_folders() -> None:
    """AgentX's services run offline, and then take every name for a repo in the hub's cache."""
    tokenizer = import_module("aiperf.common.tokenizer").Tokenizer
    cached = tokenizer._resolve_local_snapshot
    tokenizer._resolve_local_snapshot = staticmethod(
        lambda name, revision: name if Path(name).is_dir() else cached(name, revision)
    )


def _fetch(tokenizer: str, corpus: str | None = None) -> None:
    what = f"the tokenizer {tokenizer}"
    try:
        import_module("aiperf.common.tokenizer").Tokenizer.from_pretrained(tokenizer, trust_remote_code=True)
        if corpus:
            what = f"the corpus {corpus}"
            source = import_module("aiperf.plugin.plugins").get_public_dataset_loader_metadata(corpus)
            import_module("datasets").load_dataset(source.hf_dataset_name, split=source.hf_split)
    except Exception as error:  # noqa: BLE001 - the last line is shown as the cause
        print(f"cannot load {what}: {' '.join(str(error).split())}", file=sys.stderr)
        is_outage = runpy.run_path(str(Path(__file__).parents[2] / "assets/outage.py"))["is_outage"]
        sys.exit(OUTAGE if is_outage(error) else 1)


class _Tap:
    """AgentX forks its services, which inherit the wrappers and the open file."""

    def __init__(self, scratch: Path, key: str) -> None:
        self._events = os.open(scratch / EVENTS, os.O_WRONLY | os.O_APPEND | os.O_CREAT)
        self._go = scratch / GO
        self._key = key

    def install(self) -> None:
        self._wrap_phases(import_module("aiperf.timing.phase.runner").PhaseRunner)
        self._wrap_requests(import_module("aiperf.transports.aiohttp_transport").AioHttpTransport)
        self._wrap_messages(import_module("aiperf.transports.sse_utils").AsyncSSEStreamReader)

    def _emit(self, event: str, **fields: object) -> None:
        os.write(self._events, json.dumps({"event": event, "time": time.time(), **fields}).encode() + b"\n")

    def _wrap_phases(self, runner: Any) -> None:
        run = runner.run

        async def tapped(instance: Any, *args: Any, **kwargs: Any) -> Any:
            if instance._config.phase != "profiling":
                return await run(instance, *args, **kwargs)
            self._emit("warm")
            while not self._go.exists():
                await asyncio.sleep(0.01)
            self._emit("begin")
            try:
                return await run(instance, *args, **kwargs)
            finally:
                self._emit("end")

        runner.run = tapped

    def _wrap_requests(self, transport: Any) -> None:
        send = transport.send_request
        overflows = import_module("aiperf.common.scenario").is_context_overflow_response

        async def tapped(instance: Any, request: Any, *args: Any, **kwargs: Any) -> Any:
            if self._key:
                request.endpoint_headers["Authorization"] = f"Bearer {self._key}"
            self._emit("sent")
            record = await send(instance, request, *args, **kwargs)
            if (error := record.error) is None:
                self._emit("done")
            else:
                if self._key:
                    error.message = error.message.replace(self._key, "***")
                event = "overflow" if overflows(body=error.message) else "failed"
                self._emit(event, error=f"{error.code or error.type}: {error.message[:300]}")
            return record

        transport.send_request = tapped

    def _wrap_messages(self, reader: Any) -> None:
        inspect = reader.inspect_message_for_error
        due = 0.0

        def tapped(message: Any) -> None:
            nonlocal due
            inspect(message)
            # A keep-alive comment is no token.
            if time.monotonic() >= due and any(packet.name == "data" for packet in message.packets):
                due = time.monotonic() + _TOKEN_EVENTS_APART
                self._emit("tokens")

        reader.inspect_message_for_error = staticmethod(tapped)


if __name__ == "__main__":
    main()
