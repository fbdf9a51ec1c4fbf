"""The names that become markers, cell ids and folders."""

import re
import unicodedata
from typing import get_args

from servegate.catalog import limits
from servegate.catalog.cell import BackendName
from servegate.text import quoted

BACKENDS: tuple[str, ...] = get_args(BackendName)
KINDS = ("accuracy", "perf", "agentic")
_PYTEST = ("and", "or", "not", "skip", "skipif", "xfail", "parametrize", "usefixtures", "filterwarnings")
RESERVED = frozenset((*BACKENDS, *KINDS, *_PYTEST, "xdist_group", "tryfirst", "trylast"))


def tidy(name: str) -> str:
    """The nearest valid name."""
    bare = "".join(char for char in unicodedata.normalize("NFKD", name) if not unicodedata.combining(char))
    return re.sub(r"[^a-z0-9_]+", "_", bare.lower())[: limits.NAME_LENGTH].strip("_") or "unnamed"


def name_problem(name: str) -> str | None:
    if len(name) > limits.NAME_LENGTH:
        return f"is longer than {limits.NAME_LENGTH} characters"
    if not re.fullmatch(r"[a-z0-9_]+", name):
        return f"{quoted(name)} may hold only a-z, 0-9 and _; write '{tidy(name)}'"
    return None


def marker_problem(name: str) -> str | None:
    if name in RESERVED:
        return f"'{name}' already means something in -m; choose another name"
    if name.startswith("_"):
        return f"pytest takes no marker that starts with _; write '{tidy(name)}'"
    return name_problem(name)


def folder_problem(name: str) -> str | None:
    """For the keys of tasks and workloads, which may be lm-eval's own names."""
    if len(name) <= limits.NAME_LENGTH and re.fullmatch(r"[A-Za-z0-9_][A-Za-z0-9_-]*", name):
        return None
    return f"names a folder, so it may hold only letters, digits, _ and -; write '{tidy(name)}'"
