"""AMD GPUs, read from sysfs: it needs no ROCm on the host and answers at once."""

import os
import re
from collections import Counter
from collections.abc import Iterator
from pathlib import Path

from servegate.node.gpus import Gpu, GpuSource, Holder, Reading

# By PCI device id: one arch covers several models, and the marketing name is not reliable.
# Each has its name and the number of compute dies (XCDs) of a whole card.
_MODELS = {
    0x75A3: ("MI355X", 8),
    0x75B3: ("MI355X VF", 8),
    0x75A0: ("MI350X", 8),
    0x75B0: ("MI350X VF", 8),
    0x74A5: ("MI325X", 8),
    0x74B9: ("MI325X VF", 8),
    0x74A1: ("MI300X", 8),
    0x74B5: ("MI300X VF", 8),
    0x74A9: ("MI300X HF", 8),
    0x74A2: ("MI308X", 4),
    0x74A0: ("MI300A", 6),
}
_VRAM_HEAPS = (1, 2)
# The kernel gives its first pid namespace this number on every machine.
_HOST_PIDS = "pid:[4026531836]"


class AmdGpus(GpuSource):
    """The amdgpu driver, whose sysfs is under `root`."""

    def __init__(self, root: Path) -> None:
        self._root = root
        self._kfd = root / "sys/class/kfd/kfd"
        self._kfd_ids: dict[int, int | None] = {}
        self._cards: dict[int, Path] = {}
        self._gpus = list(self._scan())

    def reading(self, gpu: Gpu) -> Reading:
        card = self._cards[gpu.index]
        sensors = (path for name in ("input", "average") for path in _glob(card, f"hwmon/*/power1_{name}"))
        microwatts = next((value for value in map(_number, sensors) if value is not None), None)
        return Reading(
            vram_used=_number(card / "mem_info_vram_used"),
            busy=_number(card / "gpu_busy_percent"),
            power_w=None if microwatts is None else microwatts / 1e6,
        )

    def holders(self, gpu: Gpu) -> list[Holder]:
        files = _glob(self._kfd, f"proc/*/vram_{self._kfd_ids[gpu.index]}")
        held = [(size, path.parent.name) for path in files if (size := _number(path))]
        # The driver lists the host's pids, which name other processes in a namespace of our own.
        holder = Holder.of if self._sees_host_pids() else Holder
        return [holder(int(pid), size) for size, pid in sorted(held, reverse=True) if pid.isdecimal()]

    def driver(self) -> str | None:
        # Only the out-of-tree module has a version; the kernel's own goes by the kernel's.
        if version := _text(self._root / "sys/module/amdgpu/version"):
            return f"amdgpu {version}"
        release = _text(self._root / "proc/sys/kernel/osrelease")
        return f"amdgpu of Linux {release}" if release else None

    def gtt_bytes(self) -> int | None:
        """How much host memory the GPUs can have pinned. Each of them reports the one limit of the node."""
        limits = (_number(card / "mem_info_gtt_total") for card in self._cards.values())
        return min(filter(None, limits), default=None)

    def _sees_host_pids(self) -> bool:
        try:
            return str((self._root / "proc/self/ns/pid").readlink()) == _HOST_PIDS
        except OSError:
            return True

    def _scan(self) -> Iterator[Gpu]:
        nodes = [path for path in _glob(self._kfd, "topology/nodes/*") if path.name.isdecimal()]
        found = [(node, _properties(node)) for node in sorted(nodes, key=lambda path: int(path.name))]
        # A GPU that a device cgroup hides has unreadable properties. It keeps its place in the numbering.
        found = [(node, props) for node, props in found if not props or props.get("gfx_target_version")]
        ids = Counter(props.get("unique_id") for _, props in found)
        for index, (node, props) in enumerate(found):
            if not props.get("drm_render_minor"):
                continue
            render = f"renderD{props['drm_render_minor']}"
            card = self._root / "sys/class/drm" / render / "device"
            version = props["gfx_target_version"]
            arch = f"gfx{version // 10000}{version // 100 % 100:x}{version % 100:x}"
            device_id, unique_id = props.get("device_id", 0), props.get("unique_id")
            model, dies = _MODELS.get(device_id, (f"{arch}-{device_id:04x}", 0))
            shared = bool(unique_id) and ids[unique_id] > 1
            partitioned = _partitioned(card, shared or 0 < props.get("num_xcc", 0) < dies)
            # The first partition has the sensors of its whole card.
            vram_total = None if partitioned else _number(card / "mem_info_vram_total")
            self._cards[index] = card
            self._kfd_ids[index] = _number(node / "gpu_id")
            yield Gpu(
                index=index,
                vendor="amd",
                arch=arch,
                model=model,
                vram_bytes=vram_total or _bank_bytes(node),
                uuid=f"GPU-{unique_id:016x}" if unique_id and not shared else render,
                devices=(self._root / "dev/kfd", self._root / "dev/dri" / render),
                partitioned=partitioned,
            )


def _partitioned(card: Path, by_topology: bool) -> bool:
    """Only a card's first partition tells the mode. The others are platform devices, with no such file."""
    if re.fullmatch("[A-Z]PX", mode := _text(card / "current_compute_partition")):
        return mode != "SPX"
    return by_topology or Path(os.path.realpath(card)).name.startswith("amdgpu_xcp")


def _bank_bytes(node: Path) -> int:
    banks = map(_properties, _glob(node, "mem_banks/*"))
    return sum(bank.get("size_in_bytes", 0) for bank in banks if bank.get("heap_type") in _VRAM_HEAPS)


def _properties(node: Path) -> dict[str, int]:
    pairs = (line.partition(" ") for line in _text(node / "properties").splitlines())
    return {key: int(value) for key, _, value in pairs if value.isdecimal()}


def _glob(folder: Path, pattern: str) -> list[Path]:
    try:
        return sorted(folder.glob(pattern))
    except OSError:
        return []


def _text(path: Path) -> str:
    try:
        return path.read_text(errors="replace").strip()
    except OSError:
        return ""


def _number(path: Path) -> int | None:
    return int(text) if (text := _text(path)).isdecimal() else None
