"""One reply of an OpenAI-compatible server, put together from its stream or its plain JSON.

The load client reads events by the same rules, so this imports only the standard library.
"""

import json
import re
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

TOKEN = re.compile(r"\s*(?:[A-Za-z]{1,12}|\S)")
"""A guess at one, where no tokenizer is at hand."""
THINK_TAG = re.compile(r"[<◁\[]/?think[>▷\]]", re.IGNORECASE)

KEY_ADVICE = "Put the server's key in SERVEGATE_API_KEY, or in the variable that servegate.toml names."

_OUTPUT_FIELDS = ("content", "reasoning", "reasoning_content", "tool_calls")
# ATOM's completions carry its scheduler's own words, such as `aborted` and `unschedulable: <why>`.
_GAVE_UP = ("abort", "cancel", "error", "unschedulable")
_OUT_OF_TOKENS = ("length", "max_tokens")


class RequestError(Exception):
    """A request got no whole answer."""

    def __init__(self, what: str, *, status: int | None = None, evidence: str = "") -> None:
        super().__init__(what)
        self.status = status
        self.evidence = " ".join(evidence.split())

    @classmethod
    def broken(cls, error: Exception) -> "RequestError":
        return cls("the connection broke", evidence=f"{type(error).__name__}: {error}")

    @property
    def refused(self) -> bool:
        """The server objects to the request itself, and is not merely busy."""
        return self.status is not None and 400 <= self.status < 500 and self.status not in (408, 429)

    @property
    def unauthorized(self) -> bool:
        return self.status in (401, 403)


@dataclass
class ToolCall:
    """A call that the model made, joined from its chunks."""

    name: str = ""
    arguments: str = ""


@dataclass
class Reply:
    """What the model said to one request, and how it ended."""

    text: str = ""
    reasoning: str = ""
    tool_calls: dict[int, ToolCall] = field(default_factory=dict)
    finish_reason: str | None = None
    prompt_tokens: int | None = None
    completion_tokens: int | None = None
    streamed: bool = False
    chunk_ends: list[int] = field(default_factory=list)
    """Places in `text` at which a chunk ended, and so a token."""
    past_stop: str | None = None
    """What came after the stop string, where `cut` found one."""
    document: dict[str, Any] = field(default_factory=dict, repr=False, compare=False)
    """The whole JSON of a reply that was not streamed."""

    def cut(self, stops: Iterable[str], *, keep: bool = False) -> None:
        """End the text at its first stop string, or with it, whether or not the server did."""
        if found := [(self.text.index(stop), len(stop)) for stop in stops if stop and stop in self.text]:
            start, length = min(found)
            self.text, self.past_stop = self.text[: start + length * keep], self.text[start + length :]

    def truncated(self, max_tokens: int) -> bool:
        if self.past_stop is not None:
            return False
        # ATOM ends a streamed chat with `stop` even when the budget ran out.
        return self.finish_reason in _OUT_OF_TOKENS or (self.completion_tokens or 0) >= max_tokens


class ReplyReader:
    """Takes a response's bytes as they come. Raises `RequestError` for all but a whole answer."""

    def __init__(self, status: int) -> None:
        self.done = False
        self._status = status
        self._reply = Reply()
        self._has_choice = False
        self._error_follows = False
        self._line = b""
        self._plain: list[bytes] = []

    def feed(self, data: bytes) -> bool:
        """Returns whether the bytes showed the model at work, as comments and empty chunks do not."""
        *lines, self._line = (self._line + data).split(b"\n")
        return sum(self._take_line(line) for line in lines) > 0

    def finish(self) -> Reply:
        self._take_line(self._line)
        plain = b"\n".join(self._plain)
        if self._status != 200:
            raise RequestError(f"HTTP {self._status}", status=self._status, evidence=_decode(plain))
        if not self._reply.streamed:
            self._take_event(plain)
        elif not self.done and self._reply.finish_reason is None:
            raise RequestError("the stream was cut short")
        if not self._has_choice:
            raise RequestError("the reply holds no choices", evidence=_decode(plain))
        self._reply.text = _well_formed(self._reply.text)
        self._reply.reasoning = _well_formed(self._reply.reasoning)
        return self._reply

    def _take_line(self, line: bytes) -> bool:
        if line.startswith(b"event:"):
            self._error_follows = announces_error(line)
        if self._status != 200 or not line.startswith(b"data:"):
            if not self._reply.streamed and not line.startswith(b":"):
                self._plain.append(line)
            return False
        self._reply.streamed = True
        payload = line.removeprefix(b"data:").strip()
        if self._error_follows and not self.done:
            raise RequestError("an error under HTTP 200", evidence=_decode(payload))
        self.done |= payload == b"[DONE]"
        if self.done or not payload:
            return False
        return self._take_event(payload)

    def _take_event(self, payload: bytes) -> bool:
        try:
            event = json.loads(_decode(payload))
            if is_error(event):
                raise RequestError("an error under HTTP 200", status=_code(event), evidence=_decode(payload))
            if not self._reply.streamed:
                self._reply.document = event
            if usage := event.get("usage"):
                self._reply.prompt_tokens = _count(usage.get("prompt_tokens"))
                self._reply.completion_tokens = _count(usage.get("completion_tokens"))
            if not (choices := event.get("choices")):
                return False
            self._take_choice(choices[0])
            return bool(output(choices[0]) or choices[0].get("finish_reason"))
        except (ValueError, TypeError, AttributeError, LookupError):
            raise RequestError("the reply is not in OpenAI's format", evidence=_decode(payload)) from None

    def _take_choice(self, choice: dict[str, Any]) -> None:
        self._has_choice = True
        reply = self._reply
        part = choice.get("delta") or choice.get("message") or {}
        if text := choice.get("text") or part.get("content"):
            reply.text += text
            reply.chunk_ends.append(len(reply.text))
        reply.reasoning += part.get("reasoning") or part.get("reasoning_content") or ""
        for position, piece in enumerate(part.get("tool_calls") or ()):
            call = reply.tool_calls.setdefault(piece.get("index", position), ToolCall())
            function = piece.get("function") or {}
            call.name = call.name or function.get("name") or ""
            call.arguments += function.get("arguments") or ""
        # ATOM follows the real reason with a chunk that says `stop`.
        if reply.finish_reason is None and (reason := choice.get("finish_reason")):
            if gave_up(reason):
                raise RequestError("the server gave the request up", evidence=f"finish_reason: {reason}")
            reply.finish_reason = reason


def goes_on(rest: str) -> bool:
    """More than about a token. `transformers serve` sends the whole token in which a stop string ends."""
    return len(TOKEN.findall(rest)) > 1


def _code(event: dict[str, Any]) -> int | None:
    error = event.get("error")
    code = (error if isinstance(error, dict) else event).get("code")
    return code if isinstance(code, int) else None


def _count(value: Any) -> int | None:
    return None if value is None else int(value)


def _decode(data: bytes) -> str:
    return data.decode("utf-8", "replace")


def _well_formed(text: str) -> str:
    """JSON can carry half of a surrogate pair, which no file can."""
    return text.encode("utf-16", "surrogatepass").decode("utf-16", "replace")


def announces_error(line: bytes) -> bool:
    """For an `event:` line: whether the data that follows is an error, whatever it holds."""
    return line.removeprefix(b"event:").strip() == b"error"


def is_error(event: dict[str, Any]) -> bool:
    return bool(event.get("error")) or event.get("object") == "error"


def output(choice: dict[str, Any]) -> object:
    """What the model made. None for a role alone, and for the empty chunk that keeps a stream open."""
    delta = choice.get("delta") or {}
    return choice.get("text") or next(filter(None, map(delta.get, _OUTPUT_FIELDS)), None)


def gave_up(finish_reason: str) -> bool:
    return finish_reason.startswith(_GAVE_UP)
