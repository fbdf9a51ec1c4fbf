"""One request, as it went."""

from dataclasses import dataclass


@dataclass(slots=True)
class RequestRow:
    started: float
    """Seconds, on any clock that all rows of a point share."""
    e2e_ms: float
    """Until the last token, or until the request failed."""
    ttft_ms: float | None = None
    input_tokens: int = 0
    output_tokens: int = 0
    """Both as the server's `usage` gave them."""
    error: str | None = None
    index: int = 0
    asked_input: int | None = None
    asked_output: int | None = None
    chunks: int | None = None
    """Events that carried text."""
    opening_tokens: int | None = None
    """An estimate of how many tokens came together with the first."""
    finish_reason: str | None = None
    connect_ms: float | None = None
    """Only where a connection was opened for this request."""
    ttft_doubt_ms: float = 0
    """How late the client may have been in seeing the first token."""
    e2e_doubt_ms: float = 0
    """How late it may have been in seeing the last, plus how late it was in sending."""

    @property
    def ended(self) -> float:
        return self.started + self.e2e_ms / 1000

    @property
    def tpot_ms(self) -> float | None:
        """Unknown for a reply that came in one piece."""
        if self.ttft_ms is None or self.output_tokens < 2 or self.chunks == 1 or self.e2e_ms <= self.ttft_ms:
            return None
        return (self.e2e_ms - self.ttft_ms) / (self.output_tokens - 1)
