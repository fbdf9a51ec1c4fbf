"""A command's flags, found by meaning in whichever spelling the cell used."""

import json
import math
import re
from collections.abc import Iterator, Mapping, Sequence
from copy import deepcopy
from decimal import Decimal

from pydantic import JsonValue

Config = dict[str, JsonValue]

_SUFFIXED = re.compile(r"(\d{1,18}(?:\.\d{1,18})?)([kmgtKMGT])(i?)")


class Flags:
    """Methods take a flag's long name, with dashes. The cell's own spelling and order are kept."""

    def __init__(
        self,
        args: Mapping[str, JsonValue],
        aliases: Mapping[str, str] | None = None,
        abbreviable: Sequence[str] = (),
    ) -> None:
        self._args = deepcopy(dict(args))
        self._aliases = aliases or {}
        self._abbreviable = abbreviable

    def __iter__(self) -> Iterator[str]:
        return iter(tuple(self._args))

    def __contains__(self, name: str) -> bool:
        return bool(self.keys(name))

    def name(self, key: str) -> str:
        """The long name of a key such as `-tp`, `--kv_cache_dtype`, `--port=1` or `--some-config.field`."""
        name = key.partition("=")[0].partition(".")[0].replace("_", "-")
        if name in self._aliases:
            return self._aliases[name]
        if name in self._abbreviable or len(name) < len("--xy"):
            return name
        # argparse accepts any unambiguous prefix of a flag.
        return next((full for full in self._abbreviable if full.startswith(name)), name)

    def keys(self, name: str) -> list[str]:
        return [key for key in self._args if self.name(key) == self.name(name)]

    def field(self, name: str) -> tuple[str, ...]:
        """Where the flag is in a cell."""
        return ("args", *self.keys(name)[-1:])

    def value(self, key: str) -> JsonValue:
        return key.partition("=")[2] if "=" in key else self._args[key]

    def get(self, name: str) -> JsonValue:
        keys = self.keys(name)
        return self.value(keys[-1]) if keys else None

    def text(self, name: str) -> str | None:
        return " ".join(words(self.get(name))) if name in self else None

    def number(self, name: str) -> float | None:
        return number(self.text(name))

    def integer(self, name: str) -> int | None:
        return integer(self.text(name))

    def tokens(self, name: str, binary: str = "KMGT") -> int | None:
        """A count that may have a suffix, such as `8k`. Those in `binary`, and `Ki`, are powers of 1024."""
        if not (found := _SUFFIXED.fullmatch((self.text(name) or "").strip())):
            return self.integer(name)
        number, suffix, explicit = found.groups()
        base = 1024 if explicit or suffix in binary else 1000
        return int(Decimal(number) * base ** ("kmgt".index(suffix.lower()) + 1))

    def switch(self, name: str) -> bool | None:
        """True for `--x`, False for `--no-x`, None for neither. The later one wins."""
        states = {name: True, f"--no-{name[2:]}": False}
        return next((states[self.name(k)] for k in reversed(self._args) if self.name(k) in states), None)

    def config(self, name: str) -> Config:
        """A JSON-valued flag, whether it is given as a map, as a string or as dotted keys."""
        found: Config = {}
        for key in self.keys(name):
            value = decoded(self.value(key))
            for part in reversed(key.partition("=")[0].split(".")[1:]):
                value = {part: value}
            if isinstance(value, dict):
                found = merged(found, value)
        return found

    def set(self, name: str, value: JsonValue) -> None:
        """Replace the flag where it stands, or add it at the end."""
        keys = self.keys(name)
        kept = keys[0] if keys and not {"=", "."} & set(keys[0]) else name
        self._args = {key: old for key, old in self._args.items() if key == kept or key not in keys}
        self._args[kept] = value

    def default(self, name: str, value: JsonValue = True) -> None:
        """Add the flag, unless it or its `--no-` form is there."""
        if name not in self and f"--no-{name[2:]}" not in self:
            self._args[name] = value

    def remove(self, name: str) -> None:
        for key in self.keys(name):
            del self._args[key]

    def argv(self) -> tuple[str, ...]:
        given = {key: value for key, value in self._args.items() if value is not None and value is not False}
        return tuple(word for key, value in given.items() for word in (key, *words(value)))


def words(value: JsonValue) -> list[str]:
    """What follows a flag: nothing for `true`, a word for each item of a list, compact JSON for a map."""
    if value is True:
        return []
    return [
        item if isinstance(item, str) else json.dumps(item, separators=(",", ":"), ensure_ascii=False)
        for item in (value if isinstance(value, list) else [value])
    ]


def same(one: JsonValue, other: JsonValue) -> bool:
    """Whether an engine would read both alike, as it does `8` and `"8"`."""
    return words(one) == words(other) or [*map(decoded, words(one))] == [*map(decoded, words(other))]


def decoded(value: JsonValue) -> JsonValue:
    """The JSON that a string holds. Anything else is left as it is."""
    try:
        return json.loads(value) if isinstance(value, str) else value
    except (ValueError, RecursionError):
        return value


def merged(base: Config, over: Config) -> Config:
    result = dict(base)
    for key, value in over.items():
        old = result.get(key)
        result[key] = merged(old, value) if isinstance(old, dict) and isinstance(value, dict) else value
    return result


def leaves(value: JsonValue, path: tuple[str, ...] = ()) -> Iterator[tuple[tuple[str, ...], JsonValue]]:
    """Each value in nested maps that is not itself a map, with the keys that lead to it."""
    if isinstance(value, dict):
        for key, inner in value.items():
            yield from leaves(inner, (*path, key))
    else:
        yield path, value


def number(value: JsonValue) -> float | None:
    if isinstance(value, bool) or not isinstance(value, str | int | float):
        return None
    try:
        parsed = float(value)
    except (ValueError, OverflowError):
        return None
    return parsed if math.isfinite(parsed) else None


def integer(value: JsonValue) -> int | None:
    parsed = number(value)
    return None if parsed is None else int(parsed)
