"""Counters and effective settings, from a real vLLM's capture and from each dialect's stand-in."""

import json

import pytest
import requests

from servegate import registry
from servegate.record.activity import Counters
from servegate.serving.watchdog import advanced

from support.data import shared_data
from support.launches import make_cell
from support.standin import serve

SPECULATIVE = {
    "vllm": {"--speculative-config": '{"method": "mtp", "num_speculative_tokens": 3}'},
    "sglang": {
        "--speculative-algorithm": "EAGLE",
        "--speculative-num-steps": "3",
        "--speculative-num-draft-tokens": "4",
    },
    "atom": {"--method": "mtp", "--num-speculative-tokens": "3"},
}


def counters(backend, routes, **fields):
    return registry.backend(backend).counters(make_cell(backend, **fields), routes.get)


def fetcher(server):
    def fetch(route):
        reply = requests.get(server.url + route, timeout=30)
        return reply.text if reply.status_code == 200 else None

    return fetch


@pytest.fixture
def capture():
    folder = shared_data("vllm-capture")
    return {
        "/metrics": (folder / "metrics.txt").read_text(),
        "/v1/models": (folder / "models.json").read_text(),
    }


@pytest.mark.parametrize("backend", ["vllm", "custom"])
def test_a_real_vllm_page_gives_its_counters_and_no_speculation(capture, backend):
    zeros = dict.fromkeys(("running", "waiting", "kv_use", "prefix_hits", "offload_hits", "preemptions"), 0)
    expected = Counters(prompt_tokens=16673, output_tokens=574, prefix_queries=16673, **zeros)
    assert counters(backend, capture) == expected


def test_a_real_vllm_gives_its_effective_settings(capture):
    log = shared_data("vllm-capture", "worker-killed.log").read_text()
    expected = {
        "memory_fraction": 0.92,
        "context_length": 4096,
        "block_size": 128,
        "prefix_caching": True,
        "kv_dtype": "auto",
        "kv_pool_tokens": 46592,
    }
    assert registry.backend("vllm").effective(capture.get, log) == expected
    assert registry.backend("vllm").effective({}.get, log) == {"kv_pool_tokens": 46592}


def test_counters_are_summed_over_engines_with_or_without_their_suffix():
    page = """
vllm:generation_tokens{engine="0"} 5
vllm:generation_tokens{engine="1"} 6
vllm:generation_tokens_created{engine="0"} 1.7e9
vllm:prompt_tokens_total{engine="0"} 7
vllm:gpu_cache_usage_perc{engine="0"} 0.25
vllm:gpu_cache_usage_perc{engine="1"} 0.75
vllm:num_requests_running NaN
"""
    assert counters("vllm", {"/metrics": page}) == Counters(output_tokens=11, prompt_tokens=7, kv_use=0.5)


def test_sglangs_tensor_parallel_ranks_are_counted_once():
    page = "".join(
        f'sglang:num_running_reqs{{dp_rank="{dp}",tp_rank="{2 * dp + tp}"}} {3 + dp}\n'
        for dp in range(2)
        for tp in range(2)
    )
    assert counters("sglang", {"/metrics": page}).running == 7


def test_sglangs_host_hits_are_known_only_where_it_names_the_source():
    by_source = """
sglang:cached_tokens_total{cache_source="device"} 10
sglang:cached_tokens_total{cache_source="host"} 4
sglang:cached_tokens_total{cache_source="storage_file"} 1
"""
    assert counters("sglang", {"/metrics": by_source}) == Counters(prefix_hits=10, offload_hits=5)
    assert counters("sglang", {"/metrics": "sglang:cached_tokens_total 10"}) == Counters(prefix_hits=10)


def real_sglang(page, **fields):
    return counters("sglang", {"/metrics": shared_data("sglang-capture", page).read_text()}, **fields)


def test_a_real_sglang_that_has_had_no_hit_reports_none_rather_than_nothing():
    fresh = real_sglang("metrics-fresh.txt")
    assert (fresh.hit_rate, fresh.offload_hits, fresh.preemptions) == (0, 0, 0)
    assert real_sglang("metrics-fresh.txt", args={"--disable-radix-cache": True}).hit_rate is None


@pytest.mark.parametrize(
    ("page", "computed", "kv_use"),
    [("metrics.txt", 2956 + 356, 0.0064697265625), ("metrics-0.5.12.post1.txt", 2716 + 317, 0.02587890625)],
)
def test_a_real_sglang_gives_its_work_step_by_step_and_its_kv_use_unrounded(page, computed, kv_use):
    found = real_sglang(page)
    assert (found.computed_tokens, found.kv_use) == (computed, kv_use)
    assert advanced(found, found.model_copy(update={"computed_tokens": computed + 1}))


@pytest.mark.parametrize(("page", "running"), [("metrics.txt", 5), ("metrics-0.5.12.post1.txt", 1)])
def test_sglangs_load_is_asked_for_only_where_that_does_not_reach_its_scheduler(page, running):
    ranks = [{"num_running_reqs": count, "num_waiting_reqs": 0, "token_usage": 0.5} for count in (2, 3)]
    routes = {
        "/metrics": shared_data("sglang-capture", page).read_text(),
        "/v1/loads?include=core": json.dumps({"loads": ranks}),
    }
    assert counters("sglang", routes).running == running


def test_a_prefills_token_is_no_accepted_draft_on_sglang():
    """Ten requests of 1 + 2 x 4 tokens: every draft was accepted."""
    page = (
        "sglang:generation_tokens_total 90\nsglang:spec_verify_calls_total 20\nsglang:num_requests_total 10"
    )
    found = counters("sglang", {"/metrics": page}, args=SPECULATIVE["sglang"])
    assert (found.acceptance_rate, found.acceptance_length) == (1, 4)


def test_sglangs_settings_hold_no_key_and_the_limit_that_its_scheduler_chose():
    info = {"api_key": "sk-1", "admin_api_key": "sk-2", "page_size": 64, "max_running_requests": 64}
    log = "[TP0] max_total_num_tokens=900, max_running_requests=62, context_len=4096\n" * 2
    assert registry.backend("sglang").effective({"/get_server_info": json.dumps(info)}.get, log) == {
        "block_size": 64,
        "max_running": 62,
        "context_length": 4096,
        "kv_pool_tokens": 900,
    }


def test_atoms_host_hits_are_not_counted_as_gpu_hits_too():
    page = "atom:prefix_cache_cached_tokens_total 14\natom:lmcache_loaded_tokens_total 4\n"
    assert counters("atom", {"/metrics": page}) == Counters(prefix_hits=10, offload_hits=4)


def test_atoms_counters_are_awaited_through_both_of_its_five_second_timers():
    assert registry.backend("atom").dialect.counter_lag > 5 + 5


def test_atom_without_a_snapshot_has_no_counters():
    page = "atom:metrics_snapshot_available 0\natom:requests_running 0\n"
    assert counters("atom", {"/metrics": page}) == Counters()


def test_atom_counts_steps_from_its_distribution():
    stats = {
        "enabled": True,
        "total_draft_tokens": 25,
        "total_accepted_tokens": 16,
        "distribution": {"1": 4, "2": 6},
    }
    found = counters("atom", {"/debug/mtp_stats": json.dumps(stats)}, args=SPECULATIVE["atom"])
    assert found == Counters(spec_steps=10, spec_drafted=25, spec_accepted=16)


@pytest.mark.parametrize(("backend", "metrics"), [("vllm", 1), ("sglang", 1), ("atom", 1), ("atom", 0)])
def test_acceptance_is_read_from_each_dialect(backend, metrics):
    cell = make_cell(backend, args=SPECULATIVE[backend])
    argv = [word for pair in cell.args.items() for word in pair]
    with serve(backend, argv=argv, accept=2.5, metrics=metrics) as server:
        before = registry.backend(backend).counters(cell, fetcher(server))
        # The prefill gives one token, and 40 steps the rest.
        body = {"model": server.model, "prompt": "go", "max_tokens": 101, "ignore_eos": True}
        requests.post(f"{server.url}/v1/completions", json=body, timeout=30).raise_for_status()
        growth = registry.backend(backend).counters(cell, fetcher(server)).since(before)
    assert growth.acceptance_length == pytest.approx(2.5)
    assert growth.acceptance_rate == pytest.approx(0.5)
    assert growth.output_tokens == (101 if metrics else None)


@pytest.mark.parametrize(
    ("backend", "flag"), [("vllm", "--block-size"), ("sglang", "--page-size"), ("atom", "--block-size")]
)
def test_a_block_size_that_the_engine_changed_shows(backend, flag):
    with serve(backend, argv=[flag, 64], block_size=1536, pool=15360, context=8192) as server:
        effective = registry.backend(backend).effective(fetcher(server), server.log.read_text())
    assert registry.backend(backend).requested(make_cell(backend, args={flag: 64})).block_size == 64
    assert effective.items() >= {"block_size": 1536, "kv_pool_tokens": 15360, "context_length": 8192}.items()
