"""Which requests are inside an objective."""

from collections.abc import Sequence

from servegate.gates.workloads.spec import Objective
from servegate.loadgen.messages import RequestRow


def meets(row: RequestRow, objective: Objective) -> bool:
    if row.error is not None:
        return False
    ttft, tpot = row.e2e_ms if row.ttft_ms is None else row.ttft_ms, row.tpot_ms
    if tpot is None:
        # A reply in one piece must come no later than a streamed one would have had to end.
        tpot = (
            (row.e2e_ms - (objective.ttft_ms or 0)) / (row.output_tokens - 1) if row.output_tokens > 1 else 0
        )
    pairs = ((ttft, objective.ttft_ms), (tpot, objective.tpot_ms), (row.e2e_ms, objective.e2e_ms))
    return all(limit is None or value <= limit for value, limit in pairs)


def attained(
    rows: Sequence[RequestRow], objective: Objective | None, *, asked: int, window: float
) -> dict[str, float]:
    """Of the `asked` requests, one that has no row is a miss. `window` is in seconds."""
    if not (objective and rows):
        return {}
    inside = sum(meets(row, objective) for row in rows)
    return {"attainment": inside / max(asked, len(rows)), "goodput_s": inside / window if inside else 0}
