"""Finds out whether stop strings work, on an engine that matches text or one that matches tokens.

ATOM encodes a stop string alone and looks for those tokens. The tokenizer is not at hand, so there are
several guesses at a string that encodes as it was generated.
"""

import re
from dataclasses import dataclass

from pydantic import JsonValue

from servegate.client.client import Client, chat_body
from servegate.client.endpoint import Endpoint, Watch
from servegate.client.reply import TOKEN, Reply, RequestError, goes_on

_WORD = re.compile(r" ?\w+")
_WORDS = 3
_OPENINGS = 8
COUNTING = "Go on counting: one, two, three, four,"
_SHORT_TOKENS = 24
_THINKING_TOKENS = 1024
"""Room to think first, and then to count."""


class PromptClient:
    """Continues short prompts: on completions, which every model can do, unless the server has only chat."""

    def __init__(self, endpoint: Endpoint, watch: Watch, *, chat: bool = False) -> None:
        self.endpoint = endpoint
        self._client = Client(endpoint)
        self._watch = watch
        self._chat = chat

    def complete(self, prompt: str, **fields: JsonValue) -> Reply:
        fields = {"max_tokens": _SHORT_TOKENS, **fields}
        if not self._chat:
            try:
                return self._client.complete({"prompt": prompt, **fields}, self._watch)
            except RequestError as error:
                if error.status not in (404, 405):
                    raise
                self._chat = True
        return self._client.complete(chat_body(prompt) | fields, self._watch)


@dataclass(frozen=True)
class StopResult:
    """Whether stop strings work, or None where that cannot be told. If not, one that `text` ran past."""

    works: bool | None
    stop: str = ""
    text: str = ""


def stops_work(endpoint: Endpoint, watch: Watch, *, chat: bool = False) -> bool | None:
    """Whether any stop string ends a reply, on chat or on completions. None where that cannot be told."""
    try:
        return try_stop_strings(PromptClient(endpoint, watch, chat=chat)).works
    except RequestError:
        watch.check()
        return None


def try_stop_strings(client: PromptClient) -> StopResult:
    """One stop string that ends the reply is proof, since an engine may miss others by their tokens."""
    result = StopResult(None)
    room = _SHORT_TOKENS
    reply = client.complete(COUNTING)
    if reply.reasoning and not _candidates(COUNTING, reply):
        room = client.endpoint.reply_budget(_THINKING_TOKENS)
        reply = client.complete(COUNTING, max_tokens=room)
    for stop, end in _candidates(COUNTING, reply).items():
        text = client.complete(COUNTING, stop=[stop], max_tokens=room).text
        _, found, rest = text.partition(stop)
        if not goes_on(text[end:]) or (found and not goes_on(rest)):
            return StopResult(True)
        if found and result.works is None:
            result = StopResult(False, stop, text)
    return result


def _candidates(prompt: str, reply: Reply) -> dict[str, int]:
    """Stop strings that would cut the reply short, the likeliest first, each with where it must end."""
    text = reply.text

    def usable(start: int, end: int) -> bool:
        stop = text[start:end]
        # U+FFFD is half a character, which the engine would not recognise.
        return end <= len(text) / 2 and goes_on(text[end:]) and bool(stop.strip()) and "\ufffd" not in stop

    words = [word.span() for word in _WORD.finditer(text) if usable(*word.span())]
    chunks = [span for span in zip([0, *reply.chunk_ends], reply.chunk_ends, strict=False) if usable(*span)]
    # Where the reply came in one piece, one of its first few openings ends where a token does.
    openings = [(0, token.end()) for token in TOKEN.finditer(text) if usable(0, token.end())]
    spans = (words[1:] + words[:1])[:_WORDS] + (chunks[:_WORDS] or openings[:_OPENINGS])
    found: dict[str, int] = {}
    for start, end in spans:
        found.setdefault(text[start:end], end)
    # SentencePiece puts a space of its own before whatever it encodes.
    for start, end in spans:
        found.setdefault(text[start:end].removeprefix(" "), end)
    # So in a reply with no space, a match can only begin in the prompt.
    for _, end in chunks[:1] or openings[:_WORDS]:
        found.setdefault(prompt.rpartition(" ")[2] + text[:end], end)
    return found
