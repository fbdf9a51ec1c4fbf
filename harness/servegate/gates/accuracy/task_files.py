"""The files of a user's lm-eval task: finds its data, and keeps a copy of all with the results."""

import glob
import io
import os
import shutil
from collections.abc import Callable
from pathlib import Path
from typing import Any

from ruamel.yaml import YAML
from ruamel.yaml.comments import TaggedScalar
from ruamel.yaml.error import YAMLError

from servegate.errors import InputError
from servegate.record.masking import Masker
from servegate.record.store import TASKS

_TASK = "task.yaml"
_MOST_BYTES = 20 * 10**6
"""Of one task. Every run keeps a copy."""


def locate_data(config: dict[str, Any], task: Path) -> None:
    """lm-eval looks for `data_files` in the working folder. What is not there may be beside the task file."""

    def located(path: str) -> list[str]:
        return [path] if _matches(path) else _matches(path, task.parent) or [path]

    _map_data(config, located)


def keep_task(task: Path, folder: Path, name: str, masker: Masker) -> list[str]:
    """Gives what could not be kept in the cell's `folder`."""
    target = folder / TASKS / name
    try:
        copier = _Copier(target, masker)
        config = copier.flattened(task)
        locate_data(config, task)
        _map_data(config, copier.data)
        if masker.command(text := _dump(config)) != text:
            shutil.rmtree(target)
            return [f"{task}, which holds a secret"]
        (target / _TASK).write_text(text, encoding="utf-8")
    except (OSError, ValueError, TypeError, YAMLError, RecursionError):
        # lm-eval has the last word on a task file.
        shutil.rmtree(target, ignore_errors=True)
        return [str(task)]
    return copier.left


def restore_task(folder: Path, name: str) -> Path | None:
    """The task that a scratch copy of a cell's folder keeps, made to name its data where that now is."""
    task = folder / TASKS / name / _TASK
    if not task.is_file():
        return None

    def placed(path: str) -> list[str]:
        if "://" in path:
            return [path]
        if not (found := task.parent / path).exists():
            raise InputError(f"accuracy.{name}: its data is not among the results; put it back at {path}")
        return [str(found)]

    try:
        _map_data(config := _load(task), placed)
    except (ValueError, YAMLError):
        raise InputError(f"{TASKS}/{name}/{_TASK}: half-written or damaged; run the cell again") from None
    task.write_text(_dump(config), encoding="utf-8")
    return task


class _Copier:
    """Copies the files that a task names, and lists in `left` those that it cannot."""

    def __init__(self, target: Path, masker: Masker) -> None:
        self.left: list[str] = []
        self._target = target
        self._masker = masker
        self._copies: dict[Path, str] = {}
        self._room = _MOST_BYTES
        target.mkdir(parents=True, exist_ok=True)

    def flattened(self, file: Path) -> dict[str, Any]:
        """With its includes merged in, as lm-eval merges them."""
        file = file.resolve()
        own = _load(file)
        self._functions(own, file.parent, set())
        includes = own.pop("include", [])
        merged: dict[str, Any] = {}
        for include in includes if isinstance(includes, list) else [includes]:
            merged |= self.flattened(file.parent / include)
        return merged | dict(own)

    def data(self, path: str) -> list[str]:
        return [self._copy(Path(file)) or file for file in _matches(path)] or [path]

    def _functions(self, value: object, home: Path, seen: set[int]) -> None:
        if id(value) in seen:
            return
        seen.add(id(value))
        if isinstance(value, TaggedScalar) and value.tag == "!function":
            module, _, function = value.value.rpartition(".")
            if (file := home / f"{module.replace('.', '/')}.py").is_file() and (copy := self._copy(file)):
                value.value = f"{copy.removesuffix('.py')}.{function}"
        for item in value.values() if isinstance(value, dict) else value if isinstance(value, list) else ():
            self._functions(item, home, seen)

    def _copy(self, file: Path) -> str | None:
        if file not in self._copies:
            if not file.is_file() or file.stat().st_size > self._room:
                self.left.append(f"{file}, which is a folder or too large")
                return None
            text = (content := file.read_bytes()).decode(errors="replace")
            if self._masker.command(text) != text:
                self.left.append(f"{file}, which holds a secret")
                return None
            self._room -= len(content)
            # Its own name could be one that reports look for, such as result.json.
            self._copies[file] = f"f{len(self._copies)}{''.join(file.suffixes[-2:])}"
            (self._target / self._copies[file]).write_bytes(content)
        return self._copies[file]


def _matches(pattern: str, folder: Path = Path()) -> list[str]:
    """As absolute paths."""
    found = glob.glob(os.path.expanduser(pattern), root_dir=folder, recursive=True)  # noqa: PTH111, PTH207
    return [str(folder.absolute() / name) for name in sorted(found)]


def _map_data(config: dict[str, Any], change: Callable[[str], list[str]]) -> None:
    def changed(files: object) -> object:
        if isinstance(files, dict):
            return {split: changed(each) for split, each in files.items()}
        listed = files if isinstance(files, list) else [files]
        return [new for path in listed for new in (change(path) if isinstance(path, str) else [path])]

    options = config.get("dataset_kwargs")
    # For a data set on the hub, these are the names of its files there.
    local = "/" not in str(config.get("dataset_path"))
    if local and isinstance(options, dict) and options.get("data_files") and "data_dir" not in options:
        options["data_files"] = changed(options["data_files"])


def _yaml() -> YAML:
    yaml = YAML()
    yaml.preserve_quotes, yaml.width = True, 1 << 20
    return yaml


def _load(file: Path) -> dict[str, Any]:
    if not isinstance(config := _yaml().load(file), dict):
        raise ValueError(f"{file} is not a map")
    return config


def _dump(config: dict[str, Any]) -> str:
    _yaml().dump(config, stream := io.StringIO())
    return stream.getvalue()
