"""What the stand-in says: recorded answers, sums, door codes, tool calls, JSON and filler."""

import json
import random
import re
from dataclasses import dataclass
from pathlib import Path

from standin import atom
from standin.schemas import example
from standin.tokenizer import pieces

FILLER = pieces(" the river runs past an old mill and under a stone bridge while birds sing in tall trees")
THOUGHT = pieces("Let me think.")
NATURAL_LENGTH = 24
STOCK_BUDGET = 256
QUICK_CHECK = "17 + 25"
SUM = re.compile(r"(\d+) ?(\+|-|plus|minus) ?(\d+) ?[?=]")
CODE = re.compile(r"door code is (\d+)")
CODE_QUESTION = re.compile(r"door code(?! is \d)")
OTHER_DIGITS = str.maketrans("0123456789", "5678912340")
CITY = re.compile(
    r"\b(?:Berlin|Cairo|Delhi|Lima|Lisbon|London|Madrid|Nairobi|Oslo|Paris|Rome|Sydney|Tokyo|Toronto)\b"
)


@dataclass
class Reply:
    tokens: list
    reason: str
    """`eos`, `stop_sequence`, `max_tokens` or `tool_calls`."""
    thinking: int = 0
    """How many of the tokens, from the first, are reasoning."""
    tool: str = ""
    """The function of which the other tokens are the arguments."""
    call_bounds: tuple = ()
    """Where each call's arguments start among the tokens, and where the last call's end."""


class Model:
    def __init__(self, settings, *, forced):
        self.settings, self.forced = settings, forced
        lines = Path(settings.answers).read_bytes().splitlines() if settings.answers else []
        rows = map(json.loads, lines)
        self.recorded = {row["question"].strip(): row.get("solution", row.get("answer")) for row in rows}

    def reply(self, request, *, reasoning, corrupt):
        budget = request.max_tokens
        seed = random.random() if request.sampled else hash((corrupt, *request.tokens))
        slips = random.random() < self.settings.slip
        question, answer = self._door_code(request, corrupt or slips) or self._answer(request.text, corrupt)
        if question and self._among(question, "truncate"):
            return Reply(_filler(seed, budget), "max_tokens", budget if reasoning else 0)
        if question and self._among(question, "empty"):
            return Reply([], "eos")
        thought = THOUGHT if reasoning else []
        if request.functions and not slips and not self.forced:
            reply = _calls(request, thought)
        else:
            if request.functions:
                answer = "I would rather not use a tool for that."
            elif request.schema is not None:
                answer = json.dumps(example(request.schema, _cities(request.text)[0]))
            reply = self._text(request, answer, thought, seed)
        if len(reply.tokens) >= budget:
            reply.tokens, reply.reason = reply.tokens[:budget], "max_tokens"
        return reply

    def _text(self, request, answer, thought, seed):
        budget, said = request.max_tokens, []
        if answer is not None:
            said = pieces(answer if request.chat or request.text.endswith(" ") else f" {answer}")
        if budget >= STOCK_BUDGET and request.schema is None:
            said = _squeezed(said, budget - len(thought) - 1)
        length = max(request.min_tokens, NATURAL_LENGTH if answer is None else 0)
        if self.forced:
            # The draft's tokens are taken unchecked, so only the one from the prefill is the model's own.
            said, length = said[: 0 if thought else 1], max(length, len(said))
        said += _filler(seed, min(length, budget) - len(said))
        if request.stops_by_token:
            said, stopped = atom.until(request.text, said, request.stop)
        else:
            said, stopped = _until(said, request.stop)
        return Reply(thought + said, "stop_sequence" if stopped else "eos", len(thought))

    def _door_code(self, request, missed):
        """The question and its answer, where the prompt ends by asking for a code that it holds."""
        if not CODE_QUESTION.search(request.text[-200:]) or not (codes := CODE.findall(request.whole_text)):
            return None
        return codes[-1], codes[-1].translate(OTHER_DIGITS) if missed else codes[-1]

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


def _cities(text):
    return list(dict.fromkeys(CITY.findall(text))) or ["Paris"]


def _calls(request, thought):
    """Calls the function that the message names, or else the first."""
    function = next(
        (each for each in request.functions if each["name"] in request.text), request.functions[0]
    )
    schema = {"type": "object"} | function.get("parameters", {})
    tokens, bounds = list(thought), [len(thought)]
    for city in _cities(request.text)[: 1 if request.named_tool else None]:
        tokens += pieces(json.dumps(example(schema, city)))
        bounds.append(len(tokens))
    return Reply(tokens, "tool_calls", len(thought), function["name"], tuple(bounds))
