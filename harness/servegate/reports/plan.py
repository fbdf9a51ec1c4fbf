"""A plan, for people."""

from collections.abc import Iterator, Sequence

from servegate import registry
from servegate.catalog.names import is_pinned
from servegate.runner.planning import Plan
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
    cell = plan.config.cell
    gpus = f"{cell.gpus.count} x {' or '.join(cell.gpus.arch) or 'GPU'}" if cell.gpus.count else "no GPU"
    yield f"{cell.id}: {cell.backend}, {gpus}, roughly {_duration(plan.seconds)}"
    yield f"  markers  {' '.join(cell.markers)}"
    if cell.note:
        yield f"  note     {' '.join(cell.note.split())}"
    pinned = cell.model.revision or not plan.config.weights
    yield f"  model    {cell.model.repo} {cell.model.revision or ''}".rstrip() + (
        "" if pinned else " (unpinned)"
    )
    if plan.runtime.isolated and cell.image:
        overlay = f", with the overlay {cell.overlay.dockerfile}" if cell.overlay else ""
        yield f"  image    {cell.image}{'' if is_pinned(cell.image) else ' (unpinned)'}{overlay}"
    if cell.offload and (allocation := plan.launch.offload):
        yield f"  offload  {allocation.tier}, {allocation.allocated_gb:,.0f} GB on this node"
    if forced := plan.launch.forced_acceptance:
        yield f"  forced   acceptance length {forced:g}"
    for gate in registry.gates().values():
        if cases := [case for case in plan.cases if case.gate is gate]:
            yield from (f"  {line}" for line in gate.describe(cell, cases))


def _duration(seconds: float) -> str:
    return f"{seconds / 3600:.1f} h" if seconds >= 5400 else f"{seconds / 60:.0f} min"
