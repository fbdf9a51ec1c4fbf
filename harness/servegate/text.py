"""Keeps text from logs, models and users from acting as anything but text, and words it for people."""

import io
import os
import re
import sys
import unicodedata
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any, TextIO

ANSI_ESCAPE = re.compile(r"\x1b(?:\[[0-?]*[ -/]*[@-~]|\][^\x07\x1b]{0,200}(?:\x07|\x1b\\))")
_WORKFLOW_COMMAND = re.compile(r"(?:^|(?<=\r))(\s*:)(?=:)|(##)(?=\[)", re.MULTILINE)
_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f]")
_BACKTICKED = re.compile("&#96;(.+?)&#96;")
_MARKDOWN = re.compile(r"[\\*\[\]~$]|(?<![^\W_])_|_(?![^\W_])")
_HTML = re.compile(r"[&<>|`]|:(?=//)|(?<=www)\.", re.IGNORECASE)
_REFERENCE = re.compile(r"@(?=\w)|(?<!&)#(?=\d)")
_ENTITIES = {"&": "&amp;", "<": "&lt;", ">": "&gt;"}
_MOST_CHOICES = 60
_BY_CATEGORY = {"Cf": "", "Cc": "\ufffd", "Cs": "\ufffd", "Cn": "\ufffd"}


def sanitize(text: str, replace: Callable[[str], str] | None = None) -> str:
    """Without terminal escapes. A tab becomes a space; what else is unprintable is dropped, or replaced."""
    text = ANSI_ESCAPE.sub("", text).replace("\t", " ")
    if text.isprintable():
        return text
    if replace is None:
        return "".join(filter(str.isprintable, text))
    return "".join(char if char.isprintable() else replace(char) for char in text)


def printable(text: str, limit: int = 500, *, lines: bool = False) -> str:
    """At most `limit` characters that are safe in a terminal and in XML; one line, unless `lines`."""
    if len(text) <= limit and text.isprintable():
        return text.strip()

    def replace(char: str) -> str:
        if char.isspace():
            return char if lines and char == "\n" else " "
        return _BY_CATEGORY.get(unicodedata.category(char), char)

    clean = sanitize(text[: 8 * limit], replace).strip()
    return clean if len(clean) <= limit and len(text) <= 8 * limit else clean[: limit - 1] + "…"


def ending(text: str, limit: int) -> str:
    """The last `limit` characters on one line, for an answer, which ends in its result."""
    return printable(text if len(text) <= limit else "…" + text[1 - limit :], limit)


def excerpt(log: Iterable[str], width: int) -> list[str]:
    """A log's lines, but for blank ones and those that only underline."""
    return [text for line in log if (text := printable(line, width)).strip("^~")]


def inert(output: str) -> str:
    """For finished lines: GitHub's runner obeys one that starts with `::` or holds `##[`."""
    return _WORKFLOW_COMMAND.sub(r"\g<0> ", output)


def inert_shell(script: str) -> str:
    """The same for words that `shlex` has quoted, which keep their meaning to bash."""
    script = _CONTROL.sub(lambda match: f"'$'\\x{ord(match[0]):02x}''", script)
    return _WORKFLOW_COMMAND.sub(r"\g<0>''", script)


def inert_json(text: str) -> str:
    """The same for JSON, which keeps its meaning too."""
    return text.replace("##[", "#\\u0023[")


def inert_xml(text: str) -> str:
    """The same for XML."""
    return text.replace("##[", "##&#91;")


def naturally(name: str) -> tuple[str, str]:
    """A key to sort by, so that a sweep's c8 comes before its c16."""
    return re.sub(r"\d+", lambda digits: digits[0].zfill(12), name), name


def without_logins(text: str) -> str:
    """Hides the whole of a URL's login, for text that is only read. `mask_urls` leaves the user's name."""
    return re.sub(r"(?<=://)[^\s/]+@", "***@", text)


def inert_csv(field: str) -> str:
    """A spreadsheet runs a field that starts like a formula."""
    return f"'{field}" if field.startswith(("=", "+", "-", "@")) else field


def markdown(text: str, limit: int = 500, *, code: bool = False) -> str:
    """Inline Markdown that renders as `text`, in a table too, with no link or mention.

    With `code`, what stands in backticks is set as code. It is escaped all the same.
    """
    text = _HTML.sub(lambda match: _ENTITIES.get(match[0], f"&#{ord(match[0])};"), printable(text, limit))
    # GitHub finds mentions, addresses and issue numbers after rendering, so escaping does not stop it.
    text = _REFERENCE.sub(r"\g<0>&#8203;", _MARKDOWN.sub(r"\\\g<0>", text))
    return _BACKTICKED.sub(r"<code>\1</code>", text) if code else text


def number(value: float, digits: int = 4) -> str:
    return f"{value:,.0f}" if abs(value) >= 10 ** (digits - 1) else f"{value:,.{digits}g}"


def percent(share: float, decimals: int = 0) -> str:
    """Never rounded to none or to all."""
    step = 10 ** -(decimals + 2)
    if 0 < share < step:
        return f"under {step:.{decimals}%}"
    return f"over {1 - step:.{decimals}%}" if 1 - step < share < 1 else f"{share:.{decimals}%}"


def counted(count: int, noun: str) -> str:
    return f"{count} {noun}{'s' * (count != 1)}"


def listed(names: Iterable[str], most: int = 3, between: str = ", ") -> str:
    """The first few, and how many more there are."""
    every = list(dict.fromkeys(names))
    return between.join(every[:most]) + (f" and {len(every) - most} more" if every[most:] else "")


def escaped(text: str) -> str:
    """One line that spells out each unprintable character, so that a user can find it in their file."""
    return "".join(char if char.isprintable() else repr(char)[1:-1] for char in text)


def quoted(text: str) -> str:
    return repr(text if len(text) <= 60 else text[:57] + "...")


def nearest(word: str, choices: Iterable[str]) -> str | None:
    """The choice that the word misspells or cuts short. A wrong guess would hide that a thing is missing."""
    typed = _spelling(word)
    known = {_spelling(choice): choice for choice in choices}
    allowed = 0 if len(typed) < 3 else 1 if len(typed) < 8 else 2
    for slips in range(allowed + 1):
        if close := next((name for name in known if _within(slips, typed, name)), None):
            return known[close]
    words = typed.split("_")
    fuller = [name for name in known if words[2:] and _lacks_one(words, name.split("_"))]
    if len(fuller) == 1:
        return known[fuller[0]]
    longer = sorted((name for name in known if name.startswith(typed)), key=len)
    # Of several, the shortest is a fair guess only once most of it was typed.
    clear = len(longer) == 1 or (longer and 2 * len(typed) > len(longer[0]))
    return known[longer[0]] if clear and len(typed) >= 4 else None


def _spelling(word: str) -> str:
    return word.lower().replace("-", "_").lstrip("_")


def _lacks_one(words: list[str], whole: list[str]) -> bool:
    return any(words == whole[:at] + whole[at + 1 :] for at in range(len(whole)))


def _within(slips: int, one: str, other: str) -> bool:
    """A slip adds, drops or changes one letter, or swaps two that are side by side."""
    if abs(len(one) - len(other)) > slips:
        return False
    same = len(os.path.commonprefix([one, other]))  # noqa: RUF071 - these are words, not paths
    one, other = one[same:], other[same:]
    if not one or not other:
        return True
    skips = [(0, 1), (1, 0), (1, 1), *([(2, 2)] if one[:2] == other[1::-1] else [])]
    return any(_within(slips - 1, one[mine:], other[theirs:]) for mine, theirs in skips)


def hint(word: str, choices: Iterable[str]) -> str:
    """The end of a message: the nearest choice, or else all of them."""
    known = list(dict.fromkeys(choices))
    if close := nearest(word, known):
        return f"; did you mean '{close}'?"
    return f"; choose from {', '.join(known)}" if 0 < len(known) <= _MOST_CHOICES else ""


def shown(path: Path) -> str:
    """From the working folder where it is below that, as a person would type it."""
    return str(path.relative_to(Path.cwd()) if path.is_relative_to(Path.cwd()) else path)


def replace_unencodable() -> None:
    """A character that the locale lacks becomes `?`. Standard error is lenient already."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="replace")


class InertStream:
    """Nothing written to it is a command to GitHub's runner."""

    def __init__(self, stream: TextIO) -> None:
        self._stream = stream

    def write(self, text: str) -> int:
        self._stream.write(inert(text))
        return len(text)

    def flush(self) -> None:
        self._stream.flush()

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)
