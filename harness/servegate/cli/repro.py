"""Run again exactly what a cell's results record: image digest, model revision, flags, overrides and seeds.

It needs only the cell's folder, so it works on another machine and after the catalog has changed.
Other options go to pytest, such as --cell-repeat=10, --cell-keep or --cell-data=DIR.

  servegate repro results/kimi_k3-vllm
  servegate repro results/kimi_k3-vllm --test=8k1k-c32
"""

import argparse
import shutil
import tempfile
from pathlib import Path

from servegate.catalog.dump import to_yaml
from servegate.cli.pytest_process import PYTEST, call, shipped_tests
from servegate.errors import InputError
from servegate.lifecycle.cases import cases_of
from servegate.lifecycle.repro import BASELINE, pinned
from servegate.record.result import Result
from servegate.record.store import RESULT, find_results, read_result
from servegate.runtimes.overlay import FOLDER as OVERLAY


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("folder", type=Path, metavar="RESULTS/CELL", help="the folder that holds result.json")
    parser.add_argument("--test", action="append", default=[], help="only this task or point; repeatable")
    parser.set_defaults(rest=[])


def run(args: argparse.Namespace) -> int:
    folder, *others = find_results([args.folder])
    if others:
        raise InputError(f"{args.folder} holds {len(others) + 1} cells; give one, such as {folder}")
    result = read_result(folder)
    # A copy, because the new run may move this very folder to attempts/.
    with tempfile.TemporaryDirectory(prefix="servegate-repro-") as scratch:
        copy = Path(scratch)
        shutil.copy(folder / RESULT, copy)
        (copy / BASELINE).mkdir()
        for name in (BASELINE, OVERLAY):
            if (folder / name).is_dir():
                shutil.copytree(folder / name, copy / name, symlinks=True, dirs_exist_ok=True)
        cell = pinned(result, copy)
        (copy / "cell.yaml").write_text(to_yaml([cell]), encoding="utf-8")
        flags = [*_as_before(result, copy), *args.rest]
        if own := [test for test in args.test if "::" in test]:
            if own != args.test:
                raise InputError("--test: give either your own tests or the cell's tasks and points")
            return call([*PYTEST, *(test.partition("[")[0] for test in own), *flags])
        known = [case.test for case in cases_of(cell)]
        for test in args.test:
            if test not in known:
                raise InputError(f"--test={test}: {result.cell} has the tests {', '.join(known)}")
        tests = args.test or [test for test in result.planned if test in known]
        return call(shipped_tests([*(f"--cell-test={test}" for test in tests), *flags]))


def _as_before(result: Result, copy: Path) -> list[str]:
    used = result.used
    return [
        f"--cell-catalog={copy / 'cell.yaml'}",
        f"--cell={result.cell}",
        f"--cell-again={copy}",
        f"--cell-baselines={copy / BASELINE}",
        *([f"--cell-data={used.data}"] if used.data and Path(used.data).is_dir() else []),
        *([f"--cell-url={used.url}"] if used.url else []),
    ]
