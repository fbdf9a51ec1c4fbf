"""A YAML file to trees, within the limits, and so that a syntax error breaks as few cells as it can."""

import json
import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from itertools import pairwise, takewhile
from pathlib import Path
from typing import Any

from ruamel.yaml import YAML, events
from ruamel.yaml.error import MarkedYAMLError, YAMLError
from ruamel.yaml.reader import ReaderError

from servegate.catalog.spec import Place, Problem
from servegate.catalog.tree import ErrorNode, List, Map, Node, Scalar, children, is_null, same_key
from servegate.errors import InputError
from servegate.text import quoted

# Far above real use, so that a runaway file is refused quickly.
MAX_FILE_BYTES = 1_000_000
MAX_NESTING = 32
MAX_VALUES = 500_000
"""In one file, once aliases, `extends` and `for_each` are expanded. Long text counts as several."""
_STRING_TAGS = ("!", "tag:yaml.org,2002:str")
_DOCUMENT = re.compile(r"---(\s|$)")
_CELLS = re.compile(r"cells:\s*(#.*)?$")
_TOP_LEVEL = re.compile(r"\w+:")
_KEY = re.compile(r"( +|\t)[\"']?([\w.-]+)[\"']?:")
_MODEL_NAME = re.compile(r"^model:[^\n]*?(?:\n[\s#][^\n]*?){0,50}?\bname:[ \t]*[\"']?([\w-]+)", re.MULTILINE)
_SELECTS = re.compile(r"\s+(backend|tags|extends|abstract):")


class UnreadableError(InputError):
    """A file, or a piece of one, that gives no tree."""

    def __init__(self, place: Place, message: str) -> None:
        super().__init__(str(Problem(place, (), message)))
        self.place, self.message = place, message

    def node(self, remains: Node | None = None) -> ErrorNode:
        return ErrorNode(self.place, self.message, remains)


class BadSyntaxError(UnreadableError):
    """Unlike a limit that is passed, it leaves the rest of the file worth reading."""


def read_text(file: Path) -> str:
    """The file's text, with its line ends as they are and without its BOM."""
    try:
        with file.open("rb") as stream:
            raw = stream.read(MAX_FILE_BYTES + 1)
    except OSError as error:
        raise UnreadableError(Place(file), f"cannot be read: {error.strerror}") from None
    if len(raw) > MAX_FILE_BYTES:
        raise UnreadableError(Place(file), f"is over the limit of {MAX_FILE_BYTES:,} bytes; split it")
    try:
        return raw.decode(json.detect_encoding(raw))
    except UnicodeDecodeError as error:
        line = raw.count(b"\n", 0, error.start) + 1
        raise UnreadableError(Place(file, line), "is not UTF-8 text; save it as UTF-8") from None


class Parser:
    """Reads the pieces of one file. They share its anchors and its allowance of values."""

    def __init__(self, file: Path | str) -> None:
        self._file = file
        self._anchors: dict[str, tuple[Node, int, int]] = {}
        self._values = 0
        self._deepest = 0
        self._first_line = 1
        self._events: Iterator[Any] = iter(())

    def documents(self, text: str, first_line: int = 1) -> list[Node]:
        self._first_line = first_line
        self._events = YAML(typ="safe", pure=True).parse(text)
        try:
            roots = [
                self._node(next(self._events), 0)
                for event in self._events
                if isinstance(event, events.DocumentStartEvent)
            ]
        # ruamel asserts on a %YAML version that it does not know, and passes on chr()'s errors.
        except (YAMLError, AssertionError, ValueError, OverflowError) as error:
            raise self._explain(error, text) from None
        return [root for root in roots if not is_null(root)]

    def _place(self, line: int) -> Place:
        return Place(self._file, line + self._first_line if isinstance(self._file, Path) else None)

    def _explain(self, error: Exception, text: str) -> BadSyntaxError:
        """Leaves out ruamel's excerpt, which could hold a secret."""
        line, message = 0, str(error).partition("\n")[0]
        if isinstance(error, ReaderError):
            line, message = text.count("\n", 0, error.position), "a control character"
        elif isinstance(error, MarkedYAMLError) and error.problem_mark:
            line, message = error.problem_mark.line, str(error.problem)
            if text[error.problem_mark.index :].startswith("\t"):
                message = "a tab; YAML takes only spaces here"
            elif "\xa0" in "".join(text.split("\n")[max(line - 1, 0) : line + 1]):
                message = "a no-break space on this line or the one above; write plain spaces"
            elif error.context_mark and "block" not in str(error.context):
                message = f"{message}, {error.context} that starts on this line"
                line = error.context_mark.line
            elif "block" in message or "mapping values" in message:
                message += "; check the indentation, and quote text that holds ': ', or put it below a |"
        return BadSyntaxError(self._place(line), f"not valid YAML: {message}")

    def _count(self, values: int, depth: int, place: Place) -> None:
        self._values += values
        self._deepest = max(self._deepest, depth)
        if depth > MAX_NESTING:
            raise UnreadableError(place, f"nested deeper than {MAX_NESTING} levels")
        if self._values > MAX_VALUES:
            raise UnreadableError(place, f"its aliases expand past the limit of {MAX_VALUES:,} values")

    def _node(self, event: Any, depth: int) -> Node:
        place = self._place(event.start_mark.line)
        if isinstance(event, events.AliasEvent):
            return self._alias(str(event.anchor), depth, place)
        values, deepest, self._deepest = self._values, self._deepest, depth
        self._count(1 + len(getattr(event, "value", "")) // 64, depth, place)
        node: Node
        if isinstance(event, events.ScalarEvent):
            span = (event.start_mark.index, event.end_mark.index)
            node = Scalar(place, event.value, not event.style and not event.tag, span)
        elif isinstance(event, events.SequenceStartEvent):
            node = List(place, tuple(self._node(item, depth + 1) for item in self._until_end()))
        else:
            node = self._map(place, depth + 1, bool(event.flow_style))
        if event.tag and event.tag not in _STRING_TAGS:
            node = ErrorNode(place, "YAML tags are not supported; quote text that starts with '!'")
        if event.anchor:
            self._anchors[event.anchor] = (node, self._values - values, self._deepest - depth)
        self._deepest = max(self._deepest, deepest)
        return node

    def _until_end(self) -> Iterator[Any]:
        return takewhile(lambda event: not isinstance(event, events.CollectionEndEvent), self._events)

    def _alias(self, name: str, depth: int, place: Place) -> Node:
        if name not in self._anchors:
            message = f"no anchor {quoted(name)} is complete above this line; quote a leading *"
            return ErrorNode(place, message)
        node, values, height = self._anchors[name]
        self._count(values, depth + height, place)
        return node

    def _map(self, place: Place, depth: int, flow: bool) -> Node:
        items: dict[str, Node] = {}
        merged: dict[str, Node] = {}
        spelled: dict[str, str] = {}
        error = None
        for event in self._until_end():
            key, value = self._node(event, depth), self._node(next(self._events), depth)
            if not isinstance(key, Scalar):
                error = ErrorNode(key.place, "a key must be text; quote a value that starts with '{'")
            elif key.plain and key.text == "<<":
                for source in value.items if isinstance(value, List) else (value,):
                    if isinstance(source, Map):
                        merged |= {name: item for name, item in source.items.items() if name not in merged}
                    else:
                        refusal = ErrorNode(key.place, "'<<' takes a map")
                        error = source if isinstance(source, ErrorNode) else refusal
            elif (name := spelled.setdefault(same_key(key.text), key.text)) in items:
                items[name] = _repeated(items[name], key.place)
            else:
                items[name] = replace(value, place=key.place)
        kept = {name: item for name, item in merged.items() if same_key(name) not in spelled}
        node = Map(place, kept | items, flow)
        return ErrorNode(error.place, error.message, node) if error else node


def _repeated(first: Node, again: Place) -> ErrorNode:
    if isinstance(first, ErrorNode):
        return first
    also = f" (first at {first.place})" if first.place.line else ""
    return ErrorNode(again, f"repeated key{also}; keep one", first)


def read_documents(file: Path) -> list[Node]:
    """One tree for each document, with an ErrorNode in the place of all that could not be read."""
    text = ""
    try:
        text = read_text(file)
        try:
            return Parser(file).documents(text)
        except BadSyntaxError as error:
            return _piecemeal(file, re.split(r"\r\n|\r|\n", text), error)
    except UnreadableError as error:
        return [error.node(Map(Place(file), _model(text, Place(file))))]


def _model(text: str, place: Place) -> dict[str, Node]:
    found = _MODEL_NAME.search(text)
    return {"model": Map(place, {"name": Scalar(place, found[1])})} if found else {}


def _piecemeal(file: Path, lines: list[str], cause: BadSyntaxError) -> list[Node]:
    parser = Parser(file)
    starts = [number for number, line in enumerate(lines) if _DOCUMENT.match(line)]
    documents: list[Node] = []
    for start, end in pairwise([0, *starts, len(lines)]):
        try:
            documents += parser.documents("\n".join(lines[start:end]), start + 1)
        except BadSyntaxError as error:
            documents.append(_cell_by_cell(parser, lines[start:end], start + 1, error))
    return documents or [cause.node()]


def _cell_by_cell(parser: Parser, lines: list[str], first: int, cause: BadSyntaxError) -> Node:
    """Cuts the document into its cells by indentation, and reads each alone."""
    place = Place(cause.place.file, first)
    head = next((n for n, line in enumerate(lines) if _CELLS.match(line)), len(lines))
    end = next((n for n in range(head + 1, len(lines)) if _TOP_LEVEL.match(lines[n])), len(lines))
    keys = {n: match for n in range(head + 1, end) if (match := _KEY.match(lines[n]))}
    indent = next((key[1] for key in keys.values() if key[1] != "\t"), "")
    starts = [n for n, key in keys.items() if key[1] == indent or (key[1] == "\t" and _is_cell(lines, n))]

    around = lines[: starts[0]] + [""] * (end - starts[0]) + lines[end:] if starts else lines
    try:
        items = dict(children(next(iter(parser.documents("\n".join(around), first)), None)))
        contained = True
    except BadSyntaxError:
        items, contained = _model("\n".join(lines), place), False

    cells: dict[str, Node] = {}
    found = False
    for start, stop in pairwise([*starts, end]):
        here = Place(cause.place.file, first + start)
        try:
            read = children(parser.documents("\n".join(lines[start:stop]), first + start)[0])
        except BadSyntaxError as error:
            read = {keys[start][2]: error.node(_markers(parser, lines[start + 1 : stop], here))}
            found = True
        for key, cell in read.items():
            cells[key] = _repeated(cells[key], here) if key in cells else cell
    document = Map(place, items | {"cells": Map(place, cells)})
    return document if contained and found else cause.node(document)


def _is_cell(lines: list[str], number: int) -> bool:
    """After one tab stands either a cell's key or one of its fields."""
    below = (lines[n] for n in range(number + 1, len(lines)))
    return any(map(_SELECTS.match, takewhile(lambda line: line.startswith(("\t\t", "\t ")), below)))


def _markers(parser: Parser, lines: list[str], place: Place) -> Map:
    """The fields by which a broken cell is selected."""
    items: dict[str, Node] = {}
    for line in filter(_SELECTS.match, lines):
        with suppress(BadSyntaxError):
            items = children(parser.documents(line.strip(), place.line or 1)[0]) | items
    if any(re.search(r"\btraces:", line.partition("#")[0]) for line in lines):
        items["perf"] = Map(place, {"unread": Map(place, {"traces": Scalar(place, "unread")})})
    return Map(place, items)
