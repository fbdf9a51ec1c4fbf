"""A deterministic tokenizer: long words and numbers split, and prompts gain special tokens."""

import re
import zlib
from functools import lru_cache

BOS, TURN_START, TURN_END = 1, 2, 3
VOCABULARY = 32000
_PIECE = re.compile(r" ?[A-Za-z]{1,6}| ?[0-9]{1,3}| ?[^\sA-Za-z0-9]|\s")
_SEEN = {}


def pieces(text):
    """One string a token; joined, they are the text."""
    return _PIECE.findall(text)


def encode(text):
    return [BOS, *map(token_of, pieces(text))]


def encode_chat(messages):
    tokens = [BOS]
    for message in messages:
        turn = f"{message['role']}\n{text_of(message)}"
        tokens += [TURN_START, *map(token_of, pieces(turn)), TURN_END]
    return [*tokens, TURN_START, *map(token_of, pieces("assistant\n"))]


def text_of(message):
    content = message.get("content") or ""
    return content if isinstance(content, str) else "".join(part.get("text", "") for part in content)


@lru_cache(maxsize=1 << 16)
def token_of(piece):
    token = 10 + zlib.crc32(piece.encode(errors="replace")) % (VOCABULARY - 10)
    _SEEN.setdefault(token, piece)
    return token


def piece_of(token):
    """Ids are hashes, so this is the first piece that was given the id, if any was."""
    return _SEEN.get(token, f"<{token}>")
