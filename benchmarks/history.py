"""How well `servegate report --history` finds steps and bad nodes, and what it costs. Every run is simulated.

python benchmarks/history.py [--keep DIR]
"""

import argparse
import json
import os
import re
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "tests" / "harness"))

from servegate.analysis.steps import lasting_steps
from servegate.record.verdict import Verdict
from servegate.reports.history.nodes import bad_nodes
from servegate.reports.history.runs import Source, TestRun

from support.nights import CAUSES, broken, cell_run, healthy, write_night

NIGHTS, CELLS, NODES = 60, 100, 8
NOISE, STEP, WITHIN = 0.01, 0.02, 12
SERIES = 4000


def steps(random):
    """The report is made every night, on the nights so far."""

    def noise():
        return 100 * (1 + random.normal(0, NOISE, NIGHTS))

    found = placed = 0
    for _ in range(SERIES):
        start = random.integers(WITHIN, NIGHTS - WITHIN + 1)
        values = noise() * np.where(np.arange(NIGHTS) >= start, 1 - STEP, 1)
        looks = (lasting_steps(values[: start + nights]) for nights in range(WITHIN, 0, -1))
        if step := next((step for look in looks for step in look if step.after < step.before), None):
            found += 1
            placed += abs(step.start - start) <= 2
    quiet = [noise() for _ in range(SERIES)]
    ever = sum(any(lasting_steps(values[:end]) for end in range(NIGHTS + 1)) for values in quiet)
    print(f"{SERIES} series of {NIGHTS} nights, with {NOISE:.0%} noise")
    print(f"  a step of {STEP:.0%} is found within {WITHIN} nights: {found / SERIES:.1%}")
    print(f"  of those, its start is named to within two nights: {placed / found:.1%}")
    print(
        f"  a false step on the last night: {sum(bool(lasting_steps(each)) for each in quiet) / SERIES:.2%}"
    )
    print(f"  a false step on any night: {ever / SERIES:.2%}")
    return found / SERIES >= 0.9 and ever / SERIES < 0.01


def nodes(random, reports=300):
    """Cells land on nodes at random. 2% of runs fail, and a fifth of the cells for three nights."""

    def named(bad_nights):
        history = {}
        for cell in range(CELLS):
            start = random.integers(20) if random.random() < 0.2 else 99
            runs = history[str(cell), "gsm8k"] = []
            for night, node in enumerate(random.integers(NODES, size=20)):
                red = (
                    random.random() < 0.02
                    or 0 <= night - start < 3
                    or (not node and night >= 20 - bad_nights)
                )
                verdict = Verdict.CRASHED if red else Verdict.PASSED
                runs.append(TestRun(Source(night, "", "", None), verdict, (), str(node), str(night), "", ()))
        return {node.name for node in bad_nodes(history)}

    print(f"{reports} reports on {CELLS} cells and {NODES} nodes")
    print(f"  a sound node is named: {sum(bool(named(0)) for _ in range(reports)) / reports:.1%}")
    for nights in (1, 2):
        share = sum("0" in named(nights) for _ in range(reports)) / reports
        print(f"  a node that has failed everything for {nights} of the nights is named: {share:.1%}")


def write_history(root, random, nights):
    """Half the cells have a step in their last twelve nights, and on the last night the others are red."""
    for night in range(nights + 1):
        runs = []
        for cell in range(CELLS):
            speed = 1 - STEP * (cell % 2 and night > nights - WITHIN)
            outcomes = healthy(*speed * (1 + random.normal(0, NOISE, 3)), samples=60)
            if not cell % 2 and night >= nights - (cell % 3 > 0) * 4:
                outcomes = broken(CAUSES[cell % 3], random.integers(8))
            runs.append(cell_run(f"model{cell}-vllm", night, outcomes, node=random.integers(NODES)))
        write_night(root / ("results" if night == nights else f"history/night-{night}"), runs)


def report(root, *flags):
    """Its output, seconds and megabytes."""
    command = [sys.executable, "-m", "servegate", "report", "results", "--history=history", *flags]
    began = time.perf_counter()
    with subprocess.Popen(command, cwd=root, stdout=subprocess.PIPE, text=True) as process:
        output = process.stdout.read()
        usage = os.wait4(process.pid, 0)[2]
    return output, time.perf_counter() - began, usage.ru_maxrss / 1000


def cost(root, random):
    costs = []
    for nights in (NIGHTS, 10 * NIGHTS):
        write_history(folder := root / str(nights), random, nights)
        size = sum(file.stat().st_size for file in folder.rglob("*") if file.is_file()) / 1e6
        summary, seconds, megabytes = report(folder)
        costs.append((seconds, megabytes))
        print(f"{nights} nights of {CELLS} cells, as results and as junit, {size:,.0f} MB of files")
        print(f"  summarised in {seconds:.1f} s and {megabytes:.0f} MB")
        if nights == NIGHTS:
            shown = re.sub(r"</summary>.*?</details>|^```$", "", summary, flags=re.DOTALL | re.MULTILINE)
            print(f"  50 red cells from 3 causes take {len(list(filter(None, shown.splitlines())))} lines")
            points = [row for row in json.loads(report(folder, "--format=json")[0]) if "total_tok_s" in row]
            print(f"  points with a step: {sum('steps' in row for row in points)} found of {len(points)}")
    growth = np.divide(costs[1], costs[0])
    print(f"ten times the history takes {growth[0]:.1f} times as long and {growth[1]:.1f} times the memory")
    return costs[0][0] < 10 and costs[0][1] < 500 and max(growth) < 11


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--keep", type=Path, metavar="DIR", help="write the simulated nights here")
    keep = parser.parse_args().keep
    met = steps(np.random.default_rng(1))
    nodes(np.random.default_rng(2))
    with tempfile.TemporaryDirectory() as folder:
        met &= cost(keep or Path(folder), np.random.default_rng(3))
    return 0 if met else 1


if __name__ == "__main__":
    sys.exit(main())
