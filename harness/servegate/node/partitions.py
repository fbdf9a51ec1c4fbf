"""GPUs that are split into partitions, which no cell is written for."""

from collections import Counter
from collections.abc import Sequence

from servegate.node.finding import Finding
from servegate.node.gpus import Gpu

_MODES = {"amd": "a mode such as CPX, DPX or QPX", "nvidia": "MIG mode"}
_ADVICE = {
    "amd": (
        "Have an administrator set SPX: `amd-smi set --gpu all --compute-partition SPX`. "
        "The memory partition must be NPS1 for that."
    ),
    "nvidia": "Have an administrator turn MIG off: `nvidia-smi -mig 0`.",
}


def partition_finding(check: str, gpus: Sequence[Gpu]) -> Finding | None:
    """None where all of them are whole."""
    if not (parts := [gpu for gpu in gpus if gpu.partitioned]):
        return None
    kinds = Counter(f"{gpu.arch} ({gpu.model})" for gpu in parts)
    found = ", ".join(f"{count} partition{'s' * (count > 1)} of {kind}" for kind, count in kinds.items())
    if whole := len(gpus) - len(parts):
        found += f" and {whole} whole GPU{'s' * (whole > 1)}"
    vendor = parts[0].vendor
    return Finding(
        check, False, f"found {found}: the node is partitioned, in {_MODES[vendor]}", _ADVICE[vendor]
    )
