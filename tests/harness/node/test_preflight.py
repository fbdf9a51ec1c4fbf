import os
import resource
import shutil
from types import SimpleNamespace

import pytest

from servegate.catalog.cell import Cell
from servegate.gates.base import cases_of
from servegate.node.gpus import NoGpus
from servegate.node.host import check_host, dram_bytes
from servegate.node.preflight import fit
from servegate.record.result import Allocation
from servegate.record.verdict import Verdict

from support.gpu_tree import GIB, MIB


def cell(count=8, arch=("gfx950",), **fields):
    model = {"name": "m", "repo": "org/m"}
    return Cell(
        id="m-c", model=model, backend="vllm", image="i", gpus={"count": count, "arch": arch}, **fields
    )


def pool(gb, **kind):
    return Allocation(tier="lmcache", budget_gb=gb, allocated_gb=gb, setting="size", **kind)


@pytest.fixture
def free(monkeypatch):
    """Free bytes by the name of a folder. All others have plenty."""
    sizes = {}
    monkeypatch.setattr(shutil, "disk_usage", lambda path: SimpleNamespace(free=sizes.get(path.name, 10**13)))
    return sizes


@pytest.fixture
def failed(tree, site, source, tmp_path, free):
    tree.set_dram(3000 * GIB, 2900 * GIB)
    tree.set_gtt(1511 * GIB)
    (tree.root / "dev/shm").mkdir()

    def failed(cell, allocation=None, results=tmp_path / "results/new", **options):
        checks = check_host(cell, source, site, results=results, allocation=allocation, **options)
        assert all(check.advice for check in checks if not check.ok)
        return {check.check: check.verdict for check in checks if not check.ok}

    return failed


def test_a_healthy_node_passes(failed, site, source):
    assert fit(cell(), source, site).ok
    assert failed(None) == failed(cell(), pool(1538, pinned=True, shared_memory=True)) == {}
    assert dram_bytes(site) == 3000 * GIB


def test_a_cell_for_other_hardware_is_skipped(site, source):
    check = fit(cell(), NoGpus(), site)
    assert (check.ok, check.verdict) == (False, Verdict.SKIPPED)
    assert check.text == "needs 8 x gfx950, found no GPU"
    assert fit(cell(1, ["gfx942"]), source, site).error().fault.verdict is Verdict.SKIPPED


def test_a_missing_gpu_is_the_nodes_fault_unless_the_cell_needs_none(tree, source):
    site = tree.site(gpus=9)
    check = fit(cell(2), source, site)
    assert (check.ok, check.verdict) == (False, Verdict.NODE)
    assert fit(cell(0), NoGpus(), site).ok


@pytest.mark.parametrize(("value", "verdict"), [("0,1", Verdict.SKIPPED), ("first", Verdict.CONFIG)])
def test_a_narrow_or_bad_grant_is_not_the_nodes_fault(tree, source, monkeypatch, value, verdict):
    monkeypatch.setenv("ROCR_VISIBLE_DEVICES", value)
    check = fit(cell(), source, tree.site(gpus=8))
    assert (check.ok, check.verdict) == (False, verdict)


def test_a_missing_device_matters_only_to_cells_with_gpus(tree, failed):
    (tree.root / "dev/kfd").unlink()
    assert failed(cell()) == failed(None) == {"devices": Verdict.NODE}
    assert failed(cell(0)) == {}


def test_device_permissions_matter_only_without_docker(failed, monkeypatch):
    access = os.access
    monkeypatch.setattr(os, "access", lambda path, mode: path.name != "kfd" and access(path, mode))
    assert failed(cell()) == {}
    assert failed(cell(), isolated=False) == {"devices": Verdict.NODE}


def test_a_full_or_unwritable_disk_is_found(failed, free, site, tmp_path):
    site.cache.mkdir()
    free["cache"] = MIB
    (tmp_path / "file").touch()
    assert set(failed(cell(), results=tmp_path / "file/results")) == {"cache disk", "results disk"}


def test_an_offload_pool_is_held_against_dram(tree, failed):
    tree.set_dram(3000 * GIB, 1000 * GIB)
    assert failed(cell(), pool(1070)) == {}
    assert failed(cell(), pool(1080)) == {"dram": Verdict.NODE}
    assert failed(cell(), pool(4000)) == failed(cell(memory_gb=50), pool(100)) == {"dram": Verdict.CONFIG}


def test_a_shared_pool_may_take_nine_tenths_of_free_shm(failed, free):
    free["shm"] = 1000 * 10**9
    assert failed(cell(), pool(900, shared_memory=True)) == failed(cell(), pool(901)) == {}
    assert failed(cell(), pool(901, shared_memory=True)) == {"shm": Verdict.NODE}


def test_a_pinned_pool_is_held_against_the_gtt_limit(failed):
    assert failed(cell(), pool(1630)) == {}
    assert failed(cell(), pool(1630, pinned=True)) == {"gtt": Verdict.NODE}


def test_the_open_file_limit_is_raised_as_far_as_it_goes(start, failed):
    def body(say, pause):
        resource.setrlimit(resource.RLIMIT_NOFILE, (256, 1024))
        for level in (512, 1024):
            loaded = cell(perf={"p": {"input": 8, "output": 8, "concurrency": [1, level]}})
            say(failed(loaded, connections=max(case.connections for case in cases_of(loaded))))
        say(resource.getrlimit(resource.RLIMIT_NOFILE))

    run = start(body)
    assert [run.hear() for _ in range(3)] == [{}, {"open files": Verdict.NODE}, (1024, 1024)]


def sized(size_gb, count, backend="vllm", **fields):
    model = {"name": "m", "repo": "org/m", "size_gb": size_gb}
    return Cell(id="m-c", model=model, backend=backend, image="i", gpus={"count": count}, **fields)


def test_weights_that_cannot_fit_are_refused(site, source):
    check = fit(sized(1560, 2, args={"--kv-cache-dtype": "fp8"}), source, site)
    assert (check.ok, check.verdict) == (False, Verdict.CONFIG)
    assert "1,452.9 GiB by model.size_gb" in check.text
    check = fit(sized(1560, 8), source, site)
    assert (check.ok, check.note) == (True, False)


@pytest.mark.parametrize(
    "doubtful",
    [
        sized(400, 1),
        sized(1560, 1, "custom"),
        sized(1560, 1, "transformers"),
        sized(1560, 1, args={"--cpu_offload_gb": 1400}),
        sized(1560, 1, args={"-q": "bitsandbytes"}),
        sized(1560, 1, args={"--config": "flags.yaml"}),
        sized(1560, 1, args={"--load-format": "dummy"}),
        sized(1560, 1, "sglang", env={"SGLANG_INT4_WEIGHT": "1"}),
        sized(1560, 1, "atom", args={"--online_quant_config": "{}"}),
    ],
)
def test_weights_that_an_engine_might_make_fit_are_a_note(site, source, doubtful):
    check = fit(doubtful, source, site)
    assert (check.ok, check.note) == (True, True)
