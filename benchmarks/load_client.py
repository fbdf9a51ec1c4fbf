"""How far servegate's load client, `vllm bench serve` and aiperf are from the truth.

Prints Markdown. Exits 1 if a run fails or a target is missed.
"""

import argparse
import shutil
import sys
from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path
from statistics import median

from load_generators import Figures, Generator, Load, RunError, aiperf, servegate, vllm_bench
from metronome import MODEL, SOURCE, Metronome, metronome

OURS, VLLM, AIPERF = "servegate", "vllm bench serve", "aiperf"
TTFT_MS, ITL_MS = 50, 10
INPUT, OUTPUT, REQUESTS_A_STREAM = 128, 256, 3
TARGET_STREAMS = 512

Run = dict[str, float]
Target = tuple[str, str, bool]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--metronome", type=Path, default=SOURCE, help="the path of metronome.c")
    parser.add_argument("--vllm", default="vllm", help="the vllm command")
    parser.add_argument("--aiperf", default="aiperf", help="the aiperf command")
    parser.add_argument("--tokenizer", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="for the peers")
    parser.add_argument("--streams", type=int, nargs="+", help="default: 64 512, or 1 4 with --against")
    parser.add_argument("--output", type=int, default=OUTPUT, help="tokens in each reply")
    parser.add_argument("--runs", type=int, default=3)
    parser.add_argument("--against", metavar="URL", help="compare with vllm bench serve on a live server")
    parser.add_argument("--model", help="the served name, with --against")
    args = parser.parse_args()
    if bool(args.against) != bool(args.model):
        parser.error("--against and --model go together")
    if min(args.runs, args.output - 1, *(args.streams or ())) < 1:
        parser.error("--runs and --streams must be at least 1, and --output at least 2")

    clients: dict[str, Generator] = {OURS: servegate}
    peers = [(VLLM, args.vllm, vllm_bench), (AIPERF, args.aiperf, aiperf)]
    for name, command, generator in peers[:1] if args.against else peers:
        if path := shutil.which(command):
            clients[name] = partial(generator, str(Path(path).absolute()), args.tokenizer)
        elif args.against:
            parser.error(f"no command `{command}`; give its path with --vllm")
        else:
            print(f"{name} is left out: there is no command `{command}`.\n")

    def loads(url: str, model: str, streams: Sequence[int]) -> list[Load]:
        return [
            Load(url, model, n, n * REQUESTS_A_STREAM, INPUT, args.output) for n in args.streams or streams
        ]

    if args.against:
        url = args.against.rstrip("/").removesuffix("/v1")
        targets = agreement(clients, loads(url, args.model, (1, 4)), args.runs)
    else:
        with metronome(args.metronome, TTFT_MS, ITL_MS) as server:
            targets = errors(clients, loads(server.url, MODEL, (64, TARGET_STREAMS)), args.runs, server)
    rows = [(what, got, "yes" if met else "**no**") for what, got, met in targets]
    table(("target", "measured", "met"), rows)
    return 0 if all(met for _, _, met in targets) else 1


def errors(
    clients: dict[str, Generator], loads: Sequence[Load], runs: int, server: Metronome
) -> list[Target]:
    rows, targets = [], []
    for load in loads:
        ideal = load.streams * load.output / (TTFT_MS + (load.output - 1) * ITL_MS) * 1000
        seen: dict[str, list[Run]] = {name: [] for name in clients}
        for name, figures in in_turn(clients, load, runs):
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
                    }
                )
        medians = {
            name: {key: median(run[key] for run in done) for key in done[0]}
            for name, done in seen.items()
            if done
        }
        for name, run in medians.items():
            ratio = f"{run['ttft_error'] / medians[OURS]['ttft_error']:.0f}x" if OURS in medians else ""
            ttfts = (f"{run[key]:.2f}" for key in ("ttft", "true_ttft", "ttft_error"))
            rest = f"{run['tpot_error']:.2%}", f"{run['tok_s']:,.0f}", f"{run['of_ideal']:.1%}"
            rows.append((str(load.streams), name, *ttfts, ratio, *rest))
        targets += unfinished({name: len(done) for name, done in seen.items()}, load, runs)
        targets += truth_targets(medians, load.streams)
    print(f"{method(loads[0], runs)}\n")
    header = ("streams", "client", "mean TTFT, ms", "true, ms", "error, ms", "times ours")
    table((*header, "TPOT error", "tok/s", "of ideal"), rows)
    return targets


def truth_targets(medians: dict[str, Run], streams: int) -> Iterator[Target]:
    if not (ours := medians.get(OURS)):
        return
    error, at = ours["ttft_error"], f"at {streams} streams"
    yield f"TTFT error {at} at most 5 ms", f"{error:.2f} ms", error <= 5
    if peers := [run["ttft_error"] for name, run in medians.items() if name != OURS]:
        best = min(peers)
        yield f"TTFT error {at} at most 1/20 of the best peer's", f"1/{best / error:.0f}", error <= best / 20
    if streams == TARGET_STREAMS:
        yield f"TPOT error {at} at most 1%", f"{ours['tpot_error']:.2%}", ours["tpot_error"] <= 0.01
        yield f"throughput {at} at least 97% of ideal", f"{ours['of_ideal']:.1%}", ours["of_ideal"] >= 0.97


def agreement(clients: dict[str, Generator], loads: Sequence[Load], runs: int) -> list[Target]:
    rows, targets = [], []
    # A server's first requests are slow, and would count against whoever goes first.
    list(in_turn({"warm-up": servegate}, loads[-1], 1))
    for load in loads:
        seen: dict[str, list[Figures]] = {name: [] for name in clients}
        for name, figures in in_turn(clients, load, runs):
            seen[name] += [figures] if figures else []
        targets += unfinished({name: len(done) for name, done in seen.items()}, load, runs)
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


def in_turn(clients: dict[str, Generator], load: Load, runs: int) -> Iterator[tuple[str, Figures | None]]:
    """Interleaved, so that a drift of the machine falls on all alike."""
    for run in range(1, runs + 1):
        for name, client in clients.items():
            figures, label = None, f"{load.streams} streams, run {run}, {name}"
            try:
                figures = client(load)
                print(f"{label}: {figures}", file=sys.stderr)
            except RunError as error:
                print(f"{label} failed: {error}", file=sys.stderr)
            yield name, figures


def unfinished(counts: dict[str, int], load: Load, runs: int) -> list[Target]:
    return [
        (f"every run of {name} at {load.streams} streams succeeds", f"{count} of {runs}", False)
        for name, count in counts.items()
        if count < runs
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
