"""How far servegate's load client, `vllm bench serve`, aiperf and guidellm are from the truth.

Prints Markdown. Exits 1 if a run fails or a target is missed.
"""

import argparse
import shutil
import sys
from collections.abc import Iterator, Mapping, Sequence, Sized
from dataclasses import replace
from functools import partial
from pathlib import Path
from statistics import median

from load_generators import Figures, Generator, Load, RunError, aiperf, guidellm, servegate, vllm_bench
from metronome import MODEL, metronome

OURS, VLLM = "servegate", "vllm bench serve"
TTFT_MS, LEAST_ITL_MS, MOST_TOKENS_A_SECOND = 50, 10, 51_200
INPUT, OUTPUT, REQUESTS_A_STREAM = 128, 64, 3
STREAMS, PEER_STREAMS = (64, 512, 2048, 4096), (64, 512)
LIMIT_MB = 500

Run = dict[str, float]
Target = tuple[str, str, bool]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--vllm", default="vllm", help="the vllm command")
    parser.add_argument("--aiperf", default="aiperf", help="the aiperf command")
    parser.add_argument("--guidellm", default="guidellm", help="the guidellm command")
    parser.add_argument("--tokenizer", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="for the peers")
    parser.add_argument("--streams", type=int, nargs="+", help=f"default: {STREAMS}, or 1 4 with --against")
    parser.add_argument("--peer-streams", type=int, nargs="*", default=PEER_STREAMS, help="where peers run")
    parser.add_argument("--output", type=int, default=OUTPUT, help="tokens in each reply")
    parser.add_argument("--runs", type=int, default=3)
    parser.add_argument("--peer-runs", type=int, default=1, help="at most --runs")
    parser.add_argument("--against", metavar="URL", help="compare with vllm bench serve on a live server")
    parser.add_argument("--model", help="the served name, with --against")
    args = parser.parse_args()
    if bool(args.against) != bool(args.model):
        parser.error("--against and --model go together")
    if min(args.runs, args.peer_runs, args.output - 1, *(args.streams or ())) < 1:
        parser.error("--runs, --peer-runs and --streams must be at least 1, and --output at least 2")

    clients: dict[str, Generator] = {OURS: servegate}
    peers = [
        (VLLM, args.vllm, vllm_bench),
        ("aiperf", args.aiperf, aiperf),
        ("guidellm", args.guidellm, guidellm),
    ]
    for name, command, generator in peers[:1] if args.against else peers:
        if path := shutil.which(command):
            clients[name] = partial(generator, str(Path(path).absolute()), args.tokenizer)
        elif args.against:
            parser.error(f"no command `{command}`; give its path with --vllm")
        else:
            print(f"{name} is left out: there is no command `{command}`.\n")

    def load(url: str, model: str, streams: int) -> Load:
        return Load(url, model, streams, streams * REQUESTS_A_STREAM, INPUT, args.output)

    if args.against:
        url = args.against.rstrip("/").removesuffix("/v1")
        targets = agreement(clients, [load(url, args.model, n) for n in args.streams or (1, 4)], args.runs)
    else:
        rows, targets = [], []
        for streams in args.streams or STREAMS:
            peer_runs = min(args.runs, args.peer_runs) if streams in args.peer_streams else 0
            runs = dict.fromkeys(clients, peer_runs) | {OURS: args.runs}
            medians, failed = errors(clients, load("", MODEL, streams), runs)
            rows += [error_row(streams, name, run) for name, run in medians.items()]
            targets += [*failed, *truth_targets(medians, streams)]
        print(f"{method(load('', MODEL, 1), args.runs)} Runs of each peer: {args.peer_runs}.\n")
        header = ("streams", "client", "mean TTFT, ms", "true, ms", "error, ms", "TPOT error")
        table((*header, "tok/s", "of ideal", "peak MB"), rows)
    table(
        ("target", "measured", "met"), [(what, got, "yes" if met else "**no**") for what, got, met in targets]
    )
    return 0 if all(met for _, _, met in targets) else 1


def errors(
    clients: dict[str, Generator], load: Load, runs: dict[str, int]
) -> tuple[dict[str, Run], list[Target]]:
    """Each client's medians, and the runs that failed."""
    itl_ms = max(LEAST_ITL_MS, 1000 * load.streams / MOST_TOKENS_A_SECOND)
    ideal = load.streams * load.output / (TTFT_MS + (load.output - 1) * itl_ms) * 1000
    seen: dict[str, list[Run]] = {name: [] for name in clients}
    with metronome(TTFT_MS, itl_ms) as server:
        for name, figures in in_turn(clients, replace(load, url=server.url), runs):
            truth = server.truth()
            if figures:
                seen[name].append(
                    {
                        "ttft": figures.ttft_ms,
                        "true_ttft": truth["mean_ttft_ms"],
                        "ttft_error": abs(figures.ttft_ms - truth["mean_ttft_ms"]),
                        "tpot_error": abs(figures.tpot_ms / truth["mean_tpot_ms"] - 1),
                        "tok_s": figures.tok_s,
                        "of_ideal": figures.tok_s / ideal,
                        "mb": figures.peak_mb or 0,
                    }
                )
    medians = {
        name: {key: median(run[key] for run in done) for key in done[0]}
        for name, done in seen.items()
        if done
    }
    return medians, unfinished(seen, load, runs)


def error_row(streams: int, name: str, run: Run) -> tuple[str, ...]:
    ttfts = (f"{run[key]:.2f}" for key in ("ttft", "true_ttft", "ttft_error"))
    rest = f"{run['tpot_error']:.3%}", f"{run['tok_s']:,.0f}", f"{run['of_ideal']:.1%}"
    return str(streams), name, *ttfts, *rest, f"{run['mb']:.0f}" if run["mb"] else ""


def truth_targets(medians: dict[str, Run], streams: int) -> Iterator[Target]:
    if not (ours := medians.get(OURS)):
        return
    error, limit, at = ours["ttft_error"], 0.5 if streams <= 2048 else 1, f"at {streams} streams"
    yield f"TTFT error {at} at most {limit} ms", f"{error:.2f} ms", error <= limit
    if peers := [run["ttft_error"] for name, run in medians.items() if name != OURS]:
        best = min(peers)
        yield f"TTFT error {at} at most 1/20 of the best peer's", f"1/{best / error:.0f}", error <= best / 20
    yield f"TPOT error {at} at most 0.1%", f"{ours['tpot_error']:.3%}", ours["tpot_error"] <= 0.001
    yield f"throughput {at} at least 97% of ideal", f"{ours['of_ideal']:.1%}", ours["of_ideal"] >= 0.97
    yield f"memory {at} under {LIMIT_MB} MB", f"{ours['mb']:.0f} MB", ours["mb"] < LIMIT_MB


def agreement(clients: dict[str, Generator], loads: Sequence[Load], runs: int) -> list[Target]:
    rows, targets = [], []
    # A server's first requests are slow, and would count against whoever goes first.
    list(in_turn({"warm-up": servegate}, loads[-1], {"warm-up": 1}))
    each = dict.fromkeys(clients, runs)
    for load in loads:
        seen: dict[str, list[Figures]] = {name: [] for name in clients}
        for name, figures in in_turn(clients, load, each):
            seen[name] += [figures] if figures else []
        targets += unfinished(seen, load, each)
        if not all(seen.values()):
            continue
        for label, key in (("tok/s", "tok_s"), ("mean TPOT, ms", "tpot_ms"), ("mean TTFT, ms", "ttft_ms")):
            ours, theirs = ([getattr(run, key) for run in seen[name]] for name in (OURS, VLLM))
            apart = median(ours) / median(theirs) - 1
            noise = max((max(values) - min(values)) / median(values) for values in (ours, theirs))
            shown = f"{median(ours):.1f}", f"{median(theirs):.1f}", f"{apart:+.1%}", f"{noise:.1%}"
            rows.append((str(load.streams), label, *shown))
            if key != "ttft_ms":
                what = f"{label} at concurrency {load.streams} within 10%, or within the noise"
                targets.append((what, f"{apart:+.1%}", abs(apart) <= max(0.10, noise)))
    print(f"{method(loads[0], runs)} Noise is the wider range of runs.\n")
    table(("concurrency", "figure", OURS, VLLM, "apart", "noise"), rows)
    return targets


def in_turn(
    clients: dict[str, Generator], load: Load, runs: dict[str, int]
) -> Iterator[tuple[str, Figures | None]]:
    """Interleaved, so that a drift of the machine falls on all alike."""
    for run in range(1, max(runs.values()) + 1):
        for name, client in clients.items():
            if run > runs[name]:
                continue
            figures, label = None, f"{load.streams} streams, run {run}, {name}"
            try:
                figures = client(load)
                print(f"{label}: {figures}", file=sys.stderr)
            except RunError as error:
                print(f"{label} failed: {error}", file=sys.stderr)
            yield name, figures


def unfinished(seen: Mapping[str, Sized], load: Load, runs: dict[str, int]) -> list[Target]:
    return [
        (f"every run of {name} at {load.streams} streams succeeds", f"{len(done)} of {runs[name]}", False)
        for name, done in seen.items()
        if len(done) < runs[name]
    ]


def method(load: Load, runs: int) -> str:
    lengths = f"{load.input} tokens in, {load.output} out"
    return f"{lengths}, {REQUESTS_A_STREAM} requests a stream; medians of {runs}."


def table(header: Sequence[str], rows: Sequence[Sequence[str]]) -> None:
    for row in (header, ["---"] * len(header), *rows):
        print(f"| {' | '.join(row)} |")
    print()


if __name__ == "__main__":
    sys.exit(main())
