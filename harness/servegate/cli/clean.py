"""Remove the containers and processes that dead runs left behind.

Those of a live run, and those that servegate did not start, are never touched.
"""

import argparse
import os

from servegate.record.verdict import FaultError
from servegate.runtimes.docker.runtime import DockerRuntime
from servegate.runtimes.orphans import keepalives, sweep
from servegate.runtimes.process_tree import stop_processes

_STOP_SECONDS = 300


def configure(parser: argparse.ArgumentParser) -> None:
    text = "also stop your servers from `serve` and --cell-keep"
    parser.add_argument("--kept", action="store_true", help=text)


def run(args: argparse.Namespace) -> int:
    kept = [process for process in keepalives().values() if process.uids().real == os.getuid()]
    if kept and args.kept:
        print(f"stopping kept servers: {len(kept)}", flush=True)
        stop_processes(kept, _STOP_SECONDS)
    elif kept:
        print(f"kept servers that stay up: {len(kept)}; --kept stops them")
    if not sweep(lambda text: print(text, flush=True)):
        print("no orphans")
    try:
        DockerRuntime.check_daemon()
    except FaultError as error:
        print(f"containers were not looked at, since {error}")
    return 0
