"""What the stand-in says: recorded answers, sums, tool calls and filler."""

import json
import random
import re
from dataclasses import dataclass
from pathlib import Path

from standin import atom
from standin.tokenizer import pieces

FILLER = pieces(" the river runs past an old mill and under a stone bridge while birds sing in tall trees")
THOUGHT = pieces("Let me think.")
NATURAL_LENGTH = 24
STOCK_BUDGET = 256
QUICK_CHECK = "17 + 25"
SUM = re.compile(r"(\d+) ?(\+|-|plus|minus) ?(\d+) ?[?=]")
EXAMPLES = {"integer": 1, "number": 1, "boolean": True, "array": [], "object": {}}


@dataclass
class Reply:
    tokens: list
    reason: str
    """`eos`, `stop_sequence`, `max_tokens` or `tool_calls`."""
    thinking: int = 0
    """How many of the tokens, from the first, are reasoning."""
    tool: str = ""
    """The function of which the other tokens are the arguments."""


class Model:
    def __init__(self, settings):
        self.settings = settings
        lines = Path(settings.answers).read_bytes().splitlines() if settings.answers else []
        rows = map(json.loads, lines)
        self.recorded = {row["question"].strip(): row.get("solution", row.get("answer")) for row in rows}

    def reply(self, request, *, reasoning, corrupt):
        budget = request.max_tokens
        seed = hash((corrupt, *request.tokens))
        question, answer = self._answer(request.text, corrupt)
        if question and self._among(question, "truncate"):
            return Reply(_filler(seed, budget), "max_tokens", budget if reasoning else 0)
        if question and self._among(question, "empty"):
            return Reply([], "eos")
        thought = THOUGHT if reasoning else []
        if request.tools:
            function = request.tools[0]["function"]
            tokens = thought + pieces(json.dumps(_arguments(function)))
            reply = Reply(tokens, "tool_calls", len(thought), function["name"])
        else:
            said = pieces(answer if request.chat else f" {answer}") if question else []
            if question and budget >= STOCK_BUDGET:
                said = _squeezed(said, budget - len(thought) - 1)
            length = max(request.min_tokens, 0 if question else NATURAL_LENGTH)
            said += _filler(seed, min(length, budget) - len(said))
            if request.stops_by_token:
                said, stopped = atom.until(request.text, said, request.stop)
            else:
                said, stopped = _until(said, request.stop)
            reply = Reply(thought + said, "stop_sequence" if stopped else "eos", len(thought))
        if len(reply.tokens) >= budget:
            reply.tokens, reply.reason = reply.tokens[:budget], "max_tokens"
        return reply

    def _answer(self, text, corrupt):
        """The prompt's last question and its answer, or two Nones."""
        last = text[-4000:].rpartition("Question:")[2]
        lines = last.strip().split("\n")
        for end in range(min(len(lines), 12), 0, -1):
            question = "\n".join(lines[:end]).strip()
            if question in self.recorded:
                wrong = corrupt or self._among(question, "wrong")
                return question, "I make it 987654.\n#### 987654" if wrong else self.recorded[question]
        if sums := SUM.findall(last[-200:]):
            left, sign, right = sums[-1]
            question = f"{left} {sign} {right}"
            value = int(left) + int(right) * (1 if sign in ("+", "plus") else -1)
            return question, str(value + (corrupt or self._among(question, "wrong")))
        return None, None

    def _among(self, question, name):
        share = getattr(self.settings, name)
        if share in (0, 1) or question == QUICK_CHECK:
            return share == 1
        return random.Random(f"{self.settings.seed} {name} {question}").random() < share


def _filler(seed, length):
    return random.Random(seed).choices(FILLER, k=max(length, 0))


def _squeezed(tokens, most):
    return tokens if len(tokens) <= most else [*tokens[: most - 1], "".join(tokens[most - 1 :])]


def _until(tokens, stops):
    text = "".join(tokens)
    found = [text.index(stop) for stop in stops if stop and stop in text]
    return (pieces(text[: min(found)])[: len(tokens)], True) if found else (tokens, False)


def _arguments(function):
    schema = function.get("parameters", {})
    return {
        name: field["enum"][0] if "enum" in field else EXAMPLES.get(field.get("type"), "Paris")
        for name, field in schema.get("properties", {}).items()
    }
