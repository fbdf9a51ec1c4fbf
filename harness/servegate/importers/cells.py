"""The cells that an import makes, each put together as the other project's script would start it."""

import re
import shlex
from collections.abc import Callable, Container, Iterator, Mapping, Sequence
from contextlib import contextmanager
from itertools import count
from typing import Any, NamedTuple

from pydantic import BaseModel, JsonValue

from servegate.catalog import checks
from servegate.catalog.cell import Cell, Gpus, Model, registered_keys
from servegate.catalog.checks import VARIABLE, VISIBILITY
from servegate.catalog.command_line import parse_flags, split_words
from servegate.catalog.names import MAX_NAME_LENGTH, marker_problem, tidy
from servegate.catalog.parallel import TENSOR_PARALLEL, EngineName, gpus_for, long_name
from servegate.catalog.pasted import ADDRESS_FLAGS
from servegate.errors import InputError
from servegate.importers.document import reading
from servegate.secrets import looks_secret
from servegate.text import escaped, listed

Archs = tuple[str, ...]
Note = Callable[[str], None]
"""Records something that could not be carried over."""

_MANAGED_FLAGS = ("--model", "--model-path", "--served-model-name", *ADDRESS_FLAGS)
_ENGINES_OF = {
    **dict.fromkeys(("--mem-fraction-static", "--disable-radix-cache", "--context-length"), ("sglang",)),
    **dict.fromkeys(("--gpu-memory-utilization", "--max-model-len", "--block-size"), ("vllm", "atom")),
    **dict.fromkeys(("--method", "--online-quant-config"), ("atom",)),
    **dict.fromkeys(("--speculative-config", "--additional-config"), ("vllm",)),
}
_FILE = re.compile(r"[\w./~-]+\.(jinja2?|json|ya?ml|py|csv)")
_UNFILLED = re.compile(r"\$[\w({]")


class Target(NamedTuple):
    """What an entry runs on."""

    engine: EngineName
    image: str


class ServerFlags:
    """One server's flags and variables. As on a command line, a later one replaces an earlier."""

    def __init__(self, target: Target, note: Note) -> None:
        self.engine, self.image = target
        self.env: dict[str, str] = {}
        self.revision: str | None = None
        self._note = note
        self._flags: dict[str, tuple[str, JsonValue]] = {}

    def add_command_line(self, text: str) -> None:
        self.add_words(split_words(text))

    def add_words(self, words: Sequence[str]) -> None:
        starts = [n for n, word in enumerate(words) if n == 0 or re.match(r"--?[A-Za-z]", word)]
        # One flag at a time, because `parse_flags` refuses a flag that is given twice.
        for start, end in zip(starts, [*starts[1:], len(words)], strict=False):
            for flag, value in parse_flags(shlex.join(words[start:end])).items():
                self.add_flag(flag, value)

    def add_flag(self, flag: str, value: JsonValue) -> None:
        name = long_name(flag)
        engines = _ENGINES_OF.get(name, (self.engine,))
        if self.engine not in engines:
            raise InputError(f"{flag} is not a flag of {self.engine}; try --backend {' or '.join(engines)}")
        if name in _MANAGED_FLAGS:
            self._note(f"{flag} is left out; servegate sets it")
        elif name == "--revision":
            self.revision = str(value)
        elif looks_secret(flag) and value is not True:
            self._note(f"{flag} is left out, as it looks like a secret")
        else:
            self._note_file(flag, value)
            if _UNFILLED.search(str(value)):
                self._note(f"{flag} holds a `$`, which no shell fills in here; write the value in `args`")
            name = re.sub("^--no-", "--", name)
            self._flags.pop(name, None)
            self._flags[name] = (flag, value)

    def add_env(self, variables: Mapping[str, str]) -> None:
        for name, value in variables.items():
            if not VARIABLE.fullmatch(name):
                raise InputError("a variable's name may hold only letters, digits and _; write NAME=value")
            if name in VISIBILITY:
                self._note(f"{name} is left out; servegate chooses the GPUs")
            elif looks_secret(name, value):
                self._note(f"{name} is left out; export it, and list it under `secrets` in servegate.toml")
            elif _UNFILLED.search(value):
                self._note(f"{name} is left out, as its value is filled in at run time; set it in `env`")
            else:
                self._note_file(name, value)
                self.env[name] = value

    def args(self) -> dict[str, JsonValue]:
        return dict(flag for name, flag in self._flags.items() if name != TENSOR_PARALLEL)

    def gpus(self, arch: Archs) -> Gpus:
        gpus = gpus_for(self.engine, dict(self._flags.values())) or Gpus(count=1)
        return gpus.model_copy(update={"arch": arch})

    def _note_file(self, name: str, value: JsonValue) -> None:
        if isinstance(value, str) and _FILE.fullmatch(value):
            self._note(f"{name} names the file {value}; unless the image has it, add it to `mounts`")


class ImportedCells:
    """Collects cells under unique names, and says what was left out."""

    def __init__(self) -> None:
        registered_keys()  # A gate that cannot be loaded is no entry's fault.
        self.refused: list[str] = []
        """One line for each entry that gave no cell, with the reason."""
        self._names: dict[str, str] = {}
        self._cells: dict[str, dict[str, Cell]] = {}
        self._notes: dict[str, dict[str, None]] = {}

    @contextmanager
    def entry(self, place: str) -> Iterator[None]:
        """Whatever is wrong inside leaves out this entry, and no other."""
        try:
            with reading(place):
                yield
        except InputError as error:
            self.refused.append(str(error))

    def note_for(self, entry: str) -> Note:
        return lambda message: self._notes.setdefault(message, {}).setdefault(entry)

    def add(self, repo: str, key: Sequence[str], server: ServerFlags, arch: Archs, **fields: Any) -> None:
        """`key` is the words of the cell's key, and `fields` go over those that `server` gives."""
        model = Model(name=self._name(repo), repo=repo, revision=server.revision)
        cells = self._cells.setdefault(repo, {})
        name = _unique("_".join(filter(None, key)), cells)
        own = {"gpus": server.gpus(arch), "args": server.args(), "env": server.env} | fields
        cell = Cell(id=f"{model.name}-{name}", model=model, backend=server.engine, image=server.image, **own)
        if problem := next(checks.problems(cell), None):
            raise InputError(f"{'.'.join(problem[0])}: {problem[1]}")
        cells[name] = cell

    def cells(self) -> list[Cell]:
        """Those of one model together, as a catalog document holds them."""
        return [cell for cells in self._cells.values() for cell in cells.values()]

    def notes(self) -> list[str]:
        """One line for each thing that was not carried over, with the entries that had it."""
        return [escaped(f"{message} [{listed(entries)}]") for message, entries in self._notes.items()]

    def _name(self, repo: str) -> str:
        if repo not in self._names:
            taken = set(self._names.values())
            name = tidy(repo.rstrip("/").rpartition("/")[2])
            if name in taken or marker_problem(name):
                name = tidy(repo if "/" in repo else f"model_{repo}")
            self._names[repo] = _unique(name, taken)
        return self._names[repo]


def image_of(reference: str) -> str:
    """Pyxis puts # after a registry's name, and a digest where the tag goes."""
    return reference.replace("#", "/", 1).replace(":sha256:", "@sha256:")


def note_unknown(entry: BaseModel, note: Note, harmless: Container[str] = ()) -> None:
    for key in entry.model_extra or ():
        if key not in harmless:
            note(f"{key} is not known, and is left out")


def _unique(wanted: str, taken: Container[str]) -> str:
    stem = tidy(wanted)[: MAX_NAME_LENGTH - len("_9999")]
    return next(name for n in count(1) if (name := stem if n == 1 else f"{stem}_{n}") not in taken)
