"""A runtime whose servers are the stand-in, on threads of the test's own process."""

import asyncio
import io
import threading
from contextlib import redirect_stderr
from importlib.metadata import EntryPoint
from types import SimpleNamespace

from servegate import ext, registry

from standin import flags
from standin.config import Config
from standin.engine import Engine
from standin.routes import Routes
from standin.settings import from_environment
from standin.wire import listen


class FakeRuntime(ext.Runtime):
    name = "fake"
    started = ()

    def start(self, config, process, log, secrets):
        self.started.append(instance := FakeInstance(process, log))
        return instance

    def command(self, config, process):
        return [list(process.argv)]

    @classmethod
    def servers(cls):
        return []


def install(monkeypatch):
    """Lets a run say `--cell-runtime=fake`. Gives the list of the instances that it starts."""
    point = EntryPoint(FakeRuntime.name, f"{__name__}:FakeRuntime", "servegate.runtimes")
    monkeypatch.setitem(registry.registered("runtimes"), point.name, point)
    monkeypatch.setattr(FakeRuntime, "started", [])
    return FakeRuntime.started


def _unless_cancelled(loop, context):
    if not isinstance(context.get("exception"), asyncio.CancelledError):
        loop.default_exception_handler(context)


class FakeInstance:
    def __init__(self, process, log):
        self.name, self.log = process.name, log
        self._settings = settings = from_environment(process.env)
        self._oom = settings.fault == "oom"
        if self._oom:
            settings.fault = "crash"
        self._exit = self._thread = None
        log.touch()
        engine, _, *words = process.argv
        try:
            with redirect_stderr(io.StringIO()) as usage:
                config = Config(engine, flags.parse(engine, words), settings)
        except SystemExit as error:
            self._end(error.code, usage.getvalue())
        else:
            self._thread = threading.Thread(target=asyncio.run, args=(self._serve(config),), daemon=True)
            self._thread.start()

    async def _serve(self, config):
        # asyncio would log each connection that is still open at the end.
        asyncio.get_running_loop().set_exception_handler(_unless_cancelled)
        if self._settings.fault == "exit_start":
            return self._end(1, self._settings.fault_line)
        if self._settings.fault == "never_ready":
            return None
        engine = Engine(config, self._settings, journal=SimpleNamespace(exit=self._crash))
        engine.ready = True
        server = await listen(config.port, Routes(engine).handle)
        while not self._exit:
            await asyncio.sleep(0.01)
        return server.close()

    def _crash(self, status):
        self._end(137 if self._oom else status, self._settings.fault_line)
        raise ConnectionResetError

    def _end(self, code, last_words=""):
        if not self._exit:
            with self.log.open("a") as log:
                print(last_words, file=log)
            self._exit = ext.Exit(code, oom_killed=self._oom)

    def exit(self):
        return self._exit

    def oom_killed(self):
        return bool(self._exit and self._oom)

    def run(self, argv, timeout):
        return None

    def pids(self):
        return []

    def stop(self, grace):
        self._end(0)
        if self._thread:
            self._thread.join()
        return self._settings.fault != "ignore_sigterm"
