"""A server in the test's own process, for answers that no healthy engine gives."""

import json
import threading
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

from servegate.runtimes.base import Exit

HANG = object()


class ScriptedServer(ThreadingHTTPServer):
    """`routes` maps a path to (status, body), to HANG, or to a function that gives one of them."""

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.asked = []
        self.over = threading.Event()
        self.routes = {
            "/health": (200, ""),
            "/v1/models": (200, {"data": [{"id": "m", "max_model_len": 4096}]}),
            "/v1/completions": (200, {"choices": [{"text": "a"}]}),
        }

    def go_away(self):
        if not self.over.is_set():
            self.over.set()
            self.shutdown()
            self.server_close()


class _Handler(BaseHTTPRequestHandler):
    def answer(self):
        self.rfile.read(int(self.headers.get("Content-Length", 0)))
        self.server.asked.append(self.path)
        route = self.server.routes.get(self.path, (404, "no such route"))
        route = route() if callable(route) else route
        if route is HANG:
            self.server.over.wait()
            return
        status, body = route
        data = (body if isinstance(body, str) else json.dumps(body)).encode()
        with suppress(OSError):
            self.send_response(status)
            self.send_header("Content-Length", str(len(data)))
            self.end_headers()
            self.wfile.write(data)

    do_GET = do_POST = answer

    def log_message(self, *args):
        pass


@contextmanager
def scripted_server():
    server = ScriptedServer()
    threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
    try:
        yield server
    finally:
        server.go_away()


@dataclass
class ScriptedInstance:
    """An `Instance` whose log and end the test decides."""

    log: Path
    name: str = "server"
    ended: Exit | None = None
    oom: bool = False
    stacks: dict = field(default_factory=dict)

    def write(self, text):
        with self.log.open("ab") as file:
            file.write(text if isinstance(text, bytes) else text.encode())

    def exit(self):
        return self.ended

    def oom_killed(self):
        return self.oom

    def pids(self):
        return list(self.stacks)

    def run(self, argv, timeout):
        return self.stacks[int(argv[-1])]
