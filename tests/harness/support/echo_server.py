"""Quotes $DB_PASSWD in its log and its answers. With `refuse`, in the errors that it gives to token ids."""

import json
import os
import sys
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

TEXT = f"passed key {os.environ.get('DB_PASSWD')}"


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.send(200, json.dumps({"data": [{"id": "acme/tiny"}]}))

    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        if "refuse" in sys.argv and isinstance(body.get("prompt"), list):
            return self.send(500, json.dumps({"error": TEXT, "again": "x" * 230 + TEXT}))
        usage = {"prompt_tokens": 1, "completion_tokens": 1}
        reply = json.dumps({"choices": [{"text": TEXT, "finish_reason": "stop"}], "usage": usage})
        return self.send(200, f"data: {reply}\n\ndata: [DONE]\n\n" if body.get("stream") else reply)

    def send(self, status, text):
        self.send_response(status)
        self.send_header("Content-Length", str(len(text)))
        self.end_headers()
        self.wfile.write(text.encode())


if __name__ == "__main__":
    print(TEXT, repr(TEXT), json.dumps(TEXT))
    ThreadingHTTPServer(("127.0.0.1", int(sys.argv[1])), Handler).serve_forever()
