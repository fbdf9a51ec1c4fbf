"""Finds which of a user's own tests each selected cell has, by asking pytest to collect them."""

import argparse
import json
import os
import subprocess
import tempfile
from pathlib import Path
from typing import Any

from servegate.cli import cells, remark
from servegate.cli.run import OWN_TESTS, with_own_tests
from servegate.config.site import load_site
from servegate.errors import InputError
from servegate.gates.base import Case
from servegate.runner.selection import Chosen, catalog_for, named
from servegate.secrets import redact, secret_values
from servegate.text import listed

_COLLECTED = (0, 5)
_LAST_LINES = 40


def selected(args: argparse.Namespace) -> Chosen:
    """Empty only after saying why. Each cell's arguments for `run` are left in `args.own_words`."""
    catalog = catalog_for(args)
    entries = named(catalog, cells=args.cell, markexpr=args.markexpr, unread=not args.cell_alone)
    listing = _collect(args) if entries else {}
    chosen, idle = [], []
    for entry in entries:
        if tests := [(Case(*case), own) for cell, case, own in listing["tests"] if cell == entry.id]:
            chosen.append((entry, list(dict.fromkeys(case for case, _ in tests))))
            narrowed = entry.id in listing["narrowed"]
            paths = args.own_tests if not narrowed or any(own for _, own in tests) else []
            words = [f"{OWN_TESTS}={path}" for path in paths]
            words += [f"--cell-test={own or case.test}" for case, own in tests if narrowed]
            args.own_words[entry.id] = words
        elif entry.id not in listing["narrowed"]:
            idle.append(entry.id)
    if idle:
        remark(f"left out, with no test to run, shipped or of your own: {listed(idle)}")
    if not chosen:
        for line in cells.why_nothing(catalog, args).splitlines():
            remark(line)
    elif not any(own for _, _, own in listing["tests"]):
        remark(f"no test in {', '.join(args.own_tests)} is selected; it must use `server` or `cell`")
    # Or else each job would also run the tests that take no cell.
    args.cell_alone = True
    return chosen


def _collect(args: argparse.Namespace) -> Any:
    flags = ["-m", args.markexpr, "-k", args.keyword, *["--cell-alone"] * args.cell_alone]
    flags += [f"--cell={each}" for each in args.cell]
    flags += [f"--cell-image={args.cell_image}"] if args.cell_image else []
    for name in ("catalog", "set", "test"):
        flags += [f"--cell-{name}={each}" for each in getattr(args, f"cell_{name}")]
    with tempfile.TemporaryDirectory(prefix="servegate-") as folder:
        file = Path(folder, "tests.json")
        flags += ["--collect-only", "-qqq", "--tb=short", "-o", f"cache_dir={folder}", f"--cell-list={file}"]
        done = subprocess.run(
            with_own_tests(args.own_tests, flags),
            env=os.environ | {"PY_COLORS": "0"},
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            errors="replace",
            check=False,
        )
        if done.returncode in _COLLECTED and file.exists():
            return json.loads(file.read_bytes())
    said = redact(done.stdout, secret_values(load_site())).strip().splitlines()[-_LAST_LINES:]
    first = f"{OWN_TESTS}: pytest cannot collect {', '.join(args.own_tests)}"
    raise InputError(
        "\n  ".join([f"{first}; mend them, or install what they import beside servegate", *said])
    )
