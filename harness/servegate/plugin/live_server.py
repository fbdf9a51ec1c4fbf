"""What the `server` fixture gives a test."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import requests

from servegate.catalog.cell import Cell
from servegate.client.client import Client
from servegate.client.endpoint import Endpoint


@dataclass(frozen=True)
class ChatReply:
    """All that a server answered to a chat."""

    content: str
    reasoning: str
    tool_calls: list[dict[str, Any]]
    """In OpenAI's format, so each one's `function.arguments` is JSON text."""
    finish_reason: str | None
    usage: dict[str, Any]
    message: dict[str, Any] = field(repr=False)
    """As it came, to be added to the messages of the next turn."""
    body: dict[str, Any] = field(repr=False)


@dataclass(frozen=True)
class Server:
    """A cell's server, ready for requests."""

    cell: Cell
    url: str
    """The root, such as `http://127.0.0.1:20000`, without `/v1`."""
    model: str
    """The name to send as `model`."""
    folder: Path
    """The cell's artifacts, `server.log` or each role's log among them."""
    headers: dict[str, str] = field(default_factory=dict, repr=False)
    """What a request of your own needs: the API key, for `--cell-url`."""

    def complete(self, prompt: str, **fields: Any) -> str:
        """The text of a greedy completion. `fields` go into the request's body."""
        return str(self._ask("/v1/completions", {"prompt": prompt, **fields})["choices"][0]["text"])

    def chat(self, message: str | Sequence[Mapping[str, Any]], **fields: Any) -> str:
        """The content of a greedy reply to one user message, or to a list of messages."""
        return self.reply(message, **fields).content

    def reply(self, message: str | Sequence[Mapping[str, Any]], **fields: Any) -> ChatReply:
        """The whole of the reply whose content `chat` gives."""
        __tracebackhide__ = True
        # A list of parts, such as a text and an image, is the content of one message.
        one = isinstance(message, str) or not any("role" in each for each in message)
        messages = [{"role": "user", "content": message}] if one else list(message)
        body = self._ask("/v1/chat/completions", {"messages": messages, **fields})
        choice = body["choices"][0]
        said = choice["message"]
        return ChatReply(
            content=str(said.get("content") or ""),
            reasoning=said.get("reasoning") or said.get("reasoning_content") or "",
            tool_calls=said.get("tool_calls") or [],
            finish_reason=choice.get("finish_reason"),
            usage=body.get("usage") or {},
            message=said,
            body=body,
        )

    def _ask(self, route: str, fields: dict[str, Any]) -> Any:
        __tracebackhide__ = True
        client = Client(Endpoint(self.url, self.model), self.headers)
        # The watchdog judges a stall first, where it can.
        timeout = 2 * self.cell.timeouts.stall + 60
        body = client.greedy({"max_tokens": 256, **fields})
        reply = client.request(route, timeout, body, connect_timeout=timeout)
        if not reply.ok:
            raise requests.HTTPError(
                f"HTTP {reply.status_code} from {route}: {reply.text[:300]}", response=reply
            )
        return reply.json()
