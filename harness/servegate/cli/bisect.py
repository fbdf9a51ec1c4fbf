"""Find the first image on which a cell goes bad.

Give the images oldest first. An image that gives `node` or `config` is stepped around. After an
interruption the same command carries on. Other options go to pytest, such as -m accuracy.

  servegate bisect kimi_k3-vllm --images nightly-0801 nightly-0802 nightly-0803
  servegate bisect kimi_k3-vllm --images tags.txt
"""

import argparse
import hashlib
import json
from pathlib import Path

from servegate.catalog.dump import definition
from servegate.cli import BAD_INPUT, INTERRUPTED, cells
from servegate.cli.pytest_process import call, shipped_tests
from servegate.errors import InputError
from servegate.lifecycle.bisection import State, bounds, next_to_try, state_of
from servegate.lifecycle.preflight import require_sound
from servegate.record.store import RESULT, read_result
from servegate.record.verdict import Verdict


def configure(parser: argparse.ArgumentParser) -> None:
    cells.add_one_cell(parser)
    parser.add_argument("--images", nargs="+", required=True, metavar="REF", help="images, or a file of them")
    parser.add_argument(
        "--cell-results", type=Path, default=Path("results"), metavar="DIR", help="default: results"
    )
    parser.add_argument("--fresh", action="store_true", help="run again what an earlier bisect has run")
    parser.set_defaults(rest=[])


def run(args: argparse.Namespace) -> int:
    images = _images(args.images)
    args.cell_image = images[0]
    cell = require_sound(cells.the_cell(args, "bisect"))
    flags = [f"--cell={cell.id}", *(f"--cell-catalog={path}" for path in args.cell_catalog)]
    flags += [*(f"--cell-set={change}" for change in args.cell_set), *args.rest]
    states: list[State | None] = [None] * len(images)
    while (index := next_to_try(states)) is not None:
        image = images[index]
        key = json.dumps([image, definition(cell) | {"image": None}, args.rest], sort_keys=True)
        results = args.cell_results / "bisect" / hashlib.sha256(key.encode()).hexdigest()[:12]
        states[index] = None if args.fresh else _earlier(results / cell.id)
        note = "as found before" if states[index] else str(results / cell.id)
        if states[index] is None:
            print(f"bisect: trying {image}", flush=True)
            status = call(shipped_tests(["-q", *flags, f"--cell-image={image}", f"--cell-results={results}"]))
            states[index] = state_of(read_result(results / cell.id)) if status in (0, 1) else None
            if states[index] is None:
                print("bisect: that run did not come to an end; the same command carries on from here")
                return status if status in (INTERRUPTED, BAD_INPUT) else 1
        print(f"bisect: {image} is {states[index]} ({note})", flush=True)
    return _conclude(images, states)


def _images(given: list[str]) -> list[str]:
    if len(given) == 1 and Path(given[0]).is_file():
        lines = Path(given[0]).read_text(encoding="utf-8-sig", errors="replace").splitlines()
        given = [image for line in lines for image in line.partition("#")[0].split()]
    if len(images := list(dict.fromkeys(given))) < 2:
        raise InputError("--images: give two or more images, oldest first, or a file with one on each line")
    return images


def _earlier(folder: Path) -> State | None:
    """A node's fault may have passed, so it is tried again."""
    if not (folder / RESULT).exists():
        return None
    result = read_result(folder)
    return None if any(each.verdict is Verdict.NODE for each in result.outcomes) else state_of(result)


def _conclude(images: list[str], states: list[State | None]) -> int:
    good, bad = bounds(states)
    if bad is None:
        print("bisect: no image is bad" if good is not None else "bisect: no image could be tested")
    elif good is None:
        print(f"bisect: the oldest image that runs, {images[bad]}, is already bad; add older ones")
    elif bad - good > 1:
        print(f"bisect: the first bad image is one of {', '.join(images[good + 1 : bad + 1])}")
    else:
        print(f"bisect: the first bad image is {images[bad]}, and the last good one {images[good]}")
    return 1 if good is None or bad is None else 0
