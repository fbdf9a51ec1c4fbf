import json

import pytest
from ruamel.yaml import YAML

from servegate.backends.tiers import EXTRA
from servegate.catalog.load import load_catalog
from servegate.catalog.roles import worker_cell
from servegate.errors import InputError

from support.data import shared_data

ROUTERS = {"sglang": "sglang-router", "vllm": "vllm-router", "atom": "atomesh"}
CONFIG_FILE = "CONFIG_FILE=recipes/m/r.yaml"


def recipe(engine="sglang", prefill=(), decode=(), **fields):
    args = {} if engine == "atom" else {"tensor-parallel-size": 4}
    roles = {
        name: {"gpus": 4, **dict(own), "args": args | dict(own).get("args", {})}
        for name, own in (("prefill", prefill), ("decode", decode))
    }
    return {"engine": engine, "frontend": {"type": ROUTERS[engine]}, "roles": roles} | fields


@pytest.fixture
def run(imported, tmp_path):
    def run(recipe, framework="sglang-disagg", *, row=(), kind="fixed-seq-len", **entry):
        sizes = {"prefill": {"tp": 4, "additional-settings": [CONFIG_FILE]}, "decode": {"tp": 4}}
        space = [{"conc-list": [4, 8], **sizes, **dict(row)}]
        scenario = {"isl": 1024, "osl": 1024, "dram-utilization": 0.5, "search-space": space}
        entry |= {"image": "engine:1", "model": "org/M", "runner": "mi355x", "framework": framework}
        entry |= {"multinode": True, "disagg": True, "scenarios": {kind: [scenario]}}
        files = {
            "configs/master.yaml": {"e": entry},
            "benchmarks/multi_node/srt-slurm-recipes/m/r.yaml": recipe,
        }
        for name, data in files.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(json.dumps(data))
        return imported("inferencex", tmp_path / "configs/master.yaml")

    return run


@pytest.fixture
def samples(imported):
    return imported("inferencex", shared_data("recipes", "inferencex", "amd-master.excerpt.yaml"))


def test_each_flag_and_variable_of_the_samples_is_kept_or_named(samples):
    cells = [cell for cell in samples.cells if cell.roles]
    assert [(cell.transport, cell.gpus.count) for cell in cells] == [("mori", 8), *[("mooncake", 16)] * 5]
    for cell in cells:
        path, _, variant = cell.source.rpartition(": recipes/")[2].replace("/", "-").partition(":")
        file = shared_data("recipes", "inferencex", f"multi_node-srt-slurm-recipes-{path}")
        data = YAML(typ="safe").load(file)
        layers = [data["base"], data[variant]] if variant else [data]
        for role in ("prefill", "decode"):
            worker = worker_cell(cell, role)
            sizes = {"--tensor-parallel-size": worker.gpus.count}
            args = worker.args | sizes | {"--disaggregation-transfer-backend": cell.transport}
            for field, prefix, ours in (("args", "--", args), ("env", "", worker.env)):
                given = {k: v for layer in layers for k, v in layer["roles"][role].get(field, {}).items()}
                given.pop("extra-kv-connectors", None)
                for key, value in given.items():
                    assert ours.get(prefix + key) == value or f"  {prefix}{key} is left out" in samples.notes
    assert "@fabric" not in samples.file.read_text()


def test_the_samples_lmcache_keeps_its_size_and_its_settings_become_variables(samples, prefill_command):
    (cell,) = [cell for cell in samples.cells if cell.roles and cell.offload]
    env, config = prefill_command(cell)
    assert [each["kv_connector"] for each in config["connectors"]] == ["mooncake", "lmcache_offload"]
    assert (env["LMCACHE_MAX_LOCAL_CPU_SIZE"], env["OFFLOAD_MAX_PENDING_SAVES"]) == ("187", "8")
    assert (env["LMCACHE_RETRIEVE_LOCATIONS"], env.get("LMCACHE_LOCAL_DISK")) == ("LocalCPUBackend", None)
    assert "offload_layout of lmcache_offload is left out" in samples.notes


def test_the_shipped_sglang_pair_is_its_recipe(samples):
    ours = load_catalog().entries["qwen3_5_397b_fp8-sglang_1p1d"].cell
    (theirs,) = [cell for cell in samples.cells if cell.transport == "mori"]
    assert "the row gives decode 1 x tp 8, but its recipe starts 1 x tp 4" in samples.notes
    for field in ("image", "transport", "perf", "env", "gpus"):
        assert getattr(ours, field) == getattr(theirs, field)
    assert ours.roles.router == theirs.roles.router
    for role in ("prefill", "decode"):
        args = worker_cell(theirs, role).args
        kept = args.keys() - {"--enable-metrics", "--log-level", "--prefill-round-robin-balance"}
        assert worker_cell(ours, role).args == {flag: args[flag] for flag in kept}


def test_a_row_names_its_variant_and_roles_hold_only_what_differs(run):
    base = recipe(prefill={"args": {"a": 1, "b": True}}, decode={"args": {"a": 1, "b": 1}, "env": {"X": 1}})
    wide = {"roles": {"decode": {"nodes": 2, "workers": 2, "gpus": 8, "args": {"tensor-parallel-size": 8}}}}
    row = {"srt-recipe": "r.yaml:override_wide", "decode": {"num-worker": 2, "tp": 8}}
    result = run({"base": base, "override_a": {}, "override_wide": wide}, row=row, **{"srt-recipe-dir": "m"})
    (cell,) = result.cells
    assert (cell.id, cell.gpus.count, cell.args) == ("m-ix_sglang_mi355x_1k1k_1p2d_tp4_tp8", 20, {"--a": 1})
    assert (cell.roles.decode.args, cell.roles.decode.env) == ({"--b": 1}, {"X": "1"})
    assert "the row gives" not in result.notes


def test_vllm_keeps_its_connectors_settings_and_its_routers_image_but_no_address(run):
    extra = {"backend": "rdma", "proxy_ip": "node0", "http_port": 2584}
    config = {"kv_connector": "MoRIIOConnector", "kv_role": "x", "kv_connector_extra_config": extra}
    role = {"args": {"kv-transfer-config": json.dumps(config)}, "env": {"NCCL_IB_HCA": "rdma0"}}
    args = {"policy": "consistent_hash", "health-failure-threshold": 100}
    router = {"type": "vllm-router", "container_image": "host#vllm/router:sha256:ab", "args": args}
    result = run(recipe("vllm", role, role, frontend=router), "vllm")
    (cell,) = result.cells
    assert (cell.transport, cell.env) == ("moriio", {})
    assert cell.args == {"--kv-transfer-config": {"kv_connector_extra_config": {"backend": "rdma"}}}
    assert cell.roles.router.image == "host/vllm/router@sha256:ab"
    assert cell.roles.router.args == {"--policy": "consistent_hash"}
    assert "NCCL_IB_HCA is left out, as it describes a site's network" in result.notes
    assert "To mend" not in result.notes


@pytest.mark.parametrize(
    ("name", "settings", "transport"),
    [
        ("vllm", {}, "nixl"),
        ("vllm", {"connector": "moriio"}, "moriio"),
        ("atom", {}, "mooncake"),
        ("atom", {"mooncake_protocol": "tcp"}, "mooncake_tcp"),
    ],
)
def test_the_engines_own_block_gives_the_transport(run, name, settings, transport):
    given = recipe(name, decode={"nodes": "colocate"}) | {"engine": {"type": name, **settings}}
    (cell,) = run(given, f"{name}-disagg").cells
    assert (cell.transport, cell.gpus.count, cell.args) == (transport, 8, {})


def test_a_hicache_that_the_row_sizes_becomes_the_cells_tier(run):
    prefill = {"args": {"enable-hierarchical-cache": True, "hicache-size": "@dram.per-gpu-gb"}}
    result = run(recipe(prefill=prefill), "mori-sglang", kind="agentic-coding")
    (cell,) = result.cells
    assert (cell.offload.tier, cell.offload.dram_share, cell.agentic) == ("hicache", 0.5, True)
    assert "To mend" not in result.notes


def test_another_frontend_gives_way_to_the_engines_router_and_is_named(run):
    given = recipe(prefill={"kv_events": True}, frontend={"type": "dynamo", "args": {"router-mode": "kv"}})
    result = run(given, row={"decode": {"tp": 4, "additional-settings": ["HF_TOKEN=hunter2"]}})
    assert result.cells[0].roles.router.args == {}
    for name in ("the frontend dynamo", "kv_events", "additional-settings HF_TOKEN"):
        assert name in result.notes
    assert "hunter2" not in result.notes


def connector(config):
    return recipe("vllm", {"args": {"kv-transfer-config": config}})


def joined(store="SimpleCPUOffloadConnector", **settings):
    parts = [{"kv_connector": "NixlConnector"}, {"kv_connector": store, EXTRA: settings}]
    return {"kv_connector": "MultiConnector", EXTRA: {"connectors": parts}}


def lmcache(**settings):
    tier = {"kv_connector": "lmcache_offload"} | {f"lmcache.{key}": value for key, value in settings.items()}
    return {"args": {"extra-kv-connectors": [tier]}}


@pytest.mark.parametrize(
    ("sizes", "size"),
    [
        ({"cpu_bytes_to_use": 2**39}, 2**38),
        ({"cpu_bytes_to_use": 1, "cpu_bytes_to_use_per_rank": 137438953473}, 137438953473),
    ],
)
def test_vllms_simple_offload_becomes_the_tier_at_its_own_size(run, prefill_command, sizes, size):
    config = joined(lazy_offload=True, **sizes) | {"kv_load_failure_policy": "recompute"}
    args = {"kv-transfer-config": json.dumps(config), "tensor-parallel-size": 2, "data-parallel-size": 2}
    result = run(recipe("vllm", {"args": args}), "vllm")
    transport, tier = prefill_command(result.cells[0])[1][EXTRA]["connectors"]
    assert (transport["kv_connector"], tier[EXTRA]["cpu_bytes_to_use_per_rank"]) == ("NixlConnector", size)
    assert "lazy_offload of Simple" in result.notes
    assert "kv_load_failure_policy of MultiConnector" in result.notes
    assert "To mend" not in result.notes


@pytest.mark.parametrize(
    ("given", "framework", "message"),
    [
        (recipe(), "tilert", "framework tilert is none of"),
        (recipe(decode={"engine": "tilert"}), "sglang", "decode: it runs on tilert"),
        (recipe(decode={"nodes": 2, "gpus": None}), "sglang", "decode: a worker has 16 GPUs, and a node 8"),
        (recipe(prefill={"args": {"tp-size": 16}}), "sglang", "a worker must fit one node"),
        (recipe(services=[{"name": "umbp"}]), "sglang", "it needs `services`"),
        (recipe(decode={"args": {"x": "@dram.total-gb"}}), "sglang", "can fill in @dram.total-gb"),
        (recipe(decode={"args": {"disaggregation-transfer-backend": "mori"}}), "sglang", "a cell has one"),
        (recipe(decode={"workers": 1000}), "sglang", "workers"),
        (recipe(decode={"nodes": "many"}), "sglang", "roles.decode.nodes"),
        ({"roles": {"agg": {}}}, "sglang", "roles.prefill: is required"),
        ({"base": recipe(), "override_a": {}, "override_b": {}}, "sglang", "several variants; name one"),
        (connector({"kv_connector": "MultiConnector"}), "vllm", "joins nothing"),
        (connector(joined("MooncakeStoreConnector")), "vllm", "joins NixlConnector and MooncakeStore"),
        (connector(joined(kv_offload_backend="disk")), "vllm", "only to host memory"),
        (connector(joined()), "vllm", "prefill: its offload tier needs a size"),
        (recipe("atom", lmcache(max_local_cpu_size="@dram.per-gpu-gb")), "atom", "and has @dram"),
        (recipe("atom", lmcache(local_disk="/nvme")), "atom", "another store, LMCACHE_LOCAL_DISK"),
        (recipe("atom", lmcache(local_cpu=False)), "atom", "LMCACHE_LOCAL_CPU off"),
        (recipe("atom", decode=lmcache()), "atom", "decode has an offload tier"),
        (connector({"kv_connector": "Other"}), "vllm", "its transport Other is none of vllm's"),
        (connector("{"), "vllm", "is not a JSON object"),
    ],
)
def test_what_no_cell_can_express_is_refused_with_its_reason(run, given, framework, message):
    with pytest.raises(InputError, match=message):
        run(given, framework)


def test_a_row_of_the_shell_scripts_is_refused(run):
    with pytest.raises(InputError, match="flags are not read from shell scripts"):
        run(recipe(), row={"prefill": {"tp": 4, "additional-settings": ["PREFILL_NODES=1"]}})
