"""Says how two protocols differ."""

import json
from collections.abc import Mapping

from pydantic import JsonValue

SHOWN = 60


def differences(before: Mapping[str, JsonValue], after: Mapping[str, JsonValue]) -> list[str]:
    """One `key: old -> new` for each setting that differs, with dotted keys for nested ones."""
    found = []
    for key in sorted({*before, *after}):
        old, new = before.get(key), after.get(key)
        if isinstance(old, dict) and isinstance(new, dict):
            found += [f"{key}.{inner}" for inner in differences(old, new)]
        elif old != new:
            found.append(f"{key}: {_show(old)} -> {_show(new)}")
    return found


def perf_conditions(
    protocol: Mapping[str, JsonValue], gpu_model: str, gpu_count: int, forced_acceptance: float | None
) -> dict[str, JsonValue]:
    """All that must be equal before two perf points are compared."""
    return {
        **protocol,
        "gpu_model": gpu_model,
        "gpu_count": gpu_count,
        "forced_acceptance": forced_acceptance,
    }


def _show(value: JsonValue) -> str:
    text = "unset" if value is None else json.dumps(value)
    return text if len(text) <= SHOWN else f"{text[:SHOWN]}..."
