"""Tells text that goes round in circles from text that was getting somewhere, by its structure alone."""

import re
from collections import Counter
from collections.abc import Iterator
from functools import lru_cache
from typing import Literal

Loop = Literal["run", "loop"]
"""A run repeats about one token. A loop repeats or counts through anything longer."""

_TAIL = 30_000
_LINE = 80
"""A ruler or a row of padding can be this long."""
_TOKEN = 4
_SHORTEST = 6
_REPEATS = 3
_FEW_CHARACTERS = {200: 4, 400: 8}
"""In so many last characters, so few kinds are a handful of tokens in any order."""
_WORDS, _FEW_WORDS = 150, 8
_UNSPACED, _FEW_UNSPACED = 200, 16
"""The same in characters, for a script that puts no space between words."""
_DIGITS = 400
_ROWS, _EVEN_ROWS = 4, 0.75
_PHRASE, _PHRASES_IN = 24, 4000
_NEW_PHRASES, _NEW_PHRASES_LATE = 0.2, 0.08
_COUNT, _TABLE = 24, 60
"""Rows around one counter, and rows in which several numbers move in step."""
_COLUMNS = 12
_NUMBER = re.compile(r"\d{1,18}")


# Early stopping asks about the same answers again and again.
@lru_cache(maxsize=1 << 15)
def loop_in(text: str, tokens: int | None = None) -> Loop | None:
    """How the text ends, if not sanely. `tokens` is its length, where the server counted it."""
    token = max(_TOKEN, 1.5 * len(text) / tokens if tokens else 0)
    text = text[-_TAIL:]
    # The budget may end inside a character.
    for whole in dict.fromkeys((text, text.rstrip("\ufffd"))):
        for period in _periods(whole):
            # A short reply has no room for a whole line of anything, and a number may end in zeros.
            number = period == 1 and whole[-1].isdigit() and len(set(whole.strip())) > 1
            unit = 2 if number else min(period, 2 * _TOKEN)
            most = max(len(whole) * 2 // 3, _SHORTEST * unit)
            if _repeats(whole, period, max(_REPEATS * period, min(_LINE + 1, most))):
                return "run" if period <= token else "loop"
    if any(len(text) >= last and len(set(text[-last:])) <= few for last, few in _FEW_CHARACTERS.items()):
        return "loop"
    if _few_words(text) or (len(text) >= _DIGITS and text[-_DIGITS:].isdecimal()):
        return "loop"
    return "loop" if _says_nothing_new(text[-_PHRASES_IN:]) or _counts(text) else None


def _periods(text: str) -> Iterator[int]:
    """The distances at which the text's last characters came before, nearest first."""
    last = text[-_TOKEN:]
    start = at = len(text) - len(last)
    while at > 0 and (at := text.rfind(last, 0, at + len(last) - 1)) >= 0:
        if (start - at) * _REPEATS > len(text):
            return
        yield start - at


def _repeats(text: str, period: int, length: int) -> bool:
    return length <= len(text) and text.endswith(text[-length:-period])


def _few_words(text: str) -> bool:
    """A handful of words in any order. The last may be cut."""
    words = text.rsplit(maxsplit=_WORDS + 1)[-_WORDS - 1 : -1]
    if len(words) == _WORDS and len(set(words)) <= _FEW_WORDS:
        return not _is_table(text[-len(" ".join(words)) :])
    tail = text[-_UNSPACED - 1 : -1]
    if len(tail) < _UNSPACED or len(set(tail)) > _FEW_UNSPACED or any(map(str.isdigit, tail)):
        return False
    return 2 * sum(char.isalpha() and not char.isascii() for char in tail) > len(tail) and not _is_table(tail)


def _is_table(text: str) -> bool:
    """A truth table or a board has few words too, but in rows of one width."""
    widths = [len(line.split()) for line in text.splitlines()[1:-1] if line.strip()]
    if len(widths) < _ROWS:
        return False
    ((width, rows),) = Counter(widths).most_common(1)
    return width > 1 and rows >= _EVEN_ROWS * len(widths)


def _says_nothing_new(text: str) -> bool:
    """Catches a loop that varies, or that breaks off just before the end."""
    phrases = [text[at : at + _PHRASE] for at in range(len(text) - _PHRASE)]
    half, distinct = len(phrases) // 2, set(phrases)
    # The same long sentence around ever new figures keeps adding phrases.
    return len(distinct) < _NEW_PHRASES * len(phrases) and len(distinct.difference(phrases[:half])) < max(
        _NEW_PHRASES_LATE * half, 2 * _PHRASE
    )


def _counts(text: str) -> bool:
    """The same words again and again around a counter. A table's columns move by different steps."""
    found = list(_NUMBER.finditer(text))[:-1]  # The last may be cut.
    for columns in range(1, _COLUMNS + 1):
        for rows in (_COUNT, _TABLE):
            if len(last := found[-columns * rows :]) < columns * rows:
                break
            values = [int(number[0]) for number in last]
            steps = [after - before for before, after in zip(values, values[columns:], strict=False)]
            if steps[columns:] != steps[:-columns] or len(set(steps) - {0}) != 1:
                break
            words = _NUMBER.split(text[last[0].start() : last[-1].end()])[1:-1]
            row = sum(len(word) + _TOKEN for word in words[:columns])
            if words[columns:] != words[:-columns] or len(text) - last[-1].end() > 3 * row:
                break
            if rows == _TABLE or steps[:columns].count(0) == columns - 1:
                return True
    return False
