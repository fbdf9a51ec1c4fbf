"""Reads another project's JSON or YAML file, and says which entry a mistake is in."""

import json
import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated, Any, NoReturn

from pydantic import BeforeValidator, ValidationError

from servegate.catalog.command_line import number
from servegate.catalog.parser import Parser, UnreadableError, read_text
from servegate.catalog.spec import Place
from servegate.catalog.tree import ErrorNode, List, Map, Node, is_null
from servegate.errors import InputError
from servegate.text import escaped

# The booleans of each version. Python projects read 1.1, and JavaScript ones 1.2.
YAML_1_2 = {"true": True, "false": False}
YAML_1_1 = YAML_1_2 | {"yes": True, "on": True, "no": False, "off": False}
_NO_MAP = "expected a map of key: value"


def _word(value: Any) -> Any:
    return json.dumps(value) if isinstance(value, bool | int | float) else value


Word = Annotated[str, BeforeValidator(_word)]
"""Text that a file may also give as a number or a boolean."""


def read_document(file: Path, *, optional: bool = False, booleans: Mapping[str, bool] = YAML_1_1) -> Any:
    """Pass each entry through `sound` before using it. An `optional` file may be empty, which gives None."""
    data = _parse(file, optional, booleans)
    if isinstance(data, UnreadableError):
        raise data
    return data


def sound(data: Any) -> Any:
    """A part of a document, unless some of it could not be read."""
    text = json.dumps(data, ensure_ascii=False, default=_raise)
    if re.search(r"\\u0000|[\ud800-\udfff]", text):
        raise InputError("holds a NUL or half a Unicode character")
    return data


def _raise(error: UnreadableError) -> NoReturn:
    raise error


def _parse(file: Path, optional: bool, booleans: Mapping[str, bool]) -> Any:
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
    return _to_python(documents[0], booleans)


def _to_python(node: Node, booleans: Mapping[str, bool]) -> Any:
    if isinstance(node, ErrorNode):
        return UnreadableError(node.place, node.message)
    if isinstance(node, Map):
        return {key: _to_python(item, booleans) for key, item in node.items.items()}
    if isinstance(node, List):
        return [_to_python(item, booleans) for item in node.items]
    if is_null(node):
        return None
    return literal(node.text, booleans) if node.plain else node.text


def merged(base: Any, over: Any) -> Any:
    """Maps merge, all else replaces, and null removes."""
    if not isinstance(over, dict):
        return over
    below = base if isinstance(base, dict) else {}
    both = below | {key: merged(below.get(key), value) for key, value in over.items()}
    return {key: value for key, value in both.items() if value is not None}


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
        reasons = {"missing": "is required"} | dict.fromkeys(("model_type", "dict_type"), _NO_MAP)
        reason = reasons.get(first["type"], first["msg"].removeprefix("Value error, "))
        parts = (place, ".".join(map(str, first["loc"])), reason)
        raise InputError(escaped(": ".join(filter(None, parts)))) from None
    except InputError as error:
        raise InputError(escaped(f"{place}: {error}")) from None
