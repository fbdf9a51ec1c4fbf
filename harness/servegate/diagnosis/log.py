"""Reads bounded parts of a server's log, which may be gigabytes of anything, and takes its lines apart."""

import re
from collections import deque
from dataclasses import dataclass
from itertools import islice
from pathlib import Path

from servegate.text import ANSI_ESCAPE, sanitize

WIDTH = 400
CHUNK = 1 << 20

_TAIL_BYTES = CHUNK // 2
_POLLED = re.compile(rb'"GET /(?:metrics|debug/mtp_stats|v1/loads\S*) HTTP/')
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


def clip(line: str, around: str = "") -> str:
    """One printable line of bounded width, which keeps `around` in view."""
    line = sanitize(line.replace("\n", " ")).strip()
    position = line.find(around)
    if len(line) > WIDTH and position + len(around) > WIDTH - 100:
        line = "..." + line[max(0, position - 80) :]
    return line if len(line) <= WIDTH else line[: WIDTH - 3] + "..."


def size(log: Path) -> int:
    try:
        return log.stat().st_size
    except OSError:
        return 0


def read(log: Path, start: int, count: int) -> bytes:
    try:
        with log.open("rb") as file:
            file.seek(start)
            return file.read(count)
    except OSError:
        return b""


def lines(data: bytes) -> list[str]:
    """The lines that show anything. Progress bars end theirs with a carriage return."""
    decoded = (sanitize(line[: 4 * WIDTH].decode(errors="replace")) for line in data.splitlines())
    return [line for line in decoded if line.strip()]


def last_lines(log: Path, count: int, *, after: int = 0) -> list[str]:
    """Without the access log of our own polling, which is all that a hung engine logs."""
    recent = read(log, max(after, size(log) - _TAIL_BYTES), _TAIL_BYTES).splitlines()
    shown = (line for raw in reversed(recent) if not _POLLED.search(raw) for line in lines(raw))
    return list(islice(shown, count))[::-1]


def tail(log: Path, count: int = 30) -> list[str]:
    return [clip(line) for line in last_lines(log, count)]


def ends(log: Path) -> str:
    """All of a log of ordinary size; of a huge one, its beginning and its end."""
    part = 4 * CHUNK
    data = read(log, 0, part) + read(log, max(part, size(log) - part), part)
    return ANSI_ESCAPE.sub("", data.decode(errors="replace"))


def holds(log: Path, text: str) -> bool:
    wanted = text.encode()
    chunks = (read(log, start, CHUNK + len(wanted)) for start in range(0, size(log), CHUNK))
    # Colour codes may stand in the middle of the text.
    return any(wanted in chunk for chunk in chunks) or text in ends(log)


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
    def below_error(self) -> bool:
        return self.level in ("D", "I", "W")


def read_lines(path: Path, start: int, stop: int) -> list[Line]:
    """The last few thousand in a range, without native stacks and the access log of our own polling."""
    raws = _RAW.finditer(read(path, start, max(0, stop - start)))
    kept = deque(((raw.start(), raw[0]) for raw in raws if not _POLLED.search(raw[0])), maxlen=_MOST)
    parsed = (_parse(whole, start + at) for at, raw in kept for whole in lines(raw))
    return [line for line in parsed if not _NATIVE_FRAME.match(line.text)]


def _parse(whole: str, offset: int) -> Line:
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
