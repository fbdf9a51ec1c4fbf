"""Run again exactly what a cell's results record: image digest, model revision, flags, overrides and seeds.

The cell comes from its folder, so this works on another machine and after the catalog has changed.
Your own tests are not kept there: for those, run it in the folder in which they ran.
Other options go to pytest, such as --cell-repeat=10, --cell-keep or --cell-data=DIR.

  servegate repro results/kimi_k3-vllm
  servegate repro results/kimi_k3-vllm --test=8k1k-c32
"""

import argparse
import shutil
import tempfile
from pathlib import Path

from servegate import registry
from servegate.catalog.cell import Cell
from servegate.catalog.dump import to_yaml
from servegate.cli import remark
from servegate.cli.run import call, shipped_tests, with_own_tests
from servegate.errors import InputError
from servegate.gates.base import cases_of
from servegate.record.result import Result
from servegate.record.store import BASELINE, KEPT_INPUTS, RESULT, find_results, read_result
from servegate.record.verdict import OWN_TEST
from servegate.runner.repro import departures, pinned, require_secrets


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("folder", type=Path, metavar="RESULTS/CELL", help="the folder that holds result.json")
    parser.add_argument("--test", action="append", default=[], help="only this test; repeatable")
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
        for name in KEPT_INPUTS:
            if (folder / name).is_dir():
                shutil.copytree(folder / name, copy / name, symlinks=True, dirs_exist_ok=True)
        cell = pinned(result, copy)
        own, tests = _tests(result, cell, args.test)
        own = _at_hand(own, result, needed=bool(args.test) or not tests)
        for gate in registry.gates().values():
            cell = gate.restored(cell, [case for case in gate.cases(cell) if case.test in tests], copy)
        (copy / "cell.yaml").write_text(to_yaml([cell]), encoding="utf-8")
        used = result.used
        flags = [f"--cell-catalog={copy / 'cell.yaml'}", f"--cell={result.cell}", f"--cell-again={copy}"]
        flags += [f"--cell-baselines={copy / BASELINE}"]
        flags += [f"--cell-data={used.data}"] if used.data and Path(used.data).is_dir() else []
        flags += [f"--cell-url={used.url}"] if used.url else []
        flags += [*(f"--cell-test={test}" for test in (*own, *tests)), *args.rest]
        require_secrets(result, copy / "cell.yaml", flags)
        for departure in departures(result):
            remark(departure)
        functions = list(dict.fromkeys(test.partition("[")[0] for test in own))
        return call(with_own_tests(functions, flags) if own else shipped_tests(flags))


def _tests(result: Result, cell: Cell, asked: list[str]) -> tuple[list[str], list[str]]:
    """The user's own, and the cell's."""
    known = [case.test for case in cases_of(cell)]
    wanted = asked or list(dict.fromkeys([*result.planned, *_own_red(result)]))
    own, tests = [test for test in wanted if "::" in test], [test for test in wanted if test in known]
    for test in (test for test in wanted if test not in (*own, *tests)):
        if asked:
            names = ", ".join([*known, *(name for name in result.planned if "::" in name)])
            raise InputError(f"--test={test}: {result.cell} has the tests {names}")
        remark(f"{test} is unknown to this servegate, and is left out")
    if wanted and not (own or tests):
        raise InputError(f"{result.cell}: none of its tests is left to run; upgrade servegate")
    return own, tests


def _own_red(result: Result) -> list[str]:
    """Those too that took a measurement, and gave it their verdict."""
    names = {nodeid: test for test, nodeid in result.nodeids.items() if "::" in test}
    red = (each for each in result.outcomes if each.verdict.red)
    own = (
        each.test for each in red if "::" in each.test or (each.fault and each.fault.signature == OWN_TEST)
    )
    return [names.get(result.nodeids.get(test, ""), test) for test in own]


def _at_hand(own: list[str], result: Result, *, needed: bool) -> list[str]:
    """Without a test that was red, the run could pass for one that does not reproduce."""
    absent = [test for test in own if not Path(test.partition("::")[0]).exists()]
    if files := ", ".join(dict.fromkeys(test.partition("::")[0] for test in absent)):
        text = f"{files}: no such file; your own tests are not kept with the results"
        if needed or set(absent) & set(_own_red(result)):
            raise InputError(
                f"{text}, so run this in the folder in which they ran, or name others with --test"
            )
        remark(f"{text}, so these are left out")
    return [test for test in own if test not in absent]
