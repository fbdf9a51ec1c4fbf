import os
from types import SimpleNamespace

import pynvml
import pytest

from servegate.config.site import NodeSettings, Site
from servegate.errors import InputError
from servegate.node.gpus import Reading, granted, visibility_env
from servegate.node.nvidia import NvidiaGpus
from servegate.node.preflight import detect

from support.data import shared_data
from support.gpu_tree import GIB, IDLE, MI350X, VRAM, GpuTree

ROCR, HIP, CUDA = (f"{name}_VISIBLE_DEVICES" for name in ("ROCR", "HIP", "CUDA"))
JOB = "SLURM_JOB_GPUS"


def test_gpus_come_in_the_drivers_order_with_their_own_render_nodes(tree, gpus):
    assert [gpu.index for gpu in gpus] == list(range(8))
    assert [gpu.devices[1].name for gpu in gpus] == [f"renderD{minor}" for minor in range(128, 192, 8)]
    assert {(gpu.arch, gpu.model, gpu.vram_bytes, gpu.devices[0]) for gpu in gpus} == {
        ("gfx950", "MI355X", VRAM, tree.root / "dev/kfd")
    }


@pytest.mark.parametrize(
    ("device_id", "gfx", "expected"),
    [
        (MI350X, 90500, ("gfx950", "MI350X")),
        (0x75B3, 90500, ("gfx950", "MI355X VF")),
        (0x75B0, 90500, ("gfx950", "MI350X VF")),
        (0x74B5, 90402, ("gfx942", "MI300X VF")),
        (0x740F, 90010, ("gfx90a", "gfx90a-740f")),
    ],
)
def test_the_model_follows_the_device_id(tmp_path, device_id, gfx, expected):
    (gpu,) = detect(GpuTree(tmp_path, 1, device_id=device_id, gfx=gfx).site()).gpus()
    assert (gpu.arch, gpu.model) == expected


def test_the_size_comes_from_the_topology_where_drm_gives_none(tree, site):
    tree.remove_drm()
    assert {(gpu.vram_bytes, gpu.partitioned) for gpu in detect(site).gpus()} == {(VRAM, False)}


@pytest.mark.parametrize(
    ("dump", "count", "kind", "sizes"),
    [
        ("mi210-8gpu", 8, ("gfx90a", "gfx90a-740f", False), {0}),
        ("mi300x-cpx", 63, ("gfx942", "MI300X", True), {0}),
        ("mi308x-cpx-nps4", 32, ("gfx942", "MI308X", True), {48 * GIB, 48 * GIB - 16 * 2**20}),
    ],
)
def test_real_topologies_are_read(tmp_path, dump, count, kind, sizes):
    tree = GpuTree(tmp_path, 0)
    tree.use_topology(shared_data("kfd", dump, "nodes"))
    gpus = detect(tree.site()).gpus()
    assert [gpu.index for gpu in gpus] == list(range(count))
    assert {(gpu.arch, gpu.model, gpu.partitioned) for gpu in gpus} == {kind}
    assert {gpu.vram_bytes for gpu in gpus} == sizes
    assert len({gpu.uuid for gpu in gpus}) == len({gpu.devices[1] for gpu in gpus}) == count


def test_a_hidden_gpu_does_not_renumber_the_others(tree, site):
    (tree.node(1) / "properties").unlink()
    assert [gpu.index for gpu in detect(site).gpus()] == [0, 2, 3, 4, 5, 6, 7]


def test_a_node_without_gpus_has_an_empty_source(tmp_path):
    source = detect(Site(node=NodeSettings(root=tmp_path)))
    assert (source.gpus(), source.driver()) == ([], None)


def test_readings_take_either_power_meter_and_never_guess(tree, source, gpus):
    tree.set_power(1, None)
    tree.set_power(1, 900.5, "power1_average")
    tree.set_busy(1, "N/A")
    tree.set_vram_used(1, None)
    assert source.reading(gpus[0]) == Reading(IDLE, 0, 239)
    assert source.reading(gpus[1]) == Reading(None, None, 900.5)


def test_holders_are_those_with_memory_on_that_gpu(tree, source, gpus):
    tree.set_holder(3, os.getpid(), 2 * GIB)
    tree.set_holder(3, 2**22 + 1, 5 * GIB)
    tree.set_holder(4, os.getpid(), 0)
    gone, me = source.holders(gpus[3])
    assert str(gone) == f"pid {2**22 + 1} (5.0 GiB)"
    assert me.pid == os.getpid()
    assert me.name
    assert source.holders(gpus[4]) == []


@pytest.mark.parametrize(
    ("environ", "expected"),
    [
        ({}, list(range(8))),
        ({ROCR: "4,5,6", HIP: "2, 0"}, [6, 4]),
        ({ROCR: "GPU-A1B2C3D4E5F60003,1"}, [3, 1]),
        ({HIP: "4,5", CUDA: "4,5"}, [4, 5]),
        ({CUDA: "7"}, [7]),
        ({ROCR: "", HIP: "0"}, []),
        ({HIP: "-1"}, []),
        ({JOB: "4,5", ROCR: "0,1", CUDA: "0,1"}, [4, 5]),
        ({JOB: "4,5", ROCR: "4,5", CUDA: "4,5"}, [4, 5]),
        ({JOB: "1,2", ROCR: "0,1"}, [1, 2]),
        ({JOB: "4,5,6", ROCR: "5"}, [5]),
        ({JOB: "4,5,6", ROCR: "0,1,2", HIP: "2"}, [6]),
        ({JOB: "4,5,6,7", "SLURM_STEP_GPUS": "6"}, [6]),
    ],
)
def test_only_granted_gpus_are_used(gpus, environ, expected):
    assert [gpu.index for gpu in granted(gpus, environ)] == expected


@pytest.mark.parametrize(
    "environ",
    [
        {ROCR: "8"},
        {HIP: "all"},
        {HIP: "0,0"},
        {CUDA: "0,,1"},
        {ROCR: "GPU-"},
        {JOB: "9"},
        {ROCR: "4,5", HIP: "4"},
    ],
)
def test_a_grant_that_makes_no_sense_names_its_variable(gpus, environ):
    with pytest.raises(InputError, match=f"^{list(environ)[-1]}="):
        granted(gpus, environ)


def test_a_process_is_confined_to_its_gpus(gpus):
    assert granted(gpus, visibility_env([gpus[2], gpus[7]])) == [gpus[2], gpus[7]]


@pytest.fixture
def nvml(monkeypatch):
    def unsupported(*args):
        raise pynvml.NVMLError(pynvml.NVML_ERROR_NOT_SUPPORTED)

    answers = {
        "Init": lambda: None,
        "SystemGetDriverVersion": lambda: "580.1",
        "DeviceGetCount": lambda: 2,
        "DeviceGetHandleByIndex": lambda index: f"h{index}",
        "DeviceGetCudaComputeCapability": lambda handle: (9, 0),
        "DeviceGetName": lambda handle: "NVIDIA H100",
        "DeviceGetUUID": lambda handle: f"GPU-{handle}",
        "DeviceGetMinorNumber": unsupported,
        "DeviceGetMigMode": lambda handle: [0, 1] if handle == "h0" else [1, 1],
        "DeviceGetMemoryInfo": lambda handle, version=None: SimpleNamespace(total=80 * GIB, used=GIB),
        "DeviceGetUtilizationRates": unsupported,
        "DeviceGetPowerUsage": lambda handle: 70500,
        "DeviceGetComputeRunningProcesses": lambda handle: [SimpleNamespace(pid=1, usedGpuMemory=None)],
    }
    for name, answer in answers.items():
        monkeypatch.setattr(pynvml, f"nvml{name}", answer)
    return NvidiaGpus()


def test_a_gpu_in_mig_mode_is_partitioned(nvml):
    assert [gpu.partitioned for gpu in nvml.gpus()] == [False, True]


def test_nvml_answers_in_the_same_units(nvml):
    gpu = nvml.gpus()[1]
    assert (gpu.arch, gpu.model, gpu.vram_bytes) == ("sm_90", "H100", 80 * GIB)
    assert nvml.reading(gpu) == Reading(GIB, None, 70.5)
    assert [holder.pid for holder in nvml.holders(gpu)] == [1]
    assert nvml.driver() == "nvidia 580.1"


def test_a_cgroup_that_renumbers_the_gpus_leaves_the_job_all_it_shows(nvml):
    assert granted(nvml.gpus(), {JOB: "4,5", CUDA: "0,1", ROCR: ""}) == nvml.gpus()
