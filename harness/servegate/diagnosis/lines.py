"""Takes a log's lines apart: which process wrote each, at what level, and what it said."""

import re
from collections import deque
from dataclasses import dataclass
from pathlib import Path

from servegate.diagnosis import log

_MOST = 10_000
_RAW = re.compile(rb"[^\r\n]+")
_TIME = r"\d\d:\d\d:\d\d(?:[.,]\d+)?"
_LEVEL = "DEBUG|INFO|WARNING|WARN|ERROR|CRITICAL"
_CLOCK = rf"(?:\d{{4}}-\d\d-\d\dT{_TIME}(?:Z|[+-]\d\d:?\d\d)?(?: |$))?"
MARGIN = re.compile(rf"{_CLOCK}(?: {{0,3}}(?P<task>\d{{1,4}}):(?: |$)(?! *0x))?{_CLOCK}")
"""What a log collector or `srun --label` puts before the lines of many processes."""
# vLLM, Ray, PyTorch and torchrun put these before every line of a process.
_STREAM = re.compile(r"(?:\([\w .:-]{1,60} pid=\d+[^)]{0,40}\) ?|\[rank\d+\]: ?|\[default\d+\]:)*")
_STAMPS = [
    re.compile(pattern)
    for pattern in (
        rf"(?P<level>{_LEVEL}) [\d-]+ {_TIME} \[?[^\s\]]+\] ?",  # vLLM
        rf"\[?(?P<level>[IWEF])\d{{3,4}} {_TIME} [^\]]{{1,200}}\] ?(?:\[[\d/_]+\] )?",  # PyTorch
        rf"\[(?:[\d-]+|atom) {_TIME}(?P<rank>[^\]]{{0,60}})\] ?(?:(?P<level>{_LEVEL}):? +)?",  # SGLang, ATOM
        rf"(?:[\d-]+ {_TIME}[ -]+| )?\[?(?P<level>{_LEVEL})\b[\]:]? *",  # uvicorn, and Python's default
    )
]
_NATIVE_FRAME = re.compile(r"frame #\d+: |Exception raised from |^(?:PC:)? +@ +0x|^ *#?\d+:? +0x[\da-f]{8}")
_GROUP_MARGIN = re.compile(r"^ +\| ")


@dataclass(frozen=True, slots=True)
class Line:
    """One line of a log, taken apart."""

    offset: int
    whole: str
    text: str
    """Without its prefixes, and with its indent."""
    stream: str
    """The prefix that all lines of its process have, if there is one."""
    process: str
    level: str
    """Its first letter. SGLang and ATOM give none."""
    stamp: str
    """What its logger put before it."""

    @property
    def stamped(self) -> bool:
        return bool(self.stamp)

    @property
    def below_error(self) -> bool:
        return self.level in ("D", "I", "W")


def read_lines(path: Path, start: int, stop: int) -> list[Line]:
    """The last few thousand in a range, without native stacks and the access log of our own polling."""
    raws = _RAW.finditer(log.read(path, start, max(0, stop - start)))
    kept = deque(((raw.start(), raw[0]) for raw in raws if not log.POLLED.search(raw[0])), maxlen=_MOST)
    lines = (parse(whole, start + at) for at, raw in kept for whole in log.lines(raw))
    return [line for line in lines if not _NATIVE_FRAME.match(line.text)]


def parse(whole: str, offset: int) -> Line:
    margin = MARGIN.match(whole)
    task, inner = (margin["task"] or "", whole[margin.end() :]) if margin else ("", whole)
    text = _STREAM.sub("", inner, count=1)
    stream = inner[: len(inner) - len(text)].strip()
    stamp = next(filter(None, (pattern.match(text) for pattern in _STAMPS)), None)
    fields = stamp.groupdict("") if stamp else {}
    text = _GROUP_MARGIN.sub("", text[stamp.end() if stamp else 0 :]).rstrip()
    process = stream + fields.get("rank", "")
    level = fields.get("level", "")[:1]
    return Line(offset, whole, text, task + stream, process, level, stamp[0].strip() if stamp else "")
