"""A replay of agent traces, under a cell's `perf`."""

from pydantic import PositiveFloat

from servegate.gates.workloads.spec import Workload


class Traces(Workload):
    told_by = "traces"

    traces: str
    """A file or folder of WEKA traces, or the name of an AgentX corpus."""
    duration: PositiveFloat = 3600
    tokenizer: str | None = None
    """Defaults to the model's."""
