"""Reads a streamed completion from timestamped bytes."""

import json
from array import array
from typing import Any

from pydantic_core import from_json

from servegate.client.reply import announces_error, gave_up, is_error, output

_LONGEST_LINE = 64 << 20
_EXCERPT = 16 << 10
_QUOTE, _BACKSLASH = b'"\\'


class StreamTimer:
    """An event counts as having arrived with the bytes that completed its line."""

    def __init__(self, max_tokens: int) -> None:
        self.first: float | None = None
        self.last: float | None = None
        """The last text, or the finish reason if that came later: a token may have no text."""
        self.crowded = False
        """More came in the same read after the first text, whose stamp may therefore be too late."""
        self.gaps_ms = array("f")
        self.chunks = 0
        self._size = self._opening_size = self._opening_chunks = 0
        self.finish_reason: str | None = None
        self.usage: tuple[int, int] | None = None
        self.error: str | None = None
        self.done = False
        """`[DONE]` has come."""
        # Generous, because a server may stream a token letter by letter.
        self._most_chunks = 16 * max_tokens + 4096
        self._previous = 0.0
        self._line = bytearray()
        self._data = b""
        self._stray = b""
        self._events = 0
        self._error_follows = False
        # What surrounded the text of the last plain event. No line holds a newline, so none matches yet.
        self._head = self._tail = b"\n"

    def feed(self, data: bytes, at: float) -> None:
        lines = data.split(b"\n")
        rest = lines.pop()
        if self._line and lines:
            lines[0] = bytes(self._line) + lines[0]
            self._line.clear()
        for line in lines:
            if line.startswith(self._head) and line.endswith(self._tail) and self._is_plain(line):
                self._count_text(at, len(line) - len(self._head) - len(self._tail))
            elif line.startswith(b"data:"):
                self.crowded |= at == self.first
                self._read_data(line[5:], at)
            elif line or self._data:
                self.crowded |= at == self.first and bool(line.strip())
                self._read_other(line.strip())
        if rest:
            self.crowded |= at == self.first
            self._line += rest
            if len(self._line) > _LONGEST_LINE:
                self._line.clear()
                self.fail(f"a line of the stream is longer than {_LONGEST_LINE >> 20} MiB")

    def end(self, at: float, status: int, broken: str | None = None) -> None:
        """Settle `error`. `broken` says why the HTTP response did not come to a clean end."""
        if not broken:
            self.feed(b"\n\n", at)
        if status not in (0, 200):
            self.error = f"HTTP {status}: {self.error or _excerpt(self._stray)}"
        elif broken:
            self.fail(broken)
        elif not self._events:
            self.fail(f"the reply is not an event stream: {_excerpt(self._stray) or 'it is empty'}")
        elif self.finish_reason is None:
            self.fail("the stream ended without a finish reason")
        elif self.usage is None:
            self.fail("the stream ended without `usage`, so its tokens cannot be counted")
        elif self.first is None and self.usage[1] == 1:
            # A lone token may be a special one, or half a character.
            self.first = self.last
        elif self.first is None:
            self.fail("the stream held no text")

    def opening_tokens(self) -> int | None:
        """About how many tokens came at the first instant: by their share of the text, as none is counted."""
        if not (self.usage and self._size):
            return None
        tokens, later = self.usage[1], self.chunks - self._opening_chunks
        return max(1, min(round(tokens * self._opening_size / self._size), tokens - later))

    def fail(self, error: str) -> None:
        self.error = self.error or error

    def _is_plain(self, line: bytes) -> bool:
        """Most events differ from the one before in their text alone, and need no parsing."""
        text = line[len(self._head) : -len(self._tail)]
        return bool(text) and _QUOTE not in text and _BACKSLASH not in text and not self._data

    def _learn(self, data: bytes, text: object) -> None:
        # No encoder escapes these characters, so a lone occurrence is the text itself.
        if isinstance(text, str) and text.isascii() and text.lstrip(" ").isalnum():
            parts = data.split(b'"%s"' % text.encode())
            if len(parts) == 2:
                self._head, self._tail = b'data:%s"' % parts[0], b'"' + parts[1]

    def _count_text(self, at: float, size: int) -> None:
        if self.first is None:
            self.first = at
        else:
            self.gaps_ms.append((at - self._previous) * 1000)
        self.last = self._previous = at
        self.chunks += 1
        self._size += size
        if at == self.first:
            self._opening_size, self._opening_chunks = self._size, self.chunks
            self.crowded |= self.chunks > 1
        if self.chunks > self._most_chunks:
            self.fail("the stream runs on far beyond `max_tokens`")

    def _read_other(self, line: bytes) -> None:
        if not line:
            if self._data.strip():
                self.fail(f"an event is not JSON: {_excerpt(self._data)}")
            self._data = b""
        elif line.startswith(b"event:"):
            self._error_follows = announces_error(line)
            self._head = b"\n" if self._error_follows else self._head
        elif not line.startswith(b":") and len(self._stray) < _EXCERPT:
            self._stray += line[:_EXCERPT] + b" "

    def _read_data(self, data: bytes, at: float) -> None:
        if self._error_follows:
            self.fail(f"error event: {_excerpt(data)}")
            return
        if self._data:
            data, self._data = self._data + data, b""
        try:
            event = from_json(data)
        except ValueError:
            if data.strip() == b"[DONE]":
                self.done = True
                return
            try:
                # Slower, but takes the halves of characters that a token can be.
                event = json.loads(data.decode(errors="replace"))
            except (ValueError, RecursionError):
                self._data = data  # The event may go on in the next line.
                return
        self._events += 1
        try:
            if is_error(event):
                self.fail(f"error event: {_excerpt(data)}")
            else:
                self._read_event(event, data, at)
        except (AttributeError, TypeError, ValueError, OverflowError):
            self.fail(f"an event is not a completion chunk: {_excerpt(data)}")

    def _read_event(self, event: dict[str, Any], data: bytes, at: float) -> None:
        choices = event.get("choices") or ()
        for choice in choices:
            if text := output(choice):
                self._count_text(at, len(str(text).encode(errors="replace")))
                if len(choices) == 1 and not event.get("usage"):
                    self._learn(data, text)
            if reason := choice.get("finish_reason"):
                if gave_up(str(reason)):
                    self.fail(f"the server ended the request with `{reason}`")
                # ATOM follows the true reason with a plain `stop`.
                if self.finish_reason is None:
                    self.finish_reason, self.last = str(reason), at
        if usage := event.get("usage"):
            prompt, completion = usage.get("prompt_tokens"), usage.get("completion_tokens")
            if prompt is not None and completion is not None:
                self.usage = int(prompt), int(completion)


def _excerpt(data: bytes) -> str:
    return data[:_EXCERPT].decode(errors="replace").strip()
