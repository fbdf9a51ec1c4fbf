"""A simulated node: the parts of sys, dev and proc that servegate reads, for 8 x MI355X.

`tree = GpuTree(tmp_path / "node")`, then point `site.node.root` at `tree.root`, or use `tree.site()`.
"""

import os
import shutil
import stat
import threading
import time
from contextlib import contextmanager
from pathlib import Path

from servegate.config.site import NodeSettings, Site

MIB = 2**20
GIB = 2**30
VRAM = 294896 * MIB
IDLE = 283 * MIB
MI355X = 0x75A3
MI350X = 0x75A0
CPU_NODES = 4
IDLE_AT_MOST = VRAM * 4 // 100
"""What InferenceX has seen an idle MI355X keep."""
PARTITIONS = {"DPX": 2, "QPX": 4, "CPX": 8}


class GpuTree:
    def __init__(self, root, count=8, *, device_id=MI355X, gfx=90500):
        self.root = Path(root)
        self.count = count
        self.kfd = self.root / "sys/class/kfd/kfd"
        for node in range(CPU_NODES):
            self._node(node, 0, cpu_cores_count=64, simd_count=0, gfx_target_version=0, drm_render_minor=0)
        _device(self.root / "dev/kfd")
        _write(self.root / "sys/module/amdgpu/version", "6.16.6")
        for index in range(count):
            self._node(
                CPU_NODES + index,
                self.gpu_id(index),
                cpu_cores_count=0,
                simd_count=1024,
                gfx_target_version=gfx,
                vendor_id=4098,
                device_id=device_id,
                location_id=(0x05 + 0x10 * index) << 8,
                drm_render_minor=self.minor(index),
                unique_id=0xA1B2C3D4E5F60000 + index,
                num_xcc=8,
            )
            _bank(self.node(index), VRAM)
            _write(self.card(index) / "current_compute_partition", "SPX")
            _device(self.root / f"dev/dri/renderD{self.minor(index)}")
            _write(self.card(index) / "mem_info_vram_total", VRAM)
            self.set_vram_used(index, IDLE)
            self.set_busy(index, 0)
            self.set_power(index, 239)

    def site(self, **node):
        """A site on this node, with its locks, cache and weights inside the tree."""
        facts = NodeSettings(**{"root": self.root, "locks": self.root / "locks", **node})
        return Site(cache=self.root / "cache", weights=(self.root / "weights",), node=facts)

    @staticmethod
    def minor(index):
        return 128 + 8 * index

    @staticmethod
    def gpu_id(index):
        return 40000 + 1111 * index

    def node(self, index):
        return self.kfd / f"topology/nodes/{CPU_NODES + index}"

    def card(self, index):
        return self.root / f"sys/class/drm/renderD{self.minor(index)}/device"

    def set_vram_used(self, index, size):
        """In bytes. Here and below, None takes the meter away."""
        _write(self.card(index) / "mem_info_vram_used", size)

    def set_busy(self, index, percent):
        _write(self.card(index) / "gpu_busy_percent", percent)

    def set_power(self, index, watts, meter="power1_input"):
        microwatts = None if watts is None else round(watts * 1e6)
        _write(self.card(index) / f"hwmon/hwmon{index + 2}" / meter, microwatts)

    def set_holder(self, index, pid, size):
        """Make `pid` the one process on a GPU, with `size` bytes; 0 leaves the GPU idle again."""
        _write(self.kfd / f"proc/{pid}/vram_{self.gpu_id(index)}", size)
        self.set_vram_used(index, IDLE + size)

    def set_all_vram_used(self, size):
        for index in range(self.count):
            self.set_vram_used(index, size)

    @contextmanager
    def slow_drain(self, serving, *, seconds=2.0, idle=IDLE_AT_MOST):
        """VRAM is 90% full while `serving()`. Then it stands still, and falls in steps to `idle`.

        Gives a list that grows by the bytes that each GPU had in use as each server appeared.
        """
        done, found = threading.Event(), []

        def follow():
            full, stopped, was = VRAM * 9 // 10, None, False
            used = int((self.card(0) / "mem_info_vram_used").read_text())
            while not done.wait(0.02):
                if now := bool(serving()):
                    found.extend([] if was else [used])
                    used, stopped = full, time.monotonic()
                elif stopped:
                    gone = (time.monotonic() - stopped) / seconds
                    steps = ((0.4, full), (0.6, VRAM // 2), (0.8, VRAM // 8), (1, VRAM * 9 // 100))
                    used = next((max(size, idle) for end, size in steps if gone < end), idle)
                was = now
                self.set_all_vram_used(used)

        (thread := threading.Thread(target=follow, daemon=True)).start()
        try:
            yield found
        finally:
            done.set()
            thread.join()

    def partition(self, mode, cards=None, *, shared_ids=True):
        """Split these cards, or all. Newer drivers give each partition an id of its own.

        The topology is numbered anew, so `node` no longer applies. The result is its GPU nodes, in order.
        """
        whole = [
            dict(map(str.split, (self.node(i) / "properties").read_text().splitlines()))
            for i in range(self.count)
        ]
        nodes = []
        for index, facts in enumerate(whole):
            parts = PARTITIONS[mode] if cards is None or index in cards else 1
            _write(self.card(index) / "current_compute_partition", mode if parts > 1 else "SPX")
            for part in range(parts):
                minor = self.minor(index) + part
                own = {
                    "simd_count": 1024 // parts,
                    "num_xcc": 8 // parts,
                    "drm_render_minor": minor,
                    "location_id": int(facts["location_id"]) | part,
                    "unique_id": int(facts["unique_id"]) + (0 if shared_ids else part << 8),
                }
                self._node(CPU_NODES + len(nodes), self.gpu_id(index) + part, **facts | own)
                nodes.append(self.node(len(nodes)))
                _bank(nodes[-1], VRAM // parts)
                if part:
                    _device(self.root / f"dev/dri/renderD{minor}")
                    (platform := self.root / f"sys/devices/platform/amdgpu_xcp_{minor}").mkdir(parents=True)
                    (render := self.root / f"sys/class/drm/renderD{minor}").mkdir()
                    (render / "device").symlink_to(platform)
        return nodes

    def show_only(self, *nodes):
        """As a device cgroup does, which makes the other GPU nodes' properties unreadable."""
        for node in (self.kfd / "topology/nodes").iterdir():
            if int(node.name) >= CPU_NODES and node not in nodes:
                (node / "properties").unlink()

    def remove_drm(self):
        shutil.rmtree(self.root / "sys/class/drm")

    def use_topology(self, nodes):
        """Put a real node's topology in place of this one's. Make the tree with no GPUs for it."""
        shutil.rmtree(self.kfd / "topology/nodes")
        (self.kfd / "topology/nodes").symlink_to(nodes)

    def enter_pid_namespace(self):
        (self.root / "proc/self/ns").mkdir(parents=True)
        (self.root / "proc/self/ns/pid").symlink_to("pid:[4026532999]")

    def set_dram(self, total, available):
        _write(
            self.root / "proc/meminfo", f"MemTotal: {total // 1024} kB\nMemAvailable: {available // 1024} kB"
        )

    def set_gtt(self, size):
        for index in range(self.count):
            _write(self.card(index) / "mem_info_gtt_total", size)

    def _node(self, number, gpu_id, **properties):
        folder = self.kfd / f"topology/nodes/{number}"
        _write(folder / "gpu_id", gpu_id)
        _write(folder / "properties", "\n".join(f"{key} {value}" for key, value in properties.items()))


def _bank(node, size):
    _write(node / "mem_banks/0/properties", f"heap_type 1\nsize_in_bytes {size}")


def _write(path, value):
    if value is None:
        path.unlink(missing_ok=True)
        return
    path.parent.mkdir(parents=True, exist_ok=True)
    # Renamed into place, because a reader of sysfs never sees half a value.
    draft = path.with_name(f".{path.name}.{os.getpid()}")
    draft.write_text(f"{value}\n")
    draft.replace(path)


def _device(path):
    """A twin of /dev/null where we may make one, so that Docker can pass it to a container."""
    path.parent.mkdir(parents=True, exist_ok=True)
    try:
        os.mknod(path, stat.S_IFCHR, os.makedev(1, 3))
    except (PermissionError, FileExistsError):
        path.touch()
    path.chmod(0o666)
