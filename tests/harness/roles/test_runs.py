"""Cells with roles, run as users run them. The routers of SGLang and vLLM are the real ones."""

import json
import subprocess

import pytest
import requests

from support.project import POINT, SUMS, until
from support.roles import by_test, processes, roles

pytestmark = pytest.mark.engines

SHARED = POINT | {"input": 256, "shared_prefix": 192, "requests": 8, "warmup": 4, "concurrency": [1]}
TOOLS = {
    "sglang": {"--tool-call-parser": "qwen"},
    "vllm": {"--tool-call-parser": "hermes", "--enable-auto-tool-choice": True},
    "atom": {},
}


@pytest.mark.parametrize("backend", ["sglang", "vllm", "atom"])
def test_every_gate_passes_through_the_router_and_nothing_is_counted_twice(node, backend):
    probes = {
        "length": {"up_to": 2048},
        "concurrency": {"up_to": 4},
        "sampling": {},
        "tools": {},
        "logprobs": {},
    }
    cell = node.engine(
        backend,
        accuracy={"sums": SUMS},
        perf={"shared": SHARED},
        standin={"metrics": 1, "start_s": 1},
        args=TOOLS[backend],
        quick_check=True,
        probes=probes if backend != "atom" else None,
        roles=roles(2, decode={"workers": 2}, router={"args": {"--policy": "round_robin"}}),
    )
    node.write(pair=cell)
    run = node.run()
    cases, result = by_test(run, "pair"), node.result("pair")
    assert ({case["verdict"] for case in run.cases}, run.status) == ({"passed"}, 0)
    assert (cases["kv_transfer"]["gate"], cases["kv_transfer"].properties.get("notes")) == ("threshold", None)
    assert not [note for note in result["notes"] if "router: " in note or "SIGTERM" in note]

    (point,) = [outcome for outcome in result["outcomes"] if outcome["test"] == "shared-c1"]
    counters, perf = point["activity"]["counters"], point["perf"]
    assert (counters["prompt_tokens"], counters["output_tokens"]) == (
        perf["input_tokens"],
        perf["output_tokens"],
    )
    assert 0.6 < perf["metrics"]["hit_rate"] <= 0.76
    assert perf["metrics"]["total_tok_s_gpu"] == pytest.approx(perf["metrics"]["total_tok_s"] / 6)

    given = {name: each["gpus"] for name, each in processes(node, "pair").items()}
    assert given == {"prefill": [0, 1], "decode-1": [2, 3], "decode-2": [4, 5], "router": []}
    starts = node.starts()
    assert len({uuid for start in starts for uuid in start["gpus"]}) == 6
    assert {start["host"] for start in starts} == {"127.0.0.1"}
    logs = {path.stem for path in (node.results / node.id("pair")).glob("*.log")}
    assert logs >= {*given, "rehearsal-prefill", "rehearsal-decode-1", "rehearsal-router"}
    node.assert_clean(containers=False)


def test_a_decode_worker_that_recomputes_the_prompt_is_red_though_its_answers_are_right(project):
    def cell(backend, **standin):
        given = roles(decode={"standin": {"kv": "recompute"}})
        return project.engine(
            backend, accuracy={"sums": SUMS}, perf={}, standin=standin, roles=given, rehearse=False
        )

    project.write(sglang=cell("sglang"), vllm=cell("vllm"), atom=cell("atom"))
    run = project.run()
    for backend in ("sglang", "vllm", "atom"):
        proof, sums = run.of(backend)
        assert (proof["verdict"], proof["role"], sums["verdict"]) == ("regressed", "decode", "passed")
        assert proof["cause"].startswith("decode recomputed")

    (alone,) = project.servegate("run", *project.selection("vllm"), "-k", "sums").cases
    assert (alone["test"], alone["verdict"], alone["role"]) == ("sums", "regressed", "decode")


def test_a_bad_flag_of_any_role_is_found_before_a_worker_starts(project):
    bad = {"args": {"--no-such-flag": 1}}
    project.write(
        decode=project.engine("sglang", roles=roles(decode=bad)),
        **{name: project.engine(name, roles=roles(router=bad)) for name in ("sglang", "vllm", "atom")},
    )
    run = project.run("-k", "kv_transfer")
    assert [(case["verdict"], case["role"]) for case in run.cases] == [
        ("config", role) for role in ("decode", "router", "router", "router")
    ]
    assert all("--no-such-flag" in case["evidence"] for case in run.cases)
    assert project.starts() == []

    doctor = project.servegate("doctor", *project.selection("atom"))
    assert (doctor.status, "config   rehearsal: router: " in doctor.output) == (1, True)


def test_the_workers_load_side_by_side_and_the_first_to_fail_ends_the_start(project):
    given = roles(prefill={"standin": {"fault": "never_ready"}}, decode={"standin": {"fault": "exit_start"}})
    project.write(pair=project.engine("sglang", roles=given, rehearse=False))
    run = project.run()
    assert {(case["verdict"], case["role"]) for case in run.cases} == {("crashed", "decode")}
    assert run.cases[0]["cause"] == "the decode worker exited with code 1 while starting"
    script = subprocess.run([project.results / project.id("pair") / "repro.sh"], env=project.env, timeout=60)
    assert script.returncode == 1
    project.assert_clean(containers=False)


def test_roles_that_need_more_nodes_are_skipped_outside_an_allocation(node):
    node.write(pair=node.engine("sglang", roles=roles(8)))
    case = node.run().cases[0]
    assert (case["verdict"], "needs a Slurm allocation of 2 nodes" in case["cause"]) == ("skipped", True)


def test_a_router_hides_no_failed_request(project):
    given = roles(
        decode={
            "workers": 2,
            "standin": {"fault": "http_500", "fault_after": 30, "fault_once": project.root / "once"},
        },
        router={"args": {"--policy": "round_robin"}},
    )
    project.write(
        pair=project.engine("sglang", perf={"many": POINT | {"requests": 80}}, roles=given, rehearse=False)
    )
    assert project.run().verdicts("pair") == ["passed", "invalid"]


def test_a_host_tier_is_proved_on_prefill_and_each_worker_writes_a_profile(node):
    cell = node.engine(
        "sglang", standin={"pool": 32768}, roles=roles(2), offload={"tier": "hicache", "gb": 4}
    )
    node.write(pair=cell | {"rehearse": False})
    run = node.run("--cell-profile")
    assert {case["test"]: case["verdict"] for case in run.cases} == dict.fromkeys(
        ["kv_transfer", "offload", "short-c2"], "passed"
    )
    tiered = [name for name, each in processes(node, "pair").items() if "--hicache-size" in each["argv"]]
    traces = (node.results / node.id("pair") / "profiles" / "short-c2").rglob("*.gz")
    assert (tiered, sorted(path.parent.name for path in traces)) == (["prefill"], ["decode", "prefill"])


def test_serve_keeps_all_roles_and_both_kinds_of_repro_start_them_again(project):
    project.write(pair=project.engine("sglang", roles=roles(), rehearse=False))
    served = project.servegate("serve", f"--cell-catalog={project.catalog}", project.id("pair"))
    url, folder = served.output.split()[-1], project.results / project.id("pair")
    try:
        attached = project.run(f"--cell-url={url}", f"--cell-results={project.root / 'attached'}")
        assert (attached.status, "1 passed, 1 skipped" in attached.output) == (0, True)
    finally:
        project.servegate("clean", "--kept")
    project.assert_clean(containers=False)

    assert project.run().verdicts("pair") == ["passed", "passed"]
    assert project.servegate("repro", folder).verdicts("pair") == ["passed", "passed"]
    url, body = processes(project, "pair")["router"]["url"], {"model": "acme/tiny", "prompt": "Hi"}

    def answers():
        try:
            return requests.post(f"{url}/v1/completions", json=body, timeout=5).ok
        except requests.ConnectionError:
            return False

    with subprocess.Popen([folder / "repro.sh"], env=project.env, stdout=subprocess.DEVNULL) as script:
        try:
            until(answers, 30)
        finally:
            script.terminate()
    project.assert_clean(containers=False)


@pytest.mark.docker
def test_in_containers_each_worker_sees_only_its_gpus_and_the_router_may_have_its_own_image(node):
    cell = node.container(backend="atom", roles=roles(4, router={"image": "IMAGE"}))
    missing = node.container(backend="sglang", roles=roles(4))
    node.write(pair=json.loads(json.dumps(cell).replace("IMAGE", cell["image"])), missing=missing)
    run = node.run()
    assert run.verdicts("pair") == ["passed", "passed"]
    assert processes(node, "pair")["router"]["image_digest"].startswith("sha256:")
    script = (node.results / node.id("pair") / "repro.sh").read_text()
    assert [part.count("renderD") // 2 for part in script.split("docker run")[1:]] == [4, 4, 0]
    case = run.of("missing")[0]
    assert (case["verdict"], case["role"]) == ("config", "router")
    assert "sglang_router.launch_router is not installed" in case["cause"]
    node.assert_clean()
