"""One way to run servegate's load client and its peers."""

import json
import os
import secrets
import subprocess
import tempfile
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from pathlib import Path
from types import SimpleNamespace

from children import child

from servegate.catalog.cell import Cell, Model
from servegate.client.endpoint import Endpoint
from servegate.config.options import Options
from servegate.config.site import Site
from servegate.gates.base import Case
from servegate.gates.perf.point import Point
from servegate.gates.perf.spec import FixedLength
from servegate.gates.workloads.measurement import Perf

_TIMEOUT = 1800


class RunError(Exception):
    """A client gave no figures that count."""


@dataclass(frozen=True)
class Load:
    url: str
    model: str
    streams: int
    requests: int
    input: int
    output: int


@dataclass(frozen=True)
class Figures:
    ttft_ms: float
    tpot_ms: float
    tok_s: float


Generator = Callable[[Load], Figures]


class Unwatched:
    def beat(self) -> None: ...

    def check(self) -> None: ...

    def progress(self, text: str) -> None: ...

    def measuring(self) -> AbstractContextManager[None]:
        return nullcontext()


def measure(load: Load, watch: Unwatched) -> Perf:
    spec = FixedLength(input=load.input, output=load.output, requests=load.requests, warmup=0)
    with tempfile.TemporaryDirectory() as folder:
        cell = Cell(id="m-c", model=Model(name="m", repo="m"), backend="custom")
        context = SimpleNamespace(options=Options(Site(), seed=0), folder=Path(folder))
        point = Point(spec, Case("perf", "b", load.streams), cell, context)
        return point.run(Endpoint(load.url, load.model), watch)


def servegate(load: Load) -> Figures:
    perf = measure(load, Unwatched())
    if perf.problems:
        raise RunError("; ".join(perf.problems))
    return Figures(*(perf.metrics[name] for name in ("mean_ttft_ms", "mean_tpot_ms", "output_tok_s")))


def vllm_bench(command: str, tokenizer: str, load: Load) -> Figures:
    options = {
        "--backend": "openai",
        "--base-url": load.url,
        "--model": load.model,
        "--tokenizer": tokenizer,
        "--dataset-name": "random",
        "--random-input-len": load.input,
        "--random-output-len": load.output,
        "--num-prompts": load.requests,
        "--max-concurrency": load.streams,
        "--temperature": 0,
        # Its prompts follow from the seed, and a live server would have them in its prefix cache.
        "--seed": secrets.randbelow(1 << 31),
        "--result-filename": "result.json",
    }
    argv = [command, "bench", "serve", "--ignore-eos", "--disable-tqdm", "--save-result"]
    result = json.loads(_run(argv, options, "result.json"))
    _check_count(result["completed"], load)
    return Figures(result["mean_ttft_ms"], result["mean_tpot_ms"], result["output_throughput"])


def aiperf(command: str, tokenizer: str, load: Load) -> Figures:
    options = {
        "--url": load.url,
        "--model": load.model,
        "--tokenizer": tokenizer,
        "--endpoint-type": "completions",
        "--isl": load.input,
        "--osl": load.output,
        "--request-count": load.requests,
        "--concurrency": load.streams,
        "--extra-inputs": "ignore_eos:true",
        "--ui-type": "none",
        "--artifact-dir": "out",
    }
    argv = [command, "profile", "--streaming", "--use-server-token-count"]
    argv += ["--no-gpu-telemetry", "--no-server-metrics"]
    result = json.loads(_run(argv, options, "out/profile_export_aiperf.json"))
    _check_count(result["request_count"]["avg"], load)
    # Its inter-token latency is a mean for each request, which is what the others call TPOT.
    names = ("time_to_first_token", "inter_token_latency", "output_token_throughput")
    return Figures(*(result[name]["avg"] for name in names))


def _run(argv: Sequence[str], options: dict[str, object], result: str) -> str:
    words = [*argv, *(word for option in options.items() for word in option)]
    env = {**os.environ, "VLLM_NO_USAGE_STATS": "1"}
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        log = folder / "log"
        with log.open("wb") as out, child(words, cwd=folder, env=env, stdout=out, stderr=out) as process:
            try:
                code = process.wait(_TIMEOUT)
            except subprocess.TimeoutExpired:
                raise RunError(f"not done after {_TIMEOUT} s") from None
        if code or not (folder / result).is_file():
            raise RunError(f"exit status {code}:\n{log.read_text(errors='replace')[-2000:]}")
        return (folder / result).read_text()


def _check_count(completed: float, load: Load) -> None:
    if completed != load.requests:
        raise RunError(f"only {completed:.0f} of {load.requests} requests succeeded")
