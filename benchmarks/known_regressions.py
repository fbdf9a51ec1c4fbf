"""Forty-three regressions from the trackers of vLLM, SGLang, ATOM and aiter, each as a planted fault.

A row keeps to the lengths, concurrencies and rates that its source reports. Where a source gives scores,
the share that is damaged is the share of right answers that was lost.
"""

from collections.abc import Callable
from dataclasses import dataclass

from support import damages
from support.damages import bangs, crash, empty, garbage, loop

NOW_AND_THEN = 0.1
"""The share assumed where a source says that a fault comes and goes, and gives no rate."""
GLM, MILLION = 202_752, 1 << 20
POOL = 1 << 18
FOUR_GIB = (4 << 30) // (576 * 2)
"""In tokens of one layer's MLA cache, in bfloat16."""

mistaken = damages.overwritten(" I cannot find that.")


@dataclass
class Row:
    source: str
    what: str
    when: Callable = lambda call: True
    damage: Callable = garbage
    share: float = 1
    """Of the requests that meet the condition."""
    backend: str = "vllm"
    context: int = 32_768
    """The model's own where length plays a part. Elsewhere a short one, which saves time."""
    concurrency: int = 64
    """The most that the cell's perf uses."""
    pool: int = POOL
    parsers: bool = False
    offload: bool = False
    speculation: bool = False

    def __post_init__(self):
        self.pool = max(self.pool, self.context)
        self.backend = {"SGLang": "sglang", "ATOM": "atom"}.get(self.source.split()[0], self.backend)

    def strikes(self, call):
        return call.luck < self.share and self.when(call)


def longer(tokens):
    return lambda call: call.prompt_tokens > tokens


def placed_past(tokens, pool):
    """Blocks are handed out in turn, and from the start again once the pool has been gone through."""
    return lambda call: call.tokens_before % pool + call.prompt_tokens > tokens


def from_the_host(call):
    return call.hit_age > POOL


def has_tools(call):
    return bool(call.body.get("tools"))


def streams_tools(call):
    return call.streamed and has_tools(call)


def has_image(call):
    contents = (message.get("content") for message in call.body.get("messages", []))
    return any(part["type"] == "image_url" for parts in contents if isinstance(parts, list) for part in parts)


def dropped_with_marker(call, choice):
    damages.dropped_calls(call, choice)
    if call.streamed:
        damages.leaked("<|close|>message<|sep|>")(call, choice)


def loop_or_leak(call, choice):
    (loop if call.number % 2 else damages.anothers_text)(call, choice)


HEALTHY = [
    Row(f"{engine} healthy", "no fault", share=0, parsers=True, speculation=True)
    for engine in ("vLLM", "SGLang", "ATOM")
]

REGRESSIONS = [
    Row("vLLM 47042", "loops beyond 20k tokens", longer(20_000), loop, context=MILLION),
    Row("vLLM 40018", "garbage beyond 20k tokens", longer(20_000), context=GLM),
    Row(
        "vLLM 46856",
        "19% corrupt between 76k and 137k tokens",
        lambda call: 76_000 <= call.prompt_tokens <= 137_000,
        share=0.19,
        context=GLM,
    ),
    Row("vLLM 52109", "needles lost from 10k tokens", longer(10_000), mistaken, context=MILLION),
    Row("ATOM 1502", "wrong at 100 shots, some 14k tokens", longer(14_000), mistaken, context=MILLION),
    Row(
        "aiter 5049",
        "tool calls fail from 27k tokens",
        lambda call: has_tools(call) and call.prompt_tokens > 27_000,
        damages.dropped_calls,
        context=MILLION,
        parsers=True,
    ),
    Row("vLLM 50347", "dies at 337k tokens", longer(337_000), crash, context=MILLION, parsers=True),
    Row(
        "aiter 5765",
        "wrong beyond 4 GiB of a pool of 5M tokens",
        placed_past(FOUR_GIB, 5 * MILLION),
        pool=5 * MILLION,
    ),
    Row(
        "aiter 2768",
        "wrong beyond 8M tokens of a pool of 10M",
        placed_past(8 * MILLION, 10 * MILLION),
        pool=10 * MILLION,
    ),
    Row("aiter 3824", "NaN, on a start whose pool lies high", damage=bangs),
    Row("aiter 3933", "96% wrong at concurrency 4 only", lambda call: call.in_flight == 4, share=0.96),
    Row("aiter 4041", "all wrong at concurrency 1 only", lambda call: call.in_flight == 1),
    Row(
        "SGLang 33846",
        "hangs at concurrency 1, after 46 requests",
        lambda call: call.in_flight == 1 and call.number >= 46,
        damages.hang,
        parsers=True,
    ),
    Row(
        "SGLang 27194",
        "11% wrong at concurrency 64 only",
        lambda call: call.in_flight == 64,
        share=0.11,
        concurrency=128,
    ),
    Row(
        "vLLM 43153",
        "27% wrong at concurrency 256",
        lambda call: call.in_flight >= 256,
        share=0.27,
        concurrency=256,
    ),
    Row(
        "vLLM 48534",
        "3% wrong at concurrency 32, more with load",
        lambda call: call.luck < 0.03 * call.in_flight / 32,
    ),
    Row(
        "SGLang 20399",
        "dies above concurrency 256",
        lambda call: call.in_flight > 256,
        crash,
        concurrency=512,
    ),
    Row(
        "ATOM 1208",
        "8% wrong at concurrency 65, 40% at 1000",
        lambda call: call.in_flight >= 65 and call.luck < 0.08 + 0.32 * (call.in_flight - 65) / 935,
        concurrency=1000,
    ),
    Row(
        "ATOM 1229",
        "5% wrong at concurrency 1000",
        lambda call: call.in_flight >= 1000,
        share=0.05,
        concurrency=1000,
    ),
    Row("ATOM 1902", "31% wrong with graphs of many sizes", share=0.31),
    Row("vLLM 50649", "NaN where a prefill joins a decode", lambda call: call.joins_decode, bangs),
    Row(
        "ATOM 1417",
        "a repeated prompt of 7.7k tokens gets nothing",
        lambda call: call.prompt_tokens >= 7700 and call.repeats,
        empty,
    ),
    Row("vLLM 57906", "dies on a hit longer than its window", lambda call: call.hit_tokens > 128, crash),
    Row("SGLang 31239", "7% of prefix hits wrong", lambda call: call.hit_tokens > 0, share=0.07),
    Row("SGLang 34562", "a hit in the host tier says something else", from_the_host, mistaken, offload=True),
    Row("ATOM 1807", "garbage after a reload from the host tier", from_the_host, offload=True),
    Row("SGLang 39253", "greedy at any temperature", damage=damages.changed(temperature=0), speculation=True),
    Row("vLLM 45562", "99% wrong with fp8 KV", share=0.99),
    Row("aiter 2656", "97% wrong with one GEMM config", share=0.97),
    Row("vLLM 51380", "2% of short prompts wrong", lambda call: call.prompt_tokens < 1024, share=0.02),
    Row("SGLang 25742", "66% wrong", share=0.66),
    Row("SGLang 28471", "all wrong but the shortest prompts", longer(32)),
    Row("SGLang 21919", "85% wrong", share=0.85),
    Row("vLLM 54273", "calls lost, and a marker in the stream", has_tools, dropped_with_marker, parsers=True),
    Row("vLLM 53246", "streamed calls are empty", streams_tools, damages.cut_arguments(0), parsers=True),
    Row(
        "vLLM 38579",
        "streamed arguments end at 8 KB",
        streams_tools,
        damages.cut_arguments(8192),
        parsers=True,
        speculation=True,
    ),
    Row(
        "SGLang 19552",
        "some calls come as text",
        has_tools,
        damages.calls_as_text,
        NOW_AND_THEN,
        parsers=True,
    ),
    Row("vLLM 39348", "only `!` under a JSON schema", lambda call: "response_format" in call.body, bangs),
    Row("vLLM 46754", "wrong about images", has_image, mistaken),
    Row("vLLM 42016", "misreads images from the first token", has_image, mistaken),
    Row(
        "vLLM 51039",
        "only token 0 after one prompt of 240k",
        lambda call: call.longest_before >= 240_000,
        bangs,
        context=MILLION,
        parsers=True,
    ),
    Row(
        "vLLM 42426",
        "some replies are `!` once the pool has been filled",
        lambda call: call.tokens_before > 2 * MILLION,
        damages.bangs_as_reasoning,
        NOW_AND_THEN,
        pool=2 * MILLION,
        parsers=True,
    ),
    Row(
        "SGLang 36859",
        "some loops and others' text above 128 requests",
        lambda call: call.in_flight > 128,
        loop_or_leak,
        NOW_AND_THEN,
        concurrency=256,
        parsers=True,
    ),
]
