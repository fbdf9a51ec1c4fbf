"""How often the probes raise a false alarm, and how often they catch a fault that strikes at random.

The six probes that grade text run as shipped, but against a simulated model instead of a server: it fails
each question with the same chance. Exits 1 if healthy runs at 2% are red in 1% of the trials or more.
"""

import argparse
import json
import random
import re
import sys
from contextlib import nullcontext
from types import SimpleNamespace
from unittest.mock import patch

from servegate.backends.base import Requested
from servegate.client.endpoint import Dialect, Endpoint
from servegate.client.reply import Reply, ToolCall
from servegate.client.stop_strings import StopResult
from servegate.gates.probes import after_load, recall, sampling, tools
from servegate.gates.probes.codes import Codes
from servegate.gates.probes.ladder import Ladder
from servegate.gates.probes.sender import Sender
from servegate.record.activity import Activity

LONGEST, LEVELS, DURING = 262144, [2, 4, 8, 16, 32, 64], 200
"""The longest prompt, the concurrencies, and the questions that are answered during the burst."""
HEALTHY = (0.02, 0.05, 0.1)
FAULTY = (1, 0.5, 0.3, 0.2)
"""Shares of the replies that a fault spoils, at the two longest lengths."""
TARGET = 0.01


class Model(Sender):
    """Its mistakes are of the kinds that count most against a server."""

    def __init__(self, slips, *, chat=False, spoils=0):
        watch = SimpleNamespace(measuring=nullcontext, activity=Activity)
        endpoint = Endpoint("", "model", Dialect(enforces_schemas=True))
        service = SimpleNamespace(endpoint=endpoint, watch=watch, forced_acceptance=None, settings={})
        super().__init__(service, "chat" if chat else "completions")
        self.slips, self.spoils, self.thinking = slips, spoils, 0

    def all(self, bodies, streams=1):
        return [self.reply(body) for body in bodies]

    def reply(self, body):
        text, wrong = body.get("prompt", ""), random.random() < self.slips
        if code := re.search(r"door code is (\d+)", text):
            tokens = 40 + 8 * sum(map(int, re.findall(r"<(\d+)>", text)))
            wrong |= tokens > LONGEST // 3 and random.random() < self.spoils
            return Reply(text=str(random.randrange(10**7, 10**8)) if wrong else code[1], prompt_tokens=tokens)
        if "tools" in body:
            function = body["tools"][0]["function"]
            arguments = json.dumps(example(function["parameters"]))[: -1 if wrong else None]
            return Reply(tool_calls=dict.fromkeys(range(3), ToolCall(function["name"], arguments)))
        if "response_format" in body:
            return Reply(
                text="" if wrong else json.dumps(example(body["response_format"]["json_schema"]["schema"]))
            )
        return Reply(text="" if wrong else f"some text {random.random()}")


def example(schema):
    if schema["type"] == "object":
        return {name: example(each) for name, each in schema["properties"].items()}
    if schema["type"] == "array":
        return [example(schema["items"])] * schema["minItems"]
    return schema["type"] == "boolean" or schema.get("enum", ["x" * schema.get("minLength", 1)])[0]


def run(slips):
    """Each probe's ladder."""
    model = Model(slips)
    probes = {
        "sampling": lambda it: sampling.probe_sampling(it, model, 0),
        "tools": lambda it: tools.probe_tools(it, Model(slips, chat=True), Requested(tool_parser=True)),
        "cache": lambda it: recall.probe_cache(it, Codes(model), 8192),
        "concurrency": lambda it: recall.probe_concurrency(it, Codes(model), LEVELS),
        "length": lambda it: recall.probe_length(it, Codes(model), LONGEST),
        "after_load": lambda it: after_load.probe_after_load(it, Codes(model), None, offloads=True),
    }
    ladders = {name: Ladder() for name in probes}
    with patch.object(sampling, "try_stop_strings", lambda _: StopResult(random.random() >= slips)):
        for name, probe in probes.items():
            probe(ladders[name])
    return ladders


def burst(self):
    self.sent += 1
    return self._codes.ask([self._codes.question() for _ in range(DURING)])


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--trials", type=int, default=1000)
    trials, missed = parser.parse_args().trials, False
    random.seed(0)
    # Filler is written as its length, and the burst takes no time.
    with patch.object(Codes, "filler", lambda _, n: f"<{n}>"), patch.object(after_load._Burst, "run", burst):
        print(f"{trials} trials a row\n\nhealthy, failing at random   any probe red   any inconclusive")
        for slips in HEALTHY:
            red = untold = 0
            for _ in range(trials):
                ladders = run(slips).values()
                red += any(ladder.failures for ladder in ladders)
                untold += any(ladder.untold for ladder in ladders)
            print(f"{slips:<29.0%}{red / trials:<16.2%}{untold / trials:.1%}", flush=True)
            missed |= slips == HEALTHY[0] and red / trials >= TARGET
        print("\nlong replies spoilt          `length` red    inconclusive")
        for spoils in FAULTY:
            ladders = [Ladder() for _ in range(trials)]
            for ladder in ladders:
                recall.probe_length(ladder, Codes(Model(HEALTHY[0], spoils=spoils)), LONGEST)
            red = sum(bool(ladder.failures) for ladder in ladders)
            untold = sum(bool(ladder.untold and not ladder.failures) for ladder in ladders)
            print(f"{spoils:<29.0%}{red / trials:<16.1%}{untold / trials:.1%}", flush=True)
    return int(missed)


if __name__ == "__main__":
    sys.exit(main())
