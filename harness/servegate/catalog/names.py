"""The names that become markers, cell ids and folders, and those in a `-m` expression.

It imports nothing slow: every pytest run loads it.
"""

import re
import unicodedata
from functools import cache

from servegate import registry
from servegate.text import quoted

MAX_NAME_LENGTH = 100

_PYTEST = ("and", "or", "not", "skip", "skipif", "xfail", "parametrize", "usefixtures", "filterwarnings")
PYTEST_MARKS = (*_PYTEST, "xdist_group", "tryfirst", "trylast")
_ARGUMENTS = re.compile(r"""\(\s*\w+\s*=(?:'[^']*'|"[^"]*"|[^)'"])*\)""")


@cache
def filter_markers() -> frozenset[str]:
    """Those that narrow a selection, and name no cell by themselves."""
    gates = (gate.marker for gate in registry.gates().values())
    return frozenset((*registry.registered("backends"), *gates, "agentic"))


def tidy(name: str) -> str:
    """The nearest valid name."""
    bare = "".join(char for char in unicodedata.normalize("NFKD", name) if not unicodedata.combining(char))
    return re.sub(r"[^a-z0-9_]+", "_", bare.lower())[:MAX_NAME_LENGTH].strip("_") or "unnamed"


def name_problem(name: str) -> str | None:
    if len(name) > MAX_NAME_LENGTH:
        return f"is longer than {MAX_NAME_LENGTH} characters"
    if not re.fullmatch(r"[a-z0-9_]+", name):
        return f"{quoted(name)} may hold only a-z, 0-9 and _; write '{tidy(name)}'"
    return None


def marker_problem(name: str) -> str | None:
    if name in filter_markers() or name in PYTEST_MARKS:
        return f"'{name}' already means something in -m; choose another name"
    if name.startswith("_"):
        return f"pytest takes no marker that starts with _; write '{tidy(name)}'"
    return name_problem(name)


def folder_problem(name: str) -> str | None:
    """For the keys of tasks and workloads, which may be lm-eval's own names."""
    if len(name) <= MAX_NAME_LENGTH and re.fullmatch(r"[A-Za-z0-9_][A-Za-z0-9_-]*", name):
        return None
    return f"names a folder, so it may hold only letters, digits, _ and -; write '{tidy(name)}'"


def is_pinned(reference: str) -> bool:
    return "sha256:" in reference


def names_in(markexpr: str) -> list[tuple[str, bool]]:
    """Each name, and whether it stands under an even number of `not`s. pytest judges the syntax."""
    names = []
    groups = [True]
    positive = True
    for token in re.findall(r"[()]|[^\s()]+", _ARGUMENTS.sub(" ", markexpr)):
        if token == "not":
            positive = not positive
            continue
        if token == "(":
            groups.append(positive)
        elif token == ")":
            groups = groups[:-1] or [True]
        elif token not in ("and", "or"):
            names.append((token, positive))
        positive = groups[-1]
    return names


def positive_names(markexpr: str) -> set[str]:
    return {name for name, positive in names_in(markexpr) if positive}
