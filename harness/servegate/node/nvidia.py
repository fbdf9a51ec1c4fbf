"""NVIDIA GPUs, read through NVML."""

from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

import pynvml

from servegate.node.gpus import Gpu, GpuSource, Holder, Reading


class NvidiaGpus(GpuSource):
    """NVIDIA's driver. It is empty where NVML does not load."""

    def __init__(self) -> None:
        _call(pynvml.nvmlInit)
        count = _call(pynvml.nvmlDeviceGetCount) or 0
        self._handles = {index: _call(pynvml.nvmlDeviceGetHandleByIndex, index) for index in range(count)}
        described = (_describe(index, handle) for index, handle in self._handles.items() if handle)
        self._gpus = [gpu for gpu in described if gpu]

    def reading(self, gpu: Gpu) -> Reading:
        handle = self._handles[gpu.index]
        memory = _memory(handle)
        rates = _call(pynvml.nvmlDeviceGetUtilizationRates, handle)
        milliwatts = _call(pynvml.nvmlDeviceGetPowerUsage, handle)
        return Reading(
            vram_used=None if memory is None else memory.used,
            busy=None if rates is None else rates.gpu,
            power_w=None if milliwatts is None else milliwatts / 1000,
        )

    def holders(self, gpu: Gpu) -> list[Holder]:
        processes = _call(pynvml.nvmlDeviceGetComputeRunningProcesses, self._handles[gpu.index]) or []
        holders = [Holder.of(process.pid, process.usedGpuMemory) for process in processes]
        # NVML lists no process that has ended, so one that we cannot find is in another pid namespace.
        holders = [replace(holder, running=holder.running or None) for holder in holders]
        return sorted(holders, key=lambda holder: holder.vram_bytes or 0, reverse=True)

    def driver(self) -> str | None:
        version = _call(pynvml.nvmlSystemGetDriverVersion)
        return f"nvidia {version}" if version else None


def _describe(index: int, handle: object) -> Gpu | None:
    """None for a GPU that has fallen off the bus."""
    capability = _call(pynvml.nvmlDeviceGetCudaComputeCapability, handle)
    name = _call(pynvml.nvmlDeviceGetName, handle)
    uuid = _call(pynvml.nvmlDeviceGetUUID, handle)
    if not (capability and name and uuid):
        return None
    memory = _memory(handle)
    mig = _call(pynvml.nvmlDeviceGetMigMode, handle)
    nodes = ("nvidiactl", "nvidia-uvm", f"nvidia{_call(pynvml.nvmlDeviceGetMinorNumber, handle)}")
    return Gpu(
        index=index,
        vendor="nvidia",
        arch="sm_{}{}".format(*capability),
        model=name.removeprefix("NVIDIA "),
        vram_bytes=0 if memory is None else memory.total,
        uuid=uuid,
        # The driver makes some of these on first use.
        devices=tuple(path for node in nodes if (path := Path("/dev", node)).exists()),
        partitioned=bool(mig and mig[0] == pynvml.NVML_DEVICE_MIG_ENABLE),
    )


def _memory(handle: object) -> Any:
    # The first version of this call counts the driver's own reserve as used.
    second = _call(pynvml.nvmlDeviceGetMemoryInfo, handle, pynvml.nvmlMemory_v2)
    return second or _call(pynvml.nvmlDeviceGetMemoryInfo, handle)


def _call(call: Callable[..., Any], *args: object) -> Any:
    try:
        return call(*args)
    except pynvml.NVMLError:
        return None
