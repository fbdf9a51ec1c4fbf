import pytest

from servegate.catalog.cell import Cell
from servegate.node.host import check_host
from servegate.node.preflight import candidates, detect, fit
from servegate.node.vram import check_vram
from servegate.record.verdict import Verdict

from support.data import shared_data
from support.gpu_tree import VRAM, GpuTree

UNKNOWN_MODEL = 0x7FFF


def cell(count):
    gpus = {"count": count, "arch": ["gfx950"]}
    return Cell(id="m-c", model={"name": "m", "repo": "org/m"}, backend="vllm", image="i", gpus=gpus)


def assert_refused(tree):
    site = tree.site(gpus=8)
    source = detect(site)
    checks = [
        fit(cell(8), source, site),
        fit(cell(1), source, tree.site()),
        *check_host(None, source, site, results=tree.root, allocation=None),
        *check_vram(source.gpus(), source, None),
    ]
    failed = [check for check in checks if not check.ok]
    assert [check.check for check in failed] == ["gpus", "gpus", "gpus", "vram"]
    assert all(check.verdict is Verdict.NODE and "set SPX" in check.advice for check in failed)
    assert fit(cell(0), source, site).ok


@pytest.mark.parametrize("dump", ["mi300x-cpx", "mi308x-cpx-nps4"])
def test_real_partitioned_nodes_are_refused(tmp_path, dump):
    tree = GpuTree(tmp_path, 0)
    tree.use_topology(shared_data("kfd", dump, "nodes"))
    assert_refused(tree)


@pytest.mark.parametrize(("mode", "parts"), [("DPX", 2), ("QPX", 4), ("CPX", 8)])
@pytest.mark.parametrize("drm", [True, False])
@pytest.mark.parametrize("shown", [slice(None), slice(0, 1), slice(1, 2)])
def test_partitions_are_known_however_little_is_shown(tmp_path, mode, parts, drm, shown):
    tree = GpuTree(tmp_path, 2)
    tree.show_only(*tree.partition(mode, shared_ids=False)[shown])
    if not drm:
        tree.remove_drm()
    assert_refused(tree)
    assert {gpu.vram_bytes for gpu in detect(tree.site()).gpus()} == {VRAM // parts}


@pytest.mark.parametrize("sign", ["mode", "platform device", "shared ids"])
def test_each_sign_is_enough_on_an_unknown_model(tmp_path, sign):
    tree = GpuTree(tmp_path, 1, device_id=UNKNOWN_MODEL)
    first, second = tree.partition("DPX")
    if sign == "shared ids":
        tree.remove_drm()
    else:
        tree.show_only(first if sign == "mode" else second)
    assert_refused(tree)


def test_a_cell_may_use_the_cards_that_are_still_whole(tree, site):
    tree.partition("QPX", cards=[0])
    source = detect(site)
    assert fit(cell(7), source, site).ok
    assert [gpu.index for gpu in candidates(cell(7), source, site)] == list(range(4, 11))
    check = fit(cell(8), source, site)
    assert (check.ok, check.verdict) == (False, Verdict.NODE)
    assert "4 partitions of gfx950 (MI355X) and 7 whole GPUs" in check.text
