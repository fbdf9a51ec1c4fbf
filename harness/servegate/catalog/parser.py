"""A YAML file to trees, within the limits."""

import json
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

from ruamel.yaml import YAML, events
from ruamel.yaml.error import MarkedYAMLError, YAMLError
from ruamel.yaml.reader import ReaderError

from servegate.catalog import limits
from servegate.catalog.problem import Place, Problem
from servegate.catalog.tree import ErrorNode, List, Map, Node, Scalar, is_null, same_key
from servegate.errors import InputError
from servegate.text import quoted


class UnreadableError(InputError):
    def __init__(self, problem: Problem) -> None:
        super().__init__(str(problem))
        self.problem = problem


def read_text(file: Path) -> str:
    """The file's text, with its line ends as they are and without its BOM."""
    try:
        with file.open("rb") as stream:
            raw = stream.read(limits.FILE_BYTES + 1)
    except OSError as error:
        raise UnreadableError(Problem(file, None, "", f"cannot be read: {error.strerror}")) from None
    if len(raw) > limits.FILE_BYTES:
        message = f"is over the limit of {limits.FILE_BYTES:,} bytes; split it"
        raise UnreadableError(Problem(file, None, "", message))
    try:
        return raw.decode(json.detect_encoding(raw))
    except UnicodeDecodeError as error:
        line = raw.count(b"\n", 0, error.start) + 1
        raise UnreadableError(Problem(file, line, "", "is not UTF-8 text; save it as UTF-8")) from None


_STRING_TAGS = ("!", "tag:yaml.org,2002:str")


class BadSyntaxError(UnreadableError):
    pass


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
            raise BadSyntaxError(self._explain(error, text)) from None
        return [root for root in roots if not is_null(root)]

    def _place(self, line: int) -> Place:
        return Place(self._file, line + self._first_line if isinstance(self._file, Path) else None)

    def _explain(self, error: Exception, text: str) -> Problem:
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
        return Problem.at(self._place(line), (), f"not valid YAML: {message}")

    def _count(self, values: int, depth: int, place: Place) -> None:
        self._values += values
        self._deepest = max(self._deepest, depth)
        if depth > limits.NESTING:
            raise UnreadableError(Problem.at(place, (), f"nested deeper than {limits.NESTING} levels"))
        if self._values > limits.VALUES:
            message = f"its aliases expand past the limit of {limits.VALUES:,} values"
            raise UnreadableError(Problem.at(place, (), message))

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
        while not isinstance(event := next(self._events), events.CollectionEndEvent):
            yield event

    def _alias(self, name: str, depth: int, place: Place) -> Node:
        if name not in self._anchors:
            return ErrorNode(
                place, f"no anchor {quoted(name)} is complete above this line; quote a leading *"
            )
        node, values, height = self._anchors[name]
        self._count(values, depth + height, place)
        return node

    def _map(self, place: Place, depth: int, flow: bool) -> Node:
        items: dict[str, Node] = {}
        merged: dict[str, Node] = {}
        spelled: dict[str, str] = {}
        flaw = None
        for event in self._until_end():
            key, value = self._node(event, depth), self._node(next(self._events), depth)
            if not isinstance(key, Scalar):
                flaw = ErrorNode(key.place, "a key must be text; quote a value that starts with '{'")
            elif key.plain and key.text == "<<":
                for source in value.items if isinstance(value, List) else (value,):
                    if isinstance(source, Map):
                        merged |= {name: item for name, item in source.items.items() if name not in merged}
                    else:
                        flaw = (
                            source
                            if isinstance(source, ErrorNode)
                            else ErrorNode(key.place, "'<<' takes a map")
                        )
            elif (name := spelled.setdefault(same_key(key.text), key.text)) in items:
                items[name] = repeated(items[name], key.place)
            else:
                items[name] = replace(value, place=key.place)
        kept = {name: item for name, item in merged.items() if same_key(name) not in spelled}
        node = Map(place, kept | items, flow)
        return ErrorNode(flaw.place, flaw.message, node) if flaw else node


def repeated(first: Node, again: Place) -> ErrorNode:
    if isinstance(first, ErrorNode):
        return first
    also = f" (first at {first.place})" if first.place.line else ""
    return ErrorNode(again, f"repeated key{also}; keep one", first)
