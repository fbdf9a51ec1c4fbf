"""What the gates made of a measurement."""

from typing import Annotated, Literal

from pydantic import GetPydanticSchema

from servegate.record import Record
from servegate.record.verdict import StoredVerdict

GateBasis = Literal["threshold", "baseline", "none", "inconclusive"]
StoredBasis = Annotated[GateBasis, GetPydanticSchema(lambda _, schema_of: schema_of(str))]
"""We write only these, and read any."""


class Check(Record):
    """One metric, held against one limit."""

    metric: str
    gate: StoredBasis
    verdict: StoredVerdict
    text: str
    """One line that a person can act on, with the figures."""
    value: float | None = None
    limit: float | None = None
    """The threshold, or the edge of the baseline's band."""
    reference: float | None = None
    """The baseline's mean."""


class Flip(Record):
    """A question that was right on one side of a comparison, and wrong on the other."""

    index: int
    question: str
    target: str
    before: str
    after: str
    lost: bool


class Sample(Record):
    """An answer that is shown with a failure."""

    index: int
    question: str
    target: str
    text: str


class Paired(Record):
    """A question-by-question comparison. Figures are fractions of the score."""

    questions: int
    before: float
    after: float
    drop: float
    interval: tuple[float, float]
    """Of the drop, at `confidence`."""
    confidence: float = 0.95
    p_value: float
    detectable: float
    """The smallest drop that this comparison could have seen."""
    lost: int
    gained: int
    flips: list[Flip] = []
    """The first few each way, losses first, with the ends of their answers."""


class Judgement(Record):
    """A gate's verdict on a measurement, and the checks behind it."""

    verdict: StoredVerdict
    gate: StoredBasis = "none"
    reason: str = ""
    """One line."""
    advice: str = ""
    checks: list[Check] = []
    paired: Paired | None = None
    notes: list[str] = []
    samples: list[Sample] = []
    evidence: list[str] = []
    """Lines that are shown with a failure."""
    role: str | None = None
    """The role of a cell that a failure is put down to."""
    shortened: bool = False
    """It asked fewer questions than its threshold was set for."""
