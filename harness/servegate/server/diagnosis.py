"""Turns an exit, a fatal line or a silence into a fault that says whose doing it is."""

import re
import signal

from servegate.record.verdict import Fault, Verdict
from servegate.runtimes.instance import Exit, Instance
from servegate.server import log
from servegate.server.scanner import Hit, Scanner
from servegate.server.signatures import Signature, Signatures

_EXCEPTION = re.compile(r"(?:^|[\])]:? )((?:\w+\.)*\w*(?:Error|Exception)(?:: .*)?)$")
_SIGNALLED = re.compile(r"exit code:? -(\d+)")
_SELF_KILL = "include_parent=True"
"""SGLang's last words when it ends its own processes, itself among them, with SIGKILL."""
_KILLED_ADVICE = "Something outside the engine killed it. Look for the OOM killer in `dmesg`."
_USAGE = re.compile(r"^ ?[Uu]sage: ", re.MULTILINE)


class Diagnosis:
    """Of one instance. Not for two threads at once."""

    def __init__(self, instance: Instance, signatures: Signatures) -> None:
        self.instance = instance
        self.scanner = Scanner(instance.log, signatures)
        self._signatures = signatures
        self._who = "the server" if instance.name == "server" else f"the {instance.name} sidecar"
        self._ready_at: int | None = None

    def mark_ready(self, offset: int) -> None:
        """Nothing that the log held before this offset has kept the server from working."""
        self._ready_at = offset
        self.scanner.skip_to(offset)

    def death(self) -> Fault | None:
        """The fault, if it has exited or the kernel has killed a part of it."""
        ended = self.instance.exit()
        if ended is None:
            return self._out_of_memory() if self.instance.oom_killed() else None
        if ended.lost:
            advice = "Run `servegate doctor`, then run the cell again."
            return self._fault(Verdict.NODE, f"{self._who} was lost: {ended.lost}", ended.lost, advice)
        if ended.oom_killed:
            return self._out_of_memory()
        self.scanner.scan(final=True)
        killed = ended.code == 128 + signal.SIGKILL
        gave_up = killed and self._gave_up()
        how = "shut itself down" if gave_up else _describe(ended)
        event = f"{self._who} {how}{' while starting' if self._ready_at is None else ''}"
        if self._ready_at is None and (refusal := self._refusal(ended, event)):
            return refusal
        return self.explain(event, _KILLED_ADVICE if killed and not gave_up else self._read_the_end)

    def explain(self, event: str, advice: str) -> Fault:
        """A crash, by the earliest specific line, else the earliest echo, else by the event alone."""
        hit = self._culprit()
        if hit is None:
            return self._fault(Verdict.CRASHED, event, self._last_words(), advice)
        signature = hit.signature
        detail = self._exception_after(hit) if signature.wrapper else None
        advice = signature.advice
        if signature.wrapper and not detail and (name := _signal_in(hit.line)):
            detail = f"killed by {name}"
            advice = _KILLED_ADVICE if name == "SIGKILL" else f"{self._read_the_end} Look in `dmesg` too."
        elif "traceback" in advice and not log.holds(self.instance.log, "Traceback"):
            advice = self._read_the_end if signature.wrapper else advice
        cause = f"{signature.cause}: {detail}" if detail else signature.cause
        fault = self._fault(Verdict(signature.verdict), f"{cause} ({event})", hit.line, advice)
        return fault.model_copy(
            update={"signature": signature.name, "deterministic": signature.deterministic}
        )

    def lingering(self) -> Fault:
        """For a fatal line from a process that has not exited."""
        self.scanner.scan(1, final=True)
        # One that has refused to start is merely slow to exit.
        state = (
            "never became ready" if self._ready_at is None else "stopped working, though its process lives"
        )
        return self.explain(f"{self._who} {state}", "")

    def hang(self, cause: str, evidence: str, advice: str, *, after: int = 0) -> Fault:
        """Only what the log gained after the offset of the last progress may hint at the reason."""
        recent = log.last_lines(self.instance.log, 5, after=after)
        if recent:
            evidence = f"{evidence}; last log line: {log.clip(recent[-1])}"
        hints = (
            entry.advice
            for line in reversed(recent)
            for entry in self._signatures
            if entry.harmless and entry.advice and entry.found_in(line)
        )
        return self._fault(Verdict.HUNG, cause, evidence, f"{next(hints, '')} {advice}".strip())

    @property
    def _read_the_end(self) -> str:
        return f"Read the end of {self.instance.log.name}."

    def _gave_up(self) -> bool:
        """Whether a SIGKILL was the engine's own, after a failure that it had reported."""
        said = any(_SELF_KILL in line for line in log.last_lines(self.instance.log, 5))
        return said or any(hit.signature.name == "scheduler_died" for hit in self.scanner.hits)

    def _culprit(self) -> Hit | None:
        order = self._signatures.entries.index
        hits = sorted(self.scanner.hits, key=lambda hit: (hit.offset, order(hit.signature)))
        # A line that servers also outlive counts only among the last words, and after the fatal ones.
        hits += [
            Hit(entry, log.clip(line, text), log.size(self.instance.log), 0)
            for line, entry, text in self._late_lines()
        ]
        return min(hits, key=lambda hit: hit.signature.wrapper, default=None)

    def _late_lines(self) -> list[tuple[str, Signature, str]]:
        recent = log.last_lines(self.instance.log, 5, after=self._ready_at or 0)
        return [
            (line, entry, text)
            for line in recent
            for entry in self._signatures
            if not entry.fatal and not entry.harmless
            for text in entry.match
            if self._signatures.accuses(line, text)
        ]

    def _refusal(self, ended: Exit, event: str) -> Fault | None:
        """A command that could not be run, or that printed its usage."""
        if ended.code in (126, 127):
            reason = "was not found" if ended.code == 127 else "is not executable"
            cause, name = f"the command {reason} ({event})", "bad_command"
            advice = "Check that the cell's command, or its backend, fits the image."
        elif ended.code == 2 and not self.scanner.hits and _USAGE.search(log.ends(self.instance.log)):
            cause, name = f"the engine refused its command line ({event})", "bad_flag"
            advice = "Correct the cell's args."
        else:
            return None
        fault = self._fault(Verdict.CONFIG, cause, self._last_words(), advice)
        return fault.model_copy(update={"signature": name, "deterministic": True})

    def _out_of_memory(self) -> Fault:
        fault = self._fault(
            Verdict.CRASHED,
            f"{self._who} ran out of host memory and was OOM-killed",
            "the kernel's OOM killer ended one of its processes",
            "Raise the cell's memory_gb, lower its offload budget, or free host memory.",
        )
        return fault.model_copy(update={"signature": "oom_kill"})

    def _exception_after(self, hit: Hit) -> str | None:
        """The end of the traceback that a wrapper line introduces."""
        following = log.lines(log.read(self.instance.log, hit.offset, 1 << 16))
        if not any("Traceback" in line for line in following[:2]):
            return None
        return next(
            (log.clip(found[1]) for line in following[1:] if (found := _EXCEPTION.search(line))), None
        )

    def _last_words(self) -> str:
        recent = log.last_lines(self.instance.log, 10, after=self._ready_at or 0)
        errors = [line for line in recent if _EXCEPTION.search(line)]
        return log.clip((errors or recent or [""])[-1])

    def _fault(self, verdict: Verdict, cause: str, evidence: str, advice: str) -> Fault:
        tail = log.tail(self.instance.log)
        return Fault(verdict=verdict, cause=cause, evidence=evidence, advice=advice, log_tail=tail)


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
