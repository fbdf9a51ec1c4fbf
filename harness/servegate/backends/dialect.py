"""How an engine's HTTP API departs from OpenAI's."""

from collections.abc import Callable
from dataclasses import dataclass

from pydantic import JsonValue


def _ignore_eos(_tokens: int) -> dict[str, JsonValue]:
    return {"ignore_eos": True}


def show_every_token(_tokens: int) -> dict[str, JsonValue]:
    """Past its end a model may say only special tokens, and a reply with no text has no first token."""
    return {"ignore_eos": True, "skip_special_tokens": False}


@dataclass(frozen=True)
class Dialect:
    """The defaults are vLLM's."""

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
    named_by_path: bool = False
    """The served name is the repo or the folder, whichever the engine was started with."""
