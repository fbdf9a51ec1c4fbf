"""Reads a catalog file so that a syntax error breaks as few cells as it can."""

import re
from itertools import pairwise, takewhile
from pathlib import Path

from servegate.catalog.parser import BadSyntaxError, Parser, UnreadableError, read_text, repeated
from servegate.catalog.problem import Place, Problem
from servegate.catalog.tree import ErrorNode, Map, Node, Scalar, children

_DOCUMENT = re.compile(r"---(\s|$)")
_CELLS = re.compile(r"cells:\s*(#.*)?$")
_TOP_LEVEL = re.compile(r"\w+:")
_KEY = re.compile(r"( +|\t)[\"']?([\w.-]+)[\"']?:")
_MODEL_NAME = re.compile(r"^model:[^\n]*?(?:\n[\s#][^\n]*?){0,50}?\bname:[ \t]*[\"']?([\w-]+)", re.MULTILINE)
_SELECTS = re.compile(r"\s+(backend|tags|extends|abstract):")


def read_documents(file: Path) -> list[Node]:
    """One tree for each document, with an ErrorNode in the place of all that could not be read."""
    text = ""
    try:
        text = read_text(file)
        try:
            return Parser(file).documents(text)
        except BadSyntaxError as error:
            return _piecemeal(file, re.split(r"\r\n|\r|\n", text), error.problem)
    except UnreadableError as error:
        return [_flaw(error.problem, Map(Place(file), _model(text, Place(file))))]


def _flaw(problem: Problem, remains: Node | None = None) -> ErrorNode:
    return ErrorNode(Place(problem.file, problem.line), problem.message, remains)


def _model(text: str, place: Place) -> dict[str, Node]:
    found = _MODEL_NAME.search(text)
    return {"model": Map(place, {"name": Scalar(place, found[1])})} if found else {}


def _piecemeal(file: Path, lines: list[str], problem: Problem) -> list[Node]:
    parser = Parser(file)
    starts = [number for number, line in enumerate(lines) if _DOCUMENT.match(line)]
    documents: list[Node] = []
    for start, end in pairwise([0, *starts, len(lines)]):
        try:
            documents += parser.documents("\n".join(lines[start:end]), start + 1)
        except BadSyntaxError as error:
            documents.append(_document(parser, lines[start:end], start + 1, error.problem))
    return documents or [_flaw(problem)]


def _document(parser: Parser, lines: list[str], first: int, problem: Problem) -> Node:
    """Cuts the document into its cells by indentation, and reads each alone."""
    place = Place(problem.file, first)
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
        here = Place(problem.file, first + start)
        try:
            roots = parser.documents("\n".join(lines[start:stop]), first + start)
            read = children(roots[0])
        except BadSyntaxError as error:
            read = {keys[start][2]: _flaw(error.problem, _markers(parser, lines[start + 1 : stop], here))}
            found = True
        for key, cell in read.items():
            cells[key] = repeated(cells[key], here) if key in cells else cell
    document = Map(place, items | {"cells": Map(place, cells)})
    return document if contained and found else _flaw(problem, document)


def _is_cell(lines: list[str], number: int) -> bool:
    """After one tab stands either a cell's key or one of its fields."""
    below = (lines[n] for n in range(number + 1, len(lines)))
    return any(map(_SELECTS.match, takewhile(lambda line: line.startswith(("\t\t", "\t ")), below)))


def _markers(parser: Parser, lines: list[str], place: Place) -> Map:
    """The fields by which a broken cell is selected."""
    items: dict[str, Node] = {}
    for line in filter(_SELECTS.match, lines):
        try:
            items = children(parser.documents(line.strip(), place.line or 1)[0]) | items
        except BadSyntaxError:
            continue
    if any(re.search(r"\btraces:", line.partition("#")[0]) for line in lines):
        items["perf"] = Map(place, {"unread": Map(place, {"traces": Scalar(place, "unread")})})
    return Map(place, items)
