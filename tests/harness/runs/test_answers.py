"""What a user is told of a server whose answers are bad."""

import json
import sys

from support.project import SUMS

SERVER = """
import json, re, sys
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

class Handler(BaseHTTPRequestHandler):
    def send(self, body):
        self.send_response(200)
        self.end_headers()
        self.wfile.write(json.dumps(body).encode())

    def do_GET(self):
        self.send({"data": [{"id": "acme/tiny"}]})

    def do_POST(self):
        ask = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        sums, stops = re.findall(r"(\\d+) \\+ (\\d+)", ask["prompt"]), ask.get("stop", [])
        text = " five, six, seven, eight, nine, ten, eleven, twelve"
        if sums:
            text = f" {sum(map(int, sums[-1]))}\\n\\nQuestion: What is the sum of seven and eight?\\nAnswer:"
        elif stops and sys.argv[2] == "by_token":
            text = text.partition(stops[0])[0]
        text = "数" * 16 if sys.argv[2] == "garbage" else text
        usage = {"prompt_tokens": 9, "completion_tokens": 16}
        self.send({"choices": [{"text": text, "finish_reason": "length"}], "usage": usage})

class Server(ThreadingHTTPServer):
    request_queue_size = 64

Server(("127.0.0.1", int(sys.argv[1])), Handler).serve_forever()
"""


def test_bad_answers_are_shown_and_blamed_on_the_engine_only_where_it_is_at_fault(project):
    (project.root / "server.py").write_text(SERVER, encoding="utf-8")

    def cell(mode):
        command = [sys.executable, str(project.root / "server.py"), "{port}", mode]
        return project.process(accuracy={"sums": SUMS}, perf={}, command=command)

    short = {
        "extends": "ignoring",
        "command": cell("by_token")["command"],
        "accuracy": {"sums": {"limit": 8}},
    }
    project.write(garbage=cell("garbage"), ignoring=cell("ignoring"), short=short)
    run = project.run()
    (garbage,), (ignoring,), (short,) = map(run.of, ("garbage", "ignoring", "short"))

    assert (garbage["verdict"], "max_tokens" in garbage.text) == ("regressed", False)
    assert all(f"asked     #{index} " in garbage.text for index in range(3))
    assert "got: 数数数" in garbage.text
    assert f"{project.id('garbage')}/accuracy/sums/answers.jsonl" in garbage.text
    assert (ignoring["verdict"], "ignored the stop strings" in ignoring.text) == ("regressed", True)
    assert (short["verdict"], short["gate"]) == ("passed", "inconclusive")
    assert "shortened" in json.dumps(short.properties)
    assert "matched by token" in short["notes"]
