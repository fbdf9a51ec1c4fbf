"""The checks that need neither a GPU lease nor a download."""

from collections.abc import Callable, Iterable, Iterator
from functools import partial
from pathlib import Path

from servegate.assets.weights import check_hub
from servegate.backends.launch import Checkpoint
from servegate.catalog.cell import Cell
from servegate.catalog.load import Entry
from servegate.config.options import Options
from servegate.config.site import Site
from servegate.gates.base import all_cases
from servegate.node.gpus import GpuSource
from servegate.node.host import check_host
from servegate.node.preflight import PreflightCheck
from servegate.record.result import Allocation
from servegate.record.verdict import Fault, FaultError, Verdict, fault_error
from servegate.registry import backend_for
from servegate.runner import layout
from servegate.runner.selection import problems_of
from servegate.runtimes.base import Runtime, runtime_for


def require(checks: Iterable[PreflightCheck], note: Callable[[str], None] = lambda _: None) -> None:
    for check in checks:
        if not check.ok:
            raise check.error()
        if check.note:
            note(f"{check.text}.")


def require_sound(entry: Entry, image_env: dict[str, str] | None = None) -> Cell:
    if problems := problems_of(entry, image_env):
        others = "; ".join(map(str, problems[1:4]))
        advice = "Fix the cell; `servegate check` checks it without a GPU."
        raise fault_error(
            Verdict.CONFIG, str(problems[0]), evidence=others and f"also {others}", advice=advice
        )
    assert entry.cell
    return entry.cell


def offline_faults(cell: Cell, site: Site, forced: str | None = None) -> list[Fault]:
    """What a run would refuse on any node, beyond the catalog's own checks."""
    named = {(case.gate_name, case.name): case for case in all_cases(cell)}.values()
    checks: list[Callable[[], object]] = [runtime_for(cell, forced, site).check_files]
    checks.append(partial(layout.pack, cell, layout.node_gpus(site)))
    checks += [partial(case.gate.check_inputs, cell, case, None) for case in named if case.gate]
    faults = []
    for check in checks:
        try:
            check()
        except FaultError as error:
            faults.append(error.fault)
    return faults


def check_node(
    runtime: Runtime,
    source: GpuSource,
    site: Site,
    results: Path,
    pool: Allocation | None = None,
    share: Cell | None = None,
) -> list[PreflightCheck]:
    """For a cell, or its `share` of this node, that fits the GPUs. `pool` is its offload tier's."""
    cell, isolated = share or runtime.cell, not runtime.opens_gpus_as_user()
    most = max((case.connections for case in all_cases(cell)), default=0)
    return check_host(
        cell, source, site, results=results, allocation=pool, isolated=isolated, connections=most
    )


def checkpoints(cell: Cell, options: Options) -> dict[Checkpoint, float | None]:
    """The weights that a cell needs, with their size in GB where the catalog gives it."""
    return {
        Checkpoint(each.repo, options.drafts.get(each.repo) or each.revision): (
            cell.model.size_gb if each.repo == cell.model.repo else None
        )
        for each in backend_for(cell).checkpoints(cell)
    }


def check_weights(cell: Cell, options: Options) -> Iterator[PreflightCheck]:
    """Access and disk, which take seconds to find, before a pull that takes minutes."""
    return (check_hub(each, options.site, size) for each, size in checkpoints(cell, options).items())
