"""Takes secrets out of a record's values, and leaves what it takes to read it and to run it again.

A weak password is also an ordinary word or number, so each field is masked by what it holds.
"""

import json
import re
import shutil
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from enum import Enum
from pathlib import Path
from typing import Any, TypeVar, cast

from pydantic import BaseModel

from servegate.record.result import Result
from servegate.secrets import MASK, mask_urls, redact

T = TypeVar("T")

NAMES = frozenset(
    {
        *("servegate", "cell", "model", "backend", "name", "series", "kind", "gate", "verdict", "signature"),
        *("metric", "finish_reason", "tier", "runtime", "overridden", "masked", "marks"),
        *("answers_file", "requests_file", "profile", "folder", "artifacts", "catalog", "data", "overlay"),
        *("image", "image_digest", "revision", "drafts", "components", "gpus", "driver"),
        *("mounts", "host", "node", "slurm_job", "started", "role", "shutdown_role", "shutdown_node"),
    }
)
"""Fields and junit properties that identify something. They are never masked."""
COMMANDS = frozenset(
    {"test", "planned", "nodeids", "repro", "url", "argv", "command", "args", "env", "packages", "gen_kwargs"}
)
"""Those that are run again, but into which a user can paste a secret."""
_SETTINGS = frozenset({"definition", "protocol"})
"""Maps with keys of ours, and values that are mostly words of ours."""
_PROSE = frozenset({"note", "source", "reason", "waive"})
_BY_CHANCE = 12
"""A secret of this length is not part of another word by chance."""


def dotted(settings: Mapping[str, object], prefix: str = "") -> Iterator[tuple[str, object]]:
    """Each value that is no map, with its key as `--cell-set` names it."""
    for key, value in settings.items():
        if isinstance(value, dict):
            yield from dotted(value, f"{prefix}{key}.")
        else:
            yield f"{prefix}{key}", value


class Masker:
    """Hides secrets in text, records and files. `result` tells which words name the cell, and so stay."""

    def __init__(self, secrets: Sequence[str], result: Result | None = None) -> None:
        self._secrets = secrets
        self._result = result

    def text(self, text: str) -> str:
        return redact(text, self._secrets)

    def command(self, text: str) -> str:
        """A short secret stays where it is a number, a program or part of a longer word or path."""
        for secret in self._found(text := self._setting(text)):
            if not (secret.isdecimal() or shutil.which(secret)):
                text = re.sub(rf"(?<![\w./-]){re.escape(secret)}(?![\w./-])", MASK, text)
        return text

    def record(self, value: T) -> T:
        """A copy of a record, or of plain data. Keys and numbers stay."""
        return cast(T, self._walk(value, self.text)) if self._secrets or self._result else value

    def masked_keys(self, definition: Mapping[str, object]) -> list[str]:
        """Those of a cell that would not be stored as they are."""
        stored = dict(dotted(self._walk(definition, self._setting)))
        return [key for key, value in dotted(definition) if stored[key] != value]

    def files(self, paths: Iterable[Path]) -> None:
        """Those that another program wrote. One that holds a secret and cannot be rewritten is removed."""
        needles = [secret.encode(errors="surrogateescape") for secret in self._secrets]
        for path in paths if needles else ():
            with suppress(OSError):
                content = path.read_bytes()
                if any(needle in content for needle in needles):
                    path.unlink()
                    text = content.decode(errors="surrogateescape")
                    parts = text.split("\n") if path.suffix == ".jsonl" else [text]
                    mask = self._json if path.suffix in (".json", ".jsonl") else self.text
                    path.write_bytes("\n".join(map(mask, parts)).encode(errors="surrogateescape"))

    def _setting(self, text: str) -> str:
        for secret in self._found(text := mask_urls(text)):
            if len(secret) >= _BY_CHANCE:
                text = text.replace(secret, MASK)
        return text

    def _found(self, text: str) -> list[str]:
        found = sorted((secret for secret in self._secrets if secret in text), key=len, reverse=True)
        return [secret for secret in found if not any(secret in name for name in self._names())]

    def _json(self, text: str) -> str:
        try:
            return json.dumps(self.record(json.loads(text)))
        except ValueError:
            return self.text(text)

    def _names(self) -> list[str]:
        names = ["servegate"]
        if result := self._result:
            names += [result.cell, result.backend, result.used.image or "", result.used.catalog or ""]
            names += [test.partition("[")[0] for test in result.planned]
            if isinstance(model := result.definition.get("model"), dict):
                names += [str(model.get("repo")), str(model.get("repo")).replace("/", "--")]
        return names

    def _walk(self, value: Any, mask: Callable[[str], str] | None) -> Any:
        if isinstance(value, str):
            return mask(value) if mask and not isinstance(value, Enum) else value
        if isinstance(value, BaseModel):
            return value.model_copy(update={key: self._field(key, item, mask) for key, item in value})
        if isinstance(value, dict):
            ours = mask in (None, self._setting)
            return {
                key: self._field(key, item, mask) if ours else self._walk(item, mask)
                for key, item in value.items()
            }
        if type(value) in (list, tuple):
            return type(value)(self._walk(item, mask) for item in value)
        return value

    def _field(self, name: str, value: Any, mask: Callable[[str], str] | None) -> Any:
        if name in COMMANDS:
            return self._walk(value, self.command)
        if name in _SETTINGS:
            return self._walk(value, self._setting)
        return self._walk(value, None if name in NAMES else self.text if name in _PROSE else mask)
