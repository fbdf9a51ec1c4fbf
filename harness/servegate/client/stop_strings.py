"""Stop strings that would cut a known reply short, on an engine that matches text or one that matches tokens.

ATOM encodes a stop string alone and looks for those tokens. The tokenizer is not at hand, so there are
several guesses at a string that encodes as it was generated.
"""

import re

from servegate.client.reply import Reply

_WORD = re.compile(r" ?\w+")
_TOKEN = re.compile(r"\s*(?:[A-Za-z]{1,12}|\S)")
_WORDS = 3
_OPENINGS = 8


def goes_on(rest: str) -> bool:
    """More than about a token. `transformers serve` sends the whole token in which a stop string ends."""
    return len(_TOKEN.findall(rest)) > 1


def candidates(prompt: str, reply: Reply) -> dict[str, int]:
    """Each with the place in the reply's text by which it must have stopped. The likeliest are first."""
    text = reply.text

    def usable(start: int, end: int) -> bool:
        stop = text[start:end]
        # U+FFFD is half a character, which the engine would not recognise.
        return end <= len(text) / 2 and goes_on(text[end:]) and bool(stop.strip()) and "\ufffd" not in stop

    words = [word.span() for word in _WORD.finditer(text) if usable(*word.span())]
    chunks = [span for span in zip([0, *reply.chunk_ends], reply.chunk_ends, strict=False) if usable(*span)]
    # Where the reply came in one piece, one of its first few openings ends where a token does.
    openings = [(0, token.end()) for token in _TOKEN.finditer(text) if usable(0, token.end())]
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
