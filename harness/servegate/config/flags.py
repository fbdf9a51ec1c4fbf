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
    add("--cell", metavar="ID", action="append", default=[], help="select a cell by id or glob; repeatable")
    add_definition_flags(add)


def add_definition_flags(add: Add) -> None:
    """Where cells come from, and what is changed in them."""
    many = {"action": "append", "default": []}
    add("--cell-catalog", metavar="PATH", type=Path, help="your cells: a file or folder; repeatable", **many)
    add("--cell-image", metavar="REF", help="use this image in every cell; all must have one backend")
    text = "change a key of the cells for this run, as in accuracy.gsm8k.limit=50; repeatable"
    add("--cell-set", metavar="KEY=VALUE", help=text, **many)


def add_filter_flags(add: Add) -> None:
    """pytest's own two, for the commands that select as it does."""
    text = 'select by model or tag, and narrow by backend or kind of test: "kimi_k3 and sglang and accuracy"'
    add("-m", dest="markexpr", default="", metavar="EXPR", help=text)
    add(
        "-k",
        dest="keyword",
        default="",
        metavar="EXPR",
        help="keep only the tests whose names match, as in -k gsm8k",
    )


def add_place_flags(add: Add) -> None:
    """Where a server runs, and where its files are."""
    text = "what runs the servers, in place of each cell's `runtime`"
    add("--cell-runtime", metavar="{docker,podman,enroot,process,...}", help=text)
    text = "read gsm8k from DIR/gsm8k/test.jsonl and train.jsonl, instead of downloading it"
    add("--cell-data", metavar="DIR", type=Path, help=text)
    add_results_flag(add)


def add_results_flag(add: Add, text: str = "where results are written; default: results") -> None:
    add("--cell-results", metavar="DIR", type=Path, default=Path("results"), help=text)


def add_baselines_flag(add: Add) -> None:
    text = "the baselines to compare with; default: fixtures/baselines, here or in a folder above"
    add("--cell-baselines", metavar="DIR", type=Path, help=text)


def add_run_flags(add: Add) -> None:
    """How the tests are run."""
    switch = {"action": "store_true"}
    add("--cell-url", metavar="URL", help="test the server at URL instead of starting one (one cell)")
    add_baselines_flag(add)
    text = "for CI: fail a cell that this machine cannot run (verdict `node`), instead of skipping it"
    add("--cell-strict", help=text, **switch)
    text = "for CI: fail a test that no threshold or baseline could judge (verdict `config`)"
    add("--cell-require-gate", help=text, **switch)
    add("--cell-keep", help="leave the server up afterwards, for an hour by default (one cell)", **switch)
    text = "restart a cell up to N times after a node fault, or a crash or hang that may not recur"
    add("--cell-retries", metavar="N", type=at_least(0), default=0, help=text)
    text = "run each cell N times, to see how often it fails"
    add("--cell-repeat", metavar="N", type=at_least(1), default=1, help=text)
    add("--cell-canary", help="run the cheapest cell first, and no other if it is red", **switch)
    add("--cell-profile", help="capture a kernel trace after each performance test", **switch)
    # For `servegate repro` and `servegate submit`.
    add("--cell-again", type=Path, help=argparse.SUPPRESS)
    add("--cell-test", action="append", default=[], help=argparse.SUPPRESS)
    # For one job of many: leave out the tests that take no cell, and the catalogs that cannot be read.
    add("--cell-alone", help=argparse.SUPPRESS, **switch)
