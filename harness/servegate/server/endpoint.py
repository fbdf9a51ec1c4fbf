"""Where a measurement sends its requests, and who watches meanwhile."""

from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from typing import Protocol

from servegate.backends.dialect import Dialect
from servegate.catalog.secrets import MASK, redact


@dataclass(frozen=True)
class Endpoint:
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

    @property
    def headers(self) -> dict[str, str]:
        return {"Authorization": f"Bearer {self.api_key}"} if self.api_key else {}

    def redact(self, text: str) -> str:
        """For text that is shown or stored."""
        return self.without_keys(redact(text, self.secrets))

    def without_keys(self, text: str) -> str:
        """For text that is yet to be parsed. Servers echo a key that they refuse."""
        for key in filter(None, (self.api_key, self.admin_key)):
            text = text.replace(key, MASK)
        return text


class Watch(Protocol):
    """A measurement's line to the watchdog."""

    def beat(self) -> None:
        """Tokens have arrived, or the client is at work with no request waiting."""

    def check(self) -> None:
        """Raise `FaultError` if the server has died or stalled. To be called at least once a second."""

    def progress(self, text: str) -> None:
        """Tell the user how far it is, as in `312/1319 questions`."""

    def measuring(self) -> AbstractContextManager[None]:
        """Marks the measured window, after any warm-up, for counters and telemetry."""
