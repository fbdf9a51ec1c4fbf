"""What a result says of its cell's roles."""

import shlex
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from pydantic import JsonValue

from servegate import registry
from servegate.catalog.dump import from_definition
from servegate.catalog.roles import DECODE, PREFILL
from servegate.errors import InputError
from servegate.record.result import ProcessRecord, Result


class Workers(NamedTuple):
    number: int
    gpus: int
    """Of each."""


def defined(result: Result, *keys: str) -> JsonValue:
    """A field of the stored cell, or None. It is not validated, so that any release's can be read."""
    value: JsonValue = result.definition
    for key in keys:
        value = value.get(key) if isinstance(value, dict) else None
    return value


def whole(value: JsonValue) -> int:
    return int(str(value)) if str(value).isdecimal() else 0


def workers(result: Result) -> dict[str, Workers]:
    """By role. Empty for a cell without roles."""
    return {
        role: Workers(
            whole(defined(result, "roles", role, "workers")) or 1,
            whole(defined(result, "roles", role, "gpus", "count")),
        )
        for role in (PREFILL, DECODE)
        if defined(result, "roles")
    }


def topology(result: Result) -> str:
    """`1 prefill x 4 GPUs + 2 decode x 8`, or nothing."""
    parts = [
        f"{count} {role}" + (f" x {gpus}" if gpus else "") for role, (count, gpus) in workers(result).items()
    ]
    if parts and (gpus := workers(result)[PREFILL].gpus):
        parts[0] += " GPU" + "s" * (gpus != 1)
    return " + ".join(parts)


def transport(result: Result) -> str | None:
    """Where the cell names none, the one that its flags or its engine choose."""
    if not workers(result):
        return None
    try:
        cell = from_definition(result.definition)
        if pair := registry.backend(cell.backend).disaggregation:
            return pair.transport(cell)
    except InputError:
        pass
    return str(defined(result, "transport") or "") or None


def first_of_each_role(result: Result) -> dict[str, ProcessRecord]:
    """A role's workers differ only in their addresses and ports."""
    first: dict[str, ProcessRecord] = {}
    for process in result.used.processes:
        if process.argv:
            first.setdefault(process.role, process)
    return first


def command_line(argv: Sequence[str], env: Mapping[str, str]) -> str:
    return " ".join([*(f"{name}={shlex.quote(value)}" for name, value in env.items()), shlex.join(argv)])


def hosts(result: Result) -> list[str]:
    """The nodes that served the cell."""
    return list(dict.fromkeys(each.host for each in result.used.processes if each.host)) or [result.used.host]
