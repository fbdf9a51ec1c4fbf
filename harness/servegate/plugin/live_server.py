"""What the `server` fixture gives a test."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import requests

from servegate.catalog.cell import Cell
from servegate.client import control


@dataclass(frozen=True)
class Server:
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
        body = {"messages": [{"role": "user", "content": message}], **fields}
        return str(self._ask("/v1/chat/completions", body)["message"]["content"] or "")

    def _ask(self, route: str, fields: dict[str, Any]) -> Any:
        __tracebackhide__ = True
        body = {"model": self.model, "temperature": 0, "max_tokens": 256, **fields}
        with control.session(self.url) as session:
            # The watchdog judges a stall first, where it can.
            patience = 2 * self.cell.timeouts.stall + 60
            reply = session.post(self.url + route, json=body, headers=self.headers, timeout=patience)
        if not reply.ok:
            raise requests.HTTPError(
                f"HTTP {reply.status_code} from {route}: {reply.text[:300]}", response=reply
            )
        return reply.json()["choices"][0]
