"""Reads a command line that was pasted from a recipe."""

import json
import math
import re
import shlex
from collections.abc import Iterator
from itertools import pairwise

from pydantic import JsonValue

from servegate.catalog.parser import MAX_NESTING
from servegate.catalog.tree import same_key
from servegate.errors import InputError
from servegate.text import quoted

_FLAG = re.compile(r"(--?[A-Za-z]|--\{\w+\})([\w.+-]|\{\w+\})*(=|$)")
"""`for_each` may fill a part of a flag's name."""
_NUMBER = re.compile(r"-?(0|[1-9][0-9]{0,99})(\.[0-9]+)?([eE][-+]?[0-9]+)?")
_LAUNCHER = re.compile(r"\s*(\S*/)?(vllm|sglang|transformers|python[\d.]*(\s+-u)?(\s+-m)?)(?!\S)")
_REPO = re.compile(r"[\w.-]+/[\w.-]+")
"""Unlike `$MODEL` or a folder on the recipe's machine, a hub's repo says for sure which model is meant."""
_FIRST_FLAG = re.compile(r"(?<!\S)(--?[A-Za-z]|--\{)|\Z")
_SECOND_COMMAND = re.compile(
    r"\S\s+(export)\s+\w+=|\S[ \t]*[\n;&]\s*(?:([A-Z][A-Z0-9_]*)=|(vllm|sglang)[ \t]+(?:serve|bench)\b"
    r"|(python[\d.]*|pip3?|uv|docker|curl|lm[_-]eval|bash|source|cd|unset|sleep|echo)[ \t]+\S)"
)
"""Only known ones, as a flag's value may also start a line."""
_ONE_COMMAND = "keep only variables and then the server's command"
_VARIABLE = re.compile(r"(?<!\\)\$[\w({]")
_GAP = r"(?:\s|\\(?=\s)|#[^\n]*|set(?:[ \t]+[-+][a-z]+(?:[ \t]+pipefail)?)+[ \t]*(?:;|&&)?)*+"
"""What a script may hold before its command, and a cell has no use for."""
_REFERENCE = r"\\.|\$(?P<brace>\{)?(?P<name>\w+)(?(brace)\})"
_QUOTED_OR_REFERENCE = re.compile(
    rf"""'[^']*'|(?<!\S)#[^\n]*|(?P<double>"(?:[^"\\]|\\.)*")|{_REFERENCE}""", re.DOTALL
)
_ASSIGNMENT = re.compile(
    rf"{_GAP}(?:(?:export|env)\s{_GAP})?(?P<name>[A-Za-z_][A-Za-z0-9_]*)="
    r"""(?P<value>(?:'[^']*'|"(?:[^"\\]|\\.)*"|\\\S|[^\s;&\\])*+)(?:\s*(?:;|&&))?""",
    re.DOTALL,
)
_PIECE = re.compile(
    r"""'[^']*'|(?P<double>"(?:[^"\\]|\\.)*")"""
    # YAML folds the lines of an unquoted value, which turns a backslash-newline into a backslash-space.
    r"|(?P<gap>(?<!\S)\\(?:\s|$)|\\\r?\n|\xa0|(?<!\S)#[^\n]*)|\\."
    r"|(?P<shell>[|;&<>`]|\$[\w({])|(?P<typeset>(?<!\S)[\u2013\u2014]|[\u2018\u2019\u201c\u201d])",
    re.DOTALL,
)


def number(text: str) -> int | float | None:
    """The number that the text is in JSON, if it is one."""
    if not _NUMBER.fullmatch(text):
        return None
    value: int | float = json.loads(text)
    return value if math.isfinite(value) else None


def as_written(text: str) -> JsonValue:
    """A number where it prints back the same, and otherwise the text."""
    value = number(text)
    return value if value is not None and str(value) == text else text


def _plain(piece: re.Match[str]) -> str:
    if piece["shell"] or _VARIABLE.search(piece["double"] or ""):
        message = "needs a shell, and none is run; write the value, or put it in single quotes"
        raise InputError(f"'{(piece['shell'] or '$')[0]}' {message}")
    if piece["typeset"]:
        raise InputError(f"{piece[0]} is a typographic dash or quote; write a plain one")
    return " " if piece["gap"] else piece[0]


def split_words(text: str) -> list[str]:
    try:
        return shlex.split(_PIECE.sub(_plain, text))
    except ValueError:
        raise InputError("the command line has a quote that is never closed") from None


def split_variables(text: str) -> tuple[dict[str, str], str]:
    """The variables that a recipe sets before its command, with or without `export`, and what follows."""
    variables: dict[str, str] = {}
    end = 0
    while found := _ASSIGNMENT.match(text, end):
        try:
            value = _expanded(f"={found['value']}", variables, split=False)
            variables[found["name"]] = split_words(value)[0][1:]
        except InputError as error:
            raise InputError(f"{found['name']}: {error}") from None
        end = found.end()
    return variables, _expanded(_without_gap(text[end:]), variables, split=True)


def _expanded(text: str, variables: dict[str, str], *, split: bool) -> str:
    """With these variables' values in their places, as a shell would read them. Any other `$` stays."""

    def in_quotes(found: re.Match[str]) -> str:
        return f'"{shlex.quote(variables[found["name"]])}"' if found["name"] in variables else found[0]

    def piece(found: re.Match[str]) -> str:
        if found["double"]:
            return re.sub(_REFERENCE, in_quotes, found[0], flags=re.DOTALL)
        if (value := variables.get(found["name"])) is None:
            return found[0]
        return shlex.join(value.split() if split else [value])

    return _QUOTED_OR_REFERENCE.sub(piece, text)


def _without_gap(text: str) -> str:
    return re.sub(f"^{_GAP}", "", text)


def parse_flags(text: str) -> dict[str, JsonValue]:
    """Flags as `args` holds them. A leading `vllm serve MODEL` or `python -m MODULE` is dropped."""
    groups = list(_groups(split_words(_without_launcher(text))))
    if second := _SECOND_COMMAND.search(_masked(text)):
        raise InputError(f"{quoted(second[second.lastindex or 0])} starts a second command; {_ONE_COMMAND}")
    flags: dict[str, JsonValue] = {}
    seen: dict[str, str] = {}
    for flag, words in groups:
        values = [_value(word) for word in words]
        value = values if len(values) > 1 else values[0] if values else True
        flag = seen.setdefault(same_key(flag), flag)
        if flags.setdefault(flag, value) != value:
            raise InputError(f"{flag} is given twice, with different values; keep one")
    return flags


def launched(text: str) -> tuple[str | None, str | None]:
    """The backend and the model that the words before the first flag name, where they do."""
    try:
        _, text = split_variables(text)
    except InputError:
        return None, None
    head = text.removesuffix(_without_launcher(text))
    words = [word.strip("'\"") for word in head.split() if word != "\\"]
    named = (re.match(r"(?:\S*/)?(vllm|sglang|atom|transformers)(\.|$)", word) for word in words[:4])
    backend = next((found[1] for found in named if found), None)
    model = words[2] if words[2:] and words[1] == "serve" else ""
    return backend, model if _REPO.fullmatch(model) else None


def _masked(text: str) -> str:
    """Of the same length, with nothing to be found in a comment, a quote or a line's continuation."""
    return _PIECE.sub(lambda piece: piece["shell"] or (" " if piece["gap"] else "*") * len(piece[0]), text)


def _without_launcher(text: str) -> str:
    text = _without_gap(text)
    launcher = _LAUNCHER.match(text)
    flags = launcher and _FIRST_FLAG.search(_masked(text), launcher.end())
    return text[flags.start() :] if flags else text


def _groups(words: list[str]) -> Iterator[tuple[str, list[str]]]:
    if words and not _FLAG.match(words[0]):
        name, equals, _ = words[0].partition("=")
        advice = "; variables go in env" if equals else f"; {_ONE_COMMAND}"
        raise InputError(f"expected a flag such as --max-num-seqs, not {quoted(name)}{advice}")
    starts = [n for n, word in enumerate(words) if _FLAG.match(word)]
    for start, end in pairwise([*starts, len(words)]):
        flag, equals, value = words[start].partition("=")
        if equals and end > start + 1:
            raise InputError(f"the word after {flag}=... belongs to no flag; remove it, or the =")
        yield flag, [value] if equals else words[start + 1 : end]


def _value(word: str) -> JsonValue:
    """A JSON object becomes a map, so that `extends` can change one of its keys."""
    if word.startswith("{") and word.count("{") + word.count("[") < MAX_NESTING:
        try:
            value: JsonValue = json.loads(word)
            json.dumps(value, allow_nan=False)
        except ValueError:
            return word
        return value
    return as_written(word)
