"""The cells that ship. `SERVEGATE_UPDATE_SNAPSHOTS=1` rewrites their snapshots."""

import os
import re
import shlex
from itertools import pairwise
from pathlib import Path

import pytest

from servegate.backends.rules import rule_problems
from servegate.catalog.load import load_catalog
from servegate.catalog.selection import named
from servegate.gates.perf.spec import Range
from servegate.registry import backend_for

from standin.flags import parse
from support.launches import launch_of

CATALOG = load_catalog()
SNAPSHOTS = Path(__file__).with_name("snapshots")
GPU_CELLS = [entry.id for entry in CATALOG.entries.values() if entry.model != "smollm2"]
SERVED = "--served-model-name moonshotai/Kimi-K3 --host 127.0.0.1"
SGLANG = f"""python3 -m sglang.launch_server --model-path /k3 {SERVED} --port 9000 --enable-metrics
    --dtype bfloat16 --tp-size 8 --trust-remote-code --attention-backend triton --mem-fraction-static 0.85
    --cuda-graph-max-bs-decode 256 --disable-radix-cache --reasoning-parser kimi_k3 --tool-call-parser kimi_k3
    --dist-timeout 9000 --watchdog-timeout 9000"""
SGLANG_ENV = """SGLANG_USE_AITER=1 SGLANG_AITER_K3_OPT=1 AITER_FLYDSL_FORCE=1 AITER_SITUV2_A8W4=1
    SGLANG_WARMUP_TIMEOUT=9000"""
RECIPES = {
    "vllm": (
        f"""vllm serve /k3 {SERVED} --port 9000 --dtype auto --tensor-parallel-size 8
        --no-enable-prefix-caching --trust-remote-code --disable-uvicorn-access-log --moe-backend auto
        --load-format auto --gpu-memory-utilization 0.88 --mm-encoder-tp-mode data --max-num-seqs 128
        --max-num-batched-tokens 4096 --reasoning-parser kimi_k3 --language-model-only""",
        """VLLM_ROCM_USE_AITER=1 SAFETENSORS_FAST_GPU=1 AITER_SITUV2_A8W4=1 AITER_BF16_FP8_MOE_BOUND=0
        VLLM_USE_BREAKABLE_CUDAGRAPH=0 VLLM_ROCM_USE_AITER_MOE_SITUV2_A8W4=1
        VLLM_ENGINE_READY_TIMEOUT_S=9000""",
        "5aa7e626ff73672f5ca7aae46754570488c23d33ca1ac90756a1d2d1a3fe099b",
        (287.28, 1744.78, 4675.92),
    ),
    "sglang": (
        SGLANG,
        SGLANG_ENV,
        "3c01f73fe23aebf4a8853de0899a70b75c2af6c0409d2331353847aac4d3f906",
        (422.75, 2263.67, 4693.86),
    ),
    "sglang_dspark": (
        f"{SGLANG} --speculative-draft-model-path RadixArk/Kimi-K3-DSpark --speculative-algorithm DSPARK",
        SGLANG_ENV,
        "3c01f73fe23aebf4a8853de0899a70b75c2af6c0409d2331353847aac4d3f906",
        (),
    ),
    "atom": (
        """python3 -m atom.entrypoints.openai_server --model /k3 --host 127.0.0.1 --server-port 9000
        --port 9001 --tensor-parallel-size 8 --kv_cache_dtype fp8 --trust-remote-code
        --max-model-len 16384 --max-num-seqs 64 --max-num-batched-tokens 10240 --gpu-memory-utilization 0.93
        --block-size 128 --no-enable_prefix_caching""",
        """ATOM_LOADER_USE_THREADPOOL=1 ATOM_LOADER_THREADPOOL_WORKERS=16 ATOM_SYNC_AFTER_LOAD=1
        ATOM_DIST_TIMEOUT_SECONDS=3600 ATOM_USE_TRITON_GEMM=1 AITER_USE_GROUPED_GEMM=0 ATOM_USE_TRITON_MOE=0
        AITER_FLYDSL_FORCE=1 AITER_FORCE_GFX1250=0 ATOM_USE_UNIFIED_ATTN=1 ATOM_FORCE_ATTN_TRITON=1""",
        "04ce312d4124e3c7f8a62a321bbd2d3f07328855f362f8e6374bdc5f51afc233",
        (346.12, 2056.96, 4691.54),
    ),
}


def cell_of(cell_id):
    entry = CATALOG.entries[cell_id]
    assert [str(problem) for problem in entry.problems] == []
    return entry.cell


def lines(argv):
    """The entry point, then a line for each flag with its values."""
    starts = [0, *(index for index, word in enumerate(argv) if word.startswith("--")), len(argv)]
    return [shlex.join(argv[start:end]) for start, end in pairwise(starts)]


def placed(cell):
    repos = [checkpoint.repo for checkpoint in backend_for(cell).checkpoints(cell)]
    return launch_of(cell, weights={repo: f"/weights/{repo}" for repo in repos})


def snapshot(launch):
    processes = {sidecar.name: sidecar for sidecar in launch.sidecars} | {"server": launch}
    return "\n".join(
        "\n".join(
            [f"# {name}", *(f"{key}={value}" for key, value in sorted(one.env.items())), *lines(one.argv), ""]
        )
        for name, one in processes.items()
    )


def test_the_catalog_has_no_problem_of_its_own():
    assert [str(problem) for problem in CATALOG.problems] == []


@pytest.mark.parametrize("cell_id", CATALOG.entries)
def test_a_cell_breaks_no_rule_and_has_a_source_for_every_threshold(cell_id):
    cell = cell_of(cell_id)
    assert rule_problems(cell) == []
    gates = [task for task in cell.accuracy.values() if task.threshold is not None]
    gates += [load for load in cell.perf.values() if load.at_least or load.at_most]
    if cell.speculation and (cell.speculation.min_rate or cell.speculation.min_length):
        gates.append(cell.speculation)
    assert [gate for gate in gates if not gate.source] == []


@pytest.mark.parametrize("cell_id", GPU_CELLS)
def test_a_cell_equals_its_snapshot(cell_id):
    path, text = SNAPSHOTS / f"{cell_id}.txt", snapshot(placed(cell_of(cell_id)))
    if os.environ.get("SERVEGATE_UPDATE_SNAPSHOTS"):
        path.write_text(text)
    assert path.exists(), "run this test with SERVEGATE_UPDATE_SNAPSHOTS=1, and read the new file"
    assert text == path.read_text()


def test_no_snapshot_outlives_its_cell():
    assert {path.stem for path in SNAPSHOTS.iterdir()} <= set(GPU_CELLS)


@pytest.mark.parametrize("cell_id", GPU_CELLS)
def test_a_gpu_cell_has_a_source_a_quick_check_and_flags_that_its_engine_takes(cell_id):
    cell = cell_of(cell_id)
    assert cell.source
    launch = placed(cell)
    assert cell.quick_check == (launch.forced_acceptance is None)  # forced answers are noise
    argv = launch.argv
    flags = parse(
        cell.backend, list(argv[3:] if argv[1] == "-m" else argv[2:]), august=cell_id != "kimi_k3-atom"
    )
    assert flags.get("served_model_name") == (None if cell.backend == "atom" else cell.model.repo)
    for sidecar in launch.sidecars:
        assert parse(sidecar.argv[0], list(sidecar.argv[2:]))["host"] == "127.0.0.1"


def test_kimi_k3_names_the_four_serving_cells():
    assert [entry.id for entry in named(CATALOG, cells=(), markexpr="kimi_k3")] == [
        f"kimi_k3-{key}" for key in RECIPES
    ]


@pytest.mark.parametrize("key", RECIPES)
def test_a_kimi_k3_cell_is_mads_recipe(key):
    cell, (argv, env, digest, totals) = cell_of(f"kimi_k3-{key}"), RECIPES[key]
    launch = launch_of(cell, weights={"moonshotai/Kimi-K3": "/k3"})
    assert sorted(lines(launch.argv)) == sorted(lines(argv.split()))
    assert launch.env == dict(pair.split("=") for pair in env.split())
    assert cell.image.endswith(f"@sha256:{digest}")
    assert cell.model.revision == "9f62e4e9fffbd0a83ddd60e1c209d828994b3569"
    assert (cell.gpus.count, cell.gpus.arch, cell.timeouts.start) == (8, ("gfx950",), 9000)
    assert [
        (task.task, task.api, task.shots, task.seed, task.max_tokens, task.stop, task.limit, task.threshold)
        for task in cell.accuracy.values()
    ] == [
        ("gsm8k", "completions", 5, 42, 256, None, None, 0.93),
        ("gsm8k_inferencex", "chat", 5, 1234, 12288, None, None, 0.90),
    ]
    lengths = cell.perf["8k1k"].input, cell.perf["8k1k"].output
    drawn = Range(min=6553, max=8192), Range(min=819, max=1024)
    assert lengths == (drawn if key == "atom" else (8192, 1024))
    floors = {concurrency: int(0.7 * total) for concurrency, total in zip((1, 8, 32), totals, strict=False)}
    assert cell.perf["8k1k"].at_least == ({"total_tok_s": floors} if floors else {})


def test_atoms_sglang_cells_keep_their_protocols_and_hidden_defaults():
    cells = [entry.cell for entry in named(CATALOG, cells=(), markexpr="atom_sglang")]
    protocols = {
        cell.model.name: (cell.gpus.count, task.api, task.shots, task.concurrency, task.threshold)
        for cell in cells
        for task in cell.accuracy.values()
    }
    assert protocols == {
        "glm5_1_fp8": (8, "completions", 5, 65, 0.93),
        "deepseek_r1_fp4": (8, "completions", 3, 65, 0.93),
        "minimax_m3_fp4": (4, "chat", 5, 32, 0.93),
        "qwen3_5_35b_fp8": (2, "completions", 3, 65, 0.76),
        "deepseek_v4_flash": (8, "completions", 5, 8, 0.94),
        "deepseek_v4_pro": (8, "completions", 5, 8, 0.94),
    }
    floors = {cell.model.name: cell.speculation.min_rate for cell in cells if cell.speculation}
    assert floors == {"deepseek_r1_fp4": 0.50, "deepseek_v4_pro": 0.55}
    assert {cell.env["AITER_QUICK_REDUCE_QUANTIZATION"] for cell in cells} == {"INT4"}
    assert {cell.expect_log for cell in cells} == {("ATOM model class for",)}


def test_kimi_k3_on_atom_outwaits_an_answer_that_is_held_back_to_its_end():
    cell = cell_of("kimi_k3-atom")
    each_of_32 = cell.perf["8k1k"].at_least["total_tok_s"][32] / 9 / 32
    assert cell.timeouts.stall > cell.accuracy["gsm8k_chat"].max_tokens / each_of_32


@pytest.mark.parametrize("cell_id", GPU_CELLS)
def test_an_image_is_named_by_digest_release_or_date_and_has_the_cells_graph_flags(cell_id):
    cell = cell_of(cell_id)
    assert re.search(r"@sha256:|:v\d+\.\d+\.\d+|_\d{4,}$", cell.image)
    release = re.search(r"v0\.5\.(\d+)", cell.image)
    if cell.args.keys() & {"--cuda-graph-bs", "--cuda-graph-max-bs"}:
        assert release
        assert int(release[1]) < 20
    if release and cell.args.keys() & {"--cuda-graph-bs-decode", "--cuda-graph-max-bs-decode"}:
        assert int(release[1]) >= 15
