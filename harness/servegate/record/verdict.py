"""Verdicts, and the fault that explains one."""

from enum import StrEnum
from typing import Annotated, Literal

from pydantic import ValidatorFunctionWrapHandler, WrapValidator

from servegate.record import Record

NO_GATE = "no_gate"
"""The signature of a test that `--cell-require-gate` turned down."""
NOT_APPLICABLE = "not_applicable"
"""The signature of a test that is skipped on any node, and so under `--cell-strict` too."""
OWN_TEST = "own_test"
"""The signature of an exception in a user's own test, which keeps pytest's account of it."""


class Verdict(StrEnum):
    """How a test ended."""

    PASSED = "passed"
    REGRESSED = "regressed"
    INVALID = "invalid"
    CRASHED = "crashed"
    HUNG = "hung"
    NODE = "node"
    CONFIG = "config"
    FLAKY = "flaky"
    CANCELLED = "cancelled"
    INTERNAL = "internal"
    KNOWN_FAILURE = "known_failure"
    SKIPPED = "skipped"

    @property
    def known(self) -> bool:
        """False for one that a later release stored. It is red, as nothing here can vouch for it."""
        return self.name in Verdict.__members__

    @property
    def junit(self) -> Literal["passed", "failure", "error", "skipped"]:
        if self is Verdict.PASSED:
            return "passed"
        if self is Verdict.REGRESSED:
            return "failure"
        return "skipped" if self in (Verdict.SKIPPED, Verdict.KNOWN_FAILURE) else "error"

    @property
    def red(self) -> bool:
        return self.junit in ("failure", "error")


def _stored(value: object, known: ValidatorFunctionWrapHandler) -> object:
    if not isinstance(value, str) or not value or value in list(Verdict):
        return known(value)
    # Not the enum's `_missing_`, which would also let a mistyped verdict into a user's signatures.
    later = str.__new__(Verdict, value)
    later._name_, later._value_ = f"?{value}", str(value)
    return later


StoredVerdict = Annotated[Verdict, WrapValidator(_stored)]


class Fault(Record):
    """Why there is no measurement to trust, and whose doing that is."""

    verdict: StoredVerdict
    cause: str
    """One line."""
    evidence: str = ""
    """The line of the log, or the reading, that shows it."""
    advice: str = ""
    signature: str | None = None
    deterministic: bool = False
    """A retry would end the same way."""
    log_tail: list[str] = []
    role: str | None = None
    """`prefill`, `decode` or `router`, where one of a cell's roles failed first."""
    host: str | None = None
    """The node on which it happened, for a cell that spans several."""
    culprit: str | None = None
    """The gate or the package that has the bug, where an `internal` fault is not servegate's own."""


class FaultError(Exception):
    """Ends a test, or a start, with its `fault`."""

    def __init__(self, fault: Fault) -> None:
        super().__init__(fault.cause)
        self.fault = fault


def fault_error(verdict: Verdict, cause: str, *, evidence: str = "", advice: str = "") -> FaultError:
    return FaultError(Fault(verdict=verdict, cause=cause, evidence=evidence, advice=advice))
