"""How a run was asked for, apart from which cells it has."""

import os
import uuid
from argparse import Namespace
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Self
from urllib.parse import urlsplit

from servegate import bundled
from servegate.catalog.cell import ATTACHED, definite_runtimes
from servegate.config.site import NAME, Site, load_site
from servegate.errors import InputError
from servegate.record.store import read_result
from servegate.text import hint, shown

_BASELINES = Path("fixtures", "baselines")


@dataclass(frozen=True)
class Options:
    site: Site
    results: Path = Path("results")
    data: Path | None = None
    baselines: Path | None = None
    no_baseline: str = ""
    """The note for a cell that has none, which says where it was looked for."""
    runtime: str | None = None
    """In the place of each cell's own."""
    url: str | None = None
    strict: bool = False
    require_gate: bool = False
    keep: float | None = None
    """Seconds for which the server stays up after the run."""
    retries: int = 0
    profile: bool = False
    series: str | None = None
    """Names the runs of one `--cell-repeat`."""
    seed: int = 42
    drafts: Mapping[str, str | None] = field(default_factory=dict)
    """The revisions of draft models, when an earlier run is repeated."""
    commits: Mapping[str, str] = field(default_factory=dict)
    """Where its overlay's inputs came from, which their copies no longer tell."""
    overridden: tuple[str, ...] = ()
    """The keys that were overridden in that run."""

    @classmethod
    def for_serving(cls, args: Namespace) -> Self:
        """From the flags of `add_place_flags`. Paths are fixed now, as a test may change folder."""
        results = args.cell_results.expanduser().absolute()
        data = args.cell_data.expanduser().absolute() if args.cell_data else None
        return cls(load_site(), results=results, data=data, runtime=forced_runtime(args))

    @classmethod
    def for_testing(cls, args: Namespace) -> Self:
        """From those and the flags of `add_run_flags`."""
        options = cls.for_serving(args)
        options = replace(
            options,
            baselines=baselines_to_read(args.cell_baselines),
            no_baseline=_no_baseline(args),
            url=_root_url(args.cell_url, options.site) if args.cell_url is not None else None,
            runtime=options.runtime if args.cell_url is None else ATTACHED,
            strict=args.cell_strict,
            require_gate=args.cell_require_gate,
            keep=options.site.node.keep if args.cell_keep else None,
            retries=args.cell_retries,
            profile=args.cell_profile,
            series=uuid.uuid4().hex if args.cell_repeat > 1 else None,
        )
        if not args.cell_again:
            return options
        used = read_result(args.cell_again).used
        return replace(
            options,
            seed=options.seed if used.seed is None else used.seed,
            drafts=used.drafts,
            commits=used.overlay.commits if used.overlay else {},
            overridden=tuple(used.overridden),
            require_gate=options.require_gate or used.require_gate,
        )


def forced_runtime(args: Namespace) -> str | None:
    name: str | None = args.cell_runtime
    if name is not None and name not in (choices := definite_runtimes()):
        raise InputError(f"--cell-runtime: invalid choice: {name!r}{hint(name, choices)}")
    return name


def baselines_to_read(given: Path | None) -> Path:
    if given is None:
        return _own_baselines() or bundled.FIXTURES / "baselines"
    if not given.expanduser().is_dir():
        raise InputError(f"--cell-baselines={given}: no such folder; `servegate baseline add` makes one")
    return given.expanduser().absolute()


def baselines_to_write() -> Path:
    """The project's own, or else new ones at its top. Never those of an installed servegate."""
    top = _nearest(NAME, ".git") or Path.cwd()
    return _own_baselines() or top / _BASELINES


def _own_baselines() -> Path | None:
    folder = _nearest(f"{_BASELINES}/")
    return folder / _BASELINES if folder else None


def _nearest(*names: str) -> Path | None:
    """The working folder or the first above it that holds one of them, past folders that we may not enter."""
    folders = (Path.cwd(), *Path.cwd().parents)
    return next((each for each in folders if any(os.path.lexists(f"{each}/{name}") for name in names)), None)


def _no_baseline(args: Namespace) -> str:
    if args.cell_again and args.cell_baselines and args.cell_baselines.parent == args.cell_again:
        return "The run that is repeated had no baseline for this cell."
    if args.cell_baselines or _own_baselines():
        return f"{shown(baselines_to_read(args.cell_baselines))} has no baseline for this cell."
    return f"No baseline: there is no {_BASELINES} in {Path.cwd()} or above it, and none ships for this cell."


def _root_url(given: str, site: Site) -> str:
    try:
        url = urlsplit(given if "://" in given else f"http://{given}")
        sound = url.scheme in ("http", "https") and url.hostname and url.port != 0
    except ValueError:
        sound = False
    if not sound:
        raise InputError("--cell-url: give the server's address, such as http://127.0.0.1:8000")
    if url.username or url.password or url.query:
        raise InputError(f"--cell-url: leave out the login and the query; put the key in ${site.api_key_env}")
    return f"{url.scheme}://{url.netloc}{url.path.rstrip('/').removesuffix('/v1')}"
