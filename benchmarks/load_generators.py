"""One way to run servegate's load client and its peers."""

import json
import os
import re
import secrets
import subprocess
import tempfile
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext, suppress
from dataclasses import dataclass
from pathlib import Path
from types import SimpleNamespace

import psutil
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
    peak_mb: float | None = None


Generator = Callable[[Load], Figures]


class Unwatched:
    def beat(self) -> None: ...

    def check(self) -> None: ...

    def progress(self, text: str) -> None: ...

    def measuring(self) -> AbstractContextManager[None]:
        return nullcontext()


class Sampler(Unwatched):
    """Reads the workers' high-water marks of memory while they are still there."""

    def __init__(self) -> None:
        self._others = psutil.Process().children()
        self._peaks: dict[int, float] = {}

    def check(self) -> None:
        for worker in psutil.Process().children():
            if worker not in self._others:
                with suppress(OSError):
                    self._peaks[worker.pid] = max(self._peaks.get(worker.pid, 0), _peak_mb(worker.pid))

    def peaks_mb(self) -> tuple[float, float]:
        """Of this process since it began, and of its workers together."""
        return _peak_mb(os.getpid()), sum(self._peaks.values())


def _peak_mb(pid: int) -> float:
    found = re.search(r"VmHWM:\s*(\d+)", Path(f"/proc/{pid}/status").read_text())
    return int(found[1]) * 1024 / 1e6 if found else 0


def measure(load: Load, watch: Unwatched) -> Perf:
    spec = FixedLength(input=load.input, output=load.output, requests=load.requests, warmup=0)
    with tempfile.TemporaryDirectory() as folder:
        cell = Cell(id="m-c", model=Model(name="m", repo="m"), backend="custom")
        context = SimpleNamespace(options=Options(Site(), seed=0), folder=Path(folder))
        point = Point(spec, Case("perf", "b", load.streams), cell, context)
        return point.run(Endpoint(load.url, load.model), watch)


def servegate(load: Load) -> Figures:
    perf = measure(load, sampler := Sampler())
    if perf.problems:
        raise RunError("; ".join(perf.problems))
    ttft, tpot, tok_s = (perf.metrics[name] for name in ("mean_ttft_ms", "mean_tpot_ms", "output_tok_s"))
    return Figures(ttft, tpot, tok_s, sum(sampler.peaks_mb()))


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


def guidellm(command: str, tokenizer: str, load: Load) -> Figures:
    options = {
        "--backend": f"kind=openai_http,target={load.url},model={load.model},request_format=/v1/completions",
        "--tokenizer": f"kind=huggingface_auto,model={tokenizer}",
        "--data": f"kind=synthetic_text,prompt_tokens={load.input},output_tokens={load.output}",
        "--profile": f"kind=concurrent,streams={load.streams}",
        "--constraint": f"kind=max_requests,count={load.requests}",
        "--output": "kind=json,path=result.json",
    }
    report = json.loads(_run([command, "run", "--disable-console"], options, "result.json"))
    result = report["benchmarks"][0]["metrics"]
    _check_count(result["request_totals"]["successful"], load)
    # Its inter-token latency is the one that leaves out the first token, as the others' TPOT does.
    names = ("time_to_first_token_ms", "inter_token_latency_ms", "output_tokens_per_second")
    return Figures(*(result[name]["successful"]["mean"] for name in names))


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
