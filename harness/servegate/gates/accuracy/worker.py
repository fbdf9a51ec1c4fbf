"""The process in which lm-eval runs: `python -m servegate.gates.accuracy.worker`."""

import errno
import os
import queue
import signal
import sys
import threading
import traceback

from servegate.gates.accuracy.data import DataUnavailable
from servegate.gates.accuracy.messages import LmEvalJob, LmEvalReport, LmEvalTarget
from servegate.record.verdict import Fault, FaultError, Verdict


def main() -> None:
    reports = os.fdopen(os.dup(sys.stdout.fileno()), "w", encoding="utf-8")
    # Whatever a task prints belongs in the log.
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())
    orders: queue.SimpleQueue[bytes] = queue.SimpleQueue()
    listener = threading.Thread(target=_listen, args=(orders,))
    listener.start()

    def report(message: LmEvalReport) -> None:
        print(message.model_dump_json(exclude_defaults=True), file=reports, flush=True)

    try:
        from servegate.gates.accuracy.lm_eval_run import LmEvalRun

        job = LmEvalJob.model_validate_json(orders.get())
        LmEvalRun(job, report, lambda: LmEvalTarget.model_validate_json(orders.get())).run()
        report(LmEvalReport(finished=True))
    except FaultError as error:
        report(LmEvalReport(fault=error.fault, data_unavailable=isinstance(error, DataUnavailable)))
    except Exception as error:  # noqa: BLE001
        report(LmEvalReport(fault=_unexpected(error)))
    listener.join()


def _listen(orders: queue.SimpleQueue[bytes]) -> None:
    """The pipe closes however the parent ends, and the worker's whole group goes with it."""
    # Not sys.stdin, whose lock would block any process that a task forks.
    with os.fdopen(os.dup(sys.stdin.fileno()), "rb") as pipe:
        for line in pipe:
            orders.put(line)
    os.killpg(os.getpid(), signal.SIGKILL)


def _unexpected(error: Exception) -> Fault:
    evidence = f"{type(error).__name__}: {error}"
    if isinstance(error, MemoryError) or getattr(error, "errno", None) in (errno.ENOSPC, errno.EDQUOT):
        return Fault(verdict=Verdict.NODE, cause="lm-eval ran out of disk or memory", evidence=evidence)
    traceback.print_exception(error)
    return Fault(verdict=Verdict.INTERNAL, cause="lm-eval failed", evidence=evidence)


if __name__ == "__main__":
    main()
