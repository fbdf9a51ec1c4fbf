"""Cells with roles as they are written, checked and planned."""

import json

import pytest

from servegate.catalog.dump import definition, from_definition, to_yaml
from servegate.catalog.load import load_catalog
from servegate.cli import main

from support.launches import after, json_after

HEAD = "model: {name: m, repo: org/model}\ncells:\n"
PAIR = """  pair:
    backend: sglang
    image: engine:1
    args: {--trust-remote-code: true, --page-size: 16}
    env: {A: 1, B: 2}
    roles:
      prefill: {gpus: 4, args: {--page_size: 32}, env: {B: null}}
      decode: {args: --tp 2 --port 30001 --base-gpu-id 4 --disaggregation-mode decode, workers: 2}
      router: {args: {--policy: round_robin}}
    perf: {short: {input: 8, output: 8}}
"""


@pytest.fixture
def cli(project, monkeypatch, capsys):
    monkeypatch.setenv("SERVEGATE_SITE", project.env["SERVEGATE_SITE"])
    monkeypatch.chdir(project.root)

    def call(command, *flags, more=""):
        project.catalog.write_text(HEAD + PAIR + (more and f"  more: {{extends: pair, {more}}}\n"))
        cell = "m-more" if more else "m-pair"
        status = main([command, f"--cell-catalog={project.catalog}", f"--cell={cell}", *flags])
        return status, "".join(capsys.readouterr())

    return call


def planned(cli, *flags, more=""):
    status, output = cli("plan", "--format=json", *flags, more=more)
    assert status == 0, output
    return {each["name"]: each for each in json.loads(output)[0]["processes"]}


def test_a_role_takes_the_cells_flags_and_variables_unless_it_replaces_or_removes_them(cli):
    given = planned(
        cli, "--cell-set=roles.decode.args.--trust-remote-code=null", "--cell-set=roles.decode.env.C=3"
    )
    prefill, decode, router = given["prefill"], given["decode-2"], given["router"]
    assert (after(prefill["argv"], "--page_size"), after(decode["argv"], "--page-size")) == ("32", "16")
    assert ["--trust-remote-code" in each["argv"] for each in given.values()] == [True, False, False, False]
    assert [sorted(each["env"].keys() & set("ABC")) for each in (prefill, decode, router)] == [
        ["A"],
        ["A", "B", "C"],
        ["A", "B"],
    ]
    assert [each["gpus"] for each in given.values()] == [4, 2, 2, 0]


def test_the_router_is_told_each_workers_address_and_hides_no_failure(cli):
    *workers, router = (each["argv"] for each in planned(cli).values())
    urls = [f"http://127.0.0.1:{after(argv, '--port')}" for argv in workers]
    bootstrap = after(workers[0], "--disaggregation-bootstrap-port")
    assert f"--prefill {urls[0]} {bootstrap} --decode {urls[1]} --decode {urls[2]}" in " ".join(router)
    assert {"--disable-retries", "--disable-circuit-breaker", "--disable-health-check"} <= set(router)
    assert (after(router, "--host"), after(router, "--prometheus-host"), len(set(urls))) == (
        "127.0.0.1",
        "127.0.0.1",
        3,
    )


OTHER = "roles: {decode: {args: {--disaggregation-mode: null}}}"


def test_vllms_moriio_workers_report_to_a_router_that_starts_first(cli):
    more = f"backend: vllm, args: {{--kv-transfer-config: {{kv_connector: MoRIIOConnector}}}}, {OTHER}"
    given = planned(cli, more=more)
    configs = [json_after(given[name]["argv"], "--kv-transfer-config") for name in ("prefill", "decode-1")]
    assert [config["kv_role"] for config in configs] == ["kv_producer", "kv_consumer"]
    extra = configs[0]["kv_connector_extra_config"]
    assert after(
        given["router"]["argv"], "--vllm-discovery-address"
    ) == "{proxy_ip}:{proxy_ping_port}".format(**extra)
    assert extra["notify_port"] - extra["handshake_port"] == 4
    assert "--prefill" not in given["router"]["argv"]
    script = cli("plan", "--format=commands", more=more)[1]
    assert script.index("# router") < script.index("# prefill")


def test_atoms_workers_get_ports_of_their_own_and_only_prefill_gets_the_tier(cli):
    more = (
        f"backend: atom, offload: {{tier: lmcache, gb: 100}}, args: {{--enable-dp-attention: true}}, {OTHER}"
    )
    *workers, _ = planned(cli, more=more).values()
    joined, *decode = (json_after(each["argv"], "--kv-transfer-config") for each in workers)
    assert [each["kv_connector"] for each in (*joined["connectors"], *decode)] == [
        "mooncake",
        "lmcache_offload",
        "mooncake",
        "mooncake",
    ]
    ports = [config["handshake_port"] for config in (joined["connectors"][0], *decode)]
    assert len({*ports, *(int(each["env"]["ATOM_DP_MASTER_PORT"]) for each in workers)}) == 6


def test_workers_are_packed_onto_nodes_and_a_job_asks_for_those(cli):
    wide = ["--cell-set=roles.prefill.workers=3", "--cell-set=roles.decode.workers=3"]
    given = planned(cli, *wide)
    assert [each["node"] for each in given.values()] == [f"NODE{n}" for n in (1, 1, 2, 2, 2, 3, 1)]
    assert (
        after(given["decode-3"]["argv"], "--host")
        == given["decode-3"]["env"]["SGLANG_HOST_IP"]
        == "NODE3_ADDRESS"
    )
    assert "18 x GPU" in cli("plan", *wide)[1]
    (row,) = json.loads(cli("plan", "--format=github", *wide)[1])["include"]
    assert (row["nodes"], row["gpus"]) == (3, 8)
    assert "node.interface: is needed for a cell that spans 3 nodes" in cli("doctor", *wide)[1]


@pytest.mark.parametrize(
    ("more", "message"),
    [
        ("roles: {decode: null}", "roles.decode: is required"),
        ("roles: {prefill: 4}", "roles.prefill: expected a map of key: value, as in {gpus: 4, workers: 1}"),
        ("roles: {prefil: {}}", "did you mean 'prefill'?"),
        ("roles: {prefill: {workers: 0}}", "roles.prefill.workers: must be greater than or equal to 1"),
        ("roles: {prefill: {gpus: null}}", "roles.prefill.gpus: is required"),
        (
            "roles: {prefill: {gpus: 16}}",
            "roles.prefill.gpus: 16 GPUs are more than a node's 8; a worker must fit",
        ),
        ("roles: {prefill: {gpus: 99999999999999999999}}", "a worker must fit one node"),
        (
            "roles: {prefill: {args: {--nnodes: 2}}}",
            "roles.prefill.args.--nnodes: a worker must fit one node",
        ),
        (
            "roles: {prefill: {args: {--disaggregation-mode: decode}}}",
            "servegate sets --disaggregation-mode",
        ),
        ("roles: {router: {args: {--port: 1}}}", "roles.router.args.--port: servegate sets --port"),
        (
            "roles: {router: {env: {HF_TOKEN: hf_abcdefghijklmnop}}}",
            "roles.router.env.HF_TOKEN: looks like a secret",
        ),
        ("env: {SGLANG_HOST_IP: 10.0.0.1}", "env.SGLANG_HOST_IP: SGLANG_HOST_IP follows from `roles`"),
        (
            "roles: {prefill: {args: {--disaggregation-transfer-backend: mori}}}",
            "flags name mooncake and mori",
        ),
        ("roles: {decode: {args: {--base-gpu-id: 4}}}", "each worker sees only its own GPUs"),
        ("gpus: 4", "gpus.count: is 4, but the roles' workers take 8"),
        ("transport: fake", "transport: sglang has no transport 'fake'"),
        ("transport: mori, roles: null", "transport: is only for a cell with roles"),
        ("backend: transformers, roles: {decode: {gpus: 2}}", "roles: transformers has no router"),
        ("perf: {short: {prompts: token_ids}}", "perf.short.prompts: a router takes only text"),
        ("offload: {tier: lmcache, gb: 4}", "with roles, sglang has only these tiers: none, hicache"),
    ],
)
def test_a_mistake_is_named_with_its_field(cli, more, message):
    status, output = cli("check", more=more)
    assert (status, message in output) == (1, True), output


def test_a_stored_cell_is_written_out_as_it_was(project):
    project.catalog.write_text(HEAD + PAIR)
    cell = load_catalog([project.catalog], bundled=False).entries["m-pair"].cell
    project.catalog.write_text(to_yaml([from_definition(definition(cell))]))
    assert definition(load_catalog([project.catalog], bundled=False).entries["m-pair"].cell) == definition(
        cell
    )
