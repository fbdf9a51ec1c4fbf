"""The load client's peak memory, and its CPU time for each chunk, on 8192/1024 requests.

Prints Markdown. Exits 1 if a request fails or a target is missed.
"""

import argparse
import re
import sys
from contextlib import suppress
from pathlib import Path

import psutil
from load_generators import Load, Unwatched, measure
from metronome import MODEL, SOURCE, metronome

INPUT, OUTPUT = 8192, 1024
TTFT_MS, ITL_MS = 50, 3
LIMITS_MB = {2560: 500, 25600: 1000}


def peak_mb(pid: int) -> float:
    found = re.search(r"VmHWM:\s*(\d+)", Path(f"/proc/{pid}/status").read_text())
    return int(found[1]) * 1024 / 1e6 if found else 0


class Sampler(Unwatched):
    """Reads the workers' high-water marks while they are still there."""

    def __init__(self, server: int) -> None:
        self._server = server
        self.peaks: dict[int, float] = {}

    def check(self) -> None:
        for worker in psutil.Process().children():
            if worker.pid != self._server:
                with suppress(OSError):
                    self.peaks[worker.pid] = max(self.peaks.get(worker.pid, 0), peak_mb(worker.pid))


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--metronome", type=Path, default=SOURCE, help="the path of metronome.c")
    parser.add_argument("--requests", type=int, nargs="+", default=list(LIMITS_MB))
    parser.add_argument("--streams", type=int, default=256)
    args = parser.parse_args()
    print("| requests | parent, MB | workers, MB | sum, MB | limit, MB | met | worker CPU a chunk, µs |")
    print("|---|---|---|---|---|---|---|")
    good = True
    with metronome(args.metronome, TTFT_MS, ITL_MS) as server:
        # Smallest first, because this process's high-water mark never falls.
        for requests in sorted(args.requests):
            sampler = Sampler(server.pid)
            perf = measure(Load(server.url, MODEL, args.streams, requests, INPUT, OUTPUT), sampler)
            for problem in perf.problems:
                print(problem, file=sys.stderr)
            if perf.failed_requests:
                return 1
            parent, workers = peak_mb(psutil.Process().pid), sum(sampler.peaks.values())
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
