"""Rules for offload tiers."""

from servegate.backends.flags import integer
from servegate.backends.rules.kimi import KIMI_K3_IMAGES, block_size
from servegate.backends.rules.rule import RuleContext, RuleSet
from servegate.backends.tiers import CHUNK, DEFAULT_CHUNK, NO_HYBRID_MANAGER
from servegate.catalog.roles import DECODE
from servegate.catalog.spec import Problems

_NO_LMCACHE = (*KIMI_K3_IMAGES, "vllm/vllm-openai-rocm:v0.22.0", "vllm/vllm-openai-rocm:v0.22.0@*")

RULES = RuleSet()


@RULES.rule("other_tier", "The results would name another tier than the one that ran")
def _other_tier(context: RuleContext) -> Problems:
    if (offload := context.cell.offload) and (others := context.tiers - {offload.tier}):
        named = ", ".join(sorted(others))
        yield ("offload", "tier"), f"it is {offload.tier}, but `args` turns on {named}; remove those flags"


@RULES.rule("prefix_caching", "Offload tiers and agent traces both depend on reusing prefixes")
def _prefix_caching(context: RuleContext) -> Problems:
    cell, asked = context.cell, context.requested.prefix_caching
    if cell.role == DECODE or not (context.tiers or cell.agentic):
        return
    if asked is False:
        flag = "--disable-radix-cache" if cell.backend == "sglang" else "--no-enable-prefix-caching"
        yield context.flags.field(flag), "this cell needs the prefix cache; set the flag to null"
    elif asked is None and cell.backend == "vllm" and cell.model.hybrid:
        yield ("args",), "vLLM leaves the prefix cache off for a hybrid model; add --enable-prefix-caching"


@RULES.rule("simple_override", "The variable swaps in the simple connector", backends=("vllm",))
def _simple_override(context: RuleContext) -> Problems:
    name = "VLLM_USE_SIMPLE_KV_OFFLOAD"
    declared = context.cell.offload and context.cell.offload.tier in ("vllm-native", "lmcache")
    if declared and context.env.get(name, "0") not in ("", "0"):
        yield ("env", name), "set it to 0, or use the tier vllm-simple"


@RULES.rule(
    "lmcache_hybrid_manager",
    "LMCache needs vLLM's hybrid KV manager off, except for a model that cannot run without it",
    backends=("vllm",),
)
def _hybrid_manager(context: RuleContext) -> Problems:
    if "lmcache" not in context.tiers:
        return
    disabled = context.flags.switch(NO_HYBRID_MANAGER)
    if context.cell.model.hybrid and disabled:
        yield context.flags.field(NO_HYBRID_MANAGER), "a hybrid model needs the manager; remove the flag"
    elif not context.cell.model.hybrid and not disabled:
        yield context.flags.field(f"--no-{NO_HYBRID_MANAGER[2:]}"), f"give {NO_HYBRID_MANAGER}"


@RULES.rule("lmcache_chunk", "LMCache stores whole blocks", backends=("vllm", "atom"))
def _chunk(context: RuleContext) -> Problems:
    if "lmcache" not in context.tiers:
        return
    chunk, block = integer(context.command.env.get(CHUNK, DEFAULT_CHUNK)), block_size(context)
    if not chunk or chunk < 0:
        yield ("env", CHUNK), "give a positive number of tokens"
    elif block and chunk % block:
        yield ("env", CHUNK), f"chunks of {chunk} do not hold whole blocks of {block}; set it to a multiple"


@RULES.rule("lmcache_batch", "LMCache saves a hybrid model's state one block at a time", backends=("vllm",))
def _batch(context: RuleContext) -> Problems:
    flag, block = "--max-num-batched-tokens", block_size(context)
    hybrid_lmcache = "lmcache" in context.tiers and context.cell.model.hybrid
    if hybrid_lmcache and block and not block <= (context.flags.tokens(flag) or 0) < 2 * block:
        yield context.flags.field(flag), f"set {flag} to between {block} and {2 * block - 1}"


@RULES.rule(
    "lmcache_build", "This image has no LMCache that works on ROCm", backends=("vllm",), images=_NO_LMCACHE
)
def _build(context: RuleContext) -> Problems:
    if "lmcache" in context.tiers and not context.cell.overlay and context.cell.runtime != "process":
        yield ("image",), "add an `overlay` that installs a pinned LMCache for ROCm"


@RULES.rule("monokernel_offload", "The decode monokernel cannot offload", backends=("sglang",))
def _monokernel(context: RuleContext) -> Problems:
    if context.tiers and "--enable-amd-monokernel" in context.flags:
        yield context.flags.field("--enable-amd-monokernel"), "remove it, or use the tier none"
