"""The cells that an import makes, each put together as the other project's script would start it."""

import re
import shlex
from collections.abc import Callable, Container, Mapping, Sequence
from itertools import count
from typing import Any, Literal

from pydantic import JsonValue

from servegate.catalog import checks
from servegate.catalog.cell import Cell, Gpus, Model
from servegate.catalog.checks import VARIABLE, VISIBILITY
from servegate.catalog.command_line import parse_flags, split_words
from servegate.catalog.names import MAX_NAME_LENGTH, marker_problem, tidy
from servegate.catalog.tree import same_key
from servegate.errors import InputError
from servegate.secrets import looks_secret
from servegate.text import escaped

EngineName = Literal["vllm", "sglang", "atom"]
Archs = tuple[str, ...]
Note = Callable[[str], None]
"""Records something that could not be carried over."""

_TENSOR, _DATA, _PIPELINE = "--tensor-parallel-size", "--data-parallel-size", "--pipeline-parallel-size"
_ALIASES = {
    **dict.fromkeys(("-tp", "--tp", "--tp-size"), _TENSOR),
    **dict.fromkeys(("-dp", "--dp", "--dp-size"), _DATA),
    **dict.fromkeys(("-pp", "--pp-size"), _PIPELINE),
}
_MANAGED_FLAGS = ("--model", "--model-path", "--served-model-name", "--host", "--port", "--server-port")
_ENGINES_OF = {
    **dict.fromkeys(("--mem-fraction-static", "--disable-radix-cache", "--context-length"), ("sglang",)),
    **dict.fromkeys(("--gpu-memory-utilization", "--max-model-len", "--block-size"), ("vllm", "atom")),
    **dict.fromkeys(("--method", "--online-quant-config"), ("atom",)),
    **dict.fromkeys(("--speculative-config", "--additional-config"), ("vllm",)),
}
_MAX_ENTRIES_NAMED = 3


class ServerFlags:
    """One server's flags and variables. As on a command line, a later one replaces an earlier."""

    def __init__(self, engine: EngineName, note: Note) -> None:
        self.engine = engine
        self.env: dict[str, str] = {}
        self._note = note
        self._flags: dict[str, tuple[str, JsonValue]] = {}

    def add_command_line(self, text: str) -> None:
        words = split_words(text)
        starts = [n for n, word in enumerate(words) if n == 0 or re.match(r"--?[A-Za-z]", word)]
        # One flag at a time, because `parse_flags` refuses a flag that is given twice.
        for start, end in zip(starts, [*starts[1:], len(words)], strict=False):
            for flag, value in parse_flags(shlex.join(words[start:end])).items():
                self.add_flag(flag, value)

    def add_flag(self, flag: str, value: JsonValue) -> None:
        name = _ALIASES.get(same_key(flag), same_key(flag))
        engines = _ENGINES_OF.get(name, (self.engine,))
        if self.engine not in engines:
            raise InputError(f"{flag} is not a flag of {self.engine}; try --backend {' or '.join(engines)}")
        if name in _MANAGED_FLAGS:
            self._note(f"{flag} is left out; servegate sets it")
        elif looks_secret(flag) and value is not True:
            self._note(f"{flag} is left out, as it looks like a secret")
        else:
            self._flags[re.sub("^--no-", "--", name)] = (flag, value)

    def add_env(self, variables: Mapping[str, str]) -> None:
        for name, value in variables.items():
            if not VARIABLE.fullmatch(name):
                raise InputError("a variable's name may hold only letters, digits and _; write NAME=value")
            if name in VISIBILITY:
                self._note(f"{name} is left out; servegate leases the GPUs")
            elif looks_secret(name):
                self._note(f"{name} is left out; export it, and list it under `secrets` in servegate.toml")
            elif re.search(r"\$[\w({]", value):
                self._note(f"{name} is left out, as its value is filled in at run time; set it in `env`")
            else:
                self.env[name] = value

    def args(self) -> dict[str, JsonValue]:
        return dict(flag for name, flag in self._flags.items() if name != _TENSOR)

    def gpus(self, arch: Archs) -> Gpus:
        tensor = self._size(_TENSOR)
        # SGLang's attention ranks are carved out of its tensor-parallel group.
        shared = self.engine == "sglang" and "--enable-dp-attention" in self._flags
        count = tensor * self._size(_PIPELINE) * (1 if shared else self._size(_DATA))
        return Gpus(count=count, arch=arch, tensor_parallel=None if count == tensor else tensor)

    def _size(self, name: str) -> int:
        flag, size = self._flags.get(name, (name, 1))
        if isinstance(size, bool) or not isinstance(size, int) or size < 1:
            raise InputError(f"{flag} needs a whole number of 1 or more")
        return size


class ImportedCells:
    """Collects cells under unique names, and a note for each thing that was left out."""

    def __init__(self, engine: EngineName, image: str) -> None:
        self.engine = engine
        self._image = image
        self._models: dict[str, Model] = {}
        self._cells: dict[str, dict[str, Cell]] = {}
        self._notes: dict[str, dict[str, None]] = {}

    def note_for(self, entry: str) -> Note:
        return lambda message: self._notes.setdefault(message, {}).setdefault(entry)

    def add(self, repo: str, key: Sequence[str], server: ServerFlags, arch: Archs, **fields: Any) -> None:
        """`key` is the words of the cell's key, and `fields` are the cell's other fields."""
        model, cells = self._model(repo), self._cells.setdefault(repo, {})
        name = _unique("_".join(filter(None, key)), cells)
        cell = Cell(
            id=f"{model.name}-{name}",
            model=model,
            backend=self.engine,
            image=self._image,
            gpus=server.gpus(arch),
            args=server.args(),
            env=server.env,
            **fields,
        )
        if problem := next(checks.problems(cell), None):
            raise InputError(f"{'.'.join(problem[0])}: {problem[1]}")
        cells[name] = cell

    def cells(self) -> list[Cell]:
        """Those of one model together, as a catalog document holds them."""
        return [cell for cells in self._cells.values() for cell in cells.values()]

    def notes(self) -> list[str]:
        """One line for each thing that was not carried over, with the entries that had it."""
        lines = []
        for message, entries in self._notes.items():
            more = len(entries) - _MAX_ENTRIES_NAMED
            names = ", ".join(list(entries)[:_MAX_ENTRIES_NAMED]) + (f" and {more} more" if more > 0 else "")
            lines.append(escaped(f"{message} [{names}]"))
        return lines

    def _model(self, repo: str) -> Model:
        if repo not in self._models:
            taken = {model.name for model in self._models.values()}
            name = tidy(repo.rstrip("/").rpartition("/")[2])
            if name in taken or marker_problem(name):
                name = tidy(repo if "/" in repo else f"model_{repo}")
            self._models[repo] = Model(name=_unique(name, taken), repo=repo)
        return self._models[repo]


def _unique(wanted: str, taken: Container[str]) -> str:
    stem = tidy(wanted)[: MAX_NAME_LENGTH - len("_9999")]
    return next(name for n in count(1) if (name := stem if n == 1 else f"{stem}_{n}") not in taken)
