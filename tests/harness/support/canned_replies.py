"""A loopback HTTP server whose every reply a test writes, for replies that the stand-in never gives."""

import json
import threading
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace


def events(*payloads, done=True):
    lines = [json.dumps(payload) for payload in payloads] + ["[DONE]"] * done
    return "".join(f"data: {line}\n\n" for line in lines).encode()


def completion(text, finish_reason="stop"):
    return events({"choices": [{"index": 0, "text": text, "finish_reason": finish_reason}]})


@contextmanager
def scripted(answer):
    """`answer(request)` gives a body, or a status and a body. A request has path, headers and body."""
    seen = []

    class Handler(BaseHTTPRequestHandler):
        def reply(self):
            sent = self.rfile.read(int(self.headers.get("Content-Length", 0)))
            request = SimpleNamespace(path=self.path, headers=self.headers, body=json.loads(sent or "null"))
            seen.append(request)
            outcome = answer(request)
            status, body = outcome if isinstance(outcome, tuple) else (200, outcome)
            with suppress(ConnectionError):
                self.send_response(status)
                self.end_headers()
                self.wfile.write(body)

        do_GET = do_POST = reply

        def log_message(self, *_):
            pass

    class Server(ThreadingHTTPServer):
        request_queue_size = 128

    with Server(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield SimpleNamespace(url=f"http://127.0.0.1:{server.server_port}", requests=seen)
        finally:
            server.shutdown()
