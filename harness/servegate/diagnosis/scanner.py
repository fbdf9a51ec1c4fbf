"""Follows a growing log and notes the lines that match a fatal signature."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from servegate import clock
from servegate.diagnosis import log
from servegate.diagnosis.signatures import Signature, Signatures
from servegate.text import sanitize

_CHUNK = 1 << 18
_CONTEXT = 1024
"""Bytes on either side of a match that count as its line. No signature is longer."""
_FALSE_MATCHES = 20
"""After this many of one text in a chunk only the chunk's end is read, or a flood would stall the scan."""


@dataclass(frozen=True)
class Hit:
    """A line that matched a fatal signature, and when it was read."""

    signature: Signature
    line: str
    offset: int
    """Where its line begins."""
    seen: float


class Prefilter:
    """Tells in one pass which of many texts a chunk may hold.

    A search for each text, or one regular expression for all, is several times slower. Wherever a
    text stands, one of its first four 8-byte words begins at a multiple of four.
    """

    def __init__(self, texts: Iterable[bytes]) -> None:
        self._short: set[bytes] = set()
        self._by_word: dict[int, set[bytes]] = {}
        for text in texts:
            if len(text) < 11:
                self._short.add(text)
                continue
            for shift in range(4):
                self._by_word.setdefault(int.from_bytes(text[shift : shift + 8], "little"), set()).add(text)
        self._wanted = np.zeros(1 << 16, dtype=np.bool_)
        self._wanted[self._hash(np.array(list(self._by_word), dtype=np.uint64))] = True

    @staticmethod
    def _hash(words: NDArray[np.uint64]) -> NDArray[np.int64]:
        mixed = words * np.uint64(0x9E3779B97F4A7C15)
        mixed >>= np.uint64(48)
        return mixed.view(np.int64)

    def candidates(self, chunk: bytes) -> set[bytes]:
        found = set(self._short)
        for start in (0, 4):
            rest = memoryview(chunk)[start:]
            words = np.frombuffer(rest, dtype="<u8", count=len(rest) // 8)
            for word in self._by_word.keys() & words[self._wanted.take(self._hash(words))].tolist():
                found |= self._by_word[word]
        return found


class Scanner:
    """Follows one log. To keep memory flat, it has only the first and latest hit of each signature."""

    def __init__(self, path: Path, signatures: Signatures) -> None:
        self.path = path
        self.signatures = signatures
        self.hits: list[Hit] = []
        self._fatal = [entry for entry in signatures if entry.fatal and not entry.harmless]
        self._prefilter = Prefilter(text.encode() for entry in self._fatal for text in entry.match)
        self._position = 0
        self._known_size = 0
        self._floor = 0

    def scan(self, seconds: float = float("inf"), *, final: bool = False) -> None:
        """Read on for at most this long. `final` says that the last line will not grow."""
        deadline = clock.monotonic() + seconds
        end = log.size(self.path)
        # What is still to come of a line may make it harmless, so it waits for one more look.
        settled = final or end == self._known_size
        self._known_size = end
        while self._position < end and clock.monotonic() < deadline:
            start = max(0, self._position - 2 * _CONTEXT)
            stop = min(end, self._position + _CHUNK)
            chunk = log.read(self.path, start, stop - start + _CONTEXT)
            if stop == end and not settled:
                line_end = max(chunk.rfind(b"\n", 0, stop - start), chunk.rfind(b"\r", 0, stop - start))
                stop = max(start + line_end + 1, end - _CONTEXT, self._position)
                if stop == self._position:
                    return
            self._search(chunk, start, stop)
            self._position = stop

    def dismiss(self, survived: Callable[[Hit], bool]) -> None:
        self.hits = [hit for hit in self.hits if not survived(hit)]

    def skip_to(self, offset: int) -> None:
        """The server has survived all that it wrote before this."""
        self._floor = offset
        self._position = max(self._position, offset)
        self.dismiss(lambda hit: hit.offset < offset)

    def _search(self, chunk: bytes, start: int, stop: int) -> None:
        """Note the matches that end between the position and `stop`."""
        candidates = self._prefilter.candidates(chunk)
        now = clock.monotonic()
        for signature in self._fatal if candidates else ():
            for text in signature.match:
                if (wanted := text.encode()) not in candidates:
                    continue
                at = max(0, self._position - start - len(wanted) + 1, self._floor - start)
                rejected = 0
                while (at := chunk.find(wanted, at, stop - start)) >= 0:
                    begin, end = _line_around(chunk, at)
                    line = sanitize(chunk[begin:end].decode(errors="replace"))
                    if self.signatures.is_failure_line(line, text):
                        self._note(Hit(signature, log.clip(line, text), start + begin, now))
                        break
                    rejected += 1
                    at = end if rejected < _FALSE_MATCHES else max(end, stop - start - _CONTEXT)

    def _note(self, hit: Hit) -> None:
        same = [other for other in (*self.hits, hit) if other.signature is hit.signature]
        same.sort(key=lambda other: other.offset)
        others = [other for other in self.hits if other.signature is not hit.signature]
        self.hits = others + same[:1] + same[1:][-1:]


def _line_around(chunk: bytes, at: int) -> tuple[int, int]:
    low, high = max(0, at - _CONTEXT), min(len(chunk), at + _CONTEXT)
    begin = max(low, *(chunk.rfind(mark, low, at) + 1 for mark in (b"\n", b"\r")))
    breaks = (chunk.find(mark, at, high) for mark in (b"\n", b"\r"))
    return begin, min((found for found in breaks if found >= 0), default=high)
