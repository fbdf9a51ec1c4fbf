"""The `--cell` flags, declared once for pytest and for the commands. Every pytest run imports this."""

import argparse
from collections.abc import Callable
from pathlib import Path

Add = Callable[..., object]

PATH_FLAGS = ("--cell-catalog", "--cell-data", "--cell-results", "--cell-baselines")


def at_least(lowest: int) -> Callable[[str], int]:
    def count(text: str) -> int:
        if not text.isdecimal() or int(text) < lowest:
            raise argparse.ArgumentTypeError(f"give a whole number, {lowest} or more")
        return int(text)

    return count


def add_selection_flags(add: Add) -> None:
    add("--cell", metavar="ID", action="append", default=[], help="a cell's id, or a glob; repeatable")
    add_definition_flags(add)


def add_definition_flags(add: Add) -> None:
    """Where cells come from, and what is changed in them."""
    many = {"action": "append", "default": []}
    add("--cell-catalog", metavar="PATH", type=Path, help="more cells: a file or folder; repeatable", **many)
    add("--cell-image", metavar="REF", help="try another image; the cells must share a backend")
    add("--cell-set", metavar="KEY=VALUE", help="change a field: accuracy.gsm8k.limit=50; repeatable", **many)


def add_filter_flags(add: Add) -> None:
    """pytest's own two, for the commands that select as it does."""
    text = 'by marker: "kimi_k3 and sglang and accuracy"'
    add("-m", dest="markexpr", default="", metavar="EXPR", help=text)
    add("-k", dest="keyword", default="", metavar="EXPR", help="only the tests whose names match")


def add_place_flags(add: Add) -> None:
    """Where a server runs, and where its files are."""
    text = "run the servers this way, whatever the cells say; a package may add more ways"
    add("--cell-runtime", metavar="{docker,podman,enroot,process,...}", help=text)
    add("--cell-data", metavar="DIR", type=Path, help="holds gsm8k/test.jsonl and gsm8k/train.jsonl")
    add_results_flag(add)


def add_results_flag(add: Add, text: str = "default: results") -> None:
    add("--cell-results", metavar="DIR", type=Path, default=Path("results"), help=text)


def add_baselines_flag(add: Add) -> None:
    text = "gate on these; default: fixtures/baselines, here or in a folder above"
    add("--cell-baselines", metavar="DIR", type=Path, help=text)


def add_run_flags(add: Add) -> None:
    """How the tests are run."""
    switch = {"action": "store_true"}
    add("--cell-url", metavar="URL", help="use a server that is already up (one cell)")
    add_baselines_flag(add)
    add("--cell-strict", help="for CI: a cell that would be skipped is `node` instead", **switch)
    add("--cell-require-gate", help="for CI: an ungated or inconclusive test is `config`", **switch)
    add("--cell-keep", help="leave the server up afterwards, until its lease expires (one cell)", **switch)
    text = "restart a cell up to N times after a node fault, or a crash or hang that may not recur"
    add("--cell-retries", metavar="N", type=at_least(0), default=0, help=text)
    text = "run each cell N times, for a failure rate"
    add("--cell-repeat", metavar="N", type=at_least(1), default=1, help=text)
    add("--cell-canary", help="run the cheapest cell first, and no other if it is red", **switch)
    add("--cell-profile", help="capture a kernel trace after each perf point", **switch)
    # For `servegate repro` and `servegate submit`.
    add("--cell-again", type=Path, help=argparse.SUPPRESS)
    add("--cell-test", action="append", default=[], help=argparse.SUPPRESS)
    # For one job of many: leave out the tests that take no cell, and the catalogs that cannot be read.
    add("--cell-alone", help=argparse.SUPPRESS, **switch)
