"""The table that gives log lines a meaning: the shipped one, extended by the site's."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from typing import Annotated, Literal, Self

from pydantic import BeforeValidator, Field, ValidationError, model_validator
from ruamel.yaml import YAML
from ruamel.yaml.error import YAMLError

from servegate.bundled import FIXTURES
from servegate.catalog.spec import Spec
from servegate.config.site import Site
from servegate.diagnosis.log import MARGIN
from servegate.errors import InputError
from servegate.text import nearest

# Applied to what stands before a match. Such lines quote source code or prompts, or report what
# the engine has already dealt with.
_QUOTED = re.compile(
    r'(?:^|[\])]:?) {4,}|\braise \w|\bFile "|│ +(?:❱ +)?\d+ |\b(?:DEBUG|INFO|WARNING)\b'
    r"|\b[IW]\d{3,4} \d\d:|\wWarning: |\b(?:Receive|Finish): obj=|(?<!CCL )\bWARN\b"
)
_RECOVERING = re.compile(
    r"(?i)[,;.:(-] ?(?:falling back|retrying|restarting|will (?:fall back|retry|restart))\b"
)
_EXCEPTION = re.compile(r"\w(?:Error|Exception): |^Exception: ")
_ASSIGNED = re.compile(r"[A-Z_]*=")
_Text = Annotated[str, Field(pattern=r"^[^\r\n]*\S[^\r\n]*$", max_length=200)]


class Signature(Spec):
    """Text that a log may hold, and what it means."""

    name: str = Field(min_length=1)
    match: Annotated[tuple[_Text, ...], BeforeValidator(lambda one: [one] if isinstance(one, str) else one)]
    """Plain text. Any one of them in a line will do."""
    verdict: Literal["crashed", "hung", "node", "config"] = "crashed"
    cause: str = ""
    advice: str = ""
    deterministic: bool = False
    wrapper: bool = False
    """It only says that something else failed, so any specific line wins over it."""
    harmless: bool = False
    """A line that holds it is never a cause, whatever else it holds."""
    fatal: bool = True
    """False where it may explain an exit, but does not show that a running server is lost."""

    @model_validator(mode="after")
    def _is_whole(self) -> Self:
        if not self.match:
            raise ValueError("match: give the text to look for")
        if not self.harmless and not self.cause:
            raise ValueError("cause: say in one line what it means, or set `harmless: true`")
        return self

    def found_in(self, line: str) -> bool:
        return any(text in line for text in self.match)


@dataclass(frozen=True)
class Signatures:
    """The table of signatures, in the order in which they are tried."""

    entries: tuple[Signature, ...]
    """Where several match one line, the first counts."""
    shipped: frozenset[str] = frozenset()
    """The names of those that are not the site's own."""

    def __iter__(self) -> Iterator[Signature]:
        return iter(self.entries)

    def is_failure_line(self, line: str, text: str) -> bool:
        """Whether `text` stands in this line as a report of a failure, and not as a false match."""
        before, found, after = line.partition(text)
        if not found or _QUOTED.search(MARGIN.sub("", before, count=1)):
            return False
        if _RECOVERING.search(after) and not _EXCEPTION.search(line):
            return False
        # Part of a variable's name, in a listing of the environment.
        if text.isupper() and text.isidentifier() and before.endswith("_") and _ASSIGNED.match(after):
            return False
        return not self.is_harmless(line)

    def is_harmless(self, line: str) -> bool:
        return any(entry.harmless and entry.found_in(line) for entry in self)

    def signature_of(self, line: str, *, wrapper: bool = False) -> Signature | None:
        """The first specific entry, or the first wrapper, that this line reports."""
        entries = (entry for entry in self if entry.wrapper == wrapper and not entry.harmless)
        reported = (entry for entry in entries for text in entry.match if self.is_failure_line(line, text))
        return next(reported, None)


def load_signatures(site: Site) -> Signatures:
    """Later files come first, and change the fields they give of an entry with the same name."""
    table: dict[str, Signature] = {}
    shipped: frozenset[str] = frozenset()
    for path in (FIXTURES / "signatures.yaml", *site.signatures):
        added: dict[str, Signature] = {}
        for number, entry in enumerate(_entries(path), start=1):
            signature = _signature(entry, table, f"{path}: entry {number}")
            if signature.name in added:
                raise InputError(f"{path}: entry {number}: name: {signature.name} is used twice; rename one")
            added[signature.name] = signature
        table = added | {name: signature for name, signature in table.items() if name not in added}
        shipped = shipped or frozenset(table)
    return Signatures(tuple(table.values()), shipped)


@lru_cache
def _parsed(content: bytes) -> object:
    """Every start of a server asks for the same files."""
    return YAML(typ="safe").load(content)


def _entries(path: Path) -> list[object]:
    try:
        document = _parsed(path.read_bytes())
    except OSError as error:
        raise InputError(f"{path}: {error.strerror}; correct `signatures` in servegate.toml") from None
    except (YAMLError, ValueError, RecursionError) as error:
        raise InputError(f"{path}: not valid YAML: {' '.join(str(error).split())}") from None
    if isinstance(document, dict) and set(document) == {"signatures"}:
        document = document["signatures"]
    if not isinstance(document, list | None):
        raise InputError(f"{path}: expected `signatures:` and a list of entries with name, match and cause")
    return document or []


def _signature(entry: object, known: dict[str, Signature], where: str) -> Signature:
    if not isinstance(entry, dict):
        raise InputError(f"{where}: expected a map with name, match, verdict, cause and advice")
    name = str(entry.get("name", ""))
    inherited = known[name].model_dump() if name in known else {}
    try:
        return Signature.model_validate(inherited | entry)
    except ValidationError as error:
        unknown = [problem for problem in error.errors() if problem["type"] == "extra_forbidden"]
        problem = (unknown or error.errors())[0]
        field = "".join(f"{part}: " for part in problem["loc"][:1])
        message = problem["msg"].removeprefix("Value error, ")
        if unknown:
            close = nearest(str(problem["loc"][0]), Signature.model_fields)
            message = f"unknown key; use {close or ', '.join(Signature.model_fields)}"
        elif problem["type"] == "string_pattern_mismatch":
            message = "give text that stands on one line"
        raise InputError(f"{where} ({name or 'no name'}): {field}{message}") from None
