"""The load client's peak memory, and its CPU time for each chunk, on 8192/1024 requests.

Prints Markdown. Exits 1 if a request fails or a target is missed.
"""

import argparse
import sys

from load_generators import Load, Sampler, measure
from metronome import MODEL, metronome

INPUT, OUTPUT = 8192, 1024
TTFT_MS, ITL_MS = 50, 3
LIMITS_MB = {2560: 500, 25600: 1000}


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--requests", type=int, nargs="+", default=list(LIMITS_MB))
    parser.add_argument("--streams", type=int, default=256)
    args = parser.parse_args()
    print("| requests | parent, MB | workers, MB | sum, MB | limit, MB | met | worker CPU a chunk, µs |")
    print("|---|---|---|---|---|---|---|")
    good = True
    with metronome(TTFT_MS, ITL_MS) as server:
        # Smallest first, because this process's high-water mark never falls.
        for requests in sorted(args.requests):
            sampler = Sampler()
            perf = measure(Load(server.url, MODEL, args.streams, requests, INPUT, OUTPUT), sampler)
            for problem in perf.problems:
                print(problem, file=sys.stderr)
            if perf.failed_requests:
                return 1
            parent, workers = sampler.peaks_mb()
            limit = LIMITS_MB.get(requests)
            met = limit is None or parent + workers < limit
            good &= met
            verdict = f"{limit} | {'yes' if met else '**no**'}" if limit else " | "
            cpu = perf.client["cpu"] * perf.seconds / perf.output_tokens * 1e6
            sizes = f"{parent:.0f} | {workers:.0f} | {parent + workers:.0f}"
            print(f"| {requests} | {sizes} | {verdict} | {cpu:.1f} |", flush=True)
    return 0 if good else 1


if __name__ == "__main__":
    sys.exit(main())
