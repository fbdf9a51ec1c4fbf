"""What the harness itself costs: an idle plugin, a large plan, and the gaps around a cell's measurements.

python benchmarks/overhead.py
"""

import io
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from contextlib import redirect_stdout
from functools import partial
from itertools import islice
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "tests" / "harness"))

from servegate import cli

from support.project import POINT, SERVEGATE, Project
from support.standin import read_lines

START_SECONDS = 30
DATA = Path(__file__).resolve().parents[2] / "shared" / "data"


def seconds(*jobs, rounds):
    """The median time of each job, taken in turn after one round that warms up."""
    taken = [[] for _ in jobs]
    for _ in range(rounds + 1):
        for job, times in zip(jobs, taken, strict=True):
            began = time.perf_counter()
            job()
            times.append(time.perf_counter() - began)
    return [statistics.median(times[1:]) for times in taken]


def idle_plugin(folder):
    (folder / "test_one.py").write_text("def test_one():\n    assert True\n")
    env = {name: value for name, value in os.environ.items() if name != "PYTHONDONTWRITEBYTECODE"}
    run = partial(subprocess.run, cwd=folder, env=env, check=True, capture_output=True)
    plain = [sys.executable, "-m", "pytest", "-q", "-m", "not slow"]
    on, off = seconds(partial(run, plain), partial(run, [*plain, "-p", "no:servegate.plugin"]), rounds=15)
    return on / off


def plan_growth(folder):
    """In this process, since an interpreter's start varies by as much as a hundred cells cost."""
    plans = []
    for count in (1, 100, 1000):
        base = {"backend": "vllm", "image": "engine:1", "gpus": {"count": 8}, "perf": {"short": POINT}}
        cells = {f"c{i}": {"extends": "c0", "args": {"--max-num-seqs": i}} for i in range(1, count)}
        catalog = {"model": {"name": "many", "repo": "acme/many"}, "cells": {"c0": base, **cells}}
        (folder / f"{count}.yaml").write_text(json.dumps(catalog, indent=1))
        plans.append(partial(cli.main, ["plan", "-m", "many", f"--cell-catalog={folder}/{count}.yaml"]))
    with redirect_stdout(io.StringIO()):
        start_up, hundred, thousand = seconds(*plans, rounds=15)
    return (thousand - start_up) / (hundred - start_up)


def collection_growth(folder):
    """CPU time, which a busy machine disturbs least."""
    taken = []
    for count in (1, 1340, 13400):
        cell = {"backend": "vllm", "image": "engine:1", "perf": {"short": POINT}}
        cells = {f"c{i}": cell for i in range(count)}
        for first in range(0, count, 1000):
            part = dict(islice(cells.items(), first, first + 1000))
            catalog = {"model": {"name": "many", "repo": "acme/many"}, "cells": part}
            (folder / f"{first}.yaml").write_text(json.dumps(catalog, indent=1))
        before = os.times().children_user
        subprocess.run(
            [*SERVEGATE, "run", "-m", "many", f"--cell-catalog={folder}", "--collect-only", "-q"],
            cwd=folder,
            check=True,
            capture_output=True,
        )
        taken.append(os.times().children_user - before)
    start_up, few, many = taken
    return (many - start_up) / (few - start_up)


def gaps(folder, **tests):
    """From the server's own clock: ready to first request, and last reply to stop signal."""
    project = Project(folder)
    standin = {
        "start_s": START_SECONDS,
        "clock": folder / "clock.jsonl",
        "answers": DATA / "gsm8k" / "test.jsonl",
    }
    project.write(a=project.process(standin=standin, **tests))
    subprocess.run(
        [sys.executable, "-m", "servegate", "run", *project.selection(), f"--cell-data={DATA}"],
        cwd=folder,
        env=project.env,
        check=True,
        capture_output=True,
    )
    events = read_lines(folder / "clock.jsonl")
    ready, stop, requests, replies = (
        [event["time"] for event in events if event["event"] == name]
        for name in ("ready", "stop", "request", "reply")
    )
    # The first request is the readiness probe's.
    return requests[1] - ready[0], stop[0] - replies[-1]


def main():
    with tempfile.TemporaryDirectory() as scratch:
        folders = (Path(tempfile.mkdtemp(dir=scratch)) for _ in range(9))
        rows = [
            ("pytest with no cell, against the plugin switched off", idle_plugin(next(folders)), 1.1, "x"),
            ("plan over 1000 cells, against 100, start-up subtracted", plan_growth(next(folders)), 12, "x"),
            (
                "collection of 13,400 cells, against 1,340, likewise",
                collection_growth(next(folders)),
                12,
                "x",
            ),
        ]
        gsm8k = {"accuracy": {"gsm8k": {"shots": 5, "concurrency": 64}}, "perf": {}}
        point = {"perf": {"8k1k": {"input": 8192, "output": 1024, "concurrency": [8]}}}
        for name, tests in (("all of gsm8k", gsm8k), ("a point of 8192/1024", point)):
            runs = [gaps(next(folders), **tests) for _ in range(3)]
            first, last = map(statistics.median, zip(*runs, strict=True))
            rows += [
                (f"ready to first request, {name}", first, 2, " s"),
                (f"last reply to stop signal, {name}", last, 2, " s"),
            ]
    print("| what | measured | target |\n|---|---|---|")
    for what, value, target, unit in rows:
        print(f"| {what} | {value:.2f}{unit} | at most {target}{unit} |")
    return int(any(value > target for _, value, target, _ in rows))


if __name__ == "__main__":
    sys.exit(main())
