"""What becomes of a fault: its verdict, whether it is retried, and whether it was expected."""

import errno
import traceback
from contextlib import suppress
from typing import get_args

from servegate import registry
from servegate.catalog.cell import KnownFailure
from servegate.errors import InputError
from servegate.record.judgement import Judgement
from servegate.record.result import Outcome
from servegate.record.verdict import NO_GATE, Fault, FaultError, Verdict
from servegate.runner.recorder import Recorder
from servegate.secrets import redact

_NODE_ERRNOS = (errno.ENOSPC, errno.EDQUOT, errno.EROFS, errno.EIO, errno.EMFILE, errno.ENOMEM, errno.EACCES)
TRACEBACK = "internal-error.txt"
INTERRUPTED = Fault(verdict=Verdict.CANCELLED, cause="the run was interrupted")


def fault_of(error: BaseException, recorder: Recorder) -> Fault:
    if isinstance(error, FaultError):
        return error.fault
    if isinstance(error, KeyboardInterrupt):
        return INTERRUPTED
    if isinstance(error, InputError):
        return Fault(verdict=Verdict.CONFIG, cause=str(error))
    if isinstance(error, OSError) and error.errno in _NODE_ERRNOS:
        advice = "Run `servegate doctor` on this node."
        return Fault(verdict=Verdict.NODE, cause=f"this node failed: {error}", advice=advice)
    with suppress(OSError):
        text = redact("".join(traceback.format_exception(error)), recorder.secrets)
        (recorder.folder / TRACEBACK).write_text(text, encoding="utf-8", errors="replace")
    return Fault(
        verdict=Verdict.INTERNAL,
        cause=f"{type(error).__name__}: {error}".splitlines()[0],
        advice=f"This is a bug in {_author(error)}. Please report it, with {TRACEBACK} from the artifacts.",
    )


def _author(error: BaseException) -> str:
    """The package, of all that add a gate, a backend or a runtime, whose code ran last."""
    points = [point for group in get_args(registry.Group) for point in registry.registered(group).values()]
    added = {point.module.partition(".")[0] for point in points} - {"servegate"}
    frames = traceback.walk_tb(error.__traceback__)
    packages = [str(frame.f_globals.get("__name__")).partition(".")[0] for frame, _ in frames]
    return next((name for name in reversed(packages) if name in added), "servegate")


def worth_retrying(outcome: Outcome) -> bool:
    if outcome.fault is None:
        return False
    if outcome.verdict in (Verdict.CRASHED, Verdict.HUNG):
        return not outcome.fault.deterministic
    return outcome.verdict is Verdict.NODE


def is_known(outcome: Outcome, known: KnownFailure | None) -> bool:
    if known is None or outcome.verdict != known.verdict:
        return False
    fault = outcome.fault
    if fault and fault.signature == known.signature:
        return True
    return known.signature in outcome.cause or bool(fault and known.signature in fault.evidence)


def flaky(first: Fault) -> Fault:
    cause = f"passed on a retry, after it {first.verdict}: {first.cause}"
    advice = "The failed try is under attempts/. --cell-repeat=N measures how often it happens."
    return first.model_copy(update={"verdict": Verdict.FLAKY, "cause": cause, "advice": advice})


def ungated(why: str, advice: str) -> Fault:
    """`--cell-require-gate`: a measurement that nothing could have failed is no pass."""
    cause = f"--cell-require-gate is given, and {why}"
    return Fault(verdict=Verdict.CONFIG, cause=cause, advice=advice, signature=NO_GATE, deterministic=True)


def unjudged(judgement: Judgement) -> Fault | None:
    """For a measurement that passed."""
    if judgement.gate not in ("none", "inconclusive"):
        return None
    return ungated(
        f"its gate is {judgement.gate}: {judgement.reason}",
        judgement.advice
        or "Run it as its threshold or baseline was measured. If these figures are right, "
        "store them with `servegate baseline add`; --replace drops stored runs that were measured otherwise.",
    )
