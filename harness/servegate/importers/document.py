"""Reads another project's JSON or YAML file, and says which entry a mistake is in."""

import json
import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from servegate.catalog.command_line import number
from servegate.catalog.parser import Parser, UnreadableError, read_text
from servegate.catalog.spec import Place
from servegate.catalog.tree import ErrorNode, List, Map, Node, is_null
from servegate.errors import InputError
from servegate.text import escaped

# MAD reads YAML 1.1, in which these are booleans.
_BOOLEANS = {"true": True, "yes": True, "on": True, "false": False, "no": False, "off": False}


def read_document(file: Path, *, optional: bool = False) -> Any:
    """An `optional` file may be empty, which gives None."""
    data = _parse(file, optional)
    if re.search(r"\\u0000|[\ud800-\udfff]", json.dumps(data, ensure_ascii=False)):
        raise UnreadableError(Place(file), "holds a NUL or half a Unicode character")
    return data


def _parse(file: Path, optional: bool) -> Any:
    text = read_text(file)
    try:
        return json.loads(text)
    except (ValueError, RecursionError) as error:
        if file.suffix.lower() == ".json" and text.strip():
            line, why = getattr(error, "lineno", None), getattr(error, "msg", "too deep or too long")
            raise UnreadableError(Place(file, line), f"not valid JSON: {why}") from None
    documents = Parser(file).documents(text)
    if optional and not documents:
        return None
    if len(documents) != 1:
        message = "holds several YAML documents; expected one" if documents else "is empty"
        raise UnreadableError(Place(file), message)
    return _to_python(documents[0])


def _to_python(node: Node) -> Any:
    if isinstance(node, ErrorNode):
        raise UnreadableError(node.place, node.message)
    if isinstance(node, Map):
        return {key: _to_python(item) for key, item in node.items.items()}
    if isinstance(node, List):
        return [_to_python(item) for item in node.items]
    if is_null(node):
        return None
    return literal(node.text, _BOOLEANS) if node.plain else node.text


def literal(text: str, words: Mapping[str, Any]) -> Any:
    """The number or the word that the text is, or else the text."""
    value = number(text)
    return words.get(text.lower(), text) if value is None else value


@contextmanager
def reading(place: str) -> Iterator[None]:
    """Whatever is wrong inside becomes one line that starts with the place."""
    try:
        yield
    except ValidationError as error:
        first = error.errors()[0]
        reasons = {"missing": "is required", "model_type": "expected a map of key: value"}
        reason = reasons.get(first["type"], first["msg"].removeprefix("Value error, "))
        parts = (place, ".".join(map(str, first["loc"])), reason)
        raise InputError(escaped(": ".join(filter(None, parts)))) from None
    except InputError as error:
        raise InputError(escaped(f"{place}: {error}")) from None
