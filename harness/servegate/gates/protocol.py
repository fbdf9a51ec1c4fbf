"""What must be equal before two measurements are compared, and how two of them differ."""

import json
from collections import Counter
from collections.abc import Mapping

from pydantic import JsonValue

from servegate.record.perf import Perf
from servegate.record.result import Provenance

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


def point_conditions(perf: Perf, used: Provenance) -> dict[str, JsonValue]:
    """The conditions of a stored point."""
    model = used.gpus[0].model if used.gpus else ""
    return perf_conditions(perf.protocol, model, len(used.gpus), used.forced_acceptance)


def hardware(used: Provenance) -> str:
    models = Counter(f"{gpu.model} ({gpu.arch})" for gpu in used.gpus)
    return ", ".join(f"{count} x {model}" for model, count in sorted(models.items())) or "no GPU"


def _show(value: JsonValue) -> str:
    text = "unset" if value is None else json.dumps(value)
    return text if len(text) <= SHOWN else f"{text[:SHOWN]}..."
