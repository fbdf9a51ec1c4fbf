"""Build the selected cells' overlays ahead of time. A run finds them by their content.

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
from servegate.runtimes.docker import overlay
from servegate.runtimes.docker.images import obtain_image
from servegate.runtimes.docker.runtime import image_of

configure = cells.add_flags


def run(args: argparse.Namespace) -> int:
    chosen = cells.selected(args)
    site, display = load_site(), Display(sys.stderr)
    for cell in [require_sound(entry) for entry, _ in chosen]:
        if cell.overlay is None:
            print(f"{cell.id} has no overlay")
            continue
        status = Status(cell.id, display, {})
        with status.phase("pull"):
            base = obtain_image(image_of(cell), status.progress)
        with status.phase("build"), tempfile.TemporaryDirectory(prefix="servegate-build-") as scratch:
            folder = Path(scratch, cell.id)
            record = overlay.stage(cell, cell.overlay, base, folder)
            overlay.build(record, cell.overlay, base, folder, cache=site.cache, progress=status.progress)
        print(cell.id, record.tag)
    return 0 if chosen else NOTHING_SELECTED
