"""Where requests go, how that engine's API departs from OpenAI's, and who watches meanwhile."""

from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from typing import Protocol

from pydantic import JsonValue

from servegate.secrets import MASK, redact

_EXCERPT = 400


def _ignore_eos(_tokens: int) -> dict[str, JsonValue]:
    return {"ignore_eos": True}


def show_every_token(_tokens: int) -> dict[str, JsonValue]:
    """Past its end a model may say only special tokens, and a reply with no text has no first token."""
    return {"ignore_eos": True, "skip_special_tokens": False}


@dataclass(frozen=True)
class Dialect:
    """How an engine's API departs from OpenAI's. The defaults suit vLLM."""

    token_ids: bool = True
    """A completion's prompt may be a list of token ids."""
    exact_length: Callable[[int], dict[str, JsonValue]] = _ignore_eos
    """The body fields, beside `max_tokens`, that make a reply exactly this long."""
    unsupported: frozenset[str] = frozenset()
    """Body fields that the engine rejects, and that are left out of every request."""
    counter_lag: float = 0
    """Seconds by which its metrics trail the truth."""
    flush: str | None = None
    """The route that empties the GPU's prefix cache and leaves the host tier alone."""
    lists_model: bool = True
    """`/v1/models` can be trusted to list the served name."""
    stops_by_token: bool | None = False
    """It may run past a stop string that it spelt in other tokens. None where the engine is unknown."""
    named_by_path: bool = False
    """The served name is the repo or the folder, whichever the engine was started with."""
    sampled: Mapping[str, JsonValue] = field(default_factory=dict, hash=False)
    """The body fields that let a temperature act, whatever the model's generation config says."""
    enforces_schemas: bool = False
    """It holds any model to the schema of a `response_format`."""


@dataclass(frozen=True)
class Endpoint:
    """A running server, and what a request to it needs."""

    url: str
    """Without `/v1` or a closing slash."""
    model: str
    """The served name."""
    dialect: Dialect = field(default_factory=Dialect)
    api_key: str | None = field(default=None, repr=False)
    context_length: int | None = None
    admin_key: str | None = field(default=None, repr=False)
    """For the control routes, where they have a key of their own."""
    secrets: tuple[str, ...] = field(default=(), repr=False)
    """What else the server may know, and must not be quoted on."""
    workers: tuple[str, ...] = ()
    """Where `url` is a router's: the URLs of the servers behind it, which have the control routes."""

    @property
    def headers(self) -> dict[str, str]:
        return {"Authorization": f"Bearer {self.api_key}"} if self.api_key else {}

    def reply_budget(self, tokens: int) -> int:
        """As many of `tokens` as leave half of the context to the prompt."""
        return min(tokens, self.context_length // 2) if self.context_length else tokens

    def redact(self, text: str) -> str:
        """For text that is shown or stored."""
        return self.without_keys(redact(text, self.secrets))

    def excerpt(self, text: str) -> str:
        """What the server said, fit for a report."""
        text = self.redact(text)
        return text if len(text) <= _EXCERPT else text[:_EXCERPT] + "..."

    def without_keys(self, text: str) -> str:
        """For text that is yet to be parsed. Servers echo a key that they refuse."""
        for key in filter(None, (self.api_key, self.admin_key)):
            text = text.replace(key, MASK)
        return text


class Watch(Protocol):
    """What a measurement tells the watchdog, and asks of it."""

    def beat(self) -> None:
        """Tokens have arrived, or the client is at work with no request waiting."""

    def check(self) -> None:
        """Raise `FaultError` if the server has died or stalled. To be called at least once a second."""

    def progress(self, text: str) -> None:
        """Tell the user how far it is, as in `312/1319 questions`."""

    def measuring(self) -> AbstractContextManager[None]:
        """Marks the measured window, after any warm-up, for counters and telemetry."""
