"""Pin each image tag to its digest, and each model's branch to its revision, in the files themselves.

Comments and layout are kept. A tag that has moved is pinned anew; a revision that is a commit stays.
Private registries are asked with your own `docker login`.

  servegate pin my_cells/
  servegate pin my_cells/ --check
"""

import argparse
import re
import sys
from functools import cache
from pathlib import Path

from servegate import bundled
from servegate.assets.hub import list_files
from servegate.catalog.edit import PinSite, pin_sites, rewrite
from servegate.catalog.load import catalog_files, load_catalog
from servegate.errors import InputError
from servegate.record.verdict import FaultError
from servegate.registry import backend_for
from servegate.runtimes.container.images import repository
from servegate.runtimes.docker.images import registry_digest

_COMMIT = re.compile(r"[0-9a-f]{40}")


def configure(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("paths", nargs="*", type=Path, metavar="PATH", help="catalog files or folders")
    add("--cell-catalog", action="append", default=[], type=Path, metavar="PATH", help="the same as PATH")
    add("--check", action="store_true", help="change nothing; exit 1 if anything would change")


def run(args: argparse.Namespace) -> int:
    paths = [*args.paths, *args.cell_catalog]
    if not paths and not (args.check or Path.cwd().is_relative_to(bundled.ROOT)):
        raise InputError("name the catalog files or folders to pin, as in `servegate pin my_cells/`")
    paths = paths or [bundled.CELLS]
    cells = [entry.cell for entry in load_catalog(paths).entries.values() if entry.cell]
    fetched = {cell.model.repo for cell in cells if backend_for(cell).checkpoints(cell)}
    # A model that names no revision may inherit one through `extends`.
    floating = {cell.model.repo for cell in cells if not _COMMIT.fullmatch(cell.model.revision or "")}
    unresolved = changed = 0
    for file in catalog_files(paths):
        changes = {}
        for site in pin_sites(file):
            try:
                new = _pinned(site, fetched & floating)
            except FaultError as error:
                print(f"{file}:{site.line}: {error}: {error.fault.evidence}", file=sys.stderr)
                unresolved += 1
                continue
            if new and new != site.value:
                changes[site], old = new, site.value or "main"
                state = "has moved" if "@" in old else "is not pinned" if args.check else "pinned"
                print(f"{file}:{site.line}: {site.owner}: {site.kind} {state}: {old} -> {new}")
        if not args.check:
            rewrite(file, changes)
        changed += len(changes)
    print(f"{changed} {'to change' if args.check else 'changed'}, {unresolved} could not be resolved")
    return 1 if unresolved or (changed and args.check) else 0


@cache
def _pinned_image(reference: str) -> str:
    tag, at, _ = reference.partition("@")
    # An id, or a digest with no tag, has nothing that could move.
    if reference.startswith("sha256:") or (at and tag == repository(tag)):
        return reference
    return f"{tag}@{registry_digest(tag)}"


def _pinned(site: PinSite, fetched: set[str]) -> str | None:
    if site.kind == "image":
        return _pinned_image(site.value or "")
    if not site.repo or site.repo not in fetched or Path(site.repo).expanduser().is_dir():
        return None
    revision = site.value or "main"
    return None if _COMMIT.fullmatch(revision) else list_files(site.repo, revision).commit
