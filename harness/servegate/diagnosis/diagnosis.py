"""Turns an exit, a fatal line or a silence into a fault that says whose doing it is."""

import re
import signal
from collections.abc import Iterable

from servegate.diagnosis import log
from servegate.diagnosis.reasons import LogAnalysis, Reason
from servegate.diagnosis.scanner import Scanner
from servegate.diagnosis.signatures import Signatures
from servegate.record.verdict import Fault, Verdict
from servegate.runtimes.base import Exit, Instance

_SIGNALLED = re.compile(r"exit ?code[:=]? ?-(\d+)")
_SELF_KILL = "include_parent=True"
"""What SGLang logs when it ends its own processes, itself among them, with SIGKILL."""
_KILLED_ADVICE = "Something outside the engine killed it. Look for the OOM killer in `dmesg`."
_SILENT_ADVICE = "It logged nothing. Check its command, which is in repro.sh among the artifacts."
_USAGE = re.compile(r"^ ?[Uu]sage: ", re.MULTILINE)


class Diagnosis:
    """Explains the failure of one instance from its exit and its log. Not for two threads at once."""

    def __init__(
        self,
        instance: Instance,
        signatures: Signatures,
        who: str = "",
        role: str | None = None,
        host: str | None = None,
    ) -> None:
        self.instance = instance
        self.role, self.host = role, host
        self.scanner = Scanner(instance.log, signatures)
        self.who = who or ("the server" if instance.name == "server" else f"the {instance.name} sidecar")
        self._read_the_end = f"Read the end of {instance.log.name}."
        self._ready_at: int | None = None

    def mark_ready(self, offset: int) -> None:
        """Nothing that the log held before this offset has kept the server from working."""
        self._ready_at = offset
        self.scanner.skip_to(offset)

    def exit_fault(self) -> Fault | None:
        """The fault, if it has exited or the kernel has killed a part of it."""
        ended = self.instance.exit()
        if ended is None:
            return self._out_of_memory() if self.instance.oom_killed() else None
        if ended.lost:
            advice = "Run `servegate doctor`, then run the cell again."
            return self._fault(Verdict.NODE, f"{self.who} was lost: {ended.lost}", ended.lost, advice)
        if ended.oom_killed:
            return self._out_of_memory()
        self.scanner.scan(final=True)
        killed = ended.code == 128 + signal.SIGKILL
        killed_itself = killed and self._killed_itself()
        how = "shut itself down" if killed_itself else _describe(ended)
        event = f"{self.who} {how}{' while starting' if self._ready_at is None else ''}"
        if self._ready_at is None and (refusal := self._refusal(ended, event)):
            return refusal
        if killed and not killed_itself:
            return self.explain(event, _KILLED_ADVICE)
        return self.explain(event, self._read_the_end if log.size(self.instance.log) else _SILENT_ADVICE)

    def has_fatal_line(self, before: float) -> bool:
        """Whether a fatal line seen before this time still stands. Those that it survived are dropped."""
        if any(hit.seen < before for hit in self.scanner.hits):
            analysis = self._analyse(0)
            self.scanner.dismiss(lambda hit: hit.seen < before and analysis.survived(hit))
        return any(hit.seen < before for hit in self.scanner.hits)

    def explain(self, event: str, advice: str) -> Fault:
        """A crash, by what failed first, else by the earliest wrapper line, else by the event alone."""
        analysis = self._analyse(self._ready_at or 0)
        reason = analysis.first_failure(self.instance.exit())
        return self._blame(reason, analysis.wrapper(), event, advice)

    def fatal_line_fault(self) -> Fault:
        """For a fatal line from a process that has not exited."""
        self.scanner.scan(1, final=True)
        # One that has refused to start is merely slow to exit.
        if self._ready_at is None:
            return self.explain(f"{self.who} never became ready", "")
        return self.explain(f"{self.who} stopped working, though its process still runs", "")

    def hang(self, cause: str, evidence: str, advice: str, *, after: int = 0) -> Fault:
        """Only what the log gained after the offset of the last progress may hint at the reason."""
        analysis = self._analyse(max(after, self._ready_at or 0))
        reason = analysis.refused_flag(None) or analysis.first_failure(None)
        unrecovered = reason and reason.raised and reason.signature and not analysis.went_on(reason.offset)
        if reason and (reason.sure or unrecovered):
            return self._blame(reason, analysis.wrapper(), cause, self._read_the_end)
        lines, hint = analysis.hang_evidence()
        if reason and reason.raised:
            lines.insert(0, reason.evidence)
        last = [log.clip(line) for line in log.last_lines(self.instance.log, 1, after=after)]
        cited = [f"its log says: {line}" for line in lines if line not in last]
        evidence = "; ".join((evidence, *cited, *(f"last log line: {line}" for line in last)))
        return self._fault(Verdict.HUNG, cause, evidence, f"{hint} {advice}".strip())

    def _killed_itself(self) -> bool:
        """Whether a SIGKILL was the engine's own, after a failure that it had reported."""
        said = any(_SELF_KILL in line for line in log.last_lines(self.instance.log, 5))
        return said or any(hit.signature.name == "scheduler_died" for hit in self.scanner.hits)

    def _analyse(self, after: int) -> LogAnalysis:
        return LogAnalysis(self.scanner, after=after, starting=self._ready_at is None)

    def _blame(self, reason: Reason | None, wrapper: Reason | None, event: str, advice: str) -> Fault:
        signature = (reason and reason.signature) or (wrapper and wrapper.signature)
        detail = reason.detail if reason else ""
        cited = [reason.evidence] if reason else []
        if not signature:
            cause = f"{event}: {detail}" if reason and reason.raised else event
            return self._fault(Verdict.CRASHED, cause, "".join(cited) or self._last_line(), advice)
        advice = signature.advice
        if wrapper and signature.wrapper:
            cited.append(wrapper.evidence)
            if reason and reason.raised:
                advice = f"Read the first traceback in {self.instance.log.name}."
            elif name := _signal_in(wrapper.evidence):
                detail = f"killed by {name}"
                advice = _KILLED_ADVICE if name == "SIGKILL" else f"{self._read_the_end} Look in `dmesg` too."
            elif reason or ("traceback" in advice and not log.holds(self.instance.log, "Traceback")):
                advice = self._read_the_end
        cause = f"{signature.cause}: {detail}" if detail else signature.cause
        fault = self._fault(Verdict(signature.verdict), f"{cause} ({event})", "; ".join(cited), advice)
        fault.signature, fault.deterministic = signature.name, signature.deterministic
        return fault

    def _refusal(self, ended: Exit, event: str) -> Fault | None:
        """A command that could not be run, or that printed its usage."""
        if ended.code in (126, 127):
            reason = "was not found" if ended.code == 127 else "is not executable"
            cause, name = f"the command {reason} ({event})", "bad_command"
            advice = "Check that the cell's command, or its backend, fits the image."
        elif refused := self._analyse(0).refused_flag(ended.code):
            return self._blame(refused, None, event, "")
        elif ended.code == 2 and not self.scanner.hits and _USAGE.search(log.ends(self.instance.log)):
            cause, name = f"the engine refused its command line ({event})", "bad_flag"
            advice = "Correct the cell's args."
        else:
            return None
        fault = self._fault(Verdict.CONFIG, cause, self._last_line(), advice)
        return fault.model_copy(update={"signature": name, "deterministic": True})

    def _out_of_memory(self) -> Fault:
        fault = self._fault(
            Verdict.CRASHED,
            f"{self.who} ran out of host memory and was OOM-killed",
            "the kernel's OOM killer ended one of its processes",
            "Raise the cell's memory_gb, lower its offload budget, or free host memory.",
        )
        return fault.model_copy(update={"signature": "oom_kill"})

    def _last_line(self) -> str:
        return log.clip("".join(log.last_lines(self.instance.log, 1, after=self._ready_at or 0)))

    def _fault(self, verdict: Verdict, cause: str, evidence: str, advice: str) -> Fault:
        tail = log.tail(self.instance.log)
        advice = advice.replace("server.log", self.instance.log.name) if self.role else advice
        return Fault(
            verdict=verdict,
            cause=cause,
            evidence=evidence,
            advice=advice,
            log_tail=tail,
            role=self.role,
            host=self.host,
        )


def first_exit(diagnoses: Iterable[Diagnosis]) -> Fault | None:
    return next(filter(None, (diagnosis.exit_fault() for diagnosis in diagnoses)), None)


def _describe(ended: Exit) -> str:
    if ended.code is None:
        return "exited"
    names = {128 + number: number.name for number in signal.Signals}
    if ended.code in names:
        return f"was killed by {names[ended.code]}, exit code {ended.code}"
    return f"exited with code {ended.code}"


def _signal_in(line: str) -> str | None:
    """multiprocessing gives a child's signal as a negative exit code."""
    found = _SIGNALLED.search(line)
    return next((each.name for each in signal.Signals if found and each == int(found[1])), None)
