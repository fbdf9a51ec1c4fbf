"""Keeps the meaning of a relative path that a cell inherits from a file in another folder."""

import os
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path

from servegate.catalog.problem import FieldPath
from servegate.catalog.tree import Map, Node, Scalar, text_of

_FILES = (("overlay", "dockerfile"), ("accuracy", "*", "task"))
_FILES_OR_FOLDERS = (("overlay", "inputs", "*", "path"), ("perf", "*", "traces"), ("perf", "*", "tokenizer"))
"""Most of these fields may also hold a name, so a value is a path only where it names something."""


def rebased(cell: Map, folder: Path) -> Map:
    """The cell, with each path that is beside the file that wrote it given as seen from `folder`."""
    for path in (*_FILES, *_FILES_OR_FOLDERS):
        cell = _within(cell, path, partial(_seen_from, folder, file_only=path in _FILES))
    return cell


def _within(node: Map, path: FieldPath, change: Callable[[Scalar], Scalar]) -> Map:
    def changed(child: Node) -> Node:
        if path[1:]:
            return _within(child, path[1:], change) if isinstance(child, Map) else child
        return change(child) if isinstance(child, Scalar) else child

    items = {key: changed(child) if path[0] in (key, "*") else child for key, child in node.items.items()}
    return replace(node, items=items)


def _seen_from(folder: Path, node: Scalar, *, file_only: bool) -> Scalar:
    file, text = node.place.file, text_of(node)
    if not isinstance(file, Path) or file.parent == folder or not text or Path(text).is_absolute():
        return node
    target = file.parent / text
    try:
        found = target.is_file() if file_only else target.exists() or any(file.parent.glob(text))
    except (OSError, ValueError):
        return node
    return replace(node, text=os.path.relpath(target, folder), plain=False) if found else node
