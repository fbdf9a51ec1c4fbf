"""Each rule, with a cell that breaks it and the change that mends it."""

import re

import pytest

from servegate.backends.rules import REFUSALS, rule_problems, shared_rules
from servegate.bundled import ROOT

from support.launches import broken, make_cell

RULES = shared_rules()
K3 = {"repo": "moonshotai/Kimi-K3", "hybrid": True}
AGENTS = {"agents": {"traces": "corpus"}}
CORPUS = "semianalysis_cc_traces_weka_062126"
K3_AGENTS = {
    "model": K3,
    "image": "vllm/vllm-openai-rocm:kimi-k3",
    "perf": AGENTS,
    "offload": {"tier": "none"},
    "args": {"--gpu-memory-utilization": 0.88},
}
FP8 = {"--gpu-memory-utilization": 0.88, "--kv-cache-dtype": "fp8"}
RPC = {"VLLM_EXECUTE_MODEL_TIMEOUT_SECONDS": "1200"}
OVERLAY = {"dockerfile": "patch"}
SIMPLE, LMCACHE, HICACHE = ({"tier": tier, "gb": 512} for tier in ("vllm-simple", "lmcache", "hicache"))
TRANSFER = "--kv-transfer-config"
SHORT = {"short": {"input": 4000, "output": {"min": 1, "max": 97}}}

CASES = [
    ("repeated_flag", {"args": {"--kv-cache-dtype": "auto", "--kv_cache_dtype": "fp8"}}, {"args": FP8}),
    ("repeated_flag", {"args": {"--no-enforce-eager": True, "--enforce-eager": True}}, {"args": {}}),
    (
        "string_boolean",
        {"args": {"--c": {"a": {"lazy": "false"}}}},
        {"args": {"--c": {"a": {"lazy": False}}}},
    ),
    ("string_boolean", {"args": {"--c": '{"lazy": "False"}'}}, {"args": {"--c": '{"lazy": false}'}}),
    ("string_boolean", {"args": {"--enable-x": "false"}}, {"args": {"--enable-x": True}}),
    ("string_boolean", {"args": {"--enforce-eager": "no"}}, {"args": {"--level": "no"}}),
    ("string_boolean", {"args": {"--c": {"lazy_offload": "off"}}}, {"args": {"--c": {"mode": "off"}}}),
    (
        "string_boolean",
        {"accuracy": {"a": {"task": "gsm8k", "gen_kwargs": {"template": {"enable_thinking": "no"}}}}},
        {"accuracy": {"a": {"task": "gsm8k", "gen_kwargs": {"template": {"enable_thinking": False}}}}},
    ),
    ("flag_value", {"args": {"--sizes": "1 2 4"}}, {"args": {"--sizes": [1, 2, 4]}}),
    ("flag_value", {"args": {"--c": '{"mode": 3'}}, {"args": {"--c": '{"mode": 3}'}}),
    ("flag_value", {"args": {"--n": "{c}"}}, {"args": {"--chat-template": "{{ messages }}"}}),
    ("flag_value", {"args": {"--gpu-memory-utilization": 88}}, {"args": {"--gpu-memory-utilization": 1}}),
    ("visible_devices", {"env": {"HIP_VISIBLE_DEVICES": "4,5"}}, {"gpus": 0}),
    (
        "corpus_context",
        {"args": {"--max-model-len": 262144}, "perf": {"a": {"traces": CORPUS}}},
        {"perf": {"a": {"traces": f"{CORPUS}_256k"}}},
    ),
    ("tensor_parallel", {"args": {"-dp": 2}}, {"gpus": {"count": 8, "tensor_parallel": 4}}),
    (
        "tensor_parallel",
        {"backend": "sglang", "args": {"--dp-size": 8}},
        {"args": {"--dp-size": 8, "--enable-dp-attention": True}},
    ),
    ("tensor_parallel", {"gpus": {"count": 4, "tensor_parallel": 8}}, {"gpus": 8}),
    ("context_length", {"args": {"--max-model-len": 0}}, {"args": {"--max-model-len": -1}}),
    (
        "context_length",
        {"args": {"--max-model-len": 4096}, "perf": SHORT},
        {"args": {"--max-model-len": 4097}},
    ),
    (
        "context_length",
        {"backend": "sglang", "args": {"--context-length": 256}, "accuracy": {"a": {"task": "gsm8k"}}},
        {"args": {"--context-length": 4096}},
    ),
    (
        "token_ids",
        {"backend": "atom", "perf": {"p": {"input": 8, "output": 8, "prompts": "token_ids"}}},
        {"backend": "sglang"},
    ),
    ("other_tier", {"offload": {"tier": "none"}, "args": {"--kv-offloading-size": 8}}, {"offload": None}),
    ("prefix_caching", {"offload": SIMPLE, "args": {"--no-enable-prefix-caching": True}}, {"offload": None}),
    (
        "prefix_caching",
        {"backend": "sglang", "perf": AGENTS, "args": {"--disable-radix-cache": True}},
        {"perf": {}},
    ),
    (
        "prefix_caching",
        {"backend": "atom", "offload": LMCACHE, "args": {"--no-enable_prefix_caching": True}},
        {"args": {}},
    ),
    (
        "prefix_caching",
        {"model": {"hybrid": True}, "perf": AGENTS},
        {"args": {"--enable-prefix-caching": True}},
    ),
    (
        "simple_override",
        {"offload": LMCACHE, "env": {"VLLM_USE_SIMPLE_KV_OFFLOAD": "1"}},
        {"offload": SIMPLE},
    ),
    (
        "lmcache_hybrid_manager",
        {"offload": LMCACHE, "args": {"--no-disable-hybrid-kv-cache-manager": True}},
        {"args": {}},
    ),
    (
        "lmcache_hybrid_manager",
        {"args": {TRANSFER: {"kv_connector": "LMCacheMPConnector"}}},
        {"offload": LMCACHE},
    ),
    (
        "lmcache_hybrid_manager",
        {"model": {"hybrid": True}, "offload": LMCACHE, "args": {"--disable-hybrid-kv-cache-manager": True}},
        {"args": {}},
    ),
    (
        "lmcache_chunk",
        {"offload": LMCACHE, "args": {"--block-size": 768}},
        {"env": {"LMCACHE_CHUNK_SIZE": "1536"}},
    ),
    ("lmcache_chunk", {"offload": LMCACHE, "env": {"LMCACHE_CHUNK_SIZE": "big"}}, {"env": {}}),
    (
        "lmcache_batch",
        {
            "model": {"hybrid": True},
            "offload": LMCACHE,
            "args": {"--block-size": 256, "--max-num-batched-tokens": 512},
        },
        {"args": {"--block-size": 256, "--max-num-batched-tokens": 511}},
    ),
    ("lmcache_build", {"offload": LMCACHE, "image": "vllm/vllm-openai-rocm:v0.22.0"}, {"overlay": OVERLAY}),
    (
        "monokernel_offload",
        {"backend": "sglang", "offload": HICACHE, "args": {"--enable-amd-monokernel": True}},
        {"offload": {"tier": "none"}},
    ),
    (
        "hicache_tree_core",
        {"backend": "sglang", "offload": HICACHE, "image": "lmsysorg/sglang:dev-kimi-k31-pro-mi35x"},
        {"env": {"RUSTUP_TOOLCHAIN": "stable"}},
    ),
    (
        "kimi_k3_lmcache",
        {
            "model": K3,
            "offload": LMCACHE,
            "args": {"--max-num-batched-tokens": 768},
            "env": {"LMCACHE_CHUNK_SIZE": "768"},
        },
        {"offload": SIMPLE},
    ),
    (
        "kimi_k3_mooncake",
        {
            "model": K3,
            "args": {TRANSFER: {"kv_connector": "MooncakeStoreConnector"}, "--enable-prefix-caching": True},
        },
        {"model": {"repo": "moonshotai/Kimi-K3.1-Pro"}},
    ),
    (
        "kimi_k3_memory",
        K3_AGENTS | {"args": {"--gpu-memory-utilization": 0.9}},
        {"image": "vllm/vllm-openai-rocm:kimi-k31"},
    ),
    ("kimi_k3_fp8_kernel", K3_AGENTS | {"args": FP8, "env": RPC}, {"overlay": OVERLAY}),
    ("kimi_k3_fp8_timeout", K3_AGENTS | {"args": FP8, "overlay": OVERLAY}, {"env": RPC}),
    (
        "kimi_k3_fp8_simple",
        K3_AGENTS | {"args": FP8, "env": RPC, "overlay": OVERLAY, "offload": SIMPLE},
        {"known_failure": {"verdict": "hung", "signature": "_ALLGATHER_BASE"}},
    ),
    (
        "kimi_k3_staging",
        {"backend": "atom", "model": K3, "offload": LMCACHE},
        {"env": {"OFFLOAD_GPU_STAGING_CHUNKS": "16"}},
    ),
]
BF16 = {
    "reason": "Collectives stay in BF16.",
    "env": {"QUICK_REDUCE": "NONE"},
    "if_given": {"--mamba-ssm-dtype": "float32"},
    "without": ["--quantization"],
}


def precise(**fields):
    return make_cell("sglang", model={"precision": {"bf16": BF16}}, **fields)


@pytest.mark.parametrize(("rule", "fields", "mend"), CASES, ids=[case[0] for case in CASES])
def test_a_rule_fires_with_its_reason_until_it_is_met_or_waived(rule, fields, mend):
    (violation,) = rule_problems(make_cell(**fields))
    assert violation.rule == rule
    assert next(one.reason for one in RULES if one.name == rule) in violation.message
    assert broken(make_cell(**fields | mend)) == []
    assert broken(make_cell(**fields, waive={rule: "a newer image"})) == []


def test_every_rule_that_can_be_waived_has_a_case():
    assert {case[0] for case in CASES} == {rule.name for rule in RULES if not rule.firm}


def test_the_manual_lists_every_rule():
    listed = set(re.findall(r"^\| `(\w+)`", (ROOT / "docs" / "engines.md").read_text(), re.MULTILINE))
    assert listed >= {*REFUSALS, *(rule.name for rule in RULES)}


def test_kimi_k3s_real_block_counts_whatever_the_flag_says():
    args = {"--block-size": 64, "--max-num-batched-tokens": 4096}
    cell = make_cell(model=K3, offload=LMCACHE, args=args, waive={"kimi_k3_lmcache": "a probe"})
    assert broken(cell) == ["lmcache_chunk", "lmcache_batch"]


@pytest.mark.parametrize(
    ("waive", "text"),
    [
        ({"prefix_cachin": "x"}, "did you mean 'prefix_caching'?"),
        ({"zzz": "x"}, "choose from repeated_flag"),
        ({"owned_flag": "x"}, "cannot be waived"),
        ({"prefix_caching": " "}, "give one"),
    ],
)
def test_a_bad_waiver_is_a_violation(waive, text):
    (violation,) = rule_problems(make_cell(waive=waive))
    assert violation.field == ("waive", *waive)
    assert text in violation.message


def test_accuracy_under_forced_acceptance_cannot_be_waived():
    fields = {"env": {"SGLANG_SIMULATE_ACC_LEN": "2"}, "accuracy": {"a": {"task": "gsm8k"}}}
    assert broken(make_cell("sglang", waive={"forced_accuracy": "x"}, **fields)) == [
        "forced_accuracy",
        "waive",
    ]


def test_a_precision_rule_sees_the_images_environment_under_the_cells():
    (violation,) = rule_problems(precise(), {"QUICK_REDUCE": "INT8"})
    assert violation.field == ("env", "QUICK_REDUCE")
    assert "the image sets QUICK_REDUCE to INT8" in violation.message
    assert broken(precise(), {"QUICK_REDUCE": "NONE"}) == []
    assert broken(precise(env={"QUICK_REDUCE": "NONE"}), {"QUICK_REDUCE": "INT8"}) == []
    assert broken(precise(env={"QUICK_REDUCE": "INT4"})) == ["bf16"]


def test_a_precision_rule_notices_that_its_flag_was_removed():
    model = {"precision": {"fp8": {"reason": "KV is FP8", "args": {"--kv-cache-dtype": "fp8"}}}}
    (violation,) = rule_problems(make_cell(model=model))
    assert "--kv-cache-dtype is not given; set it to fp8" in violation.message
    assert broken(make_cell(model=model, args={"--kv_cache_dtype": "fp8"})) == []


def test_a_models_rules_hold_for_a_local_copy_in_any_letter_case():
    cell = make_cell(model=K3 | {"repo": "/models/kimi-k3/"}, offload=LMCACHE)
    assert {"kimi_k3_lmcache", "lmcache_chunk"} <= set(broken(cell))


def test_a_missing_variable_breaks_a_precision_rule_once_no_image_can_supply_it():
    assert broken(precise()) == []
    assert broken(precise(), {}) == ["bf16"]
    assert broken(precise(runtime="process")) == ["bf16"]


@pytest.mark.parametrize("args", [{"--mamba_ssm_dtype": "bfloat16"}, {"--quantization": "fp8"}])
def test_a_precision_rule_holds_flags_too_and_can_be_waived(args):
    assert [violation.field for violation in rule_problems(precise(args=args))] == [("args", *args)]
    assert broken(precise(args=args, waive={"bf16": "an experiment"})) == []


@pytest.mark.parametrize(
    ("backend", "given", "tokens"),
    [
        ("vllm", "8K", 8192),
        ("vllm", "8k", 8000),
        ("vllm", "25.6k", 25600),
        ("vllm", "1M", 2**20),
        ("sglang", "8Ki", 8192),
        ("sglang", "1M", 10**6),
        ("sglang", "8K", 8192),
        ("atom", "8k", 8000),
    ],
)
def test_a_context_with_a_suffix_is_checked_too(backend, given, tokens):
    args = {"--context-length" if backend == "sglang" else "--max-model-len": given}

    def breaches(length):
        cell = make_cell(backend=backend, args=args, perf={"p": {"input": length - 1, "output": 1}})
        return [each.rule for each in rule_problems(cell)]

    assert (breaches(tokens), breaches(tokens + 1)) == ([], ["context_length"])
