"""A plan, for people."""

from collections.abc import Iterator, Sequence

from servegate.gates.base import Case
from servegate.gates.perf.spec import Range
from servegate.gates.traces.spec import Traces
from servegate.record.verdict import FaultError
from servegate.runner.planning import Plan
from servegate.runtimes.docker.images import is_pinned
from servegate.text import counted, escaped


def overview(plans: Sequence[Plan]) -> str:
    downloads = {repo: size for each in plans for repo, size in each.downloads.items()}
    unknown = sum(size is None for size in downloads.values())
    sizes = [f"{known:,.4g} GB"] if (known := sum(filter(None, downloads.values()))) else []
    sizes += [f"{counted(unknown, 'checkpoint')} of unknown size"] if unknown else []
    total = (
        f"{counted(len(plans), 'server start')}, {counted(sum(len(each.cases) for each in plans), 'test')}; "
        f"weights to download: {' and '.join(sizes) or 'none'}; "
        f"roughly {_duration(sum(each.seconds for each in plans))} on one node, without downloads"
    )
    return "\n\n".join([*("\n".join(map(escaped, _lines(each))) for each in plans), total])


def _lines(plan: Plan) -> Iterator[str]:
    cell = plan.setup.cell
    gpus = f"{cell.gpus.count} x {' or '.join(cell.gpus.arch) or 'GPU'}" if cell.gpus.count else "no GPU"
    yield f"{cell.id}: {cell.backend}, {gpus}, roughly {_duration(plan.seconds)}"
    yield f"  markers  {' '.join(cell.markers)}"
    if cell.note:
        yield f"  note     {' '.join(cell.note.split())}"
    pinned = cell.model.revision or not plan.setup.weights
    yield f"  model    {cell.model.repo} {cell.model.revision or ''}".rstrip() + (
        "" if pinned else " (unpinned)"
    )
    if plan.setup.image and cell.image:
        overlay = f", with the overlay {cell.overlay.dockerfile}" if cell.overlay else ""
        yield f"  image    {cell.image}{'' if is_pinned(cell.image) else ' (unpinned)'}{overlay}"
    if cell.offload and (allocation := plan.setup.launch.offload):
        yield f"  offload  {allocation.tier}, {allocation.allocated_gb:,.0f} GB on this node"
    if forced := plan.setup.launch.forced_acceptance:
        yield f"  forced   acceptance length {forced:g}"
    for case in {(case.kind, case.name): case for case in plan.cases}.values():
        if case.kind == "quick_check":
            yield "  check    quick_check: a few short requests"
        elif case.kind != "offload":
            yield f"  {case.kind:<8} {case.name}: {_workload(plan, case)}"


def _workload(plan: Plan, case: Case) -> str:
    cell = plan.setup.cell
    if case.kind == "accuracy":
        task = cell.accuracy[case.name]
        shots = "" if task.shots is None else f", {task.shots}-shot"
        questions = f"{task.limit} questions" if task.limit else "all questions"
        gate = "no threshold" if task.threshold is None else f"threshold {task.threshold:g}"
        return f"{task.task} on {task.api}{shots}, {questions}, {gate}"
    load = cell.perf[case.name]
    levels = ", ".join(
        str(each.concurrency) for each in plan.cases if (each.kind, each.name) == ("perf", case.name)
    )
    limits = ", ".join([*load.at_least, *load.at_most])
    rest = f"concurrency {levels}, {f'limits on {limits}' if limits else 'no limits'}"
    if isinstance(load, Traces):
        return f"{load.duration:g} s of {load.traces}{_traces(plan, load)}, {rest}"
    return f"{_length(load.input)} in, {_length(load.output)} out, {rest}"


def _traces(plan: Plan, load: Traces) -> str:
    from servegate.gates.traces.corpus import inspect

    try:
        figures = inspect(load, plan.setup.cell)
    except FaultError as error:
        return f" ({error})"
    return f" ({figures})" if figures else ""


def _length(length: int | Range) -> str:
    return f"{length.min}-{length.max}" if isinstance(length, Range) else str(length)


def _duration(seconds: float) -> str:
    return f"{seconds / 3600:.1f} h" if seconds >= 5400 else f"{seconds / 60:.0f} min"
