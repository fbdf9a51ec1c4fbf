"""Who catches 43 known regressions, acted out on the stand-in: gsm8k alone, or gsm8k with the probes.

python benchmarks/regressions.py [WORD ...]    only the rows whose source has a word, as in 47042 or healthy
"""

import asyncio
import sys
import tempfile
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

import aiohttp

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "tests" / "harness"))

from known_regressions import HEALTHY, REGRESSIONS

from support.damages import hang
from support.faulty_proxy import faulty_proxy
from support.project import POINT, Project, read_junit
from support.standin import read_lines, serve

TARGET = 38
GSM8K = Path(__file__).resolve().parents[2] / "shared" / "data" / "gsm8k"
SHOTS, STREAMS, THRESHOLD = 5, 64, 0.93
MODEL = "acme/tiny"
HEALTHY_MODEL = {"answers": GSM8K / "test.jsonl", "wrong": 0.04, "slip": 0.02, "logprob_noise": 0.01}
STALL_SECONDS = 8
"""For the row that hangs. The others keep the default, or a busy machine would count as a catch."""
CROWD_MS = 12
"""Keeps the server slower than the client, so that a level of concurrency is really reached."""
AT_ONCE = 4
"""Rows. Each spends much of its time waiting."""
ROWS = {row.source: row for row in HEALTHY + REGRESSIONS}
RED = ("regressed", "crashed", "hung")

PARSERS = {
    "vllm": {
        "--reasoning-parser": "kimi_k3",
        "--tool-call-parser": "kimi_k3",
        "--enable-auto-tool-choice": True,
    },
    "sglang": {"--reasoning-parser": "kimi_k3", "--tool-call-parser": "kimi_k3"},
    "atom": {},
}
SPECULATION = {
    "vllm": {"--speculative-config": '{"method": "mtp", "num_speculative_tokens": 3}'},
    "sglang": {"--speculative-algorithm": "EAGLE"},
    "atom": {"--method": "mtp", "--num-speculative-tokens": 3},
}
TIERS = {
    "sglang": ("hicache", {"--enable-hierarchical-cache": True}),
    "atom": ("lmcache", {"--kv-transfer-config": '{"kv_connector": "lmcache_offload"}'}),
}
"""As a cell names it, and as the server is started."""
NOTE = """\
These are imitations: faults planted between the client and a stand-in, and no engine's own.
For speed, a small client sends gsm8k in lm-eval's place. Its prompts share no prefix, and it gets the data
set's own answers with 4% wrong. The probes meet a model that fails 2% of their questions at random."""


class Outcome(NamedTuple):
    line: str
    gsm8k: bool
    probes: bool
    """A red counts only where a request met the fault."""
    not_green: bool


def flags(row):
    sglang = row.backend == "sglang"
    args = {"--context-length" if sglang else "--max-model-len": row.context}
    args["--max-running-requests" if sglang else "--max-num-seqs"] = max(512, row.concurrency)
    for wanted, table in ((row.parsers, PARSERS), (row.speculation, SPECULATION)):
        args |= table[row.backend] if wanted else {}
    return args | ({"--enable-metrics": True} if sglang else {})


@contextmanager
def afflicted(row, **pace):
    """A fresh server with the row's fault."""
    args = flags(row) | (TIERS[row.backend][1] if row.offload else {})
    argv = [word for flag, value in args.items() for word in (flag, value) if word is not True]
    settings = {"pool": row.pool, "metrics": 1, "record": "", "ttft_ms": 5, "itl_ms": 1, **HEALTHY_MODEL}
    with (
        serve(row.backend, MODEL, argv=argv, **settings, **pace) as server,
        faulty_proxy(server.url, row.strikes, row.damage) as proxy,
    ):
        yield proxy


async def gsm8k_score(url):
    """A request that fails counts as wrong."""
    tests, train = read_lines(GSM8K / "test.jsonl"), read_lines(GSM8K / "train.jsonl")
    waiting, right = enumerate(tests), []

    async def stream(session):
        for index, test in waiting:
            shots = train[SHOTS * index : SHOTS * (index + 1)]
            prompt = "".join(f"Question: {shot['question']}\nAnswer: {shot['answer']}\n\n" for shot in shots)
            prompt += f"Question: {test['question']}\nAnswer:"
            body = {"prompt": prompt, "temperature": 0, "max_tokens": 256, "stop": ["Question:"]}
            async with session.post(f"{url}/v1/completions", json=body) as reply:
                text = (await reply.json())["choices"][0]["text"]
            right.append(text.rpartition("####")[2] == test["answer"].rpartition("####")[2])

    timeout = aiohttp.ClientTimeout(sock_read=60)
    async with aiohttp.ClientSession(timeout=timeout, raise_for_status=True) as session:
        await asyncio.gather(*(stream(session) for _ in range(STREAMS)), return_exceptions=True)
    return sum(right) / len(tests)


def probed(row):
    """The testcases of a run of the probes, and how many of its requests met the fault."""
    with tempfile.TemporaryDirectory() as folder, afflicted(row, crowd_ms=CROWD_MS) as proxy:
        project = Project(folder)
        cell = {
            "backend": row.backend,
            "image": "engine:1",
            "args": flags(row),
            "quick_check": False,
            "perf": {"load": POINT | {"concurrency": [row.concurrency], "requests": row.concurrency}},
            "probes": "all",
            "timeouts": {"stall": STALL_SECONDS} if row.damage is hang else {},
        }
        if row.offload:
            cell["offload"] = {"tier": TIERS[row.backend][0], "gb": 4}
        project.write(a=cell)
        selection = [f"--cell-catalog={project.catalog}", "-m", f"{project.model} and probes"]
        output, _ = project.start("run", *selection, f"--cell-url={proxy.url}").communicate()
        junit = project.results / "junit.xml"
        if "Traceback" in output or not junit.exists():
            print(f"{row.source}:\n{output}", file=sys.stderr)
        return read_junit(junit), proxy.struck


def verdict(case):
    untold = case["verdict"] == "passed" and case["gate"] == "inconclusive"
    return "inconclusive" if untold else case["verdict"]


def described(case):
    trigger = case.properties.get("trigger")
    return f"{case['probe']} {verdict(case)}" + (f": {trigger}" if trigger else "")


def act_out(source):
    """Takes a name, as a row's functions cannot be sent to another process."""
    row = ROWS[source]
    with afflicted(row) as proxy:
        score = asyncio.run(gsm8k_score(proxy.url))
    cases, struck = probed(row)
    red = [described(case) for case in cases if verdict(case) in RED]
    unsure = [described(case) for case in cases if verdict(case) not in (*RED, "passed", "skipped")]
    gsm8k = f"{score:.3f}" + " red" * (score < THRESHOLD)
    probes = "; ".join(red) or f"none ({'; '.join(unsure) or 'green'})"
    line = f"| {source} | {row.what} | {gsm8k} | {probes} | {struck} |"
    return Outcome(line, score < THRESHOLD, bool(red and struck), bool(unsure or red))


def main(words):
    chosen = [source for source in ROWS if not words or set(words) & set(source.split())]
    if not chosen:
        sys.exit(f"no row's source has any of {words}")
    print("| source | imitation | gsm8k | red probes and triggers | requests struck |\n|---|---|---|---|---|")
    healthy, faulty = [], []
    with ProcessPoolExecutor(AT_ONCE) as pool:
        for source, outcome in zip(chosen, pool.map(act_out, chosen), strict=True):
            print(outcome.line, flush=True)
            (healthy if ROWS[source] in HEALTHY else faulty).append(outcome)
    green = sum(not (each.gsm8k or each.not_green) for each in healthy)
    caught = sum(each.gsm8k or each.probes for each in faulty)
    print(
        f"\nOf {len(faulty)}, gsm8k alone catches {sum(each.gsm8k for each in faulty)}, the probes alone "
        f"{sum(each.probes for each in faulty)}, and gsm8k with probes {caught}. "
        f"The target is {TARGET} of {len(REGRESSIONS)}.\nOf {len(healthy)} healthy rows, {green} are green."
    )
    print(NOTE)
    return int(green < len(healthy) or (not words and caught < TARGET))


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
