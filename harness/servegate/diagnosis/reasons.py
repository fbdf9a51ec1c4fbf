"""Finds, in the end of a log, what failed first or what a silent server is waiting for."""

import re
import signal
from collections.abc import Iterator
from dataclasses import dataclass, replace

from servegate.diagnosis import blame, log
from servegate.diagnosis.log import Line, read_lines
from servegate.diagnosis.scanner import Hit, Scanner
from servegate.diagnosis.signatures import Signature
from servegate.diagnosis.tracebacks import Raised, Traceback, tracebacks
from servegate.runtimes.base import Exit

_WINDOW = log.CHUNK // 2
"""Bytes read on either side of the first fatal line. Twice as many are read at the log's end."""
_LAST_LINES = 5
_LEAD_UP = 40
_TRACEBACKS = 500
_TOLERATED = re.compile(
    r"(?i)\bignor(?:e|ed|ing)\b|fall(?:ing|s)? ?back|\bretrying|\bskipping|\bcontinuing|will be disabled"
    r"|Failed to import|Logging error|in ASGI application|atexit|py-?spy|usage_lib"
)
_SHUTDOWN = re.compile(
    r"(?i)shut(?:ting)? ?down|\bexit|terminat|abort|clean(?:ing)? ?up|kill|destroy|sig(?:quit|term)|dump"
    r"|leaked|stopp|clos(?:ed|ing)|finished server"
)
_PERIODIC = re.compile(r' HTTP/1\.\d"|Avg prompt throughput|(?:Decode|Prefill) batch')
_ERROR_LINE = re.compile(
    r"\b(?:[Ee]rror|ERROR|FATAL|[Ff]atal)\b ?[:\]]|what\(\):|Assertion .*failed|[Cc]heck failed|[NR]CCL WARN"
    r"|HSA_STATUS_ERROR|hipError[A-Z]|(?:HIP|CUDA|Hip) (?:error|failure)|\[AITER\]|panicked at|Bus error"
    r"|Segmentation fault|Segfault|SIG[A-Z]+ received|^Kernel Name: |Illegal instruction|core dumped"
    r"|Caught signal|double free|\(\): (?:invalid|corrupt)|^:[01]:\w+\.cpp|Unable to open"
    r"|\w\.(?:cu|cuh|cpp|hip|h):\d+\b.*\b(?:cannot|fail|not support|[Uu]nsupported|[Ii]nvalid)"
)
_ERROR_WORD = re.compile(r"(?i)error|fail|cannot|could not|unable|not found|invalid|unsupported|not support")
_WAITING = re.compile(
    r"(?i)\bwait(?:ing|s|ed)?\b(?!:)|\bstuck|deadlock|timed? ?out|retry|\block\b|start build|compiling"
    r"|download"
)
_MILESTONE = re.compile(r"(?i)\b(?:finish(?:ed)?|took|ends?|done|loaded|ready|complete)\b|100%")
_BUILD = re.compile(r"\bbuild|ninja|hipcc|CalledProcessError|PassManager|[Cc]ompil")
_VAGUE = re.compile(r"(?:HIP|CUDA) error|hipError|_STATUS_|rocminfo")
_HIP_LOG = re.compile(r":[01]:\w+\.cpp")
_ABORTED = re.compile(r"exit ?code[:=]? ?-6\b")
_SUDDEN = re.compile(r"exit ?code[:=]? ?-(?:9|11)\b")
_SEGFAULT = re.compile(r"Segmentation fault|exit ?code[:=]? ?-11\b")
_ALWAYS_FATAL = {
    *("gpu_ecc", "gpu_memory_fault", "gpu_trap", "gpu_queue_error", "hsa_out_of_resources", "hsa_exception"),
    *("illegal_address", "hip_unknown", "collective_timeout", "bus_error", "native_abort"),
    "slurm_node_failure",
}
"""These cost a rank, whatever the others go on to log."""


@dataclass(frozen=True)
class Reason:
    """A candidate for what made a server fail, and the place in its log that says so."""

    offset: int
    evidence: str
    signature: Signature | None = None
    detail: str = ""
    """The error in its own words, where the signature has none for it."""
    sure: bool = True
    """Whether no server lives through it."""
    raised: bool = False
    """Whether it is an exception."""


def _shape(line: Line) -> str:
    """The same for a line that each rank prints, or that comes again with other figures."""
    return re.sub(r"\d+", "", line.text)


def _is_error(line: Line) -> bool:
    return bool(_ERROR_LINE.search(line.text)) or line.level in ("E", "C", "F")


def _is_timeout(reason: Reason) -> bool:
    return reason.signature is not None and reason.signature.verdict == "hung"


def _may_follow(fault: Reason) -> bool:
    """An exception in one rank makes it abort, or the others wait."""
    return _is_timeout(fault) or bool(fault.signature and fault.signature.name == "native_abort")


class LogAnalysis:
    """Finds the reasons in what a log holds after the offset up to which its server worked."""

    def __init__(self, scanner: Scanner, *, after: int, starting: bool) -> None:
        self._signatures = scanner.signatures
        self._starting = starting
        path, entries = scanner.path, scanner.signatures.entries
        self._hits = sorted(scanner.hits, key=lambda hit: (hit.offset, entries.index(hit.signature)))
        size = log.size(path)
        start = max(after, size - 2 * _WINDOW)
        lines = []
        if self._hits and (first := self._hits[0].offset) - _WINDOW < start:
            lines = read_lines(path, max(after, first - _WINDOW), first)
            lines += read_lines(path, first, min(start, first + _WINDOW))
            start = max(start, first)
        self._lines = lines + read_lines(path, start, size)
        found, self._others = tracebacks(self._lines)
        self._tracebacks = found[-_TRACEBACKS:]
        self._steps = [line for line in self._others if self._is_step(line)]
        self._end = self._hits[0].offset if self._hits else size
        self._last_step = {line.process: line.offset for line in self._steps if line.offset < self._end}

    def wrapper(self) -> Reason | None:
        """The first line which only says that something else failed."""
        # A cell's known_failure may name what the engine's core says of a worker's exception.
        ordered = sorted(self._hits, key=lambda hit: hit.signature.name == "worker_failed")
        hits = (Reason(hit.offset, hit.line, hit.signature) for hit in ordered if hit.signature.wrapper)
        return next(hits, None) or next(self._in_last_lines(wrapper=True), None)

    def went_on(self, offset: int) -> bool:
        """Whether any process logged a step of work after this offset."""
        return any(line.stamp and line.offset > offset for line in self._steps)

    def survived(self, hit: Hit) -> bool:
        """Whether a fatal line was a false match, since its process went on working."""
        entry = hit.signature
        line = next((line for line in self._others if line.offset == hit.offset), None)
        if line is None or entry.name in _ALWAYS_FATAL or entry.name not in self._signatures.shipped:
            return False
        if any(map(self._is_announced, self._tracebacks)):
            return False
        later = [step.process for step in self._steps if step.stamp and step.offset > hit.offset]
        if entry.wrapper:
            # A process that has lost a child says a thing or two before it goes.
            return later.count(line.process) >= 3
        return line.process in later if line.process else bool(later)

    def refused_flag(self, code: int | None) -> Reason | None:
        """The parser's refusal that ended a start. Hints may follow, and a script may change the code."""
        if not self._starting or (code or 0) > 128:
            return None
        if code != 2 and not any(line.text.lower().startswith("usage: ") for line in self._others):
            return None
        for line in reversed(self._others[-_LEAD_UP:]):
            entry = self._signatures.signature_of(line.whole)
            if entry and entry.name in ("unknown_flag", "bad_flag"):
                # The tools that an engine calls refuse flags too, and it goes on to fail in its own way.
                later = [each.chain[-1] for each in self._tracebacks if each.last_line.offset > line.offset]
                if self._hits or any("exit status 2" not in raised.message for raised in later):
                    return None
                return Reason(line.offset, log.clip(line.whole), entry)
            if code != 2 and line.stamp and not _SHUTDOWN.search(line.text):
                break
        return None

    def first_failure(self, ended: Exit | None) -> Reason | None:
        code = ended.code if ended else None
        # The last line of a server that a signal ended does not say why it ended.
        sudden = code in (128 + signal.SIGKILL, 128 + signal.SIGSEGV)
        standing = [each for each in self._tracebacks if not self._survived_traceback(each)]
        if ended and not (sudden or standing or self._hits):
            standing = [each for each in self._tracebacks[-1:] if self._is_final(each)]
        segfault = code == 128 + signal.SIGSEGV or any(_SEGFAULT.search(hit.line) for hit in self._hits)
        raised = [
            reason
            for each in standing
            if (reason := self._of_traceback(each))
            and (reason.sure or not segfault or self._is_uncaught(each))
        ]
        # A hit within a traceback is that traceback, which has more to say.
        specific = (hit for hit in self._hits if not hit.signature.wrapper)
        faults = [Reason(hit.offset, hit.line, hit.signature) for hit in specific]
        sure = [reason for reason in raised if reason.sure]
        sure += [reason for reason in faults if not _may_follow(reason)]
        candidates = (sure or raised) + faults
        # Those who wait for a dead worker time out.
        died = (hit for hit in self._hits if hit.signature.name == "worker_died" or _SUDDEN.search(hit.line))
        if death := next(died, None):
            candidates = [each for each in candidates if each.offset < death.offset or not _is_timeout(each)]
        first = min(candidates, key=lambda reason: reason.offset, default=None)
        if first is None or first.detail:
            first = next(self._sites_own(faults), first)
        if first is None:
            wrapper = self.wrapper()
            sudden = bool(_SUDDEN.search(wrapper.evidence)) if wrapper else sudden
            end = wrapper.offset + 1 if wrapper and not wrapper.sure else self._end
            return self._last_error_line(end, sudden) or self._ignored_before(wrapper)
        return self._with_lead_up(first)

    def hang_evidence(self) -> tuple[list[str], str]:
        """The lines that tell most about a hang, and the advice that goes with them."""
        distinct: dict[str, Line] = {}
        for line in reversed(self._others):
            if len(distinct) < _LEAD_UP and not _PERIODIC.search(line.text):
                distinct.setdefault(_shape(line), line)
        ranked = []
        passed: set[str] = set()
        for line in distinct.values():
            if line.process not in passed and (rank := self._hang_relevance(line)):
                ranked.append((rank, line))
            if _MILESTONE.search(line.text) and not _WAITING.search(line.text):
                passed.add(line.process)
        lines = [line for _, line in sorted(ranked, key=lambda pair: -pair[0])[:2]]
        advice = next((hint.advice for line in lines if (hint := self._hint(line))), "")
        # The last step that it took shows where it stands.
        step = next((line for line in distinct.values() if not self._hint(line)), None)
        return list(dict.fromkeys(log.clip(line.whole) for line in (*lines, step) if line)), advice

    def _in_last_lines(self, *, wrapper: bool) -> Iterator[Reason]:
        for line in self._lines[-_LAST_LINES:]:
            if entry := self._signatures.signature_of(line.whole, wrapper=wrapper):
                yield Reason(line.offset, log.clip(line.whole), entry, sure=False)

    def _sites_own(self, faults: list[Reason]) -> Iterator[Reason]:
        """A site knows its own lines better than the rules for an error without a signature do."""
        for reason in (*faults, *self._in_last_lines(wrapper=False)):
            if reason.signature and reason.signature.name not in self._signatures.shipped:
                yield reason

    def _hang_relevance(self, line: Line) -> int:
        if hint := self._hint(line):
            # Any wait of one process makes the others say this.
            return 2 if hint.name in ("rank_waiting", "slow_health_check") else 5
        if _TOLERATED.search(line.text) and not _WAITING.search(line.text):
            return 0
        if _is_error(line):
            return 4
        return 3 if _WAITING.search(line.text) else 1 if _ERROR_WORD.search(line.text) else 0

    def _hint(self, line: Line) -> Signature | None:
        hints = (entry for entry in self._signatures if entry.harmless and entry.advice)
        return next((entry for entry in hints if entry.found_in(line.whole)), None)

    @staticmethod
    def _is_step(line: Line) -> bool:
        """Whether it shows its process going about its work."""
        if line.level not in ("", "D", "I") or line.text.startswith(" ") or ' HTTP/1.1" 5' in line.text:
            return False
        return not any(each.search(line.text) for each in (_SHUTDOWN, _ERROR_WORD, _ERROR_LINE, _WAITING))

    def _survived_traceback(self, traceback: Traceback) -> bool:
        if self._is_announced(traceback):
            return False
        last = traceback.last_line
        if traceback.opening.below_error or last.below_error or _TOLERATED.search(traceback.heading):
            return True
        if traceback.reports_usage or (traceback.ends_thread and self.went_on(last.offset)):
            return True
        if process := traceback.opening.process:
            return self._last_step.get(process, -1) > last.offset
        # Without prefixes, a few lines may be other ranks' that have not yet heard of it.
        later = [line for line in self._steps if last.offset < line.offset < self._end]
        return len(later) >= 8 or len({_shape(line) for line in later if line.stamp}) >= 2

    def _is_announced(self, traceback: Traceback) -> bool:
        """As the end of its process."""
        wrapper = self._signatures.signature_of(traceback.heading, wrapper=True)
        return traceback.ends_process or bool(wrapper and wrapper.fatal and not traceback.opening.below_error)

    def _is_uncaught(self, traceback: Traceback) -> bool:
        """The interpreter printed it as it went, and a segfault in its teardown is no news."""
        last = traceback.last_line
        return not (traceback.opening.stamp or traceback.ends_thread or self.went_on(last.offset))

    def _is_final(self, traceback: Traceback) -> bool:
        last = traceback.last_line
        if last.below_error or traceback.reports_usage:
            return False
        return not any(line.offset > last.offset for line in self._steps)

    def _of_traceback(self, traceback: Traceback) -> Reason | None:
        specific = (raised for raised in traceback.chain if not self._is_wrapper(raised))
        chain = [raised for raised in specific if not self._signatures.is_harmless(raised.line.whole)]
        if not chain:
            return None
        last = chain[-1]
        known, signature = next(self._named(chain), (last, None))
        detail = "" if signature else last.summary
        if signature and self._starting:
            signature = blame.narrowed(signature, known, chain[0])
        if signature is None:
            kinds = ((each, blame.of_exception(each, starting=self._starting)) for each in reversed(chain))
            counted = ((each, kind) for each, kind in kinds if kind and self._counts(each, kind, last))
            known, signature = next(counted, (last, None))
        cited = {each.line.text: each for each in (known, last, chain[0])}.values()
        evidence = "; ".join(f"{log.clip(each.line.whole)} {each.details}".strip() for each in cited)
        sure = self._is_announced(traceback) or bool(signature and not detail and signature.fatal)
        return Reason(traceback.opening.offset, evidence, signature, detail, sure, raised=True)

    def _is_wrapper(self, raised: Raised) -> bool:
        if raised.name == "SystemExit" and " " in raised.message:
            return False
        wrapper = self._signatures.signature_of(raised.summary, wrapper=True)
        return bool(wrapper) and not self._signatures.signature_of(raised.summary)

    def _named(self, chain: list[Raised]) -> Iterator[tuple[Raised, Signature]]:
        for raised in chain:
            for text in (raised.line.text, *map(str.strip, raised.more)):
                entry = self._signatures.signature_of(text)
                if entry and self._counts(raised, entry, chain[-1]):
                    yield raised, entry

    @staticmethod
    def _counts(raised: Raised, signature: Signature, last: Raised) -> bool:
        """Code tries an import or a setting, and goes another way if that is refused."""
        return raised is last or not raised.handled or signature.verdict != "config"

    def _lead_up(self, offset: int, *, steps: int = 3) -> list[Line]:
        """The lines before an offset, back through the server's last few steps of work."""
        lines = [line for line in self._others if line.offset < offset][-_LEAD_UP:]
        taken = [line.offset for line in self._steps if line.offset < offset and line.stamp]
        since = taken[-steps] if len(taken) >= steps else -1
        return [
            line
            for line in lines
            if line.offset > since
            and not (line.below_error or _TOLERATED.search(line.text))
            and not self._signatures.is_harmless(line.whole)
            and not self._signatures.signature_of(line.whole, wrapper=True)
        ]

    def _with_lead_up(self, reason: Reason) -> Reason:
        """RCCL, compilers and native code print their reason, and then fail in general terms."""
        name = reason.signature.name if reason.signature else ""
        native = name == "native_abort"
        vague = blame.COLLECTIVE.search(reason.evidence) or _VAGUE.search(reason.detail)
        explained = native or vague or name == "graph_capture" or _BUILD.search(reason.detail)
        lead_up = self._lead_up(reason.offset, steps=3 if explained else 1)
        lines = [line for line in lead_up if _ERROR_LINE.search(line.text)]
        if not lines:
            return reason
        named = [(line, self._signatures.signature_of(line.whole)) for line in lines]
        if native or not reason.signature:
            named += [(line, blame.of_text(line.text, starting=self._starting)) for line in lines[-2:]]
        line, signature = next((pair for pair in named if pair[1] and explained), (lines[0], None))
        cited = dict.fromkeys((log.clip(line.whole), log.clip(lines[-1].whole), reason.evidence))
        return replace(reason, evidence="; ".join(cited), signature=signature or reason.signature)

    def _ignored_before(self, wrapper: Reason | None) -> Reason | None:
        """An exception that was said to be ignored, where an abort is the very next thing."""
        if not (wrapper and _ABORTED.search(wrapper.evidence)):
            return None
        steps = [line.offset for line in self._steps if line.offset < wrapper.offset]
        lasts = (each.last_line for each in reversed(self._tracebacks))
        last = next((line for line in lasts if max(steps, default=-1) < line.offset < wrapper.offset), None)
        if last is None or last.below_error:
            return None
        return Reason(last.offset, log.clip(last.whole), sure=False)

    def _last_error_line(self, offset: int, sudden: bool) -> Reason | None:
        lines = self._lead_up(offset)
        recent = [line.offset for line in self._lines if line.offset < offset][-_LAST_LINES:]
        # The HIP runtime does say why before it segfaults.
        late = [line for line in lines if line.offset in recent and (not sudden or _HIP_LOG.match(line.text))]
        errors = [line for line in lines if _is_error(line)]
        for line in late:
            if entry := self._signatures.signature_of(line.whole):
                sure = line in errors and line.offset == recent[-1]
                return Reason(line.offset, log.clip(line.whole), entry, sure=sure)
        errors = errors or [line for line in late if _ERROR_WORD.search(line.text)]
        if not errors:
            return None
        last = errors[-1]
        kind = blame.of_last_line(last.text, starting=self._starting) if last in late else None
        evidence = "; ".join(dict.fromkeys(log.clip(line.whole) for line in (errors[0], last)))
        return Reason(last.offset, evidence, kind, log.clip(last.text), sure=False)
