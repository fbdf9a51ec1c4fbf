"""The checks that need neither a GPU lease nor a download."""

from collections.abc import Callable, Iterable
from functools import partial

from servegate.catalog.cell import Cell
from servegate.catalog.load import Entry
from servegate.gates.traces.spec import Traces
from servegate.node.preflight import PreflightCheck
from servegate.record.verdict import Fault, FaultError, Verdict, fault_error
from servegate.runner.selection import problems_of
from servegate.runtimes.docker.overlay import dockerfile_of


def require(findings: Iterable[PreflightCheck], note: Callable[[str], None] = lambda _: None) -> None:
    for finding in findings:
        if not finding.ok:
            raise finding.error()
        if finding.note:
            note(f"{finding.text}.")


def require_sound(entry: Entry, image_env: dict[str, str] | None = None) -> Cell:
    if problems := problems_of(entry, image_env):
        others = "; ".join(map(str, problems[1:4]))
        advice = "Mend the cell; `servegate check` tries it without a GPU."
        raise fault_error(
            Verdict.CONFIG, str(problems[0]), evidence=others and f"also {others}", advice=advice
        )
    assert entry.cell
    return entry.cell


def offline_faults(cell: Cell) -> list[Fault]:
    """What a run would refuse on any node, beyond the catalog's own checks."""
    from servegate.gates.traces.corpus import inspect

    checks: list[Callable[[], object]] = []
    if cell.runtime == "docker":
        checks.append(partial(image_of, cell))
    if cell.overlay:
        checks.append(partial(dockerfile_of, cell, cell.overlay))
    checks += [partial(inspect, load, cell) for load in cell.perf.values() if isinstance(load, Traces)]
    faults = []
    for check in checks:
        try:
            check()
        except FaultError as error:
            faults.append(error.fault)
    return faults


def image_of(cell: Cell) -> str:
    if not cell.image:
        advice = "Give the cell an `image` (or --cell-image=REF), or set `runtime: process`."
        raise fault_error(Verdict.CONFIG, f"{cell.id}: image: a container needs one", advice=advice)
    return cell.image
