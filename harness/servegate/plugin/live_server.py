"""What the `server` fixture gives a test."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import requests

from servegate.catalog.cell import Cell
from servegate.client.client import Client, chat_body
from servegate.client.endpoint import Endpoint


@dataclass(frozen=True)
class Server:
    """A cell's server, ready for requests."""

    cell: Cell
    url: str
    """The root, such as `http://127.0.0.1:20000`, without `/v1`."""
    model: str
    """The name to send as `model`."""
    folder: Path
    """The cell's artifacts, `server.log` among them."""
    headers: dict[str, str] = field(default_factory=dict, repr=False)
    """What a request of your own needs: the API key, for `--cell-url`."""

    def complete(self, prompt: str, **fields: Any) -> str:
        """The text of a greedy completion. `fields` go into the request's body."""
        return str(self._ask("/v1/completions", {"prompt": prompt, **fields})["text"])

    def chat(self, message: str, **fields: Any) -> str:
        """The content of a greedy reply to one user message."""
        body = chat_body(message) | fields
        return str(self._ask("/v1/chat/completions", body)["message"]["content"] or "")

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
        return reply.json()["choices"][0]
