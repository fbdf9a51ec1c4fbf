"""The node's GPUs, and which of them this run may use."""

import re
import signal
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Literal, Self

from servegate.errors import InputError
from servegate.node.owner import exists

GIB = 2**30
_SLURM = ("SLURM_STEP_GPUS", "SLURM_JOB_GPUS")
_NONE = ("", "-1", "NoDevFiles")


@dataclass(frozen=True)
class Gpu:
    """One GPU of the node, or one partition of a card."""

    index: int
    vendor: Literal["amd", "nvidia"]
    arch: str
    model: str
    vram_bytes: int
    """0 where it cannot be read."""
    uuid: str
    devices: tuple[Path, ...] = ()
    """The host's device nodes that a container needs for this GPU."""
    partitioned: bool = False
    """It is only a part of a card."""


@dataclass(frozen=True)
class Reading:
    """A GPU's sensors at one moment. None stands for one that cannot be read."""

    vram_used: int | None = None
    """Bytes."""
    busy: float | None = None
    """Percent."""
    power_w: float | None = None


@dataclass(frozen=True)
class Holder:
    """A process that has memory on a GPU."""

    pid: int
    vram_bytes: int | None
    name: str = ""
    user: str = ""
    running: bool | None = None
    """False once it has ended or is being killed, while its memory drains. None where that cannot be seen."""

    @classmethod
    def of(cls, pid: int, vram_bytes: int | None) -> Self:
        import psutil

        # The name and not the command line, which may hold someone's key.
        try:
            process = psutil.Process(pid)
            name, user = process.name(), process.username()
            return cls(pid, vram_bytes, name, user, not _dying(Path(f"/proc/{pid}/status").read_bytes()))
        except (psutil.Error, OSError):
            return cls(pid, vram_bytes, running=None if exists(pid) else False)

    def __str__(self) -> str:
        size = "" if self.vram_bytes is None else f"{self.vram_bytes / GIB:.1f} GiB"
        details = ", ".join(filter(None, (self.name, self.user and f"user {self.user}", size)))
        return f"pid {self.pid} ({details})" if details else f"pid {self.pid}"


def _dying(status: bytes) -> bool:
    """It has given up its address space, or it is stuck in the driver with a SIGKILL pending."""
    pending = re.findall(rb"^(?:Sig|Shd)Pnd:\s*(\w+)", status, re.MULTILINE)
    return b"\nVmSize:" not in status or any(int(mask, 16) >> (signal.SIGKILL - 1) & 1 for mask in pending)


class GpuSource:
    """A vendor's driver, through which the node's GPUs are listed and read."""

    _gpus: Sequence[Gpu] = ()

    def gpus(self) -> list[Gpu]:
        """Every GPU of the node, granted or not."""
        return list(self._gpus)

    def reading(self, gpu: Gpu) -> Reading:
        return Reading()

    def holders(self, gpu: Gpu) -> list[Holder]:
        """The largest first."""
        return []

    def driver(self) -> str | None:
        return None


class NoGpus(GpuSource):
    """For a node that has none."""


def granted(gpus: Sequence[Gpu], environ: Mapping[str, str], pod: Sequence[Gpu] | None = None) -> list[Gpu]:
    """What both Slurm and the `pod` grant, less what each visibility variable hides of what is left."""
    job = slurm_grant(environ)
    left = list(gpus)
    # Where a device cgroup already hides the others, Slurm's numbers no longer match ours.
    if gpus and job and len(job[1]) != len(gpus):
        left = _pick(*job, {gpu.index: gpu for gpu in gpus})
    left = [gpu for gpu in left if pod is None or gpu in pod]
    if not left:
        return []
    for name in _visibility_variables(gpus[0], environ):
        wanted = _entries(environ[name])
        numbering = dict(enumerate(left))
        # Slurm writes these variables too: from 0 under device cgroups, else with the node's numbers.
        if job and set(wanted) <= set(job[1]):
            if set(wanted) == set(job[1]):
                continue
            if not set(wanted) <= set(map(str, numbering)):
                numbering = {gpu.index: gpu for gpu in left}
        left = _pick(name, wanted, numbering)
        if not left:
            break
    return left


def slurm_grant(environ: Mapping[str, str]) -> tuple[str, list[str]] | None:
    """The variable in which Slurm names this job's GPUs, and its entries."""
    return next(((name, _entries(environ[name])) for name in _SLURM if environ.get(name)), None)


def visibility_env(gpus: Sequence[Gpu]) -> dict[str, str]:
    """Variables that confine a process to these GPUs. They replace the caller's own."""
    if not gpus:
        return {}
    indices = ",".join(str(gpu.index) for gpu in gpus)
    if gpus[0].vendor == "nvidia":
        return {"CUDA_DEVICE_ORDER": "PCI_BUS_ID", "CUDA_VISIBLE_DEVICES": indices}
    # UUIDs hold under a device cgroup, which renumbers the GPUs.
    uuids = [gpu.uuid for gpu in gpus]
    from_zero = ",".join(map(str, range(len(gpus))))
    return {
        "ROCR_VISIBLE_DEVICES": ",".join(uuids) if all(u.startswith("GPU-") for u in uuids) else indices,
        "HIP_VISIBLE_DEVICES": from_zero,
        "CUDA_VISIBLE_DEVICES": from_zero,
    }


def _visibility_variables(gpu: Gpu, environ: Mapping[str, str]) -> list[str]:
    names = ["CUDA_VISIBLE_DEVICES"]
    if gpu.vendor == "amd":
        # HIP takes CUDA's variable as another name for its own, so those two are one filter.
        hip = "HIP_VISIBLE_DEVICES" if "HIP_VISIBLE_DEVICES" in environ else "CUDA_VISIBLE_DEVICES"
        names = ["ROCR_VISIBLE_DEVICES", hip]
    return [name for name in names if name in environ]


def _entries(value: str) -> list[str]:
    return [] if value.strip() in _NONE else [entry.strip() for entry in value.split(",")]


def _pick(name: str, wanted: Sequence[str], numbering: Mapping[int, Gpu]) -> list[Gpu]:
    picked: list[Gpu] = []
    for entry in wanted:
        named = f"{name}={','.join(wanted)}: {entry!r}"
        matches = [
            gpu
            for number, gpu in numbering.items()
            if entry == str(number) or (entry[:4] == "GPU-" and gpu.uuid.lower().startswith(entry.lower()))
        ]
        if len(matches) != 1:
            raise InputError(
                f"{named} does not name one GPU. Use {', '.join(map(str, numbering))} or a GPU's UUID; "
                "ROCR_VISIBLE_DEVICES numbers what Slurm and the pod grant, and HIP_VISIBLE_DEVICES the rest."
            )
        if matches[0] in picked:
            raise InputError(f"{named} is named twice.")
        picked += matches
    return picked
