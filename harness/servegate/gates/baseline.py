"""The baseline file: what earlier runs of one cell measured."""

import json
import math
import re
from collections import Counter
from collections.abc import Iterable, Mapping
from datetime import datetime
from functools import cache
from pathlib import Path
from types import GenericAlias
from typing import Any, Self

from pydantic import BaseModel, Field, JsonValue, create_model, model_validator

from servegate import registry
from servegate.errors import InputError
from servegate.record import Record
from servegate.record.masking import Masker
from servegate.record.result import Provenance
from servegate.record.store import read_versioned, write_atomically
from servegate.secrets import mask_urls
from servegate.text import counted

SCHEMA = 1
ROLES = "roles"
"""The key under which a run of a cell with roles keeps what each was given."""


class BaselineRun(Record):
    """Where a stored measurement came from. None of it limits what the baseline is compared with."""

    started: datetime
    servegate: str = ""
    host: str = ""
    image: str | None = None
    image_digest: str | None = None
    overlay: str | None = None
    revision: str | None = None
    gpus: str = ""
    driver: str | None = None
    command: str = ""
    env: dict[str, str] = Field(default_factory=dict)

    @property
    def role_settings(self) -> dict[str, JsonValue]:
        """Empty for a cell without roles."""
        stored = (self.model_extra or {}).get(ROLES)
        return stored if isinstance(stored, dict) else {}


class BaselineEntry(Record):
    """What the runs measured of one test. This one keeps their figures."""

    protocol: dict[str, JsonValue]
    """The conditions that they share."""
    runs: dict[str, Any] = Field(default_factory=dict)

    def take(self, run: str, measured: Any, folder: Path, masker: Masker) -> None:
        """Add a measurement, whose files are in `folder`."""
        self.runs[run] = finite(measured.figures())

    def redact(self, masker: Masker) -> None:
        """Mask any text of a model's, which may have been stored with a secret in it."""

    def values(self, name: str) -> dict[str, float]:
        """One figure, by run."""
        return {run: its[name] for run, its in self.runs.items() if isinstance(its, dict) and name in its}


class Baseline(Record):
    """Beside these fields it has, under each gate's `kind`, an entry for each test."""

    schema_version: int = Field(default=SCHEMA, alias="schema")
    cell: str
    runs: dict[str, BaselineRun] = Field(default_factory=dict)

    @model_validator(mode="after")
    def _with_entries(self) -> Self:
        self._type_extras(_sections())
        return self

    def entries(self, kind: str) -> dict[str, Any]:
        """By test."""
        return getattr(self, kind) if kind in _sections().model_fields else {}

    def all_entries(self) -> list[BaselineEntry]:
        return [entry for kind in _sections().model_fields for entry in self.entries(kind).values()]

    def origin(self, runs: Iterable[str]) -> str:
        """As in `3 runs of IMAGE, the latest made 2026-01-31 09:00 on HOST`. Empty for unknown runs."""
        if not (known := [self.runs[run] for run in sorted(runs, reverse=True) if run in self.runs]):
            return ""
        images = list(dict.fromkeys(filter(None, (run.image_digest or run.image for run in known))))
        text = counted(len(known), "run") + (f" of {images[0]}" if images else "")
        text += f" and {counted(len(images) - 1, 'other image')}" * (len(images) > 1)
        text += f", {'the latest ' * (len(known) > 1)}made {known[0].started:%Y-%m-%d %H:%M}"
        return f"{text} on {known[0].host}" if known[0].host else text


@cache
def _sections() -> type[BaseModel]:
    stored = [gate for gate in registry.gates().values() if gate.baseline_type]
    types: dict[str, Any] = {
        gate.kind: (GenericAlias(dict, (str, gate.baseline_type)), {}) for gate in stored
    }
    return create_model("Baseline", **types)


def finite(figures: Mapping[str, float | None]) -> dict[str, float]:
    return {name: value for name, value in figures.items() if value is not None and math.isfinite(value)}


def baseline_path(folder: Path, cell_id: str) -> Path:
    if not re.fullmatch(r"\w[\w.-]*", cell_id):
        raise InputError(f"{cell_id!r} is not a cell id, so it cannot name a baseline file")
    return folder / f"{cell_id}.json"


def load_baseline(folder: Path, cell_id: str) -> Baseline | None:
    """The cell's baseline, or None where it has none."""
    return read_baseline(baseline_path(folder, cell_id))


def read_baseline(path: Path) -> Baseline | None:
    """None where there is no such file."""
    fix = "restore it, or delete it and run `servegate baseline add` again"
    try:
        return read_versioned(path, Baseline, SCHEMA, fix, if_foreign="this is not a baseline")
    except FileNotFoundError:
        return None
    except OSError as error:
        raise InputError(f"{path}: {error.strerror}; give a readable folder of baselines") from None


def save_baseline(folder: Path, baseline: Baseline) -> Path:
    """Sorted keys and one fact a line, so that a new run shows in git as added lines."""
    # Not as JSON, so that numeric keys sort as numbers.
    stored = baseline.model_dump(mode="json") | baseline.model_dump(include=set(_sections().model_fields))
    ordered = {key: json.loads(json.dumps(value, sort_keys=True)) for key, value in stored.items()}
    path = baseline_path(folder, baseline.cell)
    write_atomically(path, json.dumps(ordered, indent=1) + "\n")
    return path


SHOWN = 60


def differences(before: Mapping[str, JsonValue], after: Mapping[str, JsonValue]) -> list[str]:
    """One `key: old -> new` for each setting that differs, with dotted keys for nested ones."""
    found = []
    for key in sorted({*before, *after}):
        old, new = before.get(key), after.get(key)
        if isinstance(old, dict) and isinstance(new, dict):
            found += [f"{key}.{inner}" for inner in differences(old, new)]
        # A stored protocol has a URL's password masked, and one that was just measured has not.
        elif old != new and _masked(old) != _masked(new):
            found.append(f"{key}: {_show(old)} -> {_show(new)}")
    return found


def hardware(used: Provenance) -> str:
    models = Counter(f"{gpu.model} ({gpu.arch})" for gpu in used.gpus)
    return ", ".join(f"{count} x {model}" for model, count in sorted(models.items())) or "no GPU"


def _masked(value: JsonValue) -> str:
    return mask_urls(json.dumps(value))


def _show(value: JsonValue) -> str:
    text = "unset" if value is None else _masked(value)
    return text if len(text) <= SHOWN else f"{text[:SHOWN]}..."
