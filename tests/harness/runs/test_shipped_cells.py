"""The shipped GPU cells' real commands, in containers, against the strict stand-in of each dialect."""

import shutil

import pytest

from servegate.catalog.load import load_catalog
from servegate.registry import backend_for

from support.data import shared_data
from support.gpu_tree import GIB, IDLE_AT_MOST
from support.images import standin_image
from support.project import POINT, Project
from support.standin import engine_env

CELLS = [entry.cell for entry in load_catalog().entries.values() if entry.cell.gpus.count]


@pytest.fixture
def stocked(tmp_path):
    """A simulated node with 3 TB of DRAM and an empty checkpoint for every model."""
    project = Project(tmp_path, gpus=8)
    project.tree.set_dram(3000 * GIB, 3000 * GIB)
    for cell in CELLS:
        for checkpoint in backend_for(cell).checkpoints(cell):
            project.checkpoint(checkpoint.repo, checkpoint.revision or "a" * 40)
    return project


def kimi_k3(project, *changes):
    changes = (f"image={standin_image()}", "accuracy.gsm8k=null", "probes=null", *changes)
    flags = [f"--cell-data={shared_data()}", *(f"--cell-set={change}" for change in changes)]
    return project.servegate("run", "-m", "kimi_k3", *flags)


@pytest.mark.engines
def test_the_kimi_k3_cells_pass_back_to_back_while_vram_drains_to_an_idle_level(stocked):
    def serving():
        folders = [log.parent for log in stocked.results.glob("*/server.log")]
        return any("Shutting down" not in (folder / "server.log").read_text() for folder in folders)

    chat = ["accuracy.gsm8k_chat.limit=4", "accuracy.gsm8k_chat.threshold=0"]
    with stocked.tree.slow_drain(serving) as found:
        run = kimi_k3(stocked, *chat, "perf.8k1k.concurrency=[8]", "perf.8k1k.requests=8")
    assert (run.status, [case["verdict"] for case in run.cases]) == (0, ["passed"] * 8)
    assert found[1:] == [IDLE_AT_MOST] * 3
    assert stocked.containers("kimi_k3") == []


def test_the_kimi_k3_cells_blame_a_partitioned_node(stocked):
    stocked.tree.partition("CPX")
    run = kimi_k3(stocked)
    assert (run.status, {case["verdict"] for case in run.cases}) == (1, {"node"})
    assert len({case["cell"] for case in run.cases if "SPX" in case.text}) == 4


@pytest.mark.engines
@pytest.mark.parametrize("model", sorted({cell.model.name for cell in CELLS if not cell.roles}))
def test_every_shipped_cell_starts_and_serves(stocked, model):
    ids = [cell.id for cell in CELLS if cell.model.name == model]
    changes = {
        "image": standin_image(),
        "overlay": "null",
        "accuracy": "null",
        "perf": "null",
        "perf.short": POINT,
        "env.STANDIN_METRICS": 1,
        "known_failure": "null",
        # The stand-in's start parses the same flags.
        "rehearse": "false",
    }
    if any(cell.offload for cell in CELLS if cell.id in ids):
        # The tiers' real pools would not fit this machine's /dev/shm.
        changes |= {"offload.dram_share": "null", "offload.gb": 16}
    flags = [f"--cell-set={key}={value}" for key, value in changes.items()]
    run = stocked.servegate("run", *(f"--cell={each}" for each in ids), *flags, "-k", "short", timeout=1200)
    assert {case["cell"]: case["verdict"] for case in run.cases} == dict.fromkeys(ids, "passed")


@pytest.mark.engines
def test_the_shipped_cells_with_roles_start_and_move_kv(stocked):
    """As processes, since the stand-in's image does not have SGLang's router."""
    changes = [f"--cell-set=env.{name}={value}" for name, value in engine_env(metrics=1).items()]
    run = stocked.servegate(
        "run", "-m", "prefill_decode", "-k", "kv_transfer", "--cell-runtime=process", *changes
    )
    assert [(case["verdict"], case["gate"]) for case in run.cases] == [("passed", "threshold")] * 2
    assert {case["cell"] for case in run.cases} == {cell.id for cell in CELLS if cell.roles}


@pytest.mark.parametrize(
    ("backend", "tier"), [("vllm", "lmcache"), ("sglang", "hicache"), ("atom", "lmcache")]
)
@pytest.mark.engines
def test_an_offload_tier_is_proved_and_a_disconnected_one_fails(stocked, backend, tier):
    def cell(**standin):
        offload = {"tier": tier, "gb": 4}
        settings = {"metrics": 1, "pool": 32768, **standin}
        return stocked.container(
            backend=backend, gpus={"count": 2}, offload=offload, perf={}, standin=settings
        )

    stocked.write(on=cell(), off=cell(tier="off"))
    run = stocked.run()
    assert (run.verdicts("on"), run.verdicts("off")) == (["passed"], ["regressed"])
    assert stocked.result("on")["used"]["offload"]["tier"] == tier
    stocked.assert_clean()


@pytest.mark.engines
def test_a_tier_that_the_push_overflows_is_invalid_and_a_large_disconnected_one_regressed(stocked):
    def cell(backend, kind, gb, **standin):
        return {
            "backend": backend,
            "runtime": "process",
            "gpus": {"count": 2},
            "offload": {"tier": kind, "gb": gb},
            "env": engine_env(metrics=1, pool=32768, **standin),
        }

    stocked.write(
        small=cell("sglang", "hicache", 4, host_pool=20000),
        off=cell("vllm", "vllm-simple", 4, tier="off"),
    )
    run = stocked.run()
    assert (run.verdicts("small"), run.verdicts("off")) == (["invalid"], ["regressed"])
    assert "sure to hold only 20000" in run.of("small")[0].text
    assert "Enlarge the tier" in run.of("small")[0].text
    stocked.assert_clean(containers=False)


def test_inferencexs_gsm8k_runs_on_the_cached_data_with_no_hub(stocked):
    shutil.copytree(shared_data("gsm8k"), stocked.root / "cache" / "data" / "gsm8k")
    task = {"task": "gsm8k_inferencex", "api": "chat", "max_tokens": 12288, "limit": 8, "threshold": 1}
    standin = {"answers": shared_data("gsm8k", "test.jsonl"), "reasoning": 1}
    stocked.write(chat=stocked.process(accuracy={"gsm8k_chat": task}, perf={}, standin=standin))
    assert stocked.run().verdicts("chat") == ["passed"]
    (outcome,) = stocked.result("chat")["outcomes"]
    assert outcome["accuracy"]["scores"] == {"strict-match": 1, "flexible-extract": 1}
    assert outcome["accuracy"]["total"] == 1319
