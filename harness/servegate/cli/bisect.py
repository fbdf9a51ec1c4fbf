"""Find the first image on which a cell fails as it does on the newest.

Give the images oldest first. One that fails in another way, or cannot be tested, is stepped around.
After an interruption the same command carries on. Other options go to pytest, such as -m accuracy.

  servegate bisect kimi_k3-vllm --images nightly-0801 nightly-0802 nightly-0803
  servegate bisect kimi_k3-vllm --images tags.txt
"""

import argparse
import hashlib
import json
from pathlib import Path

from servegate.analysis.bisection import Bisection, ended, failures, lasting
from servegate.catalog.cell import Cell
from servegate.catalog.dump import definition
from servegate.catalog.names import tidy
from servegate.cli import BAD_INPUT, INTERRUPTED, cells
from servegate.cli.run import call, shipped_tests, with_own_tests
from servegate.config.flags import add_baselines_flag, add_results_flag
from servegate.config.options import baselines_to_read
from servegate.errors import InputError
from servegate.gates.base import cases_of
from servegate.gates.baseline import load_baseline
from servegate.record.result import Result
from servegate.record.store import RESULT
from servegate.reports.inputs import gather
from servegate.reports.status import tally
from servegate.runner.preflight import require_sound
from servegate.text import hint, printable


def configure(parser: argparse.ArgumentParser) -> None:
    cells.add_one_cell(parser)
    parser.add_argument("--images", nargs="+", required=True, metavar="REF", help="images, or a file of them")
    text = "only this test, as the report names it; repeatable"
    parser.add_argument("--test", action="append", default=[], metavar="NAME", help=text)
    add_results_flag(parser.add_argument)
    add_baselines_flag(parser.add_argument)
    parser.add_argument("--fresh", action="store_true", help="run again what an earlier bisect has run")
    parser.set_defaults(rest=[])


def run(args: argparse.Namespace) -> int:
    images = _images(args.images)
    args.cell_image = images[0]
    cell = require_sound(cells.the_cell(args, "bisect"))
    flags = [f"--cell={cell.id}", "--cell-alone", *(f"--cell-catalog={path}" for path in args.cell_catalog)]
    flags += [f"--cell-baselines={args.cell_baselines}"] if args.cell_baselines else []
    own = _own_tests(args.test, cell)
    rest = [*(f"--cell-test={test}" for test in args.test), *args.rest]
    flags += [*(f"--cell-set={change}" for change in args.cell_set), *rest]
    # An earlier run stands only while all that it was judged by is the same.
    baseline = load_baseline(baselines_to_read(args.cell_baselines), cell.id)
    asked = [definition(cell) | {"image": None}, rest, baseline and baseline.model_dump(mode="json")]
    search, folders = Bisection(images), {}
    while (index := search.next_to_try()) is not None:
        image = images[index]
        key = hashlib.sha256(json.dumps([image, *asked], sort_keys=True).encode()).hexdigest()
        results = args.cell_results / "bisect" / f"{tidy(image.rpartition('/')[2])[:40]}-{key[:8]}"
        folders[index] = folder = results / cell.id
        result, note = None if args.fresh else _stored(folder), "as found before"
        if not (result and lasting(result)):
            _say(f"trying {image}")
            words = ["-q", *flags, f"--cell-image={image}", f"--cell-results={results}"]
            status = call(with_own_tests(own, words) if own else shipped_tests(words))
            result, note = _stored(folder) if status in (0, 1) else None, str(folder)
            if not (result and ended(result)):
                _say("that run did not come to an end; the same command carries on from here")
                return status if status in (INTERRUPTED, BAD_INPUT) else 1
        known = search.sought
        search.results[index] = result
        # Until the newest image has run, it is not known which failure is the bad one.
        state = "red" if failures(result) and not search.sought else search.states[index]
        _say(f"{image} is {state} ({note})")
        if search.sought != known:
            _say(f"following {search.sought}")
    if search.ungated:
        _say(
            f"{cell.id} has no gate that could decide {', '.join(search.ungated)}, so a worse figure may "
            "pass as good; set a threshold, or store a good image's run with `servegate baseline add`"
        )
    if search.sought:
        _say(f"the failure is {search.sought}")
    _say(search.conclusion())
    _print_table(search, folders)
    return 0 if search.found else 1


def _images(given: list[str]) -> list[str]:
    if len(given) == 1 and Path(given[0]).is_file():
        lines = Path(given[0]).read_text(encoding="utf-8-sig", errors="replace").splitlines()
        given = [image for line in lines for image in line.partition("#")[0].split()]
    if len(images := list(dict.fromkeys(given))) < 2:
        raise InputError("--images: give two or more images, oldest first, or a file with one on each line")
    return images


def _own_tests(tests: list[str], cell: Cell) -> list[str]:
    """The functions of the user's that are among them."""
    known = [case.test for case in cases_of(cell)]
    for test in tests:
        file, own, _ = test.partition("::")
        if own and not Path(file).is_file():
            raise InputError(f"--test={test}: there is no {file}; run this in the folder in which it ran")
        if not own and test not in known:
            raise InputError(f"--test={test}: {cell.id} has no such test{hint(test, known)}")
    return list(dict.fromkeys(test.partition("[")[0] for test in tests if "::" in test))


def _stored(folder: Path) -> Result | None:
    """Under --cell-repeat, the first run that failed speaks for the image."""
    if not (folder / RESULT).exists():
        return None
    results = [run.result for run in gather([folder / RESULT]).runs]
    return next(filter(failures, results), results[-1])


def _print_table(search: Bisection, folders: dict[int, Path]) -> None:
    rows = [("image", "state", "verdicts", "folder")]
    for index, (image, state) in enumerate(zip(search.images, search.states, strict=True)):
        outcomes = search.results[index].outcomes if state else []
        verdicts, folder = tally(each.verdict for each in outcomes), str(folders.get(index, ""))
        rows.append((printable(image), state or "not tried", verdicts, printable(folder)))
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        print("  ".join(map(str.ljust, row, widths)).rstrip())


def _say(text: str) -> None:
    print(f"bisect: {printable(text, 4000)}", flush=True)
