"""One budget, in each tier's own unit."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from servegate.record.verdict import FaultError

from standin.flags import parse
from support.launches import after, broken, json_after, launch_of, make_cell

MI355X_NODE = 3_095_781 * 2**20
TRANSFER = "--kv-transfer-config"
TIERS = [
    ("vllm", "vllm-simple"),
    ("vllm", "vllm-native"),
    ("vllm", "lmcache"),
    ("atom", "lmcache"),
    ("sglang", "hicache"),
]


def offloading(backend, tier, gb=1499, **fields):
    return make_cell(backend, offload={"tier": tier, "gb": gb}, **fields)


@pytest.mark.parametrize(
    ("share", "gpus", "gb"),
    [
        (0.80, 8, 2399),
        (0.80, 4, 1199),
        (0.80, 2, 599),
        (0.513, 8, 1538),
        (0.51, 8, 1529),
        (0.50, 8, 1499),
        (0.20, 4, 299),
        (0.14, 4, 209),
        (0.086, 8, 257),
    ],
)
def test_a_share_gives_inferencexs_budget(share, gpus, gb):
    cell = make_cell(gpus=gpus, offload={"tier": "vllm-simple", "dram_share": share})
    assert launch_of(cell, dram_bytes=MI355X_NODE).offload.budget_gb == gb
    assert launch_of(cell).offload.budget_gb == gb


def test_a_share_of_a_smaller_node_is_smaller():
    cell = make_cell(gpus=1, offload={"tier": "vllm-simple", "dram_share": 0.5})
    assert launch_of(cell, dram_bytes=1000 * 10**9, node_gpus=4).offload.budget_gb == 125


@given(
    pair=st.sampled_from(TIERS),
    gb=st.integers(16, 3000),
    gpus=st.sampled_from([1, 2, 4, 8]),
    hybrid=st.booleans(),
)
def test_the_pools_add_up_to_the_budget_less_their_rounding(pair, gb, gpus, hybrid):
    allocation = launch_of(offloading(*pair, gb, gpus=gpus, model={"hybrid": hybrid})).offload
    assert allocation.budget_gb == gb
    assert gb - 2 * gpus < allocation.allocated_gb <= gb


@pytest.mark.parametrize(("backend", "tier"), TIERS)
def test_a_tier_breaks_no_rule_and_its_flags_parse(backend, tier):
    cell = offloading(backend, tier)
    launch = launch_of(cell)
    assert broken(cell) == []
    assert launch.offload.tier == tier
    flags = parse(backend, list(launch.argv[2 if backend == "vllm" else 3 :]))
    assert flags.keys() & {"kv_transfer_config", "kv_offloading_size", "hicache_size"}


def test_vllm_simple_gets_bytes_for_each_rank_and_a_real_boolean():
    launch = launch_of(offloading("vllm", "vllm-simple"))
    assert after(launch.argv, TRANSFER) == (
        '{"kv_connector":"SimpleCPUOffloadConnector","kv_role":"kv_both",'
        '"kv_connector_extra_config":{"cpu_bytes_to_use_per_rank":187375000000,"lazy_offload":false}}'
    )
    assert "--enable-prefix-caching" in launch.argv
    assert launch.env.items() >= {"PYTHONHASHSEED": "42", "VLLM_SERVER_DEV_MODE": "1"}.items()


@pytest.mark.parametrize(
    ("gpus", "gb", "size"),
    [({"count": 8}, 2399, "2234"), ({"count": 8, "tensor_parallel": 4}, 2399, "1117"), ({}, 0.5, "0.465")],
)
def test_vllm_native_gets_gib_for_each_engine(gpus, gb, size):
    assert (
        after(launch_of(offloading("vllm", "vllm-native", gb, gpus=gpus)).argv, "--kv-offloading-size")
        == size
    )


def test_lmcache_on_vllm_is_one_pool_in_a_sidecar_on_leased_ports():
    launch = launch_of(offloading("vllm", "lmcache", 1199, gpus=4, env={"LMCACHE_CHUNK_SIZE": "32"}))
    (sidecar,) = launch.sidecars
    flags = parse("lmcache", list(sidecar.argv[2:]))
    assert flags.items() >= {"l1_size_gb": 1116, "chunk_size": 32, "max_workers": 4, "port": 9002}.items()
    assert flags["host"] == flags["http_host"] == "127.0.0.1"
    assert sidecar.ready_url == f"http://127.0.0.1:{flags['http_port']}/healthcheck"
    assert json_after(launch.argv, TRANSFER)["kv_connector_extra_config"]["lmcache.mp.port"] == 9002
    assert sidecar.env["PYTHONHASHSEED"] == launch.env["PYTHONHASHSEED"]
    assert "--disable-hybrid-kv-cache-manager" in launch.argv
    assert launch.offload.shared_memory


def test_a_larger_pool_gives_the_sidecar_longer_to_start():
    small, large = (launch_of(offloading("vllm", "lmcache", gb)).sidecars[0] for gb in (10, 2400))
    assert large.start_timeout > 2 * small.start_timeout


def test_lmcache_on_atom_gets_gib_for_each_rank_and_no_sidecar():
    launch = launch_of(offloading("atom", "lmcache", 257))
    assert launch.env["LMCACHE_MAX_LOCAL_CPU_SIZE"] == "29"
    assert json_after(launch.argv, TRANSFER) == {"kv_connector": "lmcache_offload", "kv_role": "offload"}
    assert launch.sidecars == ()


@pytest.mark.parametrize(("hybrid", "size"), [(False, "299"), (True, "149")])
def test_hicache_gets_gb_for_each_rank_and_pool(hybrid, size):
    launch = launch_of(offloading("sglang", "hicache", 1199, gpus=4, model={"hybrid": hybrid}))
    assert after(launch.argv, "--hicache-size") == size
    assert "--enable-hierarchical-cache" in launch.argv


def test_hicache_by_ratio_says_that_the_budget_is_not_enforced():
    launch = launch_of(offloading("sglang", "hicache", args={"--hicache-ratio": 2.5}))
    assert "--hicache-size" not in launch.argv
    assert launch.offload.setting == "--hicache-ratio 2.5 (the budget is not enforced)"


def test_the_tier_none_keeps_the_prefix_cache_and_allocates_nothing():
    launch = launch_of(make_cell(offload={"tier": "none"}))
    assert launch.argv[-1] == "--enable-prefix-caching"
    assert launch.offload is None


def test_a_cell_can_tune_a_connector():
    cell = offloading(
        "vllm", "vllm-simple", 8, args={TRANSFER: {"kv_connector_extra_config": {"lazy_offload": True}}}
    )
    extra = json_after(launch_of(cell).argv, TRANSFER)["kv_connector_extra_config"]
    assert extra == {"cpu_bytes_to_use_per_rank": 10**9, "lazy_offload": True}


@pytest.mark.parametrize(
    ("backend", "tier", "fields"),
    [
        (
            "vllm",
            "vllm-simple",
            {"args": {TRANSFER: {"kv_connector_extra_config": {"cpu_bytes_to_use_per_rank": 1}}}},
        ),
        ("vllm", "vllm-simple", {"args": {TRANSFER: {"kv_connector_extra_config": {"cpu_bytes_to_use": 1}}}}),
        ("vllm", "vllm-simple", {"args": {TRANSFER: "not json"}}),
        ("vllm", "vllm-native", {"args": {"--kv_offloading_size": 1}}),
        ("vllm", "lmcache", {"args": {TRANSFER: {"kv_connector_extra_config": {"lmcache.mp.port": 5555}}}}),
        ("atom", "lmcache", {"args": {TRANSFER: {"kv_connector": "LMCacheMPConnector"}}}),
        ("atom", "lmcache", {"env": {"LMCACHE_MAX_LOCAL_CPU_SIZE": "1499"}}),
        ("sglang", "hicache", {"args": {"--hicache-size": 300}}),
        ("sglang", "hicache", {"args": {"--hicache-size": 300, "--hicache-ratio": 2}}),
    ],
)
def test_a_setting_that_contradicts_the_tier_is_refused(backend, tier, fields):
    assert broken(offloading(backend, tier, **fields)) == ["tier_setting"]


@pytest.mark.parametrize(
    ("backend", "tier"),
    [
        ("vllm", "hicache"),
        ("sglang", "lmcache"),
        ("atom", "vllm-simple"),
        ("transformers", "lmcache"),
        ("custom", "lmcache"),
    ],
)
def test_a_tier_of_another_engine_is_refused(backend, tier):
    assert broken(offloading(backend, tier)) == ["tier_backend"]


def test_a_budget_that_rounds_to_nothing_is_refused_even_when_only_the_node_shows_it():
    assert broken(offloading("sglang", "hicache", 4)) == ["tier_budget"]
    with pytest.raises(FaultError, match="pool empty"):
        launch_of(make_cell("sglang", offload={"tier": "hicache", "dram_share": 0.1}), dram_bytes=32 * 10**9)
