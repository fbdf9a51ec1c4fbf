"""The shipped cells that replay agent traces, held to their recipes. Their launches are in snapshots/."""

import re
from pathlib import Path

import pytest

from servegate.catalog.load import load_catalog
from servegate.config.site import Site
from servegate.diagnosis.signatures import load_signatures
from servegate.registry import backend_for
from servegate.runner.preflight import offline_faults
from servegate.runner.selection import named

from support.launches import after, broken, launch_of

CATALOG = load_catalog()
CELLS = {entry.id: entry.cell for entry in CATALOG.entries.values()}
AGENTIC = [cell for cell in CELLS.values() if cell.agentic]
FULL_CORPUS = ("semianalysis_cc_traces_weka_062126", 3600)
CAPPED_CORPUS = ("semianalysis_cc_traces_weka_with_subagents_060226_256k", 1800)

QWEN_POINTS = (8, 16, 32, 40, 48, 56, 72)
GLM_POINTS = (4, 8, 16, 32, 40, 48)
K25_POINTS = (1, 2, 4, 8, 16, 32, 40, 48, 56, 64)
M25_POINTS = (1, 2, 4, 8, 16, 32, 40, 48)
# An id without its `_c8`, and the concurrencies of its points.
FAMILIES = {
    "kimi_k3-agentic_vllm_fp8": (1, 4, 8, 16),
    "kimi_k3-agentic_vllm_simple": (4, 8, 16, 32),
    "kimi_k3-agentic_vllm_native": (4, 8, 16, 32),
    "kimi_k3-agentic_vllm_fp8_simple": (8,),
    "kimi_k3-agentic_vllm_dspark": (1,),
    "kimi_k3-agentic_atom_lmcache_c8": (8,),
    "kimi_k3-agentic_atom_lmcache_c10": (10,),
    "kimi_k3_1_pro-agentic_sglang_monokernel": (1, 4),
    "kimi_k3_1_pro-agentic_sglang_hicache": (8, 16, 32, 48),
    "qwen3_5_fp4-agentic_sglang": QWEN_POINTS,
    "qwen3_5_fp4-agentic_sglang_hicache": QWEN_POINTS,
    "qwen3_5_fp8-agentic_sglang": QWEN_POINTS,
    "qwen3_5_fp8-agentic_sglang_hicache": QWEN_POINTS,
    "glm5_1_fp4-agentic_sglang": GLM_POINTS,
    "glm5_1_fp4-agentic_sglang_hicache": GLM_POINTS,
    "kimi_k2_5_fp4-agentic_vllm": K25_POINTS,
    "kimi_k2_5_fp4-agentic_vllm_lmcache": K25_POINTS,
    "minimax_m2_5_fp4-agentic_vllm": M25_POINTS,
    "minimax_m2_5_fp4-agentic_vllm_lmcache": M25_POINTS,
    "minimax_m2_5_fp8-agentic_vllm": M25_POINTS,
    "minimax_m2_5_fp8-agentic_vllm_lmcache": M25_POINTS,
    "deepseek_v4_pro-agentic_sglang": (1, 2, 4, 8, 16),
    "deepseek_v4_pro-agentic_sglang_hicache": (16, 32, 48),
    "deepseek_v4_pro-agentic_atom": (1, 2, 4, 8, 16, 32, 48),
    "deepseek_v4_pro-agentic_atom_lmcache": (16, 32, 48),
}


def members(family):
    return [cell for cell in CELLS.values() if re.fullmatch(rf"{family}(_c\d+)?", cell.id)]


def selected(markexpr):
    return [entry.id for entry in named(CATALOG, cells=(), markexpr=markexpr)]


def test_every_agentic_cell_is_in_one_family():
    assert sorted(cell.id for cell in AGENTIC) == sorted(c.id for family in FAMILIES for c in members(family))


@pytest.mark.parametrize("family", FAMILIES)
def test_a_family_has_the_points_of_its_recipe(family):
    points = [point for cell in members(family) for point in cell.perf["agentx"].concurrency]
    assert tuple(points) == FAMILIES[family]


def test_agentic_cells_replay_their_recipes_corpus_and_wait_1500_seconds_on_a_stall():
    for cell in AGENTIC:
        uncapped = cell.model.name in ("kimi_k3", "kimi_k3_1_pro", "deepseek_v4_pro")
        loads = [(load.traces, load.duration) for load in cell.perf.values()]
        assert loads == [FULL_CORPUS if uncapped else CAPPED_CORPUS], cell.id
        assert (cell.timeouts.stall, cell.gpus.arch) == (1500, ("gfx950",)), cell.id
        assert offline_faults(cell, Site()) == [], cell.id


def test_each_tier_gets_its_recipes_budget_on_a_node_of_3_tb():
    pools = {
        family: (pool.budget_gb, round(pool.allocated_gb))
        for family in FAMILIES
        if (pool := launch_of(members(family)[0], dram_bytes=3_095_781 * 2**20).offload)
    }
    assert pools == {
        "kimi_k3-agentic_vllm_simple": (2399, 2399),
        "kimi_k3-agentic_vllm_native": (2399, 2399),
        "kimi_k3-agentic_vllm_fp8_simple": (2399, 2399),
        "kimi_k3-agentic_atom_lmcache_c8": (1100, 1100),
        "kimi_k3-agentic_atom_lmcache_c10": (1100, 1100),
        "kimi_k3_1_pro-agentic_sglang_hicache": (1538, 1538),
        "qwen3_5_fp4-agentic_sglang_hicache": (1200, 1200),
        "qwen3_5_fp8-agentic_sglang_hicache": (2400, 2400),
        "glm5_1_fp4-agentic_sglang_hicache": (1000, 1000),
        "kimi_k2_5_fp4-agentic_vllm_lmcache": (1500, 1499),
        "minimax_m2_5_fp4-agentic_vllm_lmcache": (2000, 1999),
        "minimax_m2_5_fp8-agentic_vllm_lmcache": (2000, 1999),
        "deepseek_v4_pro-agentic_sglang_hicache": (2399, 2399),
        "deepseek_v4_pro-agentic_atom_lmcache": (1800, 1795),
    }


@pytest.mark.parametrize("model", ["kimi_k2_5_fp4", "minimax_m2_5_fp4", "minimax_m2_5_fp8"])
def test_a_cell_with_an_lmcache_sidecar_builds_lmcache_into_its_image(model):
    assert CELLS[f"{model}-agentic_vllm_lmcache_c8"].overlay.dockerfile == "lmcache_rocm"


def test_only_points_with_a_published_figure_are_gated_at_70_percent_of_it():
    floors = {cell.id: load.at_least for cell in AGENTIC if (load := cell.perf["agentx"]).at_least}
    published = {1: 1482, 2: 1620, 8: 4883, 16: 9049, 48: 20308}
    assert floors == {
        f"deepseek_v4_pro-agentic_atom_c{c}": {"total_tok_s_gpu": n * 7 // 10} for c, n in published.items()
    }


def test_kimi_k3s_agentic_cells_share_the_serving_cells_checkpoint_and_vllm_image():
    serving = CELLS["kimi_k3-vllm"]
    cells = [cell for cell in AGENTIC if cell.model.name == "kimi_k3"]
    assert {backend_for(cell).checkpoints(cell)[0] for cell in cells} == {
        *backend_for(serving).checkpoints(serving)
    }
    assert {cell.image for cell in cells if cell.backend == "vllm"} == {serving.image}


@pytest.mark.parametrize("key", ["fp8", "fp8_simple"])
def test_the_patched_kernel_is_left_to_the_user_and_the_note_says_how_to_give_it(key):
    cell_id = f"kimi_k3-agentic_vllm_{key}"
    overlay = CELLS[cell_id].overlay
    assert (overlay.dockerfile, overlay.args) == ("file_patch", {"PACKAGE": "aiter", "FILE": "mla_gluon.py"})
    assert (overlay.inputs["patch"].path, overlay.inputs["patch"].sha256) == (None, None)
    sets = re.findall(r"--cell-set (\S+=[A-Z]+)", CELLS[cell_id].note)
    patch = load_catalog(sets=sets).entries[cell_id].cell.overlay.inputs["patch"]
    assert (patch.path, patch.sha256) == ("FILE", "SUM")


def test_fp8_with_the_simple_tier_is_the_one_known_failure():
    (cell,) = [cell for cell in CELLS.values() if cell.known_failure]
    assert cell.id == "kimi_k3-agentic_vllm_fp8_simple"
    verdicts = {signature.name: signature.verdict for signature in load_signatures(Site())}
    assert verdicts[cell.known_failure.signature] == cell.known_failure.verdict == "hung"
    assert broken(cell.model_copy(update={"known_failure": None})) == ["kimi_k3_fp8_simple"]


def test_the_fp8_cell_alone_also_runs_gsm8k():
    tasks = {cell.id: cell.accuracy for cell in AGENTIC if cell.accuracy}
    assert tasks == {"kimi_k3-agentic_vllm_fp8": CELLS["kimi_k3-vllm"].accuracy}


@pytest.mark.parametrize(("key", "concurrency"), [("monokernel", 4), ("hicache", 48)])
def test_kimi_k3_1_is_graded_unforced_at_each_layouts_highest_point(key, concurrency):
    cell = CELLS[f"kimi_k3_1_pro-sglang_{key}"]
    assert after(launch_of(cell).argv, "--max-running-requests") == str(concurrency)
    (task,) = cell.accuracy.values()
    assert (task.api, task.concurrency, task.threshold) == ("chat", concurrency, 0.90)
    assert (task.task, task.max_tokens, task.stop, task.limit) == ("gsm8k_inferencex", 16384, None, None)
    assert cell.model.revision == "d9e99b0792a5e93b78ea9bea62a68167e36ddd9e"
    assert backend_for(cell).checkpoints(cell)[1].revision == "d0d8bc2e3c6d0a195d2e00a49017e71ca8d881f1"


@pytest.mark.parametrize(
    ("field", "name", "value", "rule"),
    [
        ("args", "--quantization", "fp8", "bf16_linear"),
        ("env", "SGLANG_ROCM_DISABLE_LINEARQUANT", "1", "bf16_linear"),
        ("env", "AITER_SITUV2_A8W4", "0", "mxfp4_experts"),
        ("env", "AITER_OPUS_STAGE2_FP8", "1", "bf16_collectives"),
        ("env", "ROCM_QUICK_REDUCE_QUANTIZATION", "INT4", "bf16_collectives"),
        ("args", "--mamba-ssm-dtype", "bfloat16", "fp32_kda_cache"),
        ("args", "--kv-cache-dtype", "bf16", "fp8_kv"),
        ("args", "--speculative-draft-kv-cache-dtype", "bf16", "fp8_kv"),
        ("args", "--enable-eplb", True, "no_eplb"),
    ],
)
def test_kimi_k3_1_refuses_a_change_of_precision(field, name, value, rule):
    cell = CELLS["kimi_k3_1_pro-agentic_sglang_hicache_c8"]
    assert broken(cell, image_env={}) == []
    assert broken(cell.model_copy(update={field: getattr(cell, field) | {name: value}})) == [rule]


def test_a_models_name_alone_selects_no_agent_traces():
    assert selected("kimi_k3_1_pro") == ["kimi_k3_1_pro-sglang_monokernel", "kimi_k3_1_pro-sglang_hicache"]
    assert selected("deepseek_v4_pro") == ["deepseek_v4_pro-atom_sglang_mtp3"]
    assert selected("qwen3_5_fp4") == []
    assert len(selected("qwen3_5_fp4 and agentic")) == 14


def test_ids_and_tags_tell_agent_traces_and_offload():
    for cell in CELLS.values():
        assert ("-agentic_" in cell.id) == cell.agentic, cell.id
        if cell.gpus.count:
            assert ("kv_offload" in cell.tags) == (launch_of(cell).offload is not None), cell.id


def test_the_manual_lists_every_shipped_cell():
    page = (Path(__file__).parents[3] / "docs" / "cells.md").read_text()
    listed = re.findall(r"^\| `(\w+-\w+?)(?:_c\*)?` \|", page, re.MULTILINE)
    assert set(listed) == {re.sub(r"_c\d+$", "", cell_id) for cell_id in CELLS}
