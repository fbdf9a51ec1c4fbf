"""Bounded reads of a server's log, which may be gigabytes of anything."""

import re
from itertools import islice
from pathlib import Path

from servegate.text import ANSI_ESCAPE, sanitize

WIDTH = 400
CHUNK = 1 << 20

_TAIL_BYTES = CHUNK // 2
POLLED = re.compile(rb'"GET /(?:metrics|debug/mtp_stats|v1/loads\S*) HTTP/')

printable = sanitize


def clip(line: str, around: str = "") -> str:
    """One printable line of bounded width, which keeps `around` in view."""
    line = printable(line.replace("\n", " ")).strip()
    if len(line) <= WIDTH:
        return line
    position = line.find(around)
    if position + len(around) > WIDTH - 100:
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
    decoded = (printable(line[: 4 * WIDTH].decode(errors="replace")) for line in data.splitlines())
    return [line for line in decoded if line.strip()]


def last_lines(log: Path, count: int, *, after: int = 0) -> list[str]:
    """Without the access log of our own polling, which is all that a hung engine logs."""
    recent = read(log, max(after, size(log) - _TAIL_BYTES), _TAIL_BYTES).splitlines()
    shown = (line for raw in reversed(recent) if not POLLED.search(raw) for line in lines(raw))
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
