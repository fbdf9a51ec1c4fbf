"""The GPUs that Kubernetes has given a CI runner's pod.

ROCm's runners keep them in a file of arguments for `docker run`, such as
`--group-add 110 --device /dev/dri/renderD128 --device /dev/dri/renderD136`.
"""

import os
import re
from collections.abc import Sequence
from pathlib import Path

from servegate.node.gpus import Gpu
from servegate.record.verdict import FaultError, Verdict, fault_error

GRANT = "etc/podinfo/gha-render-devices"
"""Under `node.root`."""

# In SOURCE:TARGET, only the source is the node's.
_DEVICE = re.compile(r"""(?<!\S)--device[=\s]+["']?/(dev/dri\b[^\s:"']*)""")


def pod_grant(gpus: Sequence[Gpu], root: Path) -> list[Gpu] | None:
    """Those of `gpus` that the pod has, or None where it sets no limit. Raises if that cannot be told."""
    file = root / GRANT
    if not os.path.lexists(file) or any(gpu.vendor != "amd" for gpu in gpus):
        return None
    text = _read(file).strip()
    named = {root / path for path in _DEVICE.findall(text) if not path.startswith("dev/dri/card")}
    if root / "dev/dri" in named or not (named or gpus):
        return None
    if not named:
        raise _fault(file, f"holds {text[:80]!r}, which grants no render node" if text else "is empty")
    ours = [gpu for gpu in gpus if named.intersection(gpu.devices)]
    # A card has render nodes for partitions that are not in use, and they may be listed beside its own.
    strangers = named.difference(*(gpu.devices for gpu in gpus))
    if stale := sorted(path.name for path in strangers if not (ours and path.exists())):
        raise _fault(file, f"names {', '.join(stale[:8])}, and this node has no such GPU")
    return ours


def _read(file: Path) -> str:
    try:
        if not file.is_file():
            raise _fault(file, "is not a file")
        return file.read_text(encoding="utf-8-sig", errors="replace")
    except OSError as error:
        raise _fault(file, f"cannot be read: {error.strerror}") from None


def _fault(file: Path, what: str) -> FaultError:
    advice = "Have the pod write `--device /dev/dri/renderD<N>` into that file for each of its GPUs."
    return fault_error(Verdict.NODE, f"the pod's grant {file} {what}", advice=advice)
