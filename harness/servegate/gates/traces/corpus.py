"""What a workload's `traces` names, and what can be told of them without a server."""

import hashlib
from dataclasses import dataclass
from pathlib import Path

from servegate.catalog.cell import Cell
from servegate.gates.traces.spec import Traces
from servegate.gates.traces.weka import Trace, read_traces
from servegate.record.verdict import Verdict, fault_error
from servegate.text import counted, nearest

_RELEASES = (
    "062126",
    "061526",
    "061326",
    "with_subagents",
    "with_subagents_060826",
    "with_subagents_060526",
    "with_subagents_060226",
)
CORPORA = tuple(
    f"semianalysis_cc_traces_weka_{release}{cut}" for release in _RELEASES for cut in ("", "_256k")
)
"""Those that AgentX accepts for InferenceX's scenario."""


@dataclass(frozen=True)
class Figures:
    """Of one trace, subagents included."""

    id: str
    requests: int
    peak_context: int
    """The largest input plus output."""
    hit_blocks: int
    """Those that an endless prefix cache would hold."""
    total_blocks: int


@dataclass(frozen=True)
class TraceFigures:
    """Of a file or folder of traces."""

    traces: tuple[Figures, ...]
    sha256: str
    """Of their content, whatever the files' names and layout."""

    def __str__(self) -> str:
        requests = sum(trace.requests for trace in self.traces)
        peak = max(trace.peak_context for trace in self.traces)
        hits = sum(trace.hit_blocks for trace in self.traces)
        blocks = sum(trace.total_blocks for trace in self.traces)
        share = f" ({hits / blocks:.1%})" if blocks else ""
        size = f"{counted(len(self.traces), 'trace')}, {requests} requests, peak context {peak}"
        return f"{size}, possible hits {hits} / {blocks} blocks{share}"


def locate(spec: Traces, cell: Cell) -> Path | None:
    """None for a named corpus."""
    if spec.traces in CORPORA:
        return None
    if spec.traces and (path := cell.locate(spec.traces)).exists():
        return path
    example = nearest(spec.traces, CORPORA) or CORPORA[0]
    raise fault_error(
        Verdict.CONFIG,
        f"traces: {spec.traces!r} is no file, folder or AgentX corpus",
        advice=f"Give a path from the catalog file or the working folder, or a corpus such as {example}.",
    )


def inspect(spec: Traces, cell: Cell) -> TraceFigures | None:
    """Check local traces and give their whole-file figures. None for a named corpus."""
    if (path := locate(spec, cell)) is None:
        return None
    digest = hashlib.sha256()
    traces = []
    for trace in read_traces(path):
        digest.update(_canonical(trace))
        traces.append(figures(trace))
    return TraceFigures(tuple(traces), digest.hexdigest())


def figures(trace: Trace) -> Figures:
    requests = trace.in_order()
    seen: set[int] = set()
    hits = 0
    for request in requests:
        blocks = request.hash_ids
        hits += next((index for index, block in enumerate(blocks) if block not in seen), len(blocks))
        seen.update(blocks)
    return Figures(
        id=trace.id,
        requests=len(requests),
        # AgentX asks for one token where none was recorded.
        peak_context=max(request.input + max(request.output, 1) for request in requests),
        hit_blocks=hits,
        total_blocks=sum(len(request.hash_ids) for request in requests),
    )


def stage(path: Path, folder: Path) -> None:
    """Write the traces as AgentX reads them: one to a file, in plain UTF-8, in their order."""
    folder.mkdir()
    for number, trace in enumerate(read_traces(path)):
        (folder / f"{number:08}.json").write_bytes(_canonical(trace))


def _canonical(trace: Trace) -> bytes:
    return trace.model_dump_json(by_alias=True, exclude_defaults=True).encode()
