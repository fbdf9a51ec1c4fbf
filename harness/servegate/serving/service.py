"""All that a gate sees of a server."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

from pydantic import JsonValue

from servegate.client.client import Client
from servegate.client.endpoint import Endpoint
from servegate.client.reply import Reply
from servegate.node.gpus import Gpu
from servegate.record.activity import Counters
from servegate.record.result import Allocation
from servegate.serving.telemetry import Observation


@dataclass(frozen=True)
class Service:
    endpoint: Endpoint
    watch: Observation
    """The watchdog expects tokens for as long as the gate has this."""
    settings: Mapping[str, JsonValue]
    """As the engine reported them once ready."""
    counters: Callable[[], Counters]
    gpus: Sequence[Gpu]
    offload: Allocation | None
    forced_acceptance: float | None

    def complete(self, body: dict[str, JsonValue]) -> Reply:
        """One greedy generation: a chat where the body has `messages`. Raises `RequestError`."""
        return Client(self.endpoint).complete(body, self.watch)
