"""What the KV proof has read."""

from servegate.catalog.roles import DECODE, PREFILL
from servegate.record import Record
from servegate.record.result import Measurement


class WorkerKv(Record):
    """How one worker's `KvCounters` grew."""

    name: str
    role: str
    prompt_tokens: float | None = None
    computed_tokens: float | None = None
    moved: float | None = None


class KvTransfer(Measurement):
    prompts: int
    prompt_tokens: int
    """As the replies count them."""
    unit: str
    """Of `moved`."""
    workers: list[WorkerKv]

    def total(self, counter: str, *roles: str) -> float | None:
        values = [
            getattr(each, counter) for each in self.workers if each.role in (roles or (PREFILL, DECODE))
        ]
        return sum(filter(None, values)) if any(value is not None for value in values) else None

    @property
    def complete(self) -> bool:
        """The counters have caught up with the replies."""
        served = (self.total("prompt_tokens", role) or 0 for role in (PREFILL, DECODE))
        return min(served) >= self.prompt_tokens and bool(
            self.total("moved") or self.total("computed_tokens", DECODE)
        )

    def figures(self) -> dict[str, float | None]:
        return {
            "prompt_tokens": self.prompt_tokens,
            "recomputed_tokens": self.total("computed_tokens", DECODE),
            f"moved_{self.unit.lower()}": self.total("moved"),
        }
