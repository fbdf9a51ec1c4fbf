"""Tells text that goes round in circles from text that was getting somewhere, by its structure alone."""

import re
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
_FEW_CHARACTERS, _FEW_CHARACTERS_IN = 4, 200
_PHRASE, _PHRASES_IN, _NEW_PHRASES = 24, 4000, 0.2
_COUNTS, _LONG_COUNT = 12, 40
_COLUMNS = 12
_NUMBER = re.compile(r"\d{1,18}")


# Early stopping asks about the same answers again and again.
@lru_cache(maxsize=1 << 15)
def loop_in(text: str) -> Loop | None:
    """How the text ends, if not sanely."""
    text = text[-_TAIL:]
    # The budget may end inside a character.
    for whole in dict.fromkeys((text, text.rstrip("\ufffd"))):
        for period in _periods(whole):
            # A short reply has no room for a whole line of anything, and a number may end in zeros.
            unit = 2 if period == 1 and whole[-1].isdigit() else min(period, 2 * _TOKEN)
            most = max(len(whole) * 2 // 3, _SHORTEST * unit)
            if _repeats(whole, period, max(_REPEATS * period, min(_LINE + 1, most))):
                return "run" if period <= _TOKEN else "loop"
    if len(text) >= _FEW_CHARACTERS_IN and len(set(text[-_FEW_CHARACTERS_IN:])) <= _FEW_CHARACTERS:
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


def _says_nothing_new(text: str) -> bool:
    """Catches a loop that varies, or that breaks off just before the end."""
    places = len(text) - _PHRASE
    return len({text[at : at + _PHRASE] for at in range(places)}) < _NEW_PHRASES * places


def _counts(text: str) -> bool:
    """The same words again and again around one counter. A table's columns move by different steps."""
    found = list(_NUMBER.finditer(text))[:-1]  # The last may be cut.
    for columns in range(1, _COLUMNS + 1):
        for rows in (_COUNTS, _LONG_COUNT):
            if len(last := found[-columns * rows :]) < columns * rows:
                break
            values = [int(number[0]) for number in last]
            steps = [after - before for before, after in zip(values, values[columns:], strict=False)]
            if steps[columns:] != steps[:-columns] or len(set(steps) - {0}) != 1:
                break
            words = _NUMBER.split(text[last[0].start() : last[-1].end()])[1:-1]
            if words[columns:] != words[:-columns] or len(text) - last[-1].end() > 3 * sum(
                len(word) + _TOKEN for word in words[:columns]
            ):
                break
            if rows == _LONG_COUNT or _count_start(found, columns) <= len(text) / 2:
                return True
    return False


def _count_start(found: list[re.Match[str]], columns: int) -> int:
    """Where the numbers began to move as they do at the end."""
    values = [int(number[0]) for number in found]
    at = len(values) - 2 * columns
    while at > 0 and values[at - 1] + values[at - 1 + 2 * columns] == 2 * values[at - 1 + columns]:
        at -= 1
    return found[at].start()
