"""What a probe stores: in a result, and in a baseline."""

from itertools import chain
from pathlib import Path
from statistics import fmean
from typing import Any, Literal

from servegate.gates.baseline import BaselineEntry
from servegate.record import Record
from servegate.record.masking import Masker
from servegate.record.result import Measurement


class Step(Record):
    """A control or a condition, and how its questions were answered."""

    label: str
    right: int
    asked: int
    state: Literal["held", "failed", "untold"]
    """`untold` is a control that the model cannot do, or a condition that gave nothing to go by."""

    def __str__(self) -> str:
        return f"{self.label} {self.right}/{self.asked}" + {"failed": " ✕", "untold": " ?"}.get(
            self.state, ""
        )


class Logprobs(Record):
    """Each distance is a mean absolute difference of logprobs, in nats."""

    noise: float
    """Between two scorings of the same tokens, in different batches."""
    decode: float
    """Between generating tokens, and scoring them as a prompt."""
    passages: list[str] = []
    """For each fixed passage, its tokens' logprobs in thousandths, without the sign."""

    def distance(self, other: "Logprobs") -> float | None:
        """On the fixed passages. None where the two split them into other tokens."""
        ours, theirs = ([text.split() for text in each.passages] for each in (self, other))
        if not ours or list(map(len, ours)) != list(map(len, theirs)):
            return None
        pairs = zip(chain(*ours), chain(*theirs), strict=True)
        return fmean(abs(int(first) - int(second)) for first, second in pairs) / 1000


class Probe(Measurement):
    steps: list[Step] = []
    trigger: str | None = None
    """The least that fails. After a crash or a hang, what was being asked."""
    failures: list[str] = []
    """A line for each condition that did worse than its control, the trigger's first."""
    evidence: list[str] = []
    """A good and a bad reply."""
    untold: str | None = None
    """Why it could not tell."""
    requests: list[str] = []
    """Files in the cell's folder, to be sent in this order."""
    logprobs: Logprobs | None = None

    @property
    def has_baseline(self) -> bool:
        return self.logprobs is not None

    def figures(self) -> dict[str, float | None]:
        if self.logprobs:
            return {"noise": self.logprobs.noise, "decode_distance": self.logprobs.decode}
        return {}

    def files(self) -> dict[str, str]:
        return dict(zip(("first", "request")[-len(self.requests) :], self.requests, strict=False))


class LogprobBaseline(BaselineEntry):
    runs: dict[str, Logprobs] = {}

    def take(self, run: str, measured: Any, folder: Path, masker: Masker) -> None:
        self.runs[run] = measured.logprobs
