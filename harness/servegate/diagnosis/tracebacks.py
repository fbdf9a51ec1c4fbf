"""Puts Python's tracebacks together again from lines that several processes have interleaved."""

import re
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field

from servegate.diagnosis import log
from servegate.diagnosis.log import Line

_OPENING = "Traceback (most recent call last)"
_HANDLING = "During handling of the above exception"
_CAUSING = "The above exception was the direct cause"
_FRAME = re.compile(r' +File "(.+)", line \d+, in (\S+)')
_ANY_NAME = re.compile(r"((?:[\w<>]+\.)+\w+|_?[A-Z]\w*[a-z]\w*)(?:: ?(.*))?$")
_USUAL_NAME = re.compile(r"((?:\w+\.)*\w*(?:Error|Exception))(?:: ?(.*))?$")
_PROCESS = re.compile(r"Process \S+:")
_HEADING = re.compile(r"(?i)^Process \S+:|exception|error|fail|could not|cannot|unable")
_MESSAGE_LINES = 40
_BOILERPLATE = re.compile(
    r"For further information|kernel errors might be|For debugging consider|Compile with `|Search for `"
    r"|Set TORCH|Last error:$|^[\s^~]*$"
)


@dataclass
class Raised:
    """One exception of a traceback."""

    line: Line
    name: str
    message: str
    frames: list[str]
    """Each as `path:function`, the innermost last."""
    source: str
    """The statement that raised it."""
    more: list[str] = field(default_factory=list)
    """The message's later lines."""
    handled: bool = False
    """The next exception of the chain came up while this one was being dealt with."""

    @property
    def innermost(self) -> str:
        return "".join(self.frames[-1:])

    @property
    def details(self) -> str:
        """What the later lines add, errors first: a compiler's come after pages of commands."""
        # Triton quotes the kernel, points at a place in it, and only then says what is wrong.
        caret = max((number for number, text in enumerate(self.more[:-1]) if text.strip() == "^"), default=0)
        lines = [text.strip() for text in self.more[caret:] if not _BOILERPLATE.search(text)]
        if not self.message and self.source:
            return log.clip(f"at `{self.source}`")
        errors = [text for text in lines if re.search(r"(?i)error\b[:,(]", text)]
        return log.clip(" ".join(errors[:2] if errors and len(lines) > 4 else lines[:4]))

    @property
    def summary(self) -> str:
        heading = not self.message or re.search(r":$|^\d+ validation errors? for", self.message)
        return log.clip(f"{self.line.text} {self.details}" if heading else self.line.text)


@dataclass
class Traceback:
    """A chain of exceptions that one process printed."""

    opening: Line
    heading: str
    """What its process said to introduce it."""
    chain: list[Raised] = field(default_factory=list)

    @property
    def last_line(self) -> Line:
        """The one that names its last exception."""
        return self.chain[-1].line

    @property
    def ends_process(self) -> bool:
        """multiprocessing names a process whose exception nothing caught."""
        return _PROCESS.match(self.heading) is not None

    @property
    def ends_thread(self) -> bool:
        return self.heading.startswith("Exception in thread")

    @property
    def reports_usage(self) -> bool:
        """vLLM sends its statistics from a thread that nothing waits for."""
        return any("/usage_lib.py:" in frame for raised in self.chain for frame in raised.frames)


class _TracebackParser:
    """Takes the lines of one process in turn, and adds its tracebacks to `found`."""

    def __init__(self, found: list[Traceback]) -> None:
        self._found = found
        self._previous: Line | None = None
        self._current: Traceback | None = None
        self._frames: list[str] | None = None
        """None unless an exception is awaited."""
        self._source = ""
        self._raised: Raised | None = None
        self._chained = False

    def take(self, line: Line) -> bool:
        """Whether the line is part of a traceback."""
        taken = self._take(line)
        if line.text:
            self._previous = line
        return taken

    def _take(self, line: Line) -> bool:
        text = line.text
        if _OPENING in text:
            self._open(line)
            return True
        if text.startswith((_HANDLING, _CAUSING)) and self._current and self._current.chain:
            self._current.chain[-1].handled = text.startswith(_HANDLING)
            self._chained, self._raised = True, None
            return True
        if frame := _FRAME.match(text):
            if self._frames is None and not self._raised:
                self._open(line)
            if self._frames is not None:
                self._frames.append(f"{frame[1]}:{frame[2]}")
                self._source = ""
            return True
        if self._frames is not None:
            indented = self._previous is not None and self._previous.text.startswith(" ")
            foreign = line.stamp and not line.level
            named = _ANY_NAME.match(text) if indented and not foreign else _USUAL_NAME.match(text)
            is_source = text.startswith("    ") and text.strip(" ^~")
            if self._frames and is_source and len(self._source) < log.WIDTH:
                self._source = f"{self._source} {text.strip()}".lstrip()
            return self._end(line, named) if named else text[:1] in ("", " ")
        if self._raised and self._continues(self._raised, line):
            self._raised.more.append(text)
            return True
        self._raised = None
        if named := _USUAL_NAME.match(text):
            self._open(line)
            return self._end(line, named)
        return False

    def _open(self, line: Line) -> None:
        awaited = self._frames is not None and not line.stamp
        # An exception may end in a colon, and quote the traceback of a subprocess.
        quoting = self._raised and re.search(r"subprocess:$|[Tt]raceback:$", self._raised.message)
        if not (self._chained or awaited or (quoting and _OPENING in line.text)):
            before = line.text.partition(_OPENING)[0].strip() if _OPENING in line.text else ""
            previous = self._previous
            opening, heading = line, before
            if not before and previous and self._introduces(previous, line):
                heading = previous.text
                opening = line if line.stamp else previous
            self._current = Traceback(opening, heading)
            self._found.append(self._current)
        self._frames, self._raised, self._chained = [], None, False

    @staticmethod
    def _introduces(previous: Line, line: Line) -> bool:
        if line.stamp:
            return previous.level == line.level
        # vLLM stamps every line of a record, and other loggers only the first.
        return _HEADING.search(previous.text) is not None and not re.search(r"\.py:\d+\] ", previous.whole)

    def _end(self, line: Line, named: re.Match[str]) -> bool:
        self._raised = Raised(line, named[1], named[2] or "", self._frames or [], self._source)
        self._frames, self._source = None, ""
        if self._current:
            self._current.chain.append(self._raised)
        return True

    @staticmethod
    def _continues(raised: Raised, line: Line) -> bool:
        first = raised.line
        if line.text.startswith("Fatal Python error:") and not first.stamp:
            return False
        if len(raised.more) >= _MESSAGE_LINES or _PROCESS.match(line.text) or line.text == first.text:
            return False
        # Unless it is plainly unfinished, a message has few lines, and the rest are other writers'.
        if not first.stamp and len(raised.more) >= 6 and not re.search(r":$|[Ee]rror ", raised.message):
            return False
        # All lines of one record have the same stamp, or none.
        return line.stamp == first.stamp


def tracebacks(lines: Iterable[Line]) -> tuple[list[Traceback], list[Line]]:
    """The tracebacks in the order in which they began, and all the other lines."""
    found: list[Traceback] = []
    streams: dict[str, _TracebackParser] = defaultdict(lambda: _TracebackParser(found))
    others = [line for line in lines if not streams[line.stream].take(line) and line.text]
    return [each for each in found if each.chain], others
