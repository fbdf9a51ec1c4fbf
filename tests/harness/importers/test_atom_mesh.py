import json

import pytest

from servegate.catalog.roles import worker_cell
from servegate.errors import InputError

ROOT = "${ATOMESH_MODEL_ROOT}"
ATTENTION = {"extra_args": "--enable-dp-attention"}


def catalog(*rows, **model):
    entry = {"name": "m-1p1d-x", "topology": "1p1d", "isl": [8192], "osl": 1024, "concurrency": [4, 8]}
    service = {"prefill": {"port": 1, "tp": 4}, "decode": {"tp": 2, "cudagraph": "[1,2]"}}
    suites = {"nightly": [entry | row for row in rows or [{}]]}
    return {
        "defaults": {"env": {"common": {"A": "default", "ATOM_PD_RANK_MAPPING_POLICY": "${POLICY}"}}},
        "backends": {"atom": {"service": service, "env": {"decode": {"ATOM_HOST_IP": "${ROLE_IP}", "B": 1}}}},
        "models": {"M": {"model_path": f"{ROOT}/org/M/", "suites": suites, **model}},
    }


@pytest.fixture
def run(imported):
    return lambda *rows, **model: imported("atom", catalog(*rows, **model), "atom")


def test_an_entry_goes_over_its_model_its_backend_and_the_scripts_defaults(run):
    common = {"max_model_len": "", "decode_max_num_seqs": 9, "extra_args": '--c {"d":1}', "unread": 1}
    row = {
        "server": {"common_args": common},
        "prefill": {"workers": 2, "extra_args": "--block-size 64"},
        "env": {"common": {"A": "entry", "B": 2}},
    }
    result = run(row, server={"common_args": {"max_model_len": 100, "gpu_memory_utilization": 0.7}})
    (cell,) = result.cells
    assert (cell.id, cell.model.repo, cell.gpus.count) == ("m-mesh_atom_1p1d_x", "org/M", 10)
    assert (cell.transport, cell.tags) == ("mooncake", ("atom_mesh", "atom_mesh_nightly"))
    assert cell.args == {
        "--trust-remote-code": True,
        "--no-enable_prefix_caching": True,
        "--kv_cache_dtype": "fp8",
        "--gpu-memory-utilization": 0.7,
        "--c": {"d": 1},
    }
    prefill, decode, router = cell.roles.each.values()
    assert prefill.args == {"--block-size": 64, "--max-num-seqs": 256}
    assert decode.args == {"--block-size": 16, "--max-num-seqs": 9, "--cudagraph-capture-sizes": "[1,2]"}
    assert (cell.env, prefill.env, decode.env) == ({"A": "entry"}, {"B": "2"}, {"B": "1"})
    assert router.args["--policy"] == "random"
    assert (cell.accuracy, cell.perf["8k1k"].concurrency) == ({}, (4, 8))
    assert "common_args unread is left out" in result.notes
    assert "To mend" not in result.notes


def test_decode_is_sized_by_the_concurrency_where_the_script_does_that(run):
    (cell,) = run({"isl": 1024, "concurrency": "1,2", "decode": {"cudagraph": "auto"}}).cells
    assert cell.roles.decode.args == {"--max-num-seqs": 2, "--cudagraph-capture-sizes": "[1,2,3,4]"}


def test_folders_of_atoms_cluster_become_repos_or_are_named(run):
    result = run(model_path=f"{ROOT}/GLM-5.2-MXFP4", server={"common_args": {"draft_model": f"{ROOT}/D"}})
    assert (result.cells[0].model.repo, result.cells[0].args["--draft-model"]) == ("amd/GLM-5.2-MXFP4", "D")
    assert f"{ROOT}/D is a folder of ATOM's cluster" in result.notes


def test_gsm8k_runs_at_each_concurrency_and_another_task_is_named(run):
    accuracy = {"fewshot": 5, "model_type": "local-chat-completions", "max_gen_toks": 99}
    rows = [{"eval_limit": 64}, {"eval_concurrency": [65]}, {"accuracy": {"task": "swebench_lite"}}]
    result = run(*({"run_eval": True} | row for row in rows), accuracy=accuracy)
    tasks = [cell.accuracy for cell in result.cells]
    assert [{name: (task.concurrency, task.limit) for name, task in each.items()} for each in tasks] == [
        {"gsm8k_c4": (4, 64), "gsm8k_c8": (8, 64)},
        {"gsm8k": (65, None)},
        {},
    ]
    task = tasks[1]["gsm8k"]
    assert (task.api, task.shots, task.max_tokens, task.threshold) == ("chat", 5, 99, None)
    assert "swebench_lite" in result.notes


def test_the_router_knows_ranks_under_agent_traces_or_a_rank_mapping(run):
    both = {"prefill": ATTENTION, "decode": ATTENTION}
    agentic = {"benchmark": {"kind": "aiperf_agentic", "public_dataset": "corpus"}}
    mapped = {"env": {"common": {"ATOM_PD_RANK_MAPPING_POLICY": "idx2idx"}}}
    result = run(both, both | agentic, both | mapped, server={"common_args": {"enable_prefix_caching": True}})
    routers = [cell.roles.router.args for cell in result.cells]
    assert [(args["--policy"], "--dp-aware" in args) for args in routers] == [
        ("random", False),
        ("dp_sticky", True),
        ("random", True),
    ]
    assert (result.cells[1].perf["agentx"].traces, result.cells[1].perf["agentx"].duration) == (
        "corpus",
        1800,
    )
    assert "ATOM_PD_RANK_MAPPING_POLICY is taken as none" in result.notes


def transfer(**config):
    return {"env": {"prefill": {"PREFILL_KV_TRANSFER_CONFIG": json.dumps(config)}}}


def test_a_connector_keeps_its_settings_but_no_address(run):
    result = run(transfer(kv_connector="mooncake", proxy_ip="${ROLE_IP}", handshake_port=1, ib_hca_count=8))
    assert worker_cell(result.cells[0], "prefill").args["--kv-transfer-config"] == {"ib_hca_count": 8}
    assert "To mend" not in result.notes


def test_lmcache_beside_the_transport_becomes_the_tier_at_its_own_size(run, prefill_command):
    parts = [{"kv_connector": "mooncake", "proxy_ip": "${ROLE_IP}"}, {"kv_connector": "lmcache_offload"}]
    row = transfer(kv_connector="multi", connectors=parts)
    row["env"]["prefill"] |= {"LMCACHE_LOCAL_CPU": "True", "LMCACHE_MAX_LOCAL_CPU_SIZE": 256}
    result = run(row, server={"common_args": {"enable_prefix_caching": True}})
    (cell,) = result.cells
    assert (cell.offload.tier, cell.roles.prefill.env) == ("lmcache", {})
    env, config = prefill_command(cell)
    assert env["LMCACHE_MAX_LOCAL_CPU_SIZE"] == "256"
    assert [each["kv_connector"] for each in config["connectors"]] == ["mooncake", "lmcache_offload"]
    assert "To mend" not in result.notes


def test_odd_entries_are_named_and_the_rest_are_imported(run):
    rows = {
        "prefill: its KV connector multi joins nothing": transfer(kv_connector="multi"),
        "it starts one server for both roles": {"pd_worker_layout": "aggregated"},
        "decode: a worker has 16 GPUs, and a node 8": {"decode": {"tp": 16}},
        "decode.tp: ": {"decode": {"tp": "x"}},
        "concurrency: ": {"concurrency": []},
        "env: expected a map": {"env": 3},
        "cudagraph: auto gives": {"concurrency": [10**9], "decode": {"cudagraph": "auto"}},
    }
    result = run(*rows.values(), {})
    assert len(result.cells) == 1
    for number, reason in enumerate(rows, 1):
        assert f"M, nightly entry {number} (m-1p1d-x): {reason}" in result.notes


@pytest.mark.parametrize(
    ("data", "backend", "message"),
    [
        (catalog(), "sglang", "try --backend atom"),
        (catalog(backend="vllm"), "atom", "M: backend: "),
        (catalog(suites={"nightly": [3]}), "atom", "nightly entry 1: expected a map"),
        (catalog() | {"models": []}, "atom", "models: expected a map"),
    ],
)
def test_bad_input_is_named(imported, data, backend, message):
    with pytest.raises(InputError, match=message):
        imported("atom", data, backend)
