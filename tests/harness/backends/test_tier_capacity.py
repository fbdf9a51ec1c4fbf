import pytest

from servegate.backends.base import KvMemory
from servegate.catalog.load import load_catalog
from servegate.registry import backend_for

from support.launches import launch_of, make_cell

POOL = 1_000_000
GIB_IN_GB = 2**30 / 1e9
VLLM = "(Worker_TP0) INFO [gpu_worker.py:431] Available KV cache memory: 50.00 GiB"
ATOM = "[atom] Memory budget: total_gpu=287.98GB, available_for_kv={}GB, block_bytes=6856704"
GAUGE = (
    'sglang:hicache_host_total_tokens{{tp_rank="0"}} {}\nsglang:hicache_host_total_tokens{{tp_rank="1"}} 0\n'
)


def pools(cell, *, log="", metrics=None, **changes):
    known = {"host": launch_of(cell).offload, "pool": POOL, "vram_bytes": 8 * 200 * 2**30}
    return backend_for(cell).tier_tokens(cell, KvMemory(**known | changes, log=log, metrics=metrics)) / POOL


def with_100_gib_a_rank(backend, tier, **fields):
    return make_cell(backend, offload={"tier": tier, "gb": 800.01 * GIB_IN_GB}, **fields)


@pytest.mark.parametrize(
    ("backend", "tier", "log", "expected"),
    [
        ("vllm", "vllm-simple", VLLM, 2),
        ("vllm", "vllm-native", VLLM, 2),
        ("vllm", "lmcache", VLLM, 1.28),
        ("atom", "lmcache", f"{ATOM.format(40.00)}\n{ATOM.format(50.00)}", 2),
        ("vllm", "vllm-simple", "", 0.5),
        ("atom", "lmcache", ATOM.format(-3.5), 0.5),
        ("sglang", "hicache", "", 0.5),
    ],
)
def test_a_tier_is_measured_against_the_logged_pool_or_else_all_the_vram(backend, tier, log, expected):
    assert pools(with_100_gib_a_rank(backend, tier), log=log) == pytest.approx(expected, rel=0.01)


def test_hicache_goes_by_its_gauge_then_its_ratio_and_never_by_an_unenforced_budget():
    cell = with_100_gib_a_rank("sglang", "hicache", args={"--hicache-ratio": 0.25})
    assert pools(cell, metrics=GAUGE.format(3 * POOL), host=None) == 3
    assert pools(cell, metrics=GAUGE.format(0)) == 0.25


def test_half_of_a_hybrid_models_hicache_holds_no_kv():
    cell = with_100_gib_a_rank("sglang", "hicache", model={"hybrid": True})
    assert pools(cell) == pytest.approx(0.25, rel=0.02)


@pytest.mark.parametrize("missing", [{"host": None}, {"pool": None}, {"vram_bytes": 0}])
def test_a_size_that_cannot_be_known_is_zero(missing):
    assert pools(with_100_gib_a_rank("atom", "lmcache"), **missing) == 0


@pytest.mark.parametrize(
    ("cell_id", "gpu_pool_gib"),
    [("kimi_k3-agentic_atom_lmcache_c10", 56), ("deepseek_v4_pro-agentic_atom_lmcache_c16", 165)],
)
def test_the_shipped_tiers_on_atom_outlast_the_proofs_push(cell_id, gpu_pool_gib):
    assert pools(load_catalog().entries[cell_id].cell, log=ATOM.format(gpu_pool_gib)) > 1.25
