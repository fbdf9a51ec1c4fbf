"""The cells of a file as they are written, before `extends` and `for_each`."""

from dataclasses import dataclass, field
from difflib import get_close_matches
from pathlib import Path

from servegate.catalog.builder import boolean, unknown_key, written_keys
from servegate.catalog.cell import Cell, Model
from servegate.catalog.command_line import launched
from servegate.catalog.names import marker_problem, name_problem, tidy
from servegate.catalog.parser import read_documents
from servegate.catalog.shorthand import expand_shorthand
from servegate.catalog.spec import Problem
from servegate.catalog.tree import ErrorNode, Map, Node, Scalar, children, is_null, message_of, text_of
from servegate.registry import registered
from servegate.text import quoted

SCHEMA = 1
_SHOWN = 10
_NEAR = 0.75
_TOP_LEVEL = ("schema", "source", "model", "cells")


@dataclass(eq=False)
class Document:
    """One model's part of a file."""

    file: Path
    bundled: bool
    name: str
    """The model's, made safe as a marker and a folder."""
    model: Node | None
    problems: list[Problem]
    """They break each of its cells."""
    unread: bool = False
    """It may hold other cells than those that were made out, or hold them under another name."""
    foreign: bool = False
    """It looks like another tool's, which may lie in a folder of catalogs."""
    cells: dict[str, "Definition"] = field(default_factory=dict)


@dataclass(eq=False)
class Definition:
    """One cell as it is written."""

    document: Document
    key: str
    body: Map
    extends: Node | None = None
    abstract: bool = False
    problems: list[Problem] = field(default_factory=list)
    """They also break the cells that extend it."""
    launches: str | None = None
    """The backend that its pasted `args` start."""

    @property
    def id(self) -> str:
        return f"{self.document.name}-{self.key}"


def read_definitions(file: Path, *, bundled: bool) -> list[Definition]:
    definitions: list[Definition] = []
    for root in read_documents(file):
        document = _document(root, file, bundled)
        cells = children(children(root).get("cells"))
        for key, node in cells.items():
            if key == "source" and text_of(node):
                continue
            if document.cells and _is_stray_field(key, node):
                message = f"stands among the cells; indent it under {definitions[-1].key}"
                definitions[-1].problems.append(Problem(node.place, (key,), message))
                continue
            definitions.append(_definition(document, key, node))
            document.cells.setdefault(key.lower(), definitions[-1])
        if document.problems and all(cell.abstract for cell in document.cells.values()):
            # Something must be there for `-m` to select, or the mistake would pass as "nothing selected".
            definitions.append(Definition(document, "unreadable", Map(root.place)))
    return definitions


def _is_stray_field(key: str, node: Node) -> bool:
    """Taken for a cell, it would leave the cell above to run without it."""
    return key in written_keys(Cell) and not children(node).keys() & {"backend", "extends", "abstract"}


def _document(root: Node, file: Path, bundled: bool) -> Document:
    top = children(root)
    model = expand_shorthand(top["model"], Model) if "model" in top else None
    if isinstance(model, Map) and "source" in top:
        model = Map(model.place, {"source": top["source"]} | model.items)
    name = text_of(children(model).get("name"))
    safe = name if name and not marker_problem(name) else tidy(name or file.stem)
    problems = _problems(root)[:_SHOWN]
    if name and (problem := marker_problem(name)):
        problems.append(Problem(children(model)["name"].place, ("model", "name"), problem))
    # A stray map may be a cell that lost its indentation, or a second `cells`.
    stray = any(isinstance(node, Map) for key, node in top.items() if key not in _TOP_LEVEL)
    stray |= any(isinstance(node, ErrorNode) for node in top.values())
    known = isinstance(root, Map) and name == safe and bool(children(top.get("cells"))) and not stray
    newer = "schema" in top and text_of(top["schema"]) != str(SCHEMA)
    return Document(file, bundled, safe, model, problems, newer or not known, _is_foreign(root))


def _is_foreign(root: Node) -> bool:
    """An lm-eval task, or a map with no trace of a catalog, however mistyped or misplaced."""
    top = children(root)
    if "cells" not in top and top.keys() & {"task", "include", "dataset_path"}:
        return True
    return isinstance(root, Map) and not any(
        key.lower() in ("model", "cells")
        or (not isinstance(node, Scalar) and get_close_matches(key.lower(), ("model", "cells"), cutoff=_NEAR))
        or "cells" in children(node)
        or text_of(node if key == "backend" else children(node).get("backend")) in registered("backends")
        for key, node in top.items()
    )


def _problems(root: Node) -> list[Problem]:
    if not isinstance(root, Map):
        return [Problem(root.place, (), message_of(root, "expected a map with model and cells"))]
    schema = root.items.get("schema")
    if schema and not isinstance(schema, ErrorNode) and text_of(schema) != str(SCHEMA):
        message = f"this servegate reads schema {SCHEMA}, not {quoted(text_of(schema))}; upgrade servegate"
        return [Problem(schema.place, ("schema",), message)]
    found = []
    for key, node in root.items.items():
        if key not in _TOP_LEVEL:
            found.append(Problem(node.place, (key,), unknown_key(key, _TOP_LEVEL)))
        elif isinstance(node, ErrorNode):
            advice = ", or put --- between two models" if node.message.startswith("repeated") else ""
            found.append(Problem(node.place, (key,), node.message + advice))
    if not found and is_null(root.items.get("model")):
        return [Problem(root.place, ("model",), "is required, with a name and a repo")]
    if not found and not children(cells := root.items.get("cells")):
        return [Problem((cells or root).place, ("cells",), "needs at least one cell, as a map of key: cell")]
    return found


def _definition(document: Document, key: str, node: Node) -> Definition:
    backend, repo = launched(text_of(children(node).get("args")))
    node = expand_shorthand(node)
    body = Map(node.place, children(node))
    problems = []

    def refuse(name: str, message: str) -> None:
        problems.append(Problem(body.items[name].place, (name,), message))

    own = text_of(children(document.model).get("repo"))
    # By the last part, as the cell's may be a local copy.
    if repo and own and Path(repo).name.lower() not in own.lower().replace("--", "/").split("/"):
        refuse("args", f"the command serves {repo}, but model.repo is {own}; change one of them")
    if bad_key := name_problem(key.lower()):
        problems.append(Problem(node.place, ("cells",), bad_key))
    if not isinstance(node, Map):
        problems.append(Problem(node.place, ("cells", key), message_of(node, "expected a map of key: value")))
    if "id" in body.items:
        refuse("id", "remove it; a cell's id is made of the model's name and its key under cells")
    if "model" in body.items:
        refuse("model", "does not go in a cell; write it once, above cells")
    extends, abstract = body.items.get("extends"), body.items.get("abstract")
    if abstract and boolean(abstract) is None:
        refuse("abstract", message_of(abstract, "expected true or false"))
    key = tidy(key) if bad_key else key.lower()
    rest = body.without("extends", "abstract", "id", "model")
    return Definition(document, key, rest, extends, bool(boolean(abstract)), problems, backend)
