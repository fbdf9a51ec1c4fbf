"""Rules from the bring-up of Kimi-K3 and K3.1 (InferenceX PRs 2403 and 4808)."""

from functools import partial

from servegate.backends.flags import number
from servegate.backends.rules.rule import RuleContext, RuleSet, is_model
from servegate.catalog.spec import Problems

KIMI_K3 = ("Kimi-K3",)
KIMI_K3_IMAGES = (
    "vllm/vllm-openai-rocm:kimi-k3",
    "vllm/vllm-openai-rocm:kimi-k3@*",
    "*@sha256:5aa7e626ff73672f5ca7aae46754570488c23d33ca1ac90756a1d2d1a3fe099b",
)

_SAFE_FRACTION = 0.88
_RPC_SECONDS = 1200

RULES = RuleSet()
_on_image = partial(RULES.rule, backends=("vllm",), models=KIMI_K3, images=KIMI_K3_IMAGES)


def block_size(context: RuleContext) -> int | None:
    """The block that the engine will use, where that is known. For Kimi-K3, vLLM ignores the flag."""
    if context.cell.backend == "vllm" and is_model(context.cell, KIMI_K3):
        return 1536 if _fp8(context) else 768
    return context.requested.block_size


def _fp8(context: RuleContext) -> bool:
    return (context.requested.kv_dtype or "").startswith("fp8")


@RULES.rule(
    "kimi_k3_lmcache", "LMCache 0.5 cannot hold Kimi-K3's fused state", backends=("vllm",), models=KIMI_K3
)
def _lmcache(context: RuleContext) -> Problems:
    if "lmcache" in context.tiers:
        field = ("offload", "tier") if context.cell.offload else ("args",)
        yield field, "use vllm-simple, or LMCache on the atom backend"


@RULES.rule("kimi_k3_mooncake", "Neither Mooncake store supports Kimi-K3", models=KIMI_K3)
def _mooncake(context: RuleContext) -> Problems:
    if "mooncake" in context.tiers:
        yield ("args",), "remove the Mooncake store, and use a tier of `offload`"


@_on_image(
    "kimi_k3_memory",
    "On agent traces 0.90 ran out of memory in a long prefill, and 0.95 started on 2 of 9 nodes",
)
def _memory(context: RuleContext) -> Problems:
    flag, fraction = "--gpu-memory-utilization", context.requested.memory_fraction
    if context.cell.agentic and (fraction is None or fraction > _SAFE_FRACTION):
        yield context.flags.field(flag), f"set {flag} to {_SAFE_FRACTION} or less"


@_on_image("kimi_k3_fp8_kernel", "With fp8 KV this image's mla_gluon kernel takes only a batch of one")
def _fp8_kernel(context: RuleContext) -> Problems:
    cell = context.cell
    if cell.agentic and _fp8(context) and not cell.overlay and context.requested.max_running != 1:
        yield context.flags.field("--kv-cache-dtype"), "use `auto`, or an `overlay` with the patched kernel"


@_on_image("kimi_k3_fp8_timeout", "With fp8 KV a forward pass over a long context outlasts vLLM's own limit")
def _fp8_timeout(context: RuleContext) -> Problems:
    name = "VLLM_EXECUTE_MODEL_TIMEOUT_SECONDS"
    if context.cell.agentic and _fp8(context) and (number(context.env.get(name)) or 0) < _RPC_SECONDS:
        yield ("env", name), f"set it to {_RPC_SECONDS} or more"


@_on_image("kimi_k3_fp8_simple", "With fp8 KV, vllm-simple hung or faulted in every run on this image")
def _fp8_simple(context: RuleContext) -> Problems:
    if _fp8(context) and "vllm-simple" in context.tiers and not context.cell.known_failure:
        yield context.flags.field("--kv-cache-dtype"), "use `auto`, or declare a `known_failure`"


@RULES.rule(
    "kimi_k3_staging",
    "One state outgrows ATOM's default staging buffer, and nothing is offloaded",
    backends=("atom",),
    models=("Kimi-K3*",),
)
def _staging(context: RuleContext) -> Problems:
    name = "OFFLOAD_GPU_STAGING_CHUNKS"
    if "lmcache" in context.tiers and name not in context.env:
        yield ("env",), f"set {name} (InferenceX uses 16 for Kimi-K3 and 32 for K3.1)"


@RULES.rule(
    "hicache_tree_core",
    "On this image ranks otherwise mix Rust and Python tree cores, and write-back asserts",
    backends=("sglang",),
    images=("lmsysorg/sglang:dev-kimi-k31-pro-mi35x*",),
)
def _tree_core(context: RuleContext) -> Problems:
    if "hicache" in context.tiers and context.env.get("RUSTUP_TOOLCHAIN") != "stable":
        yield ("env",), "set RUSTUP_TOOLCHAIN to stable"
