"""Build the selected cells' overlays now, so that a run need not.

An overlay is a Dockerfile on top of a cell's image. A run reuses one that was built from the same inputs.

  servegate build --cell=my-cell --cell-set overlay.inputs.aiter.path=dist/amd_aiter.whl
"""

import argparse
import sys
import tempfile
from pathlib import Path

from servegate.cli import NOTHING_SELECTED, cells
from servegate.config.site import load_site
from servegate.progress import Display, Status
from servegate.runner.preflight import require_sound
from servegate.runtimes.base import runtime_for
from servegate.runtimes.container import overlay
from servegate.runtimes.container.runtime import ContainerRuntime, image_of
from servegate.runtimes.docker.images import DockerImages


def configure(parser: argparse.ArgumentParser) -> None:
    cells.add_flags(parser)
    parser.add_argument("--cell-runtime", choices=("docker", "podman"), help="default: the cell's own")


def run(args: argparse.Namespace) -> int:
    chosen = cells.selected(args)
    site, display = load_site(), Display(sys.stderr)
    for cell in [require_sound(entry) for entry, _ in chosen]:
        if cell.overlay is None:
            print(f"{cell.id} has no overlay")
            continue
        status = Status(cell.id, display, {})
        runtime = runtime_for(cell, args.cell_runtime, site).planned()
        images = runtime.images if isinstance(runtime, ContainerRuntime) else DockerImages()
        if runtime.name == "enroot":
            runtime.check_files()
        with status.phase("pull"):
            base = images.obtain(image_of(cell), status.progress)
        with status.phase("build"), tempfile.TemporaryDirectory(prefix="servegate-build-") as scratch:
            folder = Path(scratch, cell.id)
            record = overlay.stage(cell, cell.overlay, base, folder)
            values = overlay.build_args(cell.overlay, base.id)
            overlay.build(images, record.tag, values, folder, site.cache, status.progress)
        print(cell.id, record.tag)
    return 0 if chosen else NOTHING_SELECTED
