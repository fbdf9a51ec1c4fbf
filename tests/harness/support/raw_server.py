"""A completions server whose every byte a test decides."""

import json
import threading
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


def event(**fields):
    return b"data: " + json.dumps(fields, ensure_ascii=False).encode() + b"\n\n"


def token(text=" a", finish=None):
    return event(choices=[{"text": text, "finish_reason": finish}])


def usage(prompt, completion):
    return event(choices=[], usage={"prompt_tokens": prompt, "completion_tokens": completion})


class Exchange(BaseHTTPRequestHandler):
    """What a script is given: `body`, `number` (from 0), and ways to answer."""

    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def do_POST(self):
        self.body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        with self.server.lock:
            self.number = len(self.server.bodies)
            self.server.bodies.append(self.body)
            self.server.peers.add(self.client_address)
        self.server.script(self)

    def handle(self):
        with suppress(OSError):
            super().handle()

    def log_message(self, *args):
        pass

    @property
    def prompt(self):
        return self.body["prompt"] if "prompt" in self.body else self.body["messages"][0]["content"]

    def events(self, prompt_tokens=None, tokens=None):
        """A good reply. Text counts as one token a word."""
        tokens = tokens or self.body["max_tokens"]
        units = self.prompt.split() if isinstance(self.prompt, str) else self.prompt
        last = token(finish="length") + usage(prompt_tokens or len(units), tokens) + b"data: [DONE]\n\n"
        return [token()] * (tokens - 1) + [last]

    def stream(self, pieces=None, *, end=True):
        self.wfile.write(b"HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\n")
        for piece in pieces or self.events():
            self.wfile.write(b"%x\r\n%s\r\n" % (len(piece), piece))
        if end:
            self.wfile.write(b"0\r\n\r\n")

    def whole(self, data, status=200):
        self.wfile.write(b"HTTP/1.1 %d X\r\nContent-Length: %d\r\n\r\n%s" % (status, len(data), data))


class _Server(ThreadingHTTPServer):
    request_queue_size = 256


@contextmanager
def scripted(script=Exchange.stream, *, tls=None, idle_timeout=None):
    """Gives a server with `.url`, `.bodies` and `.peers` (one for each connection that was used)."""
    server = _Server(("127.0.0.1", 0), type("Handler", (Exchange,), {"timeout": idle_timeout}))
    if tls:
        server.socket = tls.wrap_socket(server.socket, server_side=True)
    server.script, server.bodies, server.peers, server.lock = script, [], set(), threading.Lock()
    server.url = f"{'https' if tls else 'http'}://127.0.0.1:{server.server_port}"
    threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
    try:
        yield server
    finally:
        server.shutdown()
        server.server_close()
