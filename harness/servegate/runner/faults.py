"""What becomes of a fault: its verdict, whether it is retried, and whether it was expected."""

import errno
import traceback
from contextlib import suppress
from types import FrameType
from typing import get_args

from pydantic import ValidationError

from servegate import registry
from servegate.catalog.cell import KnownFailure
from servegate.errors import InputError
from servegate.gates.base import Gate
from servegate.record.judgement import Judgement
from servegate.record.result import Outcome
from servegate.record.verdict import NO_GATE, Fault, FaultError, Verdict
from servegate.runner.recorder import Recorder
from servegate.secrets import redact
from servegate.text import listed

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
    report = f"Please report it, with {TRACEBACK} from the artifacts."
    if not (last := _last_added_frame(error)):
        return bug(_one_line(error), "servegate", advice=report)
    frame, line = last
    gate = each.name if isinstance(each := frame.f_locals.get("self"), Gate) else None
    fault = bug(_one_line(error), str(frame.f_globals["__name__"]), gate=gate, advice=report)
    fault.evidence = f"in {frame.f_code.co_name}, at {frame.f_code.co_filename}:{line}"
    return fault


def bug(cause: str, module: str, *, gate: str | None = None, advice: str = "") -> Fault:
    """A mistake in that module's code."""
    package = module.partition(".")[0]
    culprit = f"the gate {gate} of {package}" if gate else f"the package {package}"
    return Fault(
        verdict=Verdict.INTERNAL,
        cause=cause,
        advice=f"This is a bug in {package}. {advice}".strip(),
        culprit=None if package == "servegate" else f"{culprit} (a bug)",
    )


def _one_line(error: BaseException) -> str:
    if not isinstance(error, ValidationError):
        return f"{type(error).__name__}: {error}".splitlines()[0]
    # Its first line only counts the errors.
    found = (f"{'.'.join(map(str, [error.title, *each['loc']]))}: {each['msg']}" for each in error.errors())
    return f"ValidationError: {listed(found)}"


def _last_added_frame(error: BaseException) -> tuple[FrameType, int] | None:
    """The last to run in another package that adds a gate, a backend or a runtime, with its line."""
    points = [point for group in get_args(registry.Group) for point in registry.registered(group).values()]
    added = {point.module.partition(".")[0] for point in points} - {"servegate"}
    for frame, line in reversed(list(traceback.walk_tb(error.__traceback__))):
        if str(frame.f_globals.get("__name__")).partition(".")[0] in added:
            return frame, line
    return None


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
