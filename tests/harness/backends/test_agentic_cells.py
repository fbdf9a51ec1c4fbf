"""The shipped cells that replay agent traces, held to the recipes that they come from."""

import json
import re
from itertools import pairwise
from pathlib import Path

import pytest

from servegate.catalog.load import load_catalog
from servegate.catalog.selection import named
from servegate.config.site import Site
from servegate.diagnosis.signatures import load_signatures
from servegate.registry import backend_for
from servegate.runner.preflight import offline_faults

from support.launches import broken, launch_of

CATALOG = load_catalog()
CELLS = {entry.id: entry.cell for entry in CATALOG.entries.values()}
AGENTIC = [cell for cell in CELLS.values() if cell.agentic]
PLACED = ("--model", "--model-path", "--served-model-name", "--host", "--port", "--server-port")
FULL_CORPUS = ("semianalysis_cc_traces_weka_062126", 3600)
CAPPED_CORPUS = ("semianalysis_cc_traces_weka_with_subagents_060226_256k", 1800)

K3 = """--trust-remote-code --moe-backend auto --tensor-parallel-size 8 --load-format auto
    --gpu-memory-utilization 0.88 --mm-encoder-tp-mode data --max-num-batched-tokens 4096
    --enable-auto-tool-choice --tool-call-parser kimi_k3 --reasoning-parser kimi_k3 --enable-prefix-caching"""
K3_ENV = """VLLM_ROCM_USE_AITER=1 SAFETENSORS_FAST_GPU=1 AITER_SITUV2_A8W4=1 AITER_BF16_FP8_MOE_BOUND=0
    VLLM_ROCM_USE_AITER_MOE_SITUV2_A8W4=1 VLLM_USE_BREAKABLE_CUDAGRAPH=0 HSA_NO_SCRATCH_RECLAIM=1
    VLLM_EXECUTE_MODEL_TIMEOUT_SECONDS=1200 VLLM_ENGINE_READY_TIMEOUT_S=9000"""
K3_TIER_ENV = f"{K3_ENV} PYTHONHASHSEED=42 VLLM_SERVER_DEV_MODE=1"
SIMPLE = (
    '--kv-transfer-config {"kv_connector":"SimpleCPUOffloadConnector","kv_role":"kv_both",'
    '"kv_connector_extra_config":{"cpu_bytes_to_use_per_rank":299875000000,"lazy_offload":false}}'
)
DSPARK = (
    '--speculative-config {"model":"Inferact/Kimi-K3-DSpark","num_speculative_tokens":7,"method":"dspark",'
    '"attention_backend":"TRITON_MLA","draft_sample_method":"probabilistic",'
    '"rejection_sample_method":"synthetic","synthetic_acceptance_length":3.84}'
)
K3_ATOM = (
    """--trust-remote-code --tensor-parallel-size 8 --kv_cache_dtype fp8 --block-size 128
    --enable_prefix_caching --state-checkpoint-interval-tokens -1 --state-checkpoint-slots 16
    --max-num-seqs 16 --method dspark --draft-model Inferact/Kimi-K3-DSpark --num-speculative-tokens 2
    --spec-decode-acceptance-length 2.51
    --kv-transfer-config {"kv_connector":"lmcache_offload","kv_role":"offload"} """
    '--online_quant_config {"global_quant_config":"ptpc_fp8","exclude_layer":["lm_head","model.embed_tokens",'
    '"*self_attn.[qkv]_conv1d*","*block_sparse_moe.experts*","*block_sparse_moe.routed_expert_*",'
    '"*vision_tower*","*mm_projector*"]}'
)
ATOM_TIER_ENV = "PYTHONHASHSEED=0 LMCACHE_LOCAL_CPU=True LMCACHE_CHUNK_SIZE=256"
K3_ATOM_ENV = f"""AITER_LOG_LEVEL=WARNING AITER_SITUV2_A4W4=1 AITER_QUICK_REDUCE_QUANTIZATION=INT4
    AITER_FLYDSL_STAGE2_FP8=1 ATOM_MLA_MAX_SPLIT_PER_BATCH=256 ATOM_STATE_CHECKPOINT_DEMAND=0 OFFLOAD_STATE=1
    OFFLOAD_STATE_STAGING_GROUPS=8 OFFLOAD_STATE_MIN_LOAD_TOKENS=0 OFFLOAD_GPU_STAGING_CHUNKS=16
    {ATOM_TIER_ENV} LMCACHE_MAX_LOCAL_CPU_SIZE=128"""

K31 = """--trust-remote-code --tp-size 8 --kv-cache-dtype fp8_e4m3 --mem-fraction-static 0.85
    --chunked-prefill-size 16384 --schedule-policy lpm --prefill-decode-interval 16
    --mamba-radix-cache-strategy extra_buffer_lazy --cuda-graph-backend-prefill breakable
    --cuda-graph-bs-prefill 256 512 768 1024 1536 2048 3072 4096 --weight-loader-prefetch-checkpoints
    --model-loader-extra-config {"enable_multithread_load":true} --reasoning-parser kimi_k3
    --tool-call-parser kimi_k3 --enable-metrics --speculative-algorithm DFLASH
    --speculative-draft-model-path RadixArk/Kimi-K3.1-Dflash2-Preview
    --speculative-draft-model-revision d0d8bc2e3c6d0a195d2e00a49017e71ca8d881f1
    --speculative-draft-attention-backend triton --speculative-draft-kv-cache-dtype fp8_e4m3
    --speculative-use-block-verification --speculative-num-draft-tokens 6 --enable-linear-replayssm-spec
    --random-seed 42"""
K31_ENV = """SGLANG_TIMEOUT_KEEP_ALIVE=900 SGLANG_USE_AITER=1 SGLANG_AITER_K3_OPT=1 AITER_FLYDSL_FORCE=1
    AITER_SITUV2_A8W4=1 AITER_OPUS_STAGE2_FP8=0 ROCM_QUICK_REDUCE_QUANTIZATION=NONE
    PYTORCH_HIP_ALLOC_CONF=garbage_collection_threshold:0.95 SGLANG_OPT_MAMBA_SKIP_DECODE_LOCK=1
    SGLANG_ROCM_SPARSE_MLA_DECODE_HIP=1 HSA_USERPTR_FOR_PAGED_MEM=0 HSA_NO_SCRATCH_RECLAIM=1
    SGLANG_ROCM_DISABLE_LINEARQUANT=0 SGLANG_WARMUP_TIMEOUT=7200"""
MONO = f"""{K31} --enable-amd-monokernel --max-running-requests 4 --cuda-graph-max-bs-decode 4
    --max-mamba-cache-size 150"""
MONO_ENV = f"{K31_ENV} SGLANG_AMD_MONO_K31_WIDE=1 SGLANG_ROCM_RUNTIME_RESERVE_GB=6"
DCP = f"""{K31} --dcp-size 8 --dcp-comm-backend a2a --mamba-full-memory-ratio 0.65 --enable-hierarchical-cache
    --hicache-write-policy write_back --hicache-ratio 2.5 --max-running-requests <C>
    --cuda-graph-max-bs-decode <C>"""
DCP_ENV = f"""{K31_ENV} SGLANG_ROCM_RUNTIME_RESERVE_GB=10 SGLANG_HICACHE_MAMBA_HOST_RATIO=12
    RUSTUP_TOOLCHAIN=stable"""
SIMULATED = "SGLANG_SIMULATE_ACC_METHOD=match-expected SGLANG_SIMULATE_ACC_TOKEN_MODE=real-draft-token"

QWEN = """--ep-size 1 --trust-remote-code --tokenizer-worker-num 6 --cuda-graph-max-bs <C>
    --max-running-requests <C> --scheduler-recv-interval 30 --mem-fraction-static 0.8 --enable-metrics"""
QWEN_FP4 = f"""{QWEN} --tp-size 2 --attention-backend aiter --watchdog-timeout 1200
    --model-loader-extra-config {{"enable_multithread_load":true}}"""
QWEN_FP8 = f"{QWEN} --tp-size 4 --attention-backend triton --enable-aiter-allreduce-fusion"
QWEN_ENV = "SGLANG_WARMUP_TIMEOUT=3600"
QWEN_POINTS = (8, 16, 32, 40, 48, 56, 72)
GLM = """--tp-size 2 --trust-remote-code --cuda-graph-max-bs <C> --max-running-requests <C>
    --mem-fraction-static 0.85 --tool-call-parser glm47 --reasoning-parser glm45
    --model-loader-extra-config {"enable_multithread_load":true,"num_threads":8}
    --nsa-prefill-backend tilelang --nsa-decode-backend tilelang --watchdog-timeout 1200
    --kv-cache-dtype fp8_e4m3 --tokenizer-worker-num 4 --enable-metrics"""
GLM_ENV = """SGLANG_ROCM_FUSED_DECODE_MLA=0 ROCM_QUICK_REDUCE_QUANTIZATION=INT4 SAFETENSORS_FAST_GPU=1
    SGLANG_WARMUP_TIMEOUT=3600"""
GLM_POINTS = (4, 8, 16, 32, 40, 48)
HICACHE = """--page-size 1 --enable-hierarchical-cache --hicache-io-backend direct
    --hicache-mem-layout layer_first --hicache-write-policy write_through_selective --skip-server-warmup
    --hicache-size"""

ROCM_ENV = """VLLM_ROCM_USE_AITER=1 VLLM_ROCM_QUICK_REDUCE_QUANTIZATION=INT4 HSA_NO_SCRATCH_RECLAIM=1
    VLLM_ENGINE_READY_TIMEOUT_S=3600"""
K25 = """--tensor-parallel-size 4 --gpu-memory-utilization 0.90 --kv-cache-dtype fp8 --block-size 1
    --trust-remote-code --max-num-seqs <C> --mm-encoder-tp-mode data --max-model-len 262144
    --enable-prefix-caching"""
K25_ENV = f"{ROCM_ENV} VLLM_ROCM_USE_AITER_RMSNORM=0"
K25_POINTS = (1, 2, 4, 8, 16, 32, 40, 48, 56, 64)
M25 = """--gpu-memory-utilization 0.95 --kv-cache-dtype fp8 --block-size 32 --trust-remote-code
    --attention-backend ROCM_AITER_FA --max-num-seqs <C> --enable-prefix-caching"""
M25_FP4 = f"{M25} --tensor-parallel-size 1"
M25_FP8 = f"{M25} --tensor-parallel-size 2 --no-async-scheduling"
M25_FP8_ENV = f"{ROCM_ENV} VLLM_ROCM_SHUFFLE_KV_CACHE_LAYOUT=0"
M25_POINTS = (1, 2, 4, 8, 16, 32, 40, 48)
LMCACHE = (
    '--disable-hybrid-kv-cache-manager --kv-transfer-config {"kv_connector":"LMCacheMPConnector",'
    '"kv_role":"kv_both","kv_connector_extra_config":{"lmcache.mp.host":"tcp://127.0.0.1",'
    '"lmcache.mp.port":9002,"lmcache.mp.mq_timeout":6000.0},'
    '"kv_connector_module_path":"lmcache.integration.vllm.lmcache_mp_connector"}'
)
LMCACHE_ENV = "PYTHONHASHSEED=0 LMCACHE_BLOCKING_TIMEOUT_SECS=1200 VLLM_SERVER_DEV_MODE=1"

V4_SGLANG = """--trust-remote-code --tp-size 8 --attention-backend dsv4 --page-size 256
    --swa-full-tokens-ratio 0.10 --kv-cache-dtype fp8_e4m3 --disable-shared-experts-fusion
    --tool-call-parser deepseekv4 --reasoning-parser deepseek-v4 --chunked-prefill-size 8192
    --mem-fraction-static 0.85 --max-running-requests <2C> --cuda-graph-max-bs <2C>
    --speculative-algorithm EAGLE --speculative-num-steps 3 --speculative-eagle-topk 1
    --speculative-num-draft-tokens 4 --watchdog-timeout 3600 --enable-metrics"""
V4_SGLANG_ENV = f"""SGLANG_TIMEOUT_KEEP_ALIVE=900 SGLANG_DEFAULT_THINKING=1 SGLANG_DSV4_REASONING_EFFORT=high
    SGLANG_USE_ROCM700A=0 SGLANG_HACK_FLASHMLA_BACKEND=unified_kv_triton AITER_BF16_FP8_MOE_BOUND=0
    SGLANG_ENABLE_UNIFIED_RADIX_TREE=1 SGLANG_OPT_UNIFIED_CACHE_FREE_OUT_OF_WINDOW_SLOTS=1
    SGLANG_WARMUP_TIMEOUT=7200 {SIMULATED} SGLANG_SIMULATE_ACC_LEN=2.49"""
V4_ATOM = """--tensor-parallel-size 8 --kv-cache-dtype fp8 --enable-prefix-caching
    --max-num-batched-tokens 16384 --attn-prefill-chunk-size 16384 --state-checkpoint-interval-tokens 8192
    --level 3 --cudagraph-mode FULL --method mtp --num-speculative-tokens 3 --max-num-seqs <2C>
    --gpu-memory-utilization 0.9 --spec-decode-acceptance-length 2.49"""
V4_ATOM_ENV = """AITER_BF16_FP8_MOE_BOUND=0 AITER_LOG_LEVEL=WARNING ATOM_MOE_GU_ITLV=1 ATOM_DISABLE_MMAP=true
    ATOM_DEBUG_PREFIX_HITS=1 ATOM_PROFILER_MORE=0 ATOM_PROFILER_TIMEOUT=1200"""
V4_TRANSFER = (
    '--kv-transfer-config {"kv_connector":"lmcache_offload","kv_role":"offload","offload_layout":"hybrid",'
    '"max_pending_saves":8,"slot_sidecar_staging_slots":4}'
)

# An id without its `_c8`, then the points, the flags and the variables. <C> is a point's concurrency.
FAMILIES = {
    "kimi_k3-agentic_vllm_fp8": ((1, 4, 8, 16), f"{K3} --max-num-seqs 128 --kv-cache-dtype fp8", K3_ENV),
    "kimi_k3-agentic_vllm_simple": ((4, 8, 16, 32), f"{K3} --max-num-seqs 128 {SIMPLE}", K3_TIER_ENV),
    "kimi_k3-agentic_vllm_native": (
        (4, 8, 16, 32),
        f"{K3} --max-num-seqs 128 --kv-offloading-backend native --kv-offloading-size 2234",
        K3_TIER_ENV,
    ),
    "kimi_k3-agentic_vllm_fp8_simple": (
        (8,),
        f"{K3} --max-num-seqs 128 --kv-cache-dtype fp8 {SIMPLE}",
        K3_TIER_ENV,
    ),
    "kimi_k3-agentic_vllm_dspark": ((1,), f"{K3} --max-num-seqs 16 {DSPARK}", K3_ENV),
    "kimi_k3-agentic_atom_lmcache_c8": (
        (8,),
        f"{K3_ATOM} --max-num-batched-tokens 8192 --gpu-memory-utilization 0.88",
        f"{K3_ATOM_ENV} ATOM_ENABLE_REPLAYSSM=1",
    ),
    "kimi_k3-agentic_atom_lmcache_c10": (
        (10,),
        f"{K3_ATOM} --max-num-batched-tokens 4096 --gpu-memory-utilization 0.90",
        f"{K3_ATOM_ENV} ATOM_ENABLE_REPLAYSSM=0",
    ),
    "kimi_k3_1_pro-agentic_sglang_monokernel": (
        (1, 4),
        MONO,
        f"{MONO_ENV} {SIMULATED} SGLANG_SIMULATE_ACC_LEN=3.43",
    ),
    "kimi_k3_1_pro-agentic_sglang_hicache": (
        (8, 16, 32, 48),
        DCP,
        f"{DCP_ENV} {SIMULATED} SGLANG_SIMULATE_ACC_LEN=3.43",
    ),
    "qwen3_5_fp4-agentic_sglang": (QWEN_POINTS, QWEN_FP4, QWEN_ENV),
    "qwen3_5_fp4-agentic_sglang_hicache": (QWEN_POINTS, f"{QWEN_FP4} {HICACHE} 300", QWEN_ENV),
    "qwen3_5_fp8-agentic_sglang": (QWEN_POINTS, QWEN_FP8, QWEN_ENV),
    "qwen3_5_fp8-agentic_sglang_hicache": (QWEN_POINTS, f"{QWEN_FP8} {HICACHE} 300", QWEN_ENV),
    "glm5_1_fp4-agentic_sglang": (GLM_POINTS, GLM, GLM_ENV),
    "glm5_1_fp4-agentic_sglang_hicache": (GLM_POINTS, f"{GLM} {HICACHE} 500", GLM_ENV),
    "kimi_k2_5_fp4-agentic_vllm": (K25_POINTS, K25, K25_ENV),
    "kimi_k2_5_fp4-agentic_vllm_lmcache": (K25_POINTS, f"{K25} {LMCACHE}", f"{K25_ENV} {LMCACHE_ENV}"),
    "minimax_m2_5_fp4-agentic_vllm": (M25_POINTS, M25_FP4, ROCM_ENV),
    "minimax_m2_5_fp4-agentic_vllm_lmcache": (
        M25_POINTS,
        f"{M25_FP4} {LMCACHE}",
        f"{ROCM_ENV} {LMCACHE_ENV} LMCACHE_CHUNK_SIZE=32",
    ),
    "minimax_m2_5_fp8-agentic_vllm": (M25_POINTS, M25_FP8, M25_FP8_ENV),
    "minimax_m2_5_fp8-agentic_vllm_lmcache": (
        M25_POINTS,
        f"{M25_FP8} {LMCACHE}",
        f"{M25_FP8_ENV} {LMCACHE_ENV} LMCACHE_CHUNK_SIZE=32",
    ),
    "deepseek_v4_pro-agentic_sglang": ((1, 2, 4, 8, 16), V4_SGLANG, V4_SGLANG_ENV),
    "deepseek_v4_pro-agentic_sglang_hicache": (
        (16, 32, 48),
        f"""{V4_SGLANG} --enable-hierarchical-cache --hicache-ratio 1.5 --hicache-write-policy write_through
        --hicache-io-backend direct --hicache-mem-layout page_first_direct""",
        V4_SGLANG_ENV,
    ),
    "deepseek_v4_pro-agentic_atom": (
        (1, 2, 4, 8, 16, 32, 48),
        f"{V4_ATOM} --index-cache-dtype fp4",
        V4_ATOM_ENV,
    ),
    "deepseek_v4_pro-agentic_atom_lmcache": (
        (16, 32, 48),
        f"{V4_ATOM} --index-cache-dtype fp8 {V4_TRANSFER}",
        f"{V4_ATOM_ENV} {ATOM_TIER_ENV} LMCACHE_MAX_LOCAL_CPU_SIZE=209",
    ),
}


def members(family):
    return [cell for cell in CELLS.values() if re.fullmatch(rf"{family}(_c\d+)?", cell.id)]


def flags_of(argv):
    """Each flag with its values, but for the model's path and name and the address."""
    argv = [json.dumps(json.loads(word), sort_keys=True) if word[0] == "{" else word for word in argv]
    starts = [*(index for index, word in enumerate(argv) if word.startswith("--")), len(argv)]
    return sorted(tuple(argv[start:end]) for start, end in pairwise(starts) if argv[start] not in PLACED)


def assert_launches(cell, concurrency, flags, env):
    launch = launch_of(cell, weights={cell.model.repo: "/weights"})
    flags = flags.replace("<C>", str(concurrency)).replace("<2C>", str(2 * concurrency))
    assert flags_of(launch.argv) == flags_of(flags.split())
    assert launch.env == dict(pair.split("=") for pair in env.split())


def selected(markexpr):
    return [entry.id for entry in named(CATALOG, cells=(), markexpr=markexpr)]


def test_every_agentic_cell_is_in_one_family():
    assert sorted(cell.id for cell in AGENTIC) == sorted(c.id for family in FAMILIES for c in members(family))


@pytest.mark.parametrize("family", FAMILIES)
def test_each_point_of_a_family_is_served_as_its_recipe_says(family):
    points, flags, env = FAMILIES[family]
    served = [(cell, point) for cell in members(family) for point in cell.perf["agentx"].concurrency]
    assert tuple(point for _, point in served) == points
    for cell, point in served:
        assert_launches(cell, point, flags, env)


def test_agentic_cells_replay_their_recipes_corpus_and_wait_1500_seconds_on_a_stall():
    for cell in AGENTIC:
        uncapped = cell.model.name in ("kimi_k3", "kimi_k3_1_pro", "deepseek_v4_pro")
        loads = [(load.traces, load.duration) for load in cell.perf.values()]
        assert loads == [FULL_CORPUS if uncapped else CAPPED_CORPUS], cell.id
        assert (cell.timeouts.stall, cell.gpus.arch) == (1500, ("gfx950",)), cell.id
        assert offline_faults(cell) == [], cell.id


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


@pytest.mark.parametrize(
    ("model", "gib", "chunk", "workers"),
    [("kimi_k2_5_fp4", 1396, 256, 4), ("minimax_m2_5_fp4", 1862, 32, 1), ("minimax_m2_5_fp8", 1862, 32, 2)],
)
def test_one_lmcache_sidecar_owns_the_whole_pool(model, gib, chunk, workers):
    wanted = f"""--http-host 127.0.0.1 --http-port 9003 --l1-size-gb {gib} --l1-init-size-gb 20
        --l1-read-ttl-seconds 7200 --chunk-size {chunk} --max-workers {workers} --eviction-policy LRU
        --supported-transfer-mode lmcache_driven"""
    cell = CELLS[f"{model}-agentic_vllm_lmcache_c8"]
    (sidecar,) = launch_of(cell).sidecars
    assert flags_of(sidecar.argv) == flags_of(wanted.split())
    assert cell.overlay.dockerfile == "lmcache_rocm"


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


@pytest.mark.parametrize(
    ("key", "concurrency", "flags", "env"),
    [("monokernel", 4, MONO, MONO_ENV), ("hicache", 48, DCP, DCP_ENV)],
    ids=["monokernel", "hicache"],
)
def test_kimi_k3_1_is_graded_unforced_at_each_layouts_highest_point(key, concurrency, flags, env):
    cell = CELLS[f"kimi_k3_1_pro-sglang_{key}"]
    assert_launches(cell, concurrency, flags, env)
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
