"""Reads a command line that was pasted from a recipe."""

import json
import re
import shlex
from collections.abc import Iterator

from pydantic import JsonValue

from servegate.catalog import limits
from servegate.catalog.problem import quoted
from servegate.catalog.tree import same_key
from servegate.errors import InputError

_FLAG = re.compile(r"--?[A-Za-z][\w.+-]*(=|$)")
_NUMBER = re.compile(r"-?(0|[1-9][0-9]{0,29})(\.[0-9]+)?([eE][-+]?[0-9]{1,2})?")
_LAUNCHER = re.compile(r"(\S*/)?(vllm|sglang|transformers|python[\d.]*)")
_QUOTED = r"""'[^']*'|"(?:[^"\\]|\\.)*\""""
# YAML folds the lines of an unquoted value, which turns a backslash-newline into a backslash-space.
_PIECE = re.compile(
    rf"{_QUOTED}|(?P<joint>(?<!\S)\\(?:\s|$)|\\\r?\n)|\\.|(?P<comment>(?<!\S)#[^\n]*)"
    r"|(?P<shell>[|;&<>`]|\$[\w({])",
    re.DOTALL,
)


def number(text: str) -> int | float | None:
    """The number that the text is in JSON, if it is one."""
    value: int | float | None = json.loads(text) if _NUMBER.fullmatch(text) else None
    return value


def as_written(text: str) -> JsonValue:
    """A number where it prints back the same, and otherwise the text."""
    value = number(text)
    return value if value is not None and str(value) == text else text


def split_words(text: str) -> list[str]:
    def plain(piece: re.Match[str]) -> str:
        if piece["shell"]:
            raise InputError(
                f"{quoted(piece[0])} needs a shell, and none is run; write the value, or quote it"
            )
        return "" if piece["joint"] or piece["comment"] else piece[0]

    try:
        return shlex.split(_PIECE.sub(plain, text))
    except ValueError:
        raise InputError("the command line has a quote that is never closed") from None


def parse_flags(text: str) -> dict[str, JsonValue]:
    """Flags as `args` holds them. A leading `vllm serve MODEL` or `python -m MODULE` is dropped."""
    flags: dict[str, JsonValue] = {}
    seen: dict[str, str] = {}
    for flag, words in _groups(_without_launcher(split_words(text))):
        values = [_value(word) for word in words]
        value = values if len(values) > 1 else values[0] if values else True
        flag = seen.setdefault(same_key(flag), flag)
        if flags.setdefault(flag, value) != value:
            raise InputError(f"{flag} is given twice, with different values; keep one")
    return flags


def _without_launcher(words: list[str]) -> list[str]:
    if not words or _FLAG.match(words[0]):
        return words
    if re.match(r"\w+=", words[0]):
        raise InputError(f"{words[0].partition('=')[0]} is a variable; move it to env")
    if not _LAUNCHER.fullmatch(words[0]):
        raise InputError(f"expected a flag such as --max-num-seqs, not {quoted(words[0])}")
    start = words.index("-m") + 1 if "-m" in words[:3] else 1
    return next((words[n:] for n in range(start, len(words)) if _FLAG.match(words[n])), [])


def _groups(words: list[str]) -> Iterator[tuple[str, list[str]]]:
    starts = [n for n, word in enumerate(words) if _FLAG.match(word)]
    for start, end in zip(starts, [*starts[1:], len(words)], strict=False):
        flag, equals, value = words[start].partition("=")
        yield flag, ([value] if equals else []) + words[start + 1 : end]


def _value(word: str) -> JsonValue:
    """A JSON object becomes a map, so that `extends` can change one of its keys."""
    if word.startswith("{") and word.count("{") + word.count("[") < limits.NESTING:
        try:
            value: JsonValue = json.loads(word)
            json.dumps(value, allow_nan=False)
        except ValueError:
            return word
        return value
    return as_written(word)
